"""Values whose batch is folded with another axis, as by ``view(N * heads, K, V)`` before a ``bmm``.

Such a value is traced as (heads, N, K, V), and each operator is mapped over that first axis. The batch keeps its place
among the others, so whatever would mix the folded axis is refused as mixing rows.
"""

from __future__ import annotations

import inspect
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.tracer import BatchSize, Tracer
from rnnl.frontends.torch.scan.aten.pointwise import POINTWISE
from rnnl.frontends.torch.scan.aten.products import PRODUCTS
from rnnl.frontends.torch.scan.aten.shapes import view
from rnnl.frontends.torch.scan.aten.types import Function
from rnnl.frontends.torch.scan.places import FROM_THE_BATCH
from rnnl.frontends.torch.scan.symbols import Batch
from rnnl.frontends.torch.support.internals import tree_leaves, tree_map, tree_map_only

_BROADCASTING = {*POINTWISE, *PRODUCTS, "alias", "detach", "assign", "stop_gradient", "with_gradient_of"}
_FROM_THE_END = ("constant_pad_nd", "native_layer_norm", "embedding", "one_hot", "tril", "triu")
_AXES = ("dim", "dim0", "dim1", "dims")  # the parameters that name some


@dataclass(frozen=True, eq=False)
class Folded:
    """The folded axis is (outer, N, inner). The array's first axis is (outer, inner)."""

    array: Traced
    outer: int


def has_folds(arguments: Any) -> bool:
    return any(isinstance(leaf, Folded | Batch) for leaf in tree_leaves(arguments))


def mapped(tracer: Tracer, name: str, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What an operator gives for arguments that have folded values, or multiples of the batch size."""
    if name in ("view", "_unsafe_view"):
        return _viewed(tracer, *args)
    if name in ("expand", "broadcast"):
        return _expanded(tracer, function, *args)
    if any(isinstance(leaf, Batch | BatchSize) for leaf in tree_leaves((args, keywords))):
        tracer.refuse(*FROM_THE_BATCH)
    outer, *others = {leaf.outer for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Folded)}
    if others:
        tracer.mixes_rows("an operation on values whose batch is folded in different orders")
    if name == "t":
        result = np.swapaxes(args[0].array, 1, -1)
    elif name == "einsum":
        result = function(_with_label(*args), _unwrapped(args[1]))
    elif name in _BROADCASTING:
        args, keywords = _of_one_rank((args, keywords))
        result = function(*args, **keywords)
    elif name in _FROM_THE_END:
        result = function(*_unwrapped(args), **keywords)
    else:
        result = _along_later_axes(tracer, name, function, *_unwrapped((args, keywords)))
    return tree_map_only(Traced, lambda array: Folded(array, outer), result)


def _unwrapped(arguments: Any) -> Any:
    return tree_map_only(Folded, lambda value: value.array, arguments)


def _fold_in(shape: Sequence[Any]) -> tuple[int, int] | None:
    """The axis of a shape that is a multiple of the batch size, and the factor."""
    return next(((axis, size.factor) for axis, size in enumerate(shape) if isinstance(size, Batch)), None)


def _viewed(tracer: Tracer, x: Any, shape: Sequence[Any]) -> Any:
    if isinstance(x, Folded):
        x, outer = x.array, x.outer
        x = view(x, [outer, x.dims[0] // outer, *x.shape[1:]])
        batch = x.row_axis
        x = x.permuted([*range(2, batch), 0, batch, 1, *range(batch + 1, x.ndim)])
    if (fold := _fold_in(shape)) is None:
        return view(x, shape)
    axis, factor = fold
    before, after = shape[:axis], shape[axis + 1 :]
    if x.row_axis is None or any(isinstance(size, Batch | BatchSize) for size in (*before, *after)):
        tracer.refuse(*FROM_THE_BATCH)
    outer = math.gcd(factor, math.prod(x.dims[: x.row_axis]) // math.prod(before))  # the view refuses any remainder
    x = view(x, [*before, outer, tracer.batch, factor // outer, *after])
    x = x.permuted([axis, axis + 2, *range(axis), axis + 1, *range(axis + 3, x.ndim)])
    return Folded(view(x, [factor, *x.shape[2:]]), outer)


def _expanded(tracer: Tracer, function: Function, x: Any, shape: Sequence[Any], *rest: Any) -> Folded:
    axis, factor = _fold_in(shape) or tracer.refuse(*FROM_THE_BATCH)
    array = function(_with_rank(x, len(shape)), [factor, *shape[:axis], tracer.batch, *shape[axis + 1 :]], *rest)
    return Folded(array, x.outer if isinstance(x, Folded) else 1)


def _with_rank(value: Any, rank: int) -> Any:
    """The array of a folded value, with the new axes that broadcasting to this rank would add. Any other as it is."""
    if not isinstance(value, Folded):
        return value
    return value.array[(slice(None), *[None] * (rank + 1 - value.array.ndim))]


def _of_one_rank(arguments: Any) -> Any:
    leaves = tree_leaves(arguments)
    ranks = [leaf.ndim for leaf in leaves if isinstance(leaf, Traced)]
    ranks += [leaf.array.ndim - 1 for leaf in leaves if isinstance(leaf, Folded)]
    return tree_map(lambda leaf: _with_rank(leaf, max(ranks)), arguments)


def _with_label(equation: str, operands: Sequence[Any]) -> str:
    """An einsum's equation, with a new first label for each folded operand and for the result."""
    label = min(set(string.ascii_letters) - set(equation))
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    inputs = [label * isinstance(operand, Folded) + own for own, operand in zip(given.split(","), operands)]
    return f"{','.join(inputs)}->{label}{wanted}"


def _along_later_axes(tracer: Tracer, name: str, function: Function, args: Any, keywords: Any) -> Any:
    bound = inspect.signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    named = [parameter for parameter in _AXES if parameter in bound.arguments]
    if not named or name == "index_select":
        tracer.refuse("this operation, on a batch that is folded with another axis,", "give the batch its own axis")
    for parameter in named:
        axes = tree_map_only(int, lambda axis: axis + (axis >= 0), bound.arguments[parameter])
        bound.arguments[parameter] = [0, *axes] if name == "permute" else axes
    return function(*bound.args, **bound.kwargs)
