"""Divides a step between the kernels and JAX, which computes what needs no carry of theirs ahead of the loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rnnl.frontends.jax.steps.equations import Equation, Program, Value
from rnnl.frontends.jax.steps.expansion import Expansion, is_held
from rnnl.frontends.jax.steps.rules import refusal_of_hoisting
from rnnl.frontends.jax.steps.table import VIEWS


class Division:
    def __init__(self, program: Program, following: Mapping[Value, Value], ys: Sequence[Value]) -> None:
        """``following`` has the next value of each carry."""
        self.program, self.following = program, following
        equations = program.needed([*following.values(), *ys])[0]

        # Counters and keys that need no float of the carry are no states, as they are known ahead.
        self.looped = {carry for carry in following if carry.is_float and 0 not in carry.shape}
        known = -1
        while known < (known := len(self.looped)):
            for equation in equations:
                if not self.looped.isdisjoint(equation.inputs):
                    self.looped.update(equation.outputs)
            self.looped.update(carry for carry, value in following.items() if value in self.looped)
        self.states = [carry for carry in following if carry in self.looped]
        self.counters = [carry for carry in following if carry not in self.looped]
        self.outputs = [y for y in dict.fromkeys(ys) if y in self.looped]
        self.given = self._given(equations)
        refusals = (refusal_of_hoisting(equation) for equation in equations if not equation.outputs[0].varies)
        self.missing_gradient = next(filter(None, refusals), None)

    def _given(self, equations: Sequence[Equation]) -> set[Value]:
        """The results of equations that the kernels read, and do not compute."""
        expansion = Expansion(self.program)
        read = {*self.outputs, *(self.following[state] for state in self.states)}
        factors: set[Value] = set()
        given: set[Value] = set()
        for equation in reversed(equations):
            if read.isdisjoint(equation.outputs):
                continue
            is_factor = not factors.isdisjoint(equation.outputs)
            if not self.looped.isdisjoint(equation.outputs):
                stays = True
            elif not equation.outputs[0].varies:  # A view of a matrix is only a window on it.
                is_window = is_factor and equation.name in (*VIEWS, "split")
                stays = (is_window or equation.name == "broadcast_in_dim") and is_held(equation.inputs[0])
            else:
                stays = _suits_kernels(equation) and expansion.takes(equation)
            (read if stays else given).update(equation.inputs if stays else equation.outputs)
            if equation.name == "dot_general" or (is_factor and equation.name in (*VIEWS, "split")):
                factors.update(equation.inputs)
        return given

    def ahead(
        self, wanted: Sequence[Value], arrays: Mapping[Value, Any], length: int, reverse: bool
    ) -> tuple[dict[Value, Any], list[Any]]:
        """Values that need no state, for all steps if they vary; and the last counters.

        ``arrays`` has the xs and the first carries.
        """
        program = self.program
        nexts = [self.following[counter] for counter in self.counters]
        equations, starts = program.needed([*wanted, *nexts])
        read = [*wanted, *nexts, *(value for it in equations if it.outputs[0].varies for value in it.inputs)]
        fixed_values = [value for value in dict.fromkeys(read) if not value.varies]
        fixed = dict(zip(fixed_values, program.computed(fixed_values, {})))
        sequences = {start: arrays[start] for start in starts if start.varies and start not in self.following}

        def count(counters: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            return program.computed(nexts, fixed | dict(zip((*self.counters, *sequences), (*counters, *xs)))), counters

        last = [arrays[counter] for counter in self.counters]
        if last:
            last, counted = lax.scan(count, last, list(sequences.values()), length, reverse)
            sequences |= dict(zip(self.counters, counted))

        missing = [value for value in wanted if value.varies and value not in sequences]

        def step(xs: list[Any]) -> list[Any]:
            return program.computed(missing, fixed | dict(zip(sequences, xs)))

        if missing:
            xs = list(sequences.values())
            is_exact = all(map(_maps_exactly, program.needed(missing, fixed)[0]))
            sequences |= dict(zip(missing, jax.vmap(step)(xs) if is_exact else lax.map(step, xs)))
        return fixed | sequences, last


def _suits_kernels(equation: Equation) -> bool:
    """Integers are better left to JAX, which has all their bits."""
    values = (*equation.inputs, *equation.outputs)
    return all(value.is_float or value.dtype == bool or value.number is not None for value in values)


def _maps_exactly(equation: Equation) -> bool:
    """Whether ``vmap`` gives what a loop gives. It does not for every generator of random numbers, or for callbacks."""
    keys = [value for value in equation.inputs if jnp.issubdtype(value.dtype, jax.dtypes.prng_key)]
    is_opaque = equation.name in ("pure_callback", "ffi_call", "rng_bit_generator", "cond", "while", "scan")
    return not is_opaque and all(str(key.dtype) == "key<fry>" for key in keys)
