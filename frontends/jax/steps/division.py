"""Divides a step between the kernels and JAX, which computes what needs no carry of theirs ahead of the loop.

JAX may also take what sums over the batch and does not feed back, such as a loss, after the loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rnnl.frontends.jax.steps.equations import Equation, Program, Value
from rnnl.frontends.jax.steps.expansion import Expansion, is_held
from rnnl.frontends.jax.steps.rules import refusal_of_hoisting
from rnnl.frontends.jax.steps.table import VIEWS


class Division:
    def __init__(self, program: Program, following: Mapping[Value, Value], ys: Sequence[Value], rows: int = 0) -> None:
        """``following`` has the next value of each carry. What ends an axis of ``rows`` waits, if it can."""
        self.program, self.following = program, following
        equations = program.needed([*following.values(), *ys])[0]

        # Counters and keys that need no float of the carry are no states, as they are known ahead.
        self.looped = self._reached(equations, (it for it in following if it.is_float and 0 not in it.shape))
        self.counters = [carry for carry in following if carry not in self.looped]
        self.late = self._late(equations, rows) if rows else set()
        self.looped -= self.late
        self.states = [carry for carry in following if carry in self.looped]
        read = (value for it in equations if it.outputs[0] in self.late for value in it.inputs)
        self.outputs = [value for value in dict.fromkeys((*ys, *read)) if value in self.looped]
        self.given = self._given(equations)
        refusals = (refusal_of_hoisting(equation) for equation in equations if not equation.outputs[0].varies)
        self.missing_gradient = next(filter(None, refusals), None)

    def _reached(self, equations: Sequence[Equation], starts: Iterable[Value]) -> set[Value]:
        """These values, and all that depend on them, in this step or a later one."""
        reached, known = set(starts), -1
        while known < (known := len(reached)):
            for equation in equations:
                if not reached.isdisjoint(equation.inputs):
                    reached.update(equation.outputs)
            reached.update(carry for carry, value in self.following.items() if value in reached)
        return reached

    def _late(self, equations: Sequence[Equation], rows: int) -> set[Value]:
        late: set[Value] = set()
        for equation in equations:
            inputs = [value for value in equation.inputs if value in self.looped and value not in late]
            if any(value.shape.count(rows) > equation.outputs[0].shape.count(rows) for value in inputs):
                reached = self._reached(equations, equation.outputs)
                if reached.isdisjoint(inputs):
                    late |= reached
        return late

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

    def by_jax(
        self, wanted: Sequence[Value], carries: Sequence[Value], arrays: Mapping[Value, Any], length: int, reverse: bool
    ) -> tuple[dict[Value, Any], dict[Value, Any]]:
        """Values outside the loop, for all steps if they vary; and the last values of some carries that are no states.

        ``arrays`` has the first values of those, the xs, and after the loop its outputs.
        """
        program = self.program
        nexts = [self.following[carry] for carry in carries]
        equations, starts = program.needed([*wanted, *nexts], arrays)
        read = [*wanted, *nexts, *(value for it in equations if it.outputs[0].varies for value in it.inputs)]
        fixed_values = [value for value in dict.fromkeys(read) if not value.varies]
        fixed = dict(zip(fixed_values, program.computed(fixed_values, {})))
        sequences = {start: arrays[start] for start in starts if start.varies and start not in carries}

        def count(counters: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            return program.computed(nexts, fixed | dict(zip((*carries, *sequences), (*counters, *xs)))), counters

        last = [arrays[carry] for carry in carries]
        if last:
            last, counted = lax.scan(count, last, list(sequences.values()), length, reverse)
            sequences |= dict(zip(carries, counted))

        missing = [value for value in wanted if value.varies and value not in sequences]

        def step(xs: list[Any]) -> list[Any]:
            return program.computed(missing, fixed | dict(zip(sequences, xs)))

        if missing:
            xs = list(sequences.values())
            is_exact = all(map(_maps_exactly, program.needed(missing, fixed | sequences)[0]))
            sequences |= dict(zip(missing, jax.vmap(step)(xs) if is_exact else lax.map(step, xs)))
        return fixed | sequences, dict(zip(carries, last))


def _suits_kernels(equation: Equation) -> bool:
    """Integers are better left to JAX, which has all their bits."""
    values = (*equation.inputs, *equation.outputs)
    return all(value.is_float or value.dtype == bool or value.number is not None for value in values)


def _maps_exactly(equation: Equation) -> bool:
    """Whether ``vmap`` gives what a loop gives. It does not for every generator of random numbers, or for callbacks."""
    keys = [value for value in equation.inputs if jnp.issubdtype(value.dtype, jax.dtypes.prng_key)]
    is_opaque = equation.name in ("pure_callback", "ffi_call", "rng_bit_generator", "cond", "while", "scan")
    return not is_opaque and all(str(key.dtype) == "key<fry>" for key in keys)
