"""The search for the most int8 that some layers can take within an error bound, and the measure of that error."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import LayerReport, Report

# For each layer, how much of it is int8: nothing, all but the input product, or all. The kernels have no other mix.
Choice = tuple[int, ...]
_FLOAT, _FLOAT_INPUT, _INT8 = _LEVELS = range(3)

Measure = Callable[[list[list[Layer]]], list[float]]  # gives the model's error with each of these lists of layers


def outputs_distance(got: Iterable[Array], wanted: Iterable[Array]) -> float:
    """The relative L2 error over all these arrays. It is infinite if their shapes differ."""
    error = size = 0.0
    for ours, theirs in itertools.zip_longest(got, wanted):
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return math.inf
        finite = np.isfinite(theirs)
        if not finite.all():  # a masked score may be -inf, and must then stay so
            if (ours != theirs)[~finite].any():
                return math.inf
            ours, theirs = ours[finite], theirs[finite]
        error += _sum_of_squares(ours - theirs)
        size += _sum_of_squares(theirs)
    distance = math.sqrt(error / max(size, 1e-300))
    return math.inf if math.isnan(distance) else distance


def _sum_of_squares(array: Array) -> float:
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))  # no BLAS, whose threads would spin


class Search:
    """Finds the best choice, and measures none twice. Layers with the same number in ``groups`` change together."""

    def __init__(self, layers: Sequence[Layer], groups: Sequence[int], measure: Measure) -> None:
        self._by_level = [
            (layer, layer.quantized(layer.matrices[1:]), layer.quantized(layer.matrices)) for layer in layers
        ]
        self._groups = groups
        self._measure = measure
        self._all_int8: Choice = (_INT8,) * len(layers)
        self._errors: dict[Choice, float] = {(_FLOAT,) * len(layers): 0.0}

    def best(self, bound: float) -> Choice:
        """The choice with the most int8 multiplications that a greedy search finds within ``bound``.

        The search gives up int8 where that buys the most accuracy per multiplication, then takes back what it can.
        """
        choice = self._all_int8
        self._errors_of([choice])
        while self._errors[choice] > bound:
            choice = self._with_less_int8(choice, bound)
        while options := self._within(bound, self._neighbours(choice, upward=True)):
            choice = max(options, key=self._int8_count)
        return choice

    def layers(self, choice: Choice) -> list[Layer]:
        return [by_level[level] for by_level, level in zip(self._by_level, choice)]

    def least_error(self) -> float:
        """The least error among the measured choices that have any int8."""
        return min(error for choice, error in self._errors.items() if any(choice))

    def errors_of_layers_alone(self, choice: Choice) -> list[float]:
        """For each layer, the model's error when that layer is as in ``choice`` and all the others are float."""
        positions = range(len(choice))
        alone = [tuple(choice[other] if other == kept else _FLOAT for other in positions) for kept in positions]
        return self._errors_of(alone)

    def report(self, choice: Choice, layer_errors: Sequence[float], bound: float) -> Report:
        rows = tuple(LayerReport(layer.precision, error) for layer, error in zip(self.layers(choice), layer_errors))
        share = self._int8_count(choice) / self._int8_count(self._all_int8)
        return Report(rows, self._errors[choice], bound, share)

    def _with_less_int8(self, choice: Choice, bound: float) -> Choice:
        def gain_per_multiplication(option: Choice) -> float:
            gain = self._errors[choice] - self._errors[option]
            return gain / (self._int8_count(choice) - self._int8_count(option))

        options = self._neighbours(choice, upward=False)
        enough = [option for option in self._within(bound, options) if any(option)]
        return max(enough, key=self._int8_count) if enough else max(options, key=gain_per_multiplication)

    def _int8_count(self, choice: Choice) -> int:
        return sum(layer.multiplications(list(layer.scales)) for layer in self.layers(choice))

    def _neighbours(self, choice: Choice, upward: bool) -> list[Choice]:
        """The choices that have more int8 than ``choice`` in one group of layers, or less."""
        return [
            tuple(level if group == changed else old for group, old in zip(self._groups, choice))
            for changed, current in zip(self._groups, choice)
            for level in (_LEVELS[current + 1 :] if upward else _LEVELS[:current])
        ]

    def _within(self, bound: float, choices: Sequence[Choice]) -> list[Choice]:
        return [choice for choice, error in zip(choices, self._errors_of(choices)) if error <= bound]

    def _errors_of(self, choices: Sequence[Choice]) -> list[float]:
        new = [choice for choice in dict.fromkeys(choices) if choice not in self._errors]
        self._errors.update(zip(new, self._measure([self.layers(choice) for choice in new])))
        return [self._errors[choice] for choice in choices]
