"""quantize: the most int8 that a Model can take within an error bound."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rnnl.cells.errors import Error, InvalidArguments, finite, instance, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models.layer import Layer
from rnnl.frontends.models.model import Model
from rnnl.frontends.models.report import LayerReport, Report
from rnnl.frontends.models.state import real_array

# For each layer, how much of it is int8: nothing, all but the input product, or all. The kernels have no other mix.
Choice = tuple[int, ...]
_FLOAT, _FLOAT_INPUT, _INT8 = _LEVELS = range(3)


def quantize(model: Model, samples: Iterable[ArrayLike], *, max_error: float = 0.05) -> Model:
    """An int8 model that takes and gives f32, with those products left in f32 that ``max_error`` calls for.

    ``samples`` are typical inputs, each (T, N, C). ``max_error`` bounds the relative L2 error of ``y`` over them all.
    """
    from tqdm import tqdm

    if any(layer.scales for layer in instance("model", model, Model).layers):
        raise InvalidArguments("model: it is int8 already; quantize the original, or model.astype('f32')")
    if (max_error := finite("max_error", max_error)) < 0:
        raise mismatch("max_error", "a number from 0 on", max_error)
    if not all(np.isfinite(array).all() for layer in model.layers for array in layer.weights.values()):
        raise InvalidArguments("model: some of its weights are NaN or infinite")
    inputs = list(_checked(samples, model.input_size))
    # It shows on a terminal only, and after a second.
    with tqdm(desc="quantize", total=0, unit="run", delay=1, leave=False, disable=None) as bar:

        def progress(planned: int, done: int) -> None:
            bar.total = (bar.total or 0) + planned
            bar.update(done)

        search = _Search(model.astype("f32"), inputs, progress)
        choice = search.best(max_error)
        return search.model(choice, search.report(choice, max_error))


def _checked(samples: Iterable[ArrayLike], channels: int) -> Iterator[Array]:
    if not isinstance(samples, Iterable):
        raise mismatch("samples", "an iterable of inputs", type(samples).__name__)
    for position, sample in enumerate(samples):
        name = f"samples[{position}]"
        x = real_array(name, sample)
        if x.ndim != 3 or x.shape[2] != channels:
            raise mismatch(name, f"shape (T, N, {channels})", f"{x.shape}; a single input goes in a list, as [x]")
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)  # a copy, as a generator may yield one buffer again and again
        if not np.isfinite(x).all():
            raise mismatch(name, "finite values", "NaN or infinity")
        yield x


def _distance(got: Iterable[Array], wanted: Sequence[Array]) -> float:
    def energy(array: Array) -> float:
        return float(np.einsum("tnc,tnc", array, array, dtype=np.float64))  # no BLAS, whose threads would spin

    gap = sum(energy(a - b) for a, b in zip(got, wanted))
    distance = math.sqrt(gap / max(sum(map(energy, wanted)), 1e-300))
    return math.inf if math.isnan(distance) else distance


class _Search:
    def __init__(self, base: Model, inputs: list[Array], progress: Callable[[int, int], None]) -> None:
        self._base, self._inputs, self._progress = base, inputs, progress
        if not any(x.size for x in inputs):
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
        rows, wanted, got = [], self._inputs, self._inputs
        for exact, layer in zip(self._base.layers, self._layers(choice)):
            wanted = list(self._outputs(Model([exact], self._base.engine), wanted))
            got = list(self._outputs(Model([layer], self._base.engine), got))
            precision = {name: "int8" if name in layer.scales else "f32" for name in layer.matrices}
            rows.append(LayerReport(precision, _distance(got, wanted)))
        share = self._int8_count(choice) / self._int8_count((_INT8,) * len(choice))
        return Report(tuple(rows), self._errors[choice], max_error, share)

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

    def _outputs(self, model: Model, inputs: Sequence[Array]) -> Iterator[Array]:
        for x in inputs:
            y, _ = model(x)
            self._progress(0, 1)
            yield y
