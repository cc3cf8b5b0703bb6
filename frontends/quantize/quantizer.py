"""quantize: the most int8 that a Model can take within an error bound."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import Error, InvalidArguments, instance, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.report import Report
from rnnl.frontends.quantize.drift import unseen_drift
from rnnl.frontends.quantize.samples import Sample, checked_samples
from rnnl.frontends.quantize.search import Choice, Progress, Search, checked_bound, progress_bar, relative_distance


def quantize(
    model: Model, samples: Iterable[Any], *, max_error: float = 0.05, batch_first: bool | None = None
) -> Model:
    """An int8 model that takes and gives f32, with those products left in f32 that ``max_error`` calls for.

    ``samples`` are typical calls: each is ``x``, ``(x, state)``, or a dict of ``x`` and any of ``state``, ``lengths``,
    ``mask`` and ``resets``. ``max_error`` bounds the relative L2 error of ``y`` over all their valid steps. It warns if
    they are too short to show how the error grows along a stream.
    """
    if any(layer.scales for layer in instance("model", model, Model).layers):
        raise InvalidArguments("model: it is int8 already; quantize the original, or model.astype('f32')")
    max_error = checked_bound(max_error)
    if not all(np.isfinite(array).all() for layer in model.layers for array in layer.weights.values()):
        raise InvalidArguments("model: some of its weights are NaN or infinite")
    base = model.astype("f32")
    inputs = list(checked_samples(base, samples, batch_first))
    with progress_bar() as progress:
        search = _Search(base, inputs, progress)
        if not any(choice := search.best(max_error)):
            least = f"the least error reached is {search.least_error():.3g}"
            raise Error(f"no product can be int8 within max_error = {max_error:g}: {least}")
        report = search.report(choice, max_error)
    small = search.model(choice, report)
    if reason := unseen_drift(base, small, inputs, max_error, report.error):
        warnings.warn(reason, stacklevel=2)
    return small


class _Search(Search):
    def __init__(self, base: Model, inputs: list[Sample], progress: Progress) -> None:
        self._base, self._inputs = base, inputs
        if not any(sample.lengths().any() for sample in inputs):
            raise mismatch("samples", "at least one step of input", "none")
        super().__init__(base.layers, len(inputs), progress)
        progress(len(inputs), 0)
        self._wanted = list(self._outputs(base, inputs))
        if not all(np.isfinite(y).all() for y in self._wanted) or not any(y.any() for y in self._wanted):
            raise InvalidArguments(
                "samples: the model's outputs on them are all zero or not finite, so none is typical"
            )

    def model(self, choice: Choice, report: Report | None = None) -> Model:
        return Model(self.layers(choice), self._base.engine, self._base._finish, report, self._base.required)

    def report(self, choice: Choice, max_error: float) -> Report:
        self._progress(2 * len(choice) * len(self._inputs), 0)
        errors, span = [], range(0)
        wanted = got = [sample.x for sample in self._inputs]
        for exact, layer in zip(self._base.layers, self.layers(choice)):
            span = range(span.stop, span.stop + layer.directions)
            wanted, got = self._through(exact, span, wanted), self._through(layer, span, got)
            errors.append(relative_distance(got, wanted))
        return self._report(choice, errors, max_error)

    def _error_of(self, choice: Choice) -> float:
        return relative_distance(self._outputs(self.model(choice), self._inputs), self._wanted)

    def _through(self, layer: Layer, state_rows: range, sequences: Sequence[Array]) -> list[Array]:
        """The outputs of one layer, with each sample's mask, its resets and its part of the state."""
        inputs = [
            sample._replace(x=x, states=sample.states and self._base._state.rows(sample.states, state_rows))
            for x, sample in zip(sequences, self._inputs)
        ]
        return list(self._outputs(Model([layer], self._base.engine), inputs))

    def _outputs(self, model: Model, inputs: Sequence[Sample]) -> Iterator[Array]:
        for sample in inputs:
            y = sample.output(model)
            self._progress(0, 1)
            yield y
