"""A step as a flat list of equations, which is easier to divide and to rewrite than nested jaxprs are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from rnnl.base.errors import Unimplemented
from rnnl.frontends.jax.steps import internals


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    varies: bool = False  # from step to step
    number: Any = None  # of a literal, as a NumPy scalar

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def type(self) -> Any:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Equation(NamedTuple):
    name: str  # of its primitive
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    params: Mapping[str, Any]
    source: Any  # JAX's own equation
    origin: Any  # the equation of the step's own jaxpr that it is a part of

    def refusal(self, what: str = "", instead: str = "compute it outside the step, or use jax.lax.scan") -> Exception:
        return Unimplemented(f"{internals.place_of(self.origin)}: {what or self.name} cannot be compiled; {instead}")


class Program:
    """The values of one step: where each comes from."""

    def __init__(self) -> None:
        self.arrays: dict[Value, Any] = {}  # what the step closes over
        self.producers: dict[Value, Equation] = {}  # in the order in which they were made

    def constant(self, array: Any) -> Value:
        aval: Any = jax.typeof(array)
        value = Value(aval.shape, aval.dtype)
        if aval.shape or isinstance(array, jax.Array):
            self.arrays[value] = array
        else:
            value.number = np.asarray(array, aval.dtype)[()]
        return value

    def inlined(self, jaxpr: Any, arguments: Sequence[Value], origin: Any = None) -> list[Value]:
        """Add the equations of a jaxpr, and of those that it calls, and give its results."""
        jaxpr, constants = internals.opened(jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(self.constant, constants), *arguments), strict=True))

        def read(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            aval: Any = atom.aval
            return self.constant(atom.val if aval.shape else np.asarray(atom.val, aval.dtype))

        for source in jaxpr.eqns:
            inputs = [read(atom) for atom in source.invars]
            if internals.is_call(source):
                outputs = self.inlined(internals.called(source), inputs, origin or source)
            else:
                outputs = self._added(source, inputs, origin or source)
            values.update(zip(source.outvars, outputs))
        return [read(atom) for atom in jaxpr.outvars]

    def applied(self, function: Callable[..., Any], arguments: Sequence[Value], origin: Any) -> list[Value]:
        """Add the equations of a function in JAX, and give its results."""
        return self.inlined(jax.make_jaxpr(function)(*[value.type for value in arguments]), arguments, origin)

    def add(self, equation: Equation) -> None:
        self.producers.update(dict.fromkeys(equation.outputs, equation))

    def _added(self, source: Any, inputs: list[Value], origin: Any) -> list[Value]:
        equation = Equation(source.primitive.name, inputs, (), source.params, source, origin)
        if source.effects:
            raise equation.refusal(f"{equation.name}, which has a side effect,", "return the value from the step")
        varies = any(value.varies for value in inputs)
        outputs = [Value(variable.aval.shape, variable.aval.dtype, varies) for variable in source.outvars]
        gives_numbers = all(not value.shape and isinstance(value.dtype, np.dtype) for value in outputs)
        if gives_numbers and inputs and all(value.number is not None for value in inputs):
            with jax.ensure_compile_time_eval():
                numbers = internals.bound(source, [value.number for value in inputs])
            return [self.constant(np.asarray(number)) for number in numbers]
        self.add(equation._replace(outputs=outputs))
        return [self.constant(np.zeros(it.shape, it.dtype)) if 0 in it.shape else it for it in outputs]

    def needed(self, results: Iterable[Value], given: Collection[Value] = ()) -> tuple[list[Equation], list[Value]]:
        """The equations that make these results, in order, and the values that they start from, but for literals."""
        equations: dict[int, Equation] = {}
        starts, seen = [], set()
        waiting: list[Value | Equation] = [*reversed(list(results))]
        while waiting:
            item = waiting.pop()
            if isinstance(item, Equation):
                equations.setdefault(id(item), item)
            elif item not in seen and item.number is None:
                seen.add(item)
                if item in given or item not in self.producers:
                    starts.append(item)
                else:
                    waiting += [self.producers[item], *self.producers[item].inputs[::-1]]
        return list(equations.values()), starts

    def computed(self, results: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
        """The results, by JAX."""
        return evaluated(self.needed(results, given)[0], {**self.arrays, **given}, results)

    def known(self, value: Value) -> Any:
        """The value as a NumPy array if it is written out in the step, as a list of indices is. Else None."""
        starts = self.needed([value])[1]
        if value.varies or any(
            start not in self.arrays or isinstance(self.arrays[start], jax.Array) for start in starts
        ):
            return None
        with jax.ensure_compile_time_eval():
            return np.asarray(self.computed([value], {})[0])


def evaluated(equations: Iterable[Equation], given: Mapping[Value, Any], results: Sequence[Value]) -> list[Any]:
    arrays = dict(given)

    def read(value: Value) -> Any:
        return arrays[value] if value.number is None else value.number

    for equation in equations:
        arrays.update(zip(equation.outputs, internals.bound(equation.source, [read(it) for it in equation.inputs])))
    return [read(value) for value in results]


def structure(equations: Iterable[Equation], arguments: Sequence[Value], results: Sequence[Value]) -> Hashable:
    """It is equal for two lists of equations only if they compute the same. No parameter may be a jaxpr."""
    numbers = {value: number for number, value in enumerate(arguments)}

    def named(values: Iterable[Value]) -> Hashable:
        return tuple(
            (numbers.setdefault(it, len(numbers)) if it.number is None else it.number.tobytes(), it.shape, it.dtype)
            for it in values
        )

    lines = [(it.name, named(it.inputs), named(it.outputs), repr(it.params)) for it in equations]
    return named(arguments), tuple(lines), named(results)
