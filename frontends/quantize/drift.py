"""Whether samples were long enough to show how an int8 model's error grows along a stream."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rnnl.frontends.model.model import Model
from rnnl.frontends.quantize.samples import Sample
from rnnl.frontends.quantize.search import outputs_distance

_FEW_STEPS = 4  # shorter samples hardly use the recurrent weights
_STREAM_STEPS = 256
# As multiples of the error on the samples. Between the two, a stream has drifted if it passes max_error.
_NEVER_DRIFT = 1.25
_ALWAYS_DRIFT = 2


def unseen_drift(
    exact: Model, quantized: Model, samples: Sequence[Sample], max_error: float, error: float | None = None
) -> str | None:
    """Why longer sequences than the samples may have a larger error, if there is a reason.

    ``error`` is that of ``quantized`` on the samples, if it is known already.
    """
    lengths = [length for sample in samples for length in sample.lengths() if length]
    if not lengths:
        return None
    typical = int(np.median(np.repeat(lengths, lengths)))  # by steps, as they make the error
    if 2 * typical >= _STREAM_STEPS:
        return None
    frames = np.concatenate([sample.frames()[:_STREAM_STEPS] for sample in samples])
    zeros = [np.zeros_like(array) for array in exact._state.allocate(1)]  # a stored state may be for another N
    stream = Sample(np.resize(frames, (_STREAM_STEPS, 1, exact.input_size)), zeros, None)
    drifted = _error_on([stream], exact, quantized)
    if error is None:
        error = _error_on(samples, exact, quantized)
    if typical >= _FEW_STEPS and drifted <= np.clip(max_error, _NEVER_DRIFT * error, _ALWAYS_DRIFT * error):
        return None
    steps = "1 step" if typical == 1 else f"{typical} steps"
    return (
        f"samples of about {steps} are too short to show how the int8 state drifts: the "
        f"error is {error:.2%} on them, and {drifted:.2%} with them joined into a stream of {_STREAM_STEPS} steps. "
        "If the model is to run on longer sequences, or step by step with its state, quantize on whole streams"
    )


def _error_on(samples: Sequence[Sample], exact: Model, quantized: Model) -> float:
    got = (sample.output(quantized) for sample in samples)
    wanted = (sample.output(exact) for sample in samples)
    return outputs_distance(got, wanted)
