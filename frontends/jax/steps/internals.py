"""All that ``scan`` knows of JAX's insides, which may change with any release."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

from rnnl.cells.tracing.tracer import is_in_library

_FRONT_ENDS = __file__.rsplit(os.sep, 3)[0] + os.sep
_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint")


def bound(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr's equation for these operands."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*functions, *operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def is_call(equation: Any) -> bool:
    """Whether it means no more than the jaxpr that it calls."""
    return equation.primitive.name in _CALLS


def called(equation: Any) -> Any:
    """The jaxpr of a call, or of a function that has its own derivative."""
    return next(equation.params[name] for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in equation.params)


def inner_jaxprs(equation: Any) -> list[Any]:
    """The bodies of a call or a loop, or the branches of a ``cond``."""
    params = (it for param in equation.params.values() for it in (param if isinstance(param, tuple) else (param,)))
    return [opened(param)[0] for param in params if isinstance(param, ClosedJaxpr | Jaxpr)]


def uses(equation: Any, primitive: Any) -> bool:
    """Whether the equation is of this primitive, or has one inside it at any depth."""
    inner = (it for jaxpr in inner_jaxprs(equation) for it in jaxpr.eqns)
    return equation.primitive is primitive or any(uses(it, primitive) for it in inner)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_parts(equation: Any) -> tuple[Any, int, int, int, bool]:
    """A scan's step, its numbers of constants and carries, its length, and whether it runs in reverse."""
    params = equation.params
    return params["jaxpr"], params["num_consts"], params["num_carry"], params["length"], params["reverse"]


def place_of(equation: Any) -> str:
    """The innermost line that made an equation, outside installed libraries if there is one."""
    traceback = equation.source_info.traceback
    places = [f"{frame.file_name}:{frame.line_num}" for frame in (traceback.frames if traceback else ())]
    return min(places, key=lambda place: is_in_library(place) or place.startswith(_FRONT_ENDS), default="the step")


def with_weak_type(array: Any) -> Any:
    return lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)
