"""The search for the most int8 that some layers can take within an error bound, however that error is measured."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rnnl.base.errors import finite, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import LayerReport, Report

Progress = Callable[[int, int], None]  # of runs: how many more are planned, and how many more are done

# For each layer, how much of it is int8: nothing, all but the input product, or all. The kernels have no other mix.
Choice = tuple[int, ...]
_FLOAT, _FLOAT_INPUT, _INT8 = _LEVELS = range(3)


def checked_bound(max_error: float) -> float:
    if (max_error := finite("max_error", max_error)) < 0:
        raise mismatch("max_error", "a number from 0 on", max_error)
    return max_error


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """It shows on a terminal only, and after a second."""
    with forks.imported("tqdm").tqdm(desc="quantize", total=0, unit="run", delay=1, leave=False, disable=None) as bar:

        def progress(planned: int, done: int) -> None:
            bar.total = (bar.total or 0) + planned
            bar.update(done)

        yield progress


def relative_distance(got: Iterable[Array], wanted: Sequence[Array]) -> float:
    def energy(array: Array) -> float:
        return float(np.einsum("tnc,tnc", array, array, dtype=np.float64))  # no BLAS, whose threads would spin

    gap = sum(energy(a - b) for a, b in zip(got, wanted))
    distance = math.sqrt(gap / max(sum(map(energy, wanted)), 1e-300))
    return math.inf if math.isnan(distance) else distance


def outputs_distance(got: Sequence[Array], wanted: Sequence[Array]) -> float:
    """Of a whole model's flattened outputs."""
    if [y.shape for y in got] != [y.shape for y in wanted]:
        return math.inf
    finite = [np.isfinite(y) for y in wanted]  # a masked score may be -inf, and must then stay so
    if any((y != want)[~kept].any() for y, want, kept in zip(got, wanted, finite)):
        return math.inf
    ours, theirs = ([y[kept][None, None] for y, kept in zip(side, finite)] for side in (got, wanted))
    return relative_distance(ours, theirs)


class Search(ABC):
    def __init__(self, layers: Sequence[Layer], sample_count: int, progress: Progress) -> None:
        self._forms = [(it, it.quantized(it.matrices[1:]), it.quantized(it.matrices)) for it in layers]
        self._sample_count, self._progress = sample_count, progress
        self._errors: dict[Choice, float] = {(_FLOAT,) * len(layers): 0.0}

    @abstractmethod
    def _error_of(self, choice: Choice) -> float: ...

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
        return choice

    def least_error(self) -> float:
        """Of the choices tried that have any int8."""
        return min(error for tried, error in self._errors.items() if any(tried))

    def report_by_layers_alone(self, choice: Choice, max_error: float) -> Report:
        """A layer's error is that of the whole, with only this layer in int8."""
        alone = [(*[0] * at, level, *[0] * (len(choice) - at - 1)) for at, level in enumerate(choice)]
        self._measure(alone)
        return self._report(choice, [self._errors[it] for it in alone], max_error)

    def _report(self, choice: Choice, errors: Sequence[float], max_error: float) -> Report:
        """``errors`` has one for each layer."""
        rows = tuple(LayerReport(layer.precision, error) for layer, error in zip(self.layers(choice), errors))
        share = self._int8_count(choice) / self._int8_count((_INT8,) * len(choice))
        return Report(rows, self._errors[choice], max_error, share)

    def layers(self, choice: Choice) -> list[Layer]:
        return [forms[level] for forms, level in zip(self._forms, choice)]

    def _int8_count(self, choice: Choice) -> int:
        return sum(layer.multiplications(list(layer.scales)) for layer in self.layers(choice))

    def _neighbours(self, choice: Choice, upward: bool) -> list[Choice]:
        """The choices, measured, that have more int8 in one layer, or less."""
        options = [
            self._changed(choice, position, level)
            for position, now in enumerate(choice)
            for level in (_LEVELS[now + 1 :] if upward else _LEVELS[:now])
        ]
        self._measure(options)
        return options

    def _changed(self, choice: Choice, position: int, level: int) -> Choice:
        return (*choice[:position], level, *choice[position + 1 :])

    def _measure(self, choices: Sequence[Choice]) -> None:
        new = [choice for choice in dict.fromkeys(choices) if choice not in self._errors]
        self._progress(len(new) * self._sample_count, 0)
        for choice in new:
            self._errors[choice] = self._error_of(choice)
