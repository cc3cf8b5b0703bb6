"""Rewrites equations in the primitives that ``table`` has, with the same values and the same first derivatives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from rnnl.base.errors import Unimplemented
from rnnl.frontends.jax.steps import indexing, internals
from rnnl.frontends.jax.steps.equations import Equation, Program, Value, structure
from rnnl.frontends.jax.steps.indexing import MOST_REPEATS, REWRITES, Unsupported
from rnnl.frontends.jax.steps.rules import ADDITIVE, differentiable, linear_backward, of_floats, refusal_of_rule
from rnnl.frontends.jax.steps.table import TABLE

_CUSTOM = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_FIRST_INDEX = {"dynamic_slice": 1, "dynamic_update_slice": 2}
# Their slopes are finite wherever their operands are.
_TAME = (
    *ADDITIVE,
    "mul",
    "dot_general",
    "tanh",
    "logistic",
    "max",
    "min",
    "select_n",
    "split",
    "lt",
    "gt",
    "le",
    "ge",
)


class Expansion:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.missing_gradient: str | None = None  # the message that refuses it, if a user's rule cannot be compiled

    def expanded(self, results: Sequence[Value], given: Collection[Value], keeps_rules: bool = True) -> list[Value]:
        """The same results, made of the given values by new equations."""
        new: dict[Value, Value] = {}
        for equation in self.program.needed(results, given)[0]:
            equation = equation._replace(inputs=[new.get(value, value) for value in equation.inputs])
            made = self._rewritten(equation, keeps_rules)
            new.update((old, value) for old, value in zip(equation.outputs, made) if old not in given)
        return [new.get(value, value) for value in results]

    def takes(self, equation: Equation) -> bool:
        """Whether the equation can be compiled, with its gradient."""
        trial = Expansion(self.program)
        try:
            trial._rewritten(equation, True)
        except Unimplemented:
            return False
        return not trial.missing_gradient

    def _rewritten(self, equation: Equation, keeps_rules: bool) -> list[Value]:
        name, inputs = equation.name, equation.inputs
        for value in (*inputs, *equation.outputs):
            if value.number is None and not is_held(value):
                raise equation.refusal(f"{name} on {value.dtype}", "use float32, or jax.lax.scan")
        if name in _CUSTOM:
            return self._with_rule(equation) if keeps_rules else self._called(equation)
        if name == "gather" and _is_lookup(equation):
            return self._added(equation._replace(name="lookup", params={}))
        if name in TABLE:
            return self._added(equation)
        try:
            results = self.program.applied(self._function(equation), inputs, equation.origin)
        except Unsupported as error:
            raise equation.refusal(str(error)) from None
        return self.expanded(results, set(inputs), keeps_rules)

    def _added(self, equation: Equation) -> list[Value]:
        varies = any(value.varies for value in equation.inputs)
        outputs = [Value(value.shape, value.dtype, varies) for value in equation.outputs]
        self.program.add(equation._replace(outputs=outputs))
        return outputs

    def _function(self, equation: Equation) -> Callable[..., Any]:
        """The equation as a function in JAX that does not use its primitive."""
        name, inputs, params = equation.name, equation.inputs, dict(equation.params)
        if name == "cond":
            return _selecting(params["branches"], inputs[1:])
        if name == "scan":
            return _unrolled(*internals.scan_parts(equation.source))
        if name == "gather":
            params |= {"is_table": not inputs[0].varies and inputs[1].varies}
        elif name not in REWRITES or (name == "scatter" and params["update_jaxpr"]):
            raise Unsupported(name)
        function = indexing.gather if name == "gather" else REWRITES[name]
        indices = range(_FIRST_INDEX.get(name, len(inputs)), len(inputs))
        if "dimension_numbers" in params:  # of a gather or a scatter
            indices, params["counting"] = range(1, 2), self._counting(inputs[1])
        known = {at: array for at in indices if (array := self.program.known(inputs[at])) is not None}
        return lambda *operands: function(*[known.get(at, operand) for at, operand in enumerate(operands)], **params)

    def _counting(self, indices: Value) -> dict[int, int]:
        """The columns of indices that are 0, 1, 2 and so on along an axis, and that axis."""
        join, last = self.program.producers.get(indices), len(indices.shape) - 1
        if not join or join.name != "concatenate" or len(join.inputs) != indices.shape[-1]:
            return {}
        columns = [self.program.known(part) if join.params["dimension"] == last else None for part in join.inputs]
        return {
            position: axis
            for position, column in enumerate(columns)
            for axis in range(last)
            if column is not None and np.array_equal(column, np.indices(column.shape)[axis])
        }

    def _called(self, equation: Equation) -> list[Value]:
        results = self.program.inlined(internals.called(equation.source), equation.inputs, equation.origin)
        return self.expanded(results, set(equation.inputs), False)

    def _with_rule(self, equation: Equation) -> list[Value]:
        """The function's values, with the gradients of its tangents. Those are linear, so that is the rule itself."""
        values = self._called(equation)
        try:
            tangents = self._tangents(equation)
        except Exception as error:  # a rule may raise anything, and JAX would only call it for a gradient
            self.missing_gradient = refusal_of_rule(equation, error)
            return values
        if self._is_softplus(equation, [*values, *tangents]):
            return self._added(equation._replace(name="softplus", inputs=equation.inputs[:1], params={}))
        surrogate = equation._replace(name="surrogate", params={})
        return [
            self._added(surrogate._replace(inputs=[value, tangent], outputs=[value]))[0] if value.is_float else value
            for value, tangent in zip(values, tangents)
        ]

    def _tangents(self, equation: Equation) -> list[Value]:
        """The tangents of the outputs, with each input as its own tangent. An integer stands for itself."""
        inputs = equation.inputs
        moving, floats = differentiable(inputs), differentiable(equation.outputs)

        def tangents(*arguments: Any) -> Any:
            function, primals = of_floats(equation, arguments[: len(inputs)])
            if equation.name == "custom_jvp_call":
                return jax.jvp(function, primals, arguments[len(inputs) :])[1]
            return jax.linear_transpose(*linear_backward(function, primals))(arguments[len(inputs) :])[0]

        stop = equation._replace(name="stop_gradient", params={})
        stopped = [
            self._added(stop._replace(inputs=[value], outputs=[value]))[0] if at in moving else value
            for at, value in enumerate(inputs)
        ]
        arguments = [*stopped, *(inputs[at] for at in moving)]
        results = self.expanded(self.program.applied(tangents, arguments, equation.origin), set(arguments), False)
        starts = self.program.needed(results, set(inputs))[1]
        if any(start not in inputs and internals.is_traced(self.program.arrays[start]) for start in starts):
            raise Unsupported("its rule closes over a traced value")
        return list((dict(enumerate(equation.outputs)) | dict(zip(floats, results))).values())

    def _is_softplus(self, equation: Equation, results: list[Value]) -> bool:
        """Whether it is ``logaddexp(x, 0)``, by its equations: a user's function may have any name."""
        inputs = equation.inputs
        if len(inputs) != 2 or inputs[1].number != 0 or len(results) != 2 or not inputs[0].is_float:
            return False
        model = self.program.producers.get(self.program.applied(jnp.logaddexp, inputs, equation.origin)[0])
        if not model or model.name != equation.name:
            return False
        ours, its = (
            structure(self.program.needed(values, set(inputs))[0], inputs[:1], values)
            for values in (results, [*self._called(model), *self._tangents(model)])
        )
        return ours == its


def is_held(value: Value) -> bool:
    """Whether the kernels' f32 can stand for its type."""
    return str(value.dtype) in ("float32", "bfloat16", "float16", "bool") or jnp.issubdtype(value.dtype, jnp.integer)


def _is_lookup(equation: Equation) -> bool:
    """Whether a gather takes whole rows of a table of weights, and the nearest for an index outside."""
    (table, index), (result,), params = equation.inputs, equation.outputs, equation.params
    plain = lax.GatherDimensionNumbers(tuple(range(len(index.shape) - 1, len(result.shape))), (0,), (0,))
    takes_rows = params["dimension_numbers"] == plain and params["slice_sizes"] == (1, *table.shape[1:])
    return takes_rows and params["mode"] == indexing.Mode.CLIP and index.varies and not table.varies


def _selecting(branches: Sequence[Any], inputs: Sequence[Value]) -> Callable[..., Any]:
    """A ``cond`` that computes every branch. One that is not taken gets ones, so that no NaN reaches a gradient."""

    def function(index: Any, *operands: Any) -> list[Any]:
        results = []
        for number, branch in enumerate(branches):
            program = Program()
            ends = program.inlined(branch, [Value(value.shape, value.dtype) for value in inputs])
            is_tame = all(equation.name in _TAME for equation in program.needed(ends)[0])
            guarded = [
                jnp.where(index == number, operand, np.ones((), value.dtype))
                if value.is_float and (value.varies or not is_tame)
                else operand
                for operand, value in zip(operands, inputs)
            ]
            results.append(jaxpr_as_fun(branch)(*guarded))
        return [lax.select_n(index, *choices) for choices in zip(*results)]

    return function


def _unrolled(step: Any, constants: int, carries: int, length: int, reverse: bool) -> Callable[..., Any]:
    if not 0 < length <= MOST_REPEATS:
        raise Unsupported(f"an inner loop of {length} steps")

    def function(*operands: Any) -> list[Any]:
        carry, xs, ys = operands[constants : constants + carries], operands[constants + carries :], {}
        for time in range(length)[:: -1 if reverse else 1]:
            results = jaxpr_as_fun(step)(*operands[:constants], *carry, *[x[time] for x in xs])
            carry, ys[time] = results[:carries], results[carries:]
        return [*carry, *(jnp.stack(parts) for parts in zip(*[ys[time] for time in range(length)]))]

    return function
