"""Users' own rules of differentiation. The kernels can follow those that are linear in the gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from rnnl.frontends.jax.steps import internals
from rnnl.frontends.jax.steps.equations import Equation, Program, Value
from rnnl.frontends.jax.steps.indexing import Unsupported
from rnnl.frontends.jax.steps.table import VIEWS

ADDITIVE = (*VIEWS, "rev", "concatenate", "add", "add_any", "sub", "neg", "reduce_sum", "copy", "convert_element_type")


def refusal_of_hoisting(equation: Equation) -> str | None:
    """Why there is no gradient if an equation on weights runs once for all steps. Its rule then gets only their sum."""
    if equation.name.startswith("custom_vjp"):
        try:
            types = [value.type for value in equation.inputs]
            jax.eval_shape(lambda *operands: linear_backward(*of_floats(equation, operands))[1], *types)
        except Exception as error:
            return refusal_of_rule(equation, error)
        return None
    inner = (source for jaxpr in internals.inner_jaxprs(equation.source) for source in jaxpr.eqns)
    return next(filter(None, (refusal_of_hoisting(_alone(source, equation.origin)) for source in inner)), None)


def _alone(source: Any, origin: Any) -> Equation:
    """One of JAX's equations, with values of its own."""
    inputs = [Value(it.aval.shape, it.aval.dtype) for it in source.invars]
    outputs = [Value(it.aval.shape, it.aval.dtype) for it in source.outvars]
    return Equation(source.primitive.name, inputs, outputs, source.params, source, origin)


def refusal_of_rule(equation: Equation, error: Exception) -> str:
    return str(equation.refusal(f"the derivative of {equation.name} ({error})", "use jax.lax.scan"))


def differentiable(values: Sequence[Value]) -> list[int]:
    return [at for at, value in enumerate(values) if value.is_float and value.number is None]


def of_floats(equation: Equation, operands: Sequence[Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The equation as a function from floats to floats, and its arguments among the operands."""
    moving = differentiable(equation.inputs)

    def function(*changed: Any) -> list[Any]:
        given = dict(enumerate(operands)) | dict(zip(moving, changed))
        results = internals.bound(equation.source, list(given.values()))
        return [results[at] for at in differentiable(equation.outputs)]

    return function, tuple(operands[at] for at in moving)


def linear_backward(function: Callable[..., Any], primals: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The function's backward rule and its results. It refuses a rule that is not linear, such as one that clips."""
    seeds, backward = jax.vjp(function, *primals)
    program, jaxpr = Program(), jax.make_jaxpr(backward)(seeds)
    arguments = [Value(seed.shape, seed.dtype, varies=True) for seed in seeds]
    results = program.inlined(jaxpr, arguments)

    def is_linear(value: Value) -> bool:
        return value.varies or ((known := program.known(value)) is not None and not known.any())

    for equation in program.needed(results)[0]:
        name, inputs = equation.name, equation.inputs
        varying = [value.varies for value in inputs]
        if name == "select_n":
            holds = not varying[0] and all(map(is_linear, inputs[1:]))
        elif name in ("mul", "dot_general", "div"):
            holds = varying == [True, False] or (varying == [False, True] and name != "div")
        else:
            holds = name in (*ADDITIVE, "pad", "split") and equation.outputs[0].is_float and all(map(is_linear, inputs))
        if any(varying) and not holds:
            raise Unsupported(f"its {name} is not linear in the gradient")
    if not all(is_linear(value) for value in results if value.is_float):
        raise Unsupported("it gives a gradient that does not depend on the one that it gets")
    return backward, seeds
