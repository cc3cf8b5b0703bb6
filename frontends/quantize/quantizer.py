"""quantize: the most int8 that a Model can take within an error bound."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, instance, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.report import Report
from rnnl.frontends.quantize import driver
from rnnl.frontends.quantize.drift import unseen_drift
from rnnl.frontends.quantize.samples import Sample, checked_samples
from rnnl.frontends.quantize.search import outputs_distance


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
    return driver.quantize(_ModelSubject(model.astype("f32"), batch_first), samples, max_error)


class _ModelSubject(driver.Subject[Model, Sample]):
    must_get_int8 = True

    def __init__(self, model: Model, batch_first: bool | None) -> None:
        self._model = model
        self._batch_first = batch_first
        self.known_layers = model.layers

    def checked(self, samples: Any) -> list[Sample]:
        checked = list(checked_samples(self._model, samples, self._batch_first))
        if not any(sample.lengths().any() for sample in checked):
            raise mismatch("samples", "at least one step of input", "none")
        return checked

    def reference(self) -> Model:
        return self._model

    def outputs(self, model: Model, sample: Sample) -> list[Array]:
        return [sample.output(model)]

    def layers(self, reference: Model) -> Sequence[Layer]:
        return reference.layers

    def check_outputs(self, outputs: Sequence[Array]) -> None:
        if not all(np.isfinite(y).all() for y in outputs) or not any(y.any() for y in outputs):
            raise InvalidArguments(
                "samples: the model's outputs on them are all zero or not finite, so none is typical"
            )

    def with_layers(self, layers: Sequence[Layer], report: Report | None = None) -> Model:
        return Model(layers, self._model.engine, self._model._finish, report, self._model.required)

    def layer_errors(self, layers: Sequence[Layer], samples: Sequence[Sample]) -> list[float]:
        """The error of each layer's output, which includes what the layers before it have added."""
        errors = []
        state_rows = range(0)
        wanted = got = [sample.x for sample in samples]
        for exact, layer in zip(self._model.layers, layers):
            state_rows = range(state_rows.stop, state_rows.stop + layer.directions)
            wanted = self._run_layer(exact, state_rows, wanted, samples)
            got = self._run_layer(layer, state_rows, got, samples)
            errors.append(outputs_distance(got, wanted))
        return errors

    def drift_warnings(
        self, quantized: Model, layers: Sequence[Layer], samples: Sequence[Sample], report: Report
    ) -> Iterator[str]:
        if reason := unseen_drift(self._model, quantized, samples, report.max_error, report.error):
            yield reason

    def _run_layer(
        self, layer: Layer, state_rows: range, inputs: Sequence[Array], samples: Sequence[Sample]
    ) -> list[Array]:
        """The outputs of one layer on ``inputs``, with each sample's mask, its resets and its rows of the state."""
        model = Model([layer], self._model.engine)
        outputs = []
        for x, sample in zip(inputs, samples):
            states = sample.states and self._model._state.rows(sample.states, state_rows)
            outputs.append(sample._replace(x=x, states=states).output(model))
        return outputs
