"""The one way to quantize: checks, progress, search and warnings, for a model of any front end."""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from rnnl.base.errors import Error, InvalidArguments, finite, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.quantize.search import Search, outputs_distance

ModelT = TypeVar("ModelT")
SampleT = TypeVar("SampleT")


class Subject(ABC, Generic[ModelT, SampleT]):
    """A model to be quantized: a Model, a PyTorch module or a session. ``quantize`` calls the methods in this order."""

    name = "model"  # of the user's arguments, for errors
    samples_name = "samples"
    must_get_int8 = False  # whether it is an error, and not a warning, if the bound allows no int8
    known_layers: Sequence[Layer] = ()  # the recurrent layers whose weights can be read without a run

    @abstractmethod
    def checked(self, samples: Any) -> list[SampleT]:
        """Copies of the user's samples, as a generator may yield the same buffers again and again."""

    @abstractmethod
    def reference(self) -> ModelT:
        """The float model whose outputs the errors are measured against."""

    def trial(self) -> contextlib.AbstractContextManager[None]:
        """The context in which one model runs on all the samples."""
        return contextlib.nullcontext()

    @abstractmethod
    def outputs(self, model: ModelT, sample: SampleT) -> Iterable[Array]:
        """The float outputs of one run."""

    @abstractmethod
    def layers(self, reference: ModelT) -> Sequence[Layer]:
        """The layers to quantize: those that the samples have reached in ``reference``. There is at least one."""

    def check_outputs(self, outputs: Sequence[Array]) -> None:
        """Refuse reference outputs against which no error can be measured."""
        if any(np.isnan(y).any() for y in outputs) or not any(y[np.isfinite(y)].any() for y in outputs):
            problem = "the model's float outputs on them are NaN, all zero or absent"
            raise InvalidArguments(f"{self.samples_name}: {problem}")

    def groups(self, layers: Sequence[Layer]) -> Sequence[int]:
        """A number for each layer. Layers with the same number get the same precision."""
        return range(len(layers))

    @abstractmethod
    def with_layers(self, layers: Sequence[Layer], report: Report | None = None) -> ModelT:
        """A new model that has these in place of the layers to quantize."""

    def layer_errors(self, layers: Sequence[Layer], samples: Sequence[SampleT]) -> list[float] | None:
        """The error of each layer for the report, or None to report the model's error with only that layer in int8."""
        return None

    @abstractmethod
    def drift_warnings(
        self, quantized: ModelT, layers: Sequence[Layer], samples: Sequence[SampleT], report: Report
    ) -> Iterable[str]:
        """The reasons to expect a larger error along a stream than ``report`` has."""


def quantize(subject: Subject[ModelT, SampleT], samples: Any, bound: float) -> ModelT:
    """The subject with the most int8 whose relative error on ``samples`` is within ``bound``.

    A public function must call this directly, so that the warnings point at the user's line.
    """
    _check_layers(subject.name, subject.known_layers)
    bound = finite("max_error", bound)
    if bound < 0:
        raise mismatch("max_error", "a number from 0 on", bound)
    inputs = subject.checked(samples)
    if not inputs:
        raise mismatch(subject.samples_name, "at least one", "none")

    tqdm = forks.imported("tqdm").tqdm  # with these options it shows on a terminal only, and after a second
    with tqdm(desc="quantize", total=len(inputs), unit="run", delay=1, leave=False, disable=None) as progress:
        search = _start_search(subject, inputs, progress)
        choice = search.best(bound)
        layers = search.layers(choice)
        errors = subject.layer_errors(layers, inputs) or search.errors_of_layers_alone(choice)
    report = search.report(choice, errors, bound)
    quantized = subject.with_layers(layers, report)

    if any(choice):
        for message in subject.drift_warnings(quantized, layers, inputs, report):
            warnings.warn(message, stacklevel=3)
        return quantized
    problem = f"no product can be int8 within max_error = {bound:g}"
    least = f"the least error reached is {search.least_error():.3g}"
    if subject.must_get_int8:
        raise Error(f"{problem}: {least}")
    warnings.warn(f"{problem}, so none is: {least}", stacklevel=3)
    return quantized


def _check_layers(name: str, layers: Sequence[Layer]) -> None:
    if any(layer.scales for layer in layers):
        raise InvalidArguments(f"{name}: it is int8 already; quantize the original")
    if not all(np.isfinite(array).all() for layer in layers for array in layer.weights.values()):
        raise InvalidArguments(f"{name}: some of its recurrent weights are NaN or infinite")


def _start_search(subject: Subject[ModelT, SampleT], samples: Sequence[SampleT], progress: Any) -> Search:
    """A search that measures errors against the reference model, which is run here."""

    def outputs_of(model: ModelT) -> list[Array]:
        outputs: list[Array] = []
        with subject.trial():
            for sample in samples:
                outputs += subject.outputs(model, sample)
                progress.update()
        return outputs

    def measure(candidates: list[list[Layer]]) -> list[float]:
        progress.total += len(candidates) * len(samples)
        return [outputs_distance(outputs_of(subject.with_layers(layers)), wanted) for layers in candidates]

    reference = subject.reference()
    wanted = outputs_of(reference)
    layers = subject.layers(reference)
    subject.check_outputs(wanted)
    return Search(layers, subject.groups(layers), measure)
