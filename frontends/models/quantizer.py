"""quantize: the most int8 that a Model can take within an error bound."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnl.cells.errors import Error, InvalidArguments, finite, instance, mismatch
from rnnl.engines.runtime import forks
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models.layer import Layer
from rnnl.frontends.models.model import Model
from rnnl.frontends.models.report import LayerReport, Report
from rnnl.frontends.models.samples import Sample, checked_samples

# For each layer, how much of it is int8: nothing, all but the input product, or all. The kernels have no other mix.
Choice = tuple[int, ...]
_FLOAT, _FLOAT_INPUT, _INT8 = _LEVELS = range(3)

_FEW_STEPS = 4  # shorter samples hardly use the recurrent weights
_STREAM_STEPS = 256
_DRIFT = 1.25, 2  # times the samples' error: a stream under the first has not drifted, and one over the second has


def quantize(model: Model, samples: Iterable[Any], *, max_error: float = 0.05, batch_first: bool = False) -> Model:
    """An int8 model that takes and gives f32, with those products left in f32 that ``max_error`` calls for.

    ``samples`` are typical calls: each is ``x``, ``(x, state)``, or a dict of ``x`` and any of ``state``, ``lengths``,
    ``mask`` and ``resets``. ``max_error`` bounds the relative L2 error of ``y`` over all their valid steps. It warns if
    they are too short to show how the error grows along a stream.
    """
    tqdm = forks.imported("tqdm").tqdm
    if any(layer.scales for layer in instance("model", model, Model).layers):
        raise InvalidArguments("model: it is int8 already; quantize the original, or model.astype('f32')")
    if (max_error := finite("max_error", max_error)) < 0:
        raise mismatch("max_error", "a number from 0 on", max_error)
    if not all(np.isfinite(array).all() for layer in model.layers for array in layer.weights.values()):
        raise InvalidArguments("model: some of its weights are NaN or infinite")
    base = model.astype("f32")
    inputs = list(checked_samples(base, samples, batch_first))
    # It shows on a terminal only, and after a second.
    with tqdm(desc="quantize", total=0, unit="run", delay=1, leave=False, disable=None) as bar:

        def progress(planned: int, done: int) -> None:
            bar.total = (bar.total or 0) + planned
            bar.update(done)

        search = _Search(base, inputs, progress)
        choice = search.best(max_error)
        report = search.report(choice, max_error)
    small = search.model(choice, report)
    if reason := _unseen_drift(base, small, report, inputs):
        warnings.warn(reason, stacklevel=2)
    return small


def _unseen_drift(base: Model, small: Model, report: Report, samples: Sequence[Sample]) -> str | None:
    """Why longer sequences than the samples may have more than the reported error, if there is a reason."""
    lengths = np.concatenate([sample.lengths() for sample in samples])
    typical = int(np.median(np.repeat(lengths, lengths)))  # by steps, as they make the error
    if 2 * typical >= _STREAM_STEPS:
        return None
    frames = np.concatenate([sample.frames()[:_STREAM_STEPS] for sample in samples])
    zeros = [np.zeros_like(array) for array in base._state.allocate(1)]  # a stored state may be for another N
    stream = Sample(np.resize(frames, (_STREAM_STEPS, 1, base.input_size)), zeros, None)
    drifted = _distance([stream.output(small)], [stream.output(base)])
    error = report.error
    if typical >= _FEW_STEPS and drifted <= np.clip(report.max_error, _DRIFT[0] * error, _DRIFT[1] * error):
        return None
    return (
        f"samples of about {typical} step{'s' * (typical > 1)} are too short to show how the int8 state drifts: the "
        f"error is {error:.2%} on them, and {drifted:.2%} with them joined into a stream of {_STREAM_STEPS} steps. "
        "If the model is to run on longer sequences, or step by step with its state, quantize on whole streams"
    )


def _distance(got: Iterable[Array], wanted: Sequence[Array]) -> float:
    def energy(array: Array) -> float:
        return float(np.einsum("tnc,tnc", array, array, dtype=np.float64))  # no BLAS, whose threads would spin

    gap = sum(energy(a - b) for a, b in zip(got, wanted))
    distance = math.sqrt(gap / max(sum(map(energy, wanted)), 1e-300))
    return math.inf if math.isnan(distance) else distance


class _Search:
    def __init__(self, base: Model, inputs: list[Sample], progress: Callable[[int, int], None]) -> None:
        self._base, self._inputs, self._progress = base, inputs, progress
        if not any(sample.lengths().any() for sample in inputs):
            raise mismatch("samples", "at least one step of input", "none")
        self._forms = [(it, it.quantized(it.matrices[1:]), it.quantized(it.matrices)) for it in base.layers]
        progress(len(inputs), 0)
        self._wanted = list(self._outputs(base, inputs))
        if not all(np.isfinite(y).all() for y in self._wanted) or not any(y.any() for y in self._wanted):
            raise InvalidArguments(
                "samples: the model's outputs on them are all zero or not finite, so none is typical"
            )
        self._errors: dict[Choice, float] = {(_FLOAT,) * len(base.layers): 0.0}

    def best(self, bound: float) -> Choice:
        """Give up int8 where that buys the most accuracy per multiplication, then take back what proves needless."""
        choice: Choice = (_INT8,) * len(self._forms)
        self._measure([choice])
        errors, count = self._errors, self._int8_count
        while errors[choice] > bound:
            start, options = choice, self._neighbours(choice, upward=False)
            enough = [option for option in options if errors[option] <= bound and any(option)]
            if enough:
                choice = max(enough, key=count)
            else:
                choice = max(options, key=lambda it: (errors[start] - errors[it]) / (count(start) - count(it)))
        while options := [option for option in self._neighbours(choice, upward=True) if errors[option] <= bound]:
            choice = max(options, key=count)
        if not any(choice):
            least = min(error for tried, error in errors.items() if any(tried))
            raise Error(f"no product can be int8 within max_error = {bound:g}: the least error reached is {least:.3g}")
        return choice

    def model(self, choice: Choice, report: Report | None = None) -> Model:
        return Model(self._layers(choice), self._base.engine, self._base._finish, report)

    def report(self, choice: Choice, max_error: float) -> Report:
        self._progress(2 * len(choice) * len(self._inputs), 0)
        rows, span = [], range(0)
        wanted = got = [sample.x for sample in self._inputs]
        for exact, layer in zip(self._base.layers, self._layers(choice)):
            span = range(span.stop, span.stop + layer.directions)
            wanted, got = self._through(exact, span, wanted), self._through(layer, span, got)
            rows.append(LayerReport(layer.precision, _distance(got, wanted)))
        share = self._int8_count(choice) / self._int8_count((_INT8,) * len(choice))
        return Report(tuple(rows), self._errors[choice], max_error, share)

    def _through(self, layer: Layer, state_rows: range, sequences: Sequence[Array]) -> list[Array]:
        """The outputs of one layer, with each sample's mask, its resets and its part of the state."""
        inputs = [
            sample._replace(x=x, states=sample.states and self._base._state.rows(sample.states, state_rows))
            for x, sample in zip(sequences, self._inputs)
        ]
        return list(self._outputs(Model([layer], self._base.engine), inputs))

    def _layers(self, choice: Choice) -> list[Layer]:
        return [forms[level] for forms, level in zip(self._forms, choice)]

    def _int8_count(self, choice: Choice) -> int:
        return sum(layer.multiplications(list(layer.scales)) for layer in self._layers(choice))

    def _neighbours(self, choice: Choice, upward: bool) -> list[Choice]:
        """The choices, measured, that have more int8 in one layer, or less."""
        options = [
            (*choice[:position], level, *choice[position + 1 :])
            for position, now in enumerate(choice)
            for level in (_LEVELS[now + 1 :] if upward else _LEVELS[:now])
        ]
        self._measure(options)
        return options

    def _measure(self, choices: Sequence[Choice]) -> None:
        new = [choice for choice in choices if choice not in self._errors]
        self._progress(len(new) * len(self._inputs), 0)
        for choice in new:
            self._errors[choice] = _distance(self._outputs(self.model(choice), self._inputs), self._wanted)

    def _outputs(self, model: Model, inputs: Sequence[Sample]) -> Iterator[Array]:
        for sample in inputs:
            y = sample.output(model)
            self._progress(0, 1)
            yield y
