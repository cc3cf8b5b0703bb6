"""JAX's primitives on traced arrays.

A value is traced as one row: a first axis for the batch, and then its own axes, of which the batch's has length 1.
Its type is bool or f32, and ``_in_type`` makes up for that.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from rnnl.cells.operations import Op
from rnnl.cells.tracing.algebra import ALL, checked, contracted, elementwise, flat, lifted, retyped
from rnnl.cells.tracing.integers import LARGEST
from rnnl.cells.tracing.lookups import positions, rows_at
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import Tracer
from rnnl.frontends.jax.steps.equations import Equation, Value
from rnnl.frontends.jax.steps.pointwise import OF_INTEGERS, POINTWISE, WITH_PARAMETER

Dims = tuple[int, ...]
Rule = Callable[..., Any]  # of the tracer, the equation, the dims of the result, and the operands

VIEWS = ("broadcast_in_dim", "slice", "reshape", "squeeze", "transpose")
REDUCTIONS = {
    **{f"reduce_{name}": getattr(np, name) for name in ("sum", "max", "min")},
    "reduce_or": np.any,
    "reduce_and": np.all,
}
_MAY_ROUND = ("add", "add_any", "sub", "mul", "square", "integer_pow", "reduce_sum", "cumsum", "dot_general")
_MAY_WRAP = ("neg", "abs", "div")


def literal(tracer: Tracer, value: Value) -> Any:
    if not value.is_float and abs(int(value.number)) > LARGEST:
        tracer.refuse(f"the integer {value.number}, which f32 does not hold exactly,", "use one up to 2**24")
    return lifted(tracer, bool(value.number) if value.dtype == bool else float(value.number)).picked((None,))


def as_rows(x: Any) -> Any:
    return x if isinstance(x, Rows) else Rows.of(x.tracer, flat(x), x.dims, 0, x.dtype)


def traced_result(tracer: Tracer, equation: Equation, dims: Dims, operands: Sequence[Any]) -> Any:
    if equation.name in _MAY_ROUND[-3:] and _is_integer(equation.outputs[0]):  # every partial sum must be exact
        checked(TABLE[equation.name](tracer, equation, dims, *map(abs, operands)), True, np.dtype("i8"))
    return _in_type(TABLE[equation.name](tracer, equation, dims, *operands), equation)


def _is_integer(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.integer))


def _in_type(x: Any, equation: Equation) -> Any:
    """A result as its own type would hold it: rounded, or else tested for the range in which f32 is the same."""
    name, (result,) = equation.name, equation.outputs
    if result.dtype == bool:
        return x if x.dtype == bool else x != 0
    x = x if x.dtype == np.float32 else retyped(x, "f4")
    if result.is_float:
        is_exact = result.dtype == np.float32 or name in (*VIEWS, "concatenate", "select_n", "surrogate")
        return x if is_exact else retyped(x.astype(result.dtype), "f4")
    if name == "convert_element_type" and not np.can_cast(equation.inputs[0].dtype, result.dtype):
        return checked(np.trunc(x), False, result.dtype)
    return checked(x, name in _MAY_ROUND, result.dtype) if name in (*_MAY_ROUND, *_MAY_WRAP) else x


def _pointwise(tracer: Tracer, equation: Equation, dims: Dims, *operands: Any) -> Any:
    operands = tuple(x.picked((ALL, *[None] * (len(dims) - 1))) if x.ndim < len(dims) else x for x in operands)
    if equation.name in WITH_PARAMETER:
        function, parameter = WITH_PARAMETER[equation.name]
        return function(*operands, equation.params[parameter])
    is_of_integers = equation.name in OF_INTEGERS and _is_integer(equation.outputs[0])
    return (OF_INTEGERS if is_of_integers else POINTWISE)[equation.name](*operands).expanded(dims)


def _broadcast(tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    kept = equation.params["broadcast_dimensions"]
    x = x.permuted(_after_batch(np.argsort(kept)))
    return x.picked((ALL, *[ALL if axis in kept else None for axis in range(len(dims) - 1)])).expanded(dims)


def _after_batch(axes: Any) -> list[int]:
    return [0, *(int(axis) + 1 for axis in axes)]


def _reshape(tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    if equation.name == "reshape" and equation.params["dimensions"] is not None:
        x = x.permuted(_after_batch(equation.params["dimensions"]))
    return x.reshaped(dims, x.row_axis)


def _slice(tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    params = equation.params
    bounds = zip(params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim)
    return x.picked((ALL, *[slice(*map(int, each)) for each in bounds]))


def _rev(tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    turned = _after_batch(equation.params["dimensions"])[1:]
    return x.picked(tuple(slice(None, None, -1) if axis in turned else ALL for axis in range(x.ndim)))


def _concatenate(tracer: Tracer, equation: Equation, dims: Dims, *parts: Any) -> Any:
    parts = tuple(part for part in parts if 0 not in part.dims)
    has_rows = any(isinstance(part, Rows) for part in parts)
    return np.concatenate([as_rows(part) if has_rows else part for part in parts], equation.params["dimension"] + 1)


def _iota(tracer: Tracer, equation: Equation, dims: Dims) -> Any:
    own = equation.params["dimension"] + 1
    return (
        positions(tracer, dims[own])
        .picked(tuple(ALL if axis == own else None for axis in range(len(dims))))
        .expanded(dims)
    )


def _reduce(function: Any, tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    axes = tuple(_after_batch(equation.params["axes"])[1:])
    return function(x, axes if len(axes) > 1 else axes[0]) if axes else x


def _cumsum(tracer: Tracer, equation: Equation, dims: Dims, x: Any) -> Any:
    axis = equation.params["axis"] + 1
    return np.flip(np.cumsum(np.flip(x, axis), axis), axis) if equation.params["reverse"] else np.cumsum(x, axis)


def product_labels(equation: Equation) -> tuple[str, str, str]:
    """The subscripts of a ``dot_general`` as an einsum."""
    (summed, others_summed), (shared, others_shared) = equation.params["dimension_numbers"]
    left, right = (len(value.shape) for value in equation.inputs)
    met = dict(zip((*others_summed, *others_shared), (*summed, *shared)))
    first = string.ascii_lowercase[:left]
    second = "".join(first[met[axis]] if axis in met else string.ascii_uppercase[axis] for axis in range(right))
    own = [label for label in first + second if (label in first) != (label in second)]
    return first, second, "".join([*(first[axis] for axis in shared), *own])


def _dot_general(tracer: Tracer, equation: Equation, dims: Dims, *operands: Any) -> Any:
    *given, wanted = product_labels(equation)
    factors: list[Any] = []
    for x, labels in zip(operands, given):  # Axes of length 1 are left out, as each would count as one of heads.
        long = [axis for axis, dim in enumerate(x.dims) if dim > 1 or axis == x.row_axis]
        factors += [x.picked(tuple(ALL if axis in long else 0 for axis in range(x.ndim)))]
        factors += ["".join(f"#{labels}"[axis] for axis in long)]
    result = contracted(*factors, "".join(label for label in f"#{wanted}" if label in factors[1] + factors[3]))  # type: ignore[call-arg]
    return result.reshaped(dims, result.row_axis)


def _lookup(tracer: Tracer, equation: Equation, dims: Dims, table: Any, index: Any) -> Any:
    index = elementwise(tracer, Op.clip, as_rows(index), 0.0, table.dims[1] - 1.0)
    return rows_at(table.picked((0, *[ALL] * (table.ndim - 1))), index).reshaped(dims, 0)


TABLE: dict[str, Rule] = {
    **dict.fromkeys((*POINTWISE, *WITH_PARAMETER), _pointwise),
    **{name: partial(_reduce, function) for name, function in REDUCTIONS.items()},
    "argmax": partial(_reduce, np.argmax),
    "argmin": partial(_reduce, np.argmin),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": lambda tracer, equation, dims, x: x.permuted(_after_batch(equation.params["permutation"])),
    "slice": _slice,
    "rev": _rev,
    "concatenate": _concatenate,
    "iota": _iota,
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "lookup": _lookup,
}
