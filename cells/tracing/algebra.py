"""The four things that are done with traced arrays: element-wise operations, reductions, joining and contraction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from rnnl.cells.compiler.unrolling import assembled, concatenated
from rnnl.cells.graph import Builder, Option, Term, total
from rnnl.cells.operations import Integers, Op
from rnnl.cells.patterns import Pattern, dense_strides, single
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.integers import range_check
from rnnl.cells.tracing.rows import Rows, is_made_of_views
from rnnl.cells.tracing.tracer import MAX_WIDTH, Tracer, place_in_step
from rnnl.cells.tracing.weights import Scope, Weights

ALL = slice(None)
_MOST_PRODUCTS = 64  # of one matrix of weights with the lines of a value


def lifted(tracer: Tracer, value: Any) -> Traced:
    """An operand as a traced array: a number becomes a literal, and a plain array a captured tensor."""
    if isinstance(value, Traced):
        value.check_readable()
        if 0 in value.dims:
            tracer.refuse("arithmetic on an array without elements", "leave it out")
        return value
    if isinstance(value, int | float | np.generic) and not isinstance(value, np.complexfloating | np.flexible):
        dtype = "?" if isinstance(value, bool | np.bool_) else "i8" if isinstance(value, int | np.integer) else "f4"
        return Weights.computed(tracer, (), dtype, Op.literal, (), float(value))
    array = value if isinstance(value, np.ndarray) else np.asarray(value)
    has_own_operators = hasattr(array, "recordmask") or isinstance(array, np.matrix)
    if has_own_operators or (array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16"):
        tracer.refuse(f"an operand of type {type(value).__name__} ({array.dtype})", "use plain arrays of real numbers")
    return lifted(tracer, Weights(tracer, tracer.capture(array), array.dtype))


def result_type(operands: Sequence[Traced]) -> np.dtype[Any]:
    """The type that NumPy would give a sum of the operands. The arithmetic itself is f32."""
    arrays = [operand.dtype for operand in operands if not is_literal(operand)]
    if all(operand.dtype.kind in "biu" for operand in operands):
        promoted = np.result_type(*arrays, bool)
        return promoted if promoted.kind in "iu" else np.dtype("i8")
    types = {dtype for dtype in arrays if dtype.kind in "fV"}
    return types.pop() if len(types) == 1 else np.dtype("f4")


def is_literal(value: Traced) -> TypeGuard[Weights]:
    return isinstance(value, Weights) and value.op is Op.literal


def refuse_inexact(operands: Sequence[Traced]) -> None:
    """Refuse integer arithmetic on a number that f32 would round."""
    for it in operands:
        if is_literal(it) and it.dtype.kind == "i" and float(np.float32(it.attr)) != it.attr:
            it.tracer.refuse(f"the integer {it.attr:.0f}, which f32 does not hold exactly,", "use one up to 2**24")


def checked(value: Traced, may_round: bool, dtype: np.dtype[Any] | None = None) -> Traced:
    """The value, with a test at run time that it is in the range of its type, or of ``dtype``, if that is integer."""
    tracer = value.tracer
    dtype = dtype or value.dtype
    if dtype.kind in "iu":
        check = range_check(flat(value), dtype, may_round, tracer.place or place_in_step())
        if check:
            tracer.range_checks.append(check)
    return value


def _magnitudes(value: Traced) -> Traced:
    """Floats whose sums bound every partial sum of the value's elements."""
    return elementwise(value.tracer, Op.absolute, value, dtype="f4")


def checked_type_of_sum(value: Traced, axis: int) -> np.dtype[Any]:
    """The type of a sum along an axis. For integers, it adds the test that every partial sum is exact."""
    if value.dtype.kind not in "biu":
        return value.dtype
    dtype = np.dtype("u8" if value.dtype.kind == "u" else "i8")
    checked(reduced(_magnitudes(value), Op.sum, axis), True, dtype)
    return dtype


def retyped(value: Traced, dtype: Any) -> Traced:
    """A copy in another type, which the caller knows to hold its values."""
    return elementwise(value.tracer, Op.multiply, value, 1, dtype=dtype)


def aligned(tracer: Tracer, operands: Sequence[Traced]) -> tuple[list[Traced], int | None]:
    """The operands, broadcast to one shape, and the batch's axis in that."""
    shapes = " and ".join(str(operand.shape) for operand in operands)
    from_end = {operand.row_axis - operand.ndim for operand in operands if operand.row_axis is not None}
    try:
        dims = np.broadcast_shapes(*[operand.dims for operand in operands])
    except ValueError:
        tracer.reject(f"operands of shapes {shapes} do not broadcast")
    if len(from_end) > 1 or any(dims[axis] > 1 for axis in from_end):
        tracer.refuse(
            f"broadcasting {shapes}, which mixes rows,", "use keepdims, and pass rows' own values as constants"
        )
    return [operand.expanded(dims) for operand in operands], len(dims) + from_end.pop() if from_end else None


def flat(value: Traced) -> Term:
    assert isinstance(value, Rows | Weights)
    return value.flat()


def elementwise(tracer: Tracer, op: Op, *values: Any, attr: Option = None, dtype: Any = None) -> Traced:
    """The result of an element-wise operation. With ``dtype``, the caller answers for the range of integers."""
    operands, row_axis = aligned(tracer, [lifted(tracer, value) for value in values])
    wanted = np.dtype(dtype or result_type(operands))
    if wanted.kind in "iu" and op.traits.integers is Integers.floats:
        wanted = np.dtype("f4")
    if wanted.kind in "iu":
        refuse_inexact(operands)
    result = _elementwise(tracer, op, operands, row_axis, attr, wanted)
    if dtype is None and op.traits.integers in (Integers.may_wrap, Integers.may_round):
        return checked(result, may_round=op.traits.integers is Integers.may_round)
    return result


def _elementwise(
    tracer: Tracer, op: Op, operands: Sequence[Traced], row_axis: int | None, attr: Option, dtype: np.dtype[Any]
) -> Traced:
    dims = operands[0].dims
    if row_axis is None:
        parts = [operand.as_it_is() for operand in operands if isinstance(operand, Weights)]
        return Weights.computed(tracer, dims, dtype, op, parts, attr)
    order = _common_order(operands)
    is_moved = order != sorted(order)
    moved = [operand.permuted(order) for operand in operands] if is_moved else operands
    terms = [tracer.builder.literal(x.attr, math.prod(dims)) if is_literal(x) else flat(x) for x in moved]
    result = Rows.of(tracer, _applied(op, terms, attr), moved[0].dims, order.index(row_axis), dtype)
    return result.put_back(order) if is_moved else result


def _common_order(operands: Sequence[Traced]) -> list[int]:
    """The order of axes in which to compute: that of an operand which would otherwise have to be transposed."""
    if sum(dim > 1 for dim in operands[0].dims) > 1:
        stored = [x for x in operands if isinstance(x, Rows)]
        for operand in sorted(stored, key=lambda x: is_made_of_views(x.storage.term)):
            if order := operand.storage_order():
                return order
    return list(range(operands[0].ndim))


def _applied(op: Op, terms: Sequence[Term], attr: Option) -> Term:
    if op in (Op.add, Op.multiply):
        return terms[0] + terms[1] if op is Op.add else terms[0] * terms[1]
    return terms[0].apply(op, *terms[1:], attr=attr)


def _folded(term: Term, op: Op, pattern: Pattern, width: int) -> Term:
    """The sum or the max at each place. The gradient of a max is divided among the units that attain it."""
    if op is Op.sum:
        return term.folded(op, pattern, width)
    peak = term.folded(Op.max, pattern, width).with_gradient_of(0)
    attains = term.apply(Op.equal, peak.viewed(pattern))
    chosen, count = (part.folded(Op.sum, pattern, width) for part in (attains.where(term, 0), attains))
    return peak.with_gradient_of(chosen / count)


def reduced(value: Traced, op: Op, axis: int) -> Traced:
    """The sum or the max along an axis, which keeps a length of 1."""
    tracer = value.tracer
    dims = (*value.dims[:axis], 1, *value.dims[axis + 1 :])
    if axis == value.row_axis:
        tracer.mixes_rows("a reduction over the batch's axis")
    dtype = checked_type_of_sum(value, axis) if op is Op.sum else value.dtype

    def reduce(term: Term) -> Term:
        return _folded(term, op, single(term.width), 1)

    last = [*(other for other in range(value.ndim) if other != axis), axis]
    if isinstance(value, Weights):
        target = tracer.derive(dims)
        value.permuted(last).written_to(target.with_axes(last), reduce)
        return Weights(tracer, target, dtype)
    assert isinstance(value, Rows) and value.row_axis is not None
    order = value.storage_order() or list(range(value.ndim))
    moved, kept = value.permuted(order), tuple(dims[other] for other in order)
    pattern = Pattern.of(moved.dims, [stride * (other != axis) for other, stride in zip(order, dense_strides(kept))])
    if value.dims[axis] == 1 or math.prod(dims) == 1 or tracer.takes(pattern):
        term = moved.flat() if value.dims[axis] == 1 else _folded(moved.flat(), op, pattern, math.prod(dims))
        return Rows.of(tracer, term, kept, order.index(value.row_axis), dtype).put_back(order)
    storage = [value.storage.term]
    lines = value.units.transpose(last).reshape(-1, value.dims[axis])
    if op is Op.sum and math.prod(dims[axis:]) > 1:  # of heads, say, whose units meet one by one
        term = total([assembled(storage, units) for units in lines.T])
    else:
        term = concatenated([reduce(assembled(storage, units)) for units in lines])
    return Rows.of(tracer, term, dims, value.row_axis, dtype)


def joined(tracer: Tracer, values: Sequence[Any], axis: int) -> Traced:
    filled = [value for value in values if not (isinstance(value, Traced) and 0 in value.dims)]
    parts = [lifted(tracer, value) for value in filled or values]
    axis = range(parts[0].ndim)[axis]
    row_axes = {part.row_axis for part in parts}
    shapes = ", ".join(str(part.shape) for part in parts)
    if len(row_axes) > 1 or axis in row_axes:
        tracer.mixes_rows(f"joining arrays of shapes {shapes} along axis {axis}")
    if len({(*part.dims[:axis], -1, *part.dims[axis + 1 :]) for part in parts}) > 1:
        tracer.reject(f"arrays of shapes {shapes} cannot be joined along axis {axis}")
    lengths = [part.dims[axis] for part in parts]
    (row_axis,) = row_axes
    dims = (*parts[0].dims[:axis], sum(lengths), *parts[0].dims[axis + 1 :])
    dtype = bool if all(part.dtype == bool for part in parts) else result_type(parts)
    if row_axis is None:
        target = tracer.derive(dims)
        for position, part in enumerate(parts):
            assert isinstance(part, Weights)
            part.written_to(target.part(axis, sum(lengths[:position]), lengths[position]))
        return Weights(tracer, target, dtype)
    tracer.check_width(math.prod(dims))
    strides = dense_strides(dims)
    places = [Pattern.of(part.dims, strides, sum(lengths[:n]) * strides[axis]) for n, part in enumerate(parts)]
    if any([tracer.takes(pattern) for pattern in places]):
        term = total([flat(part).folded(Op.sum, pattern, math.prod(dims)) for part, pattern in zip(parts, places)])
        return Rows.of(tracer, term, dims, row_axis, dtype)
    if not tracer.unrolls:  # they lie end to end
        return Rows.of(tracer, concatenated([flat(part) for part in parts]), dims, row_axis, dtype)
    terms, units, first = [], [], 0
    for part in parts:
        assert isinstance(part, Rows)
        terms.append(part.storage.term)
        units.append(part.units + first)
        first += part.storage.term.width
    return Rows.of(tracer, assembled(terms, np.concatenate(units, axis).ravel()), dims, row_axis, dtype)


def arranged(value: Traced, labels: str, wanted: str) -> Traced:
    """The value with the wanted axes: a new one for each label that it lacks, and the sum over each that is left."""
    if len(set(labels)) < len(labels):
        value.tracer.refuse("a diagonal", "use slices")
    for axis, label in enumerate(labels):
        value = value if label in wanted else reduced(value, Op.sum, axis)
    value = value.picked(tuple(ALL if label in wanted else 0 for label in labels))
    labels = "".join(label for label in labels if label in wanted)
    value = value.permuted([labels.index(label) for label in wanted if label in labels])
    return value.picked(tuple(ALL if label in labels else None for label in wanted))


def contracted(a: Traced, a_labels: str, b: Traced, b_labels: str, wanted: str) -> Traced:
    """An einsum of two."""
    result = _contracted(a, a_labels, b, b_labels, wanted)
    if a.dtype == b.dtype == bool:  # whose sum is `or`
        return elementwise(a.tracer, Op.not_equal, result, 0, dtype=bool)
    if result.dtype.kind in "iu":
        checked(_contracted(_magnitudes(a), a_labels, _magnitudes(b), b_labels, wanted), True, result.dtype)
        checked(result, False, result_type([a, b]))
    return result


def _has_too_many_lines(a: Traced, a_labels: str, weights: Traced, labels: str, wanted: str) -> bool:
    """Whether to multiply by weights as by any other value, and not by one product for each line of ``a``.

    That is so for a vector, for very many lines, and for lines whose number may change from call to call, unless
    the terms of the sums would be too many for a row.
    """
    tracer = a.tracer
    lines = math.prod(dim for label, dim in zip(a_labels, a.dims) if label in wanted)
    own = [label for label, dim in zip(labels, weights.dims) if label in wanted and dim > 1]
    if tracer.unrolls or a.row_axis is None or lines == 1:
        return False
    is_vector, is_shared = set(own) <= set(a_labels), set(own).isdisjoint(a_labels)
    if lines * math.prod(weights.dims) > MAX_WIDTH and not is_vector:
        return False
    tracer.spreads_a_matrix |= is_shared and not is_vector and lines > _MOST_PRODUCTS
    return is_vector or (is_shared and (tracer.has_memory or lines > _MOST_PRODUCTS))


def _contracted(a: Traced, a_labels: str, b: Traced, b_labels: str, wanted: str) -> Traced:
    if isinstance(a, Weights) and isinstance(b, Rows):
        return _contracted(b, b_labels, a, a_labels, wanted)
    tracer = a.tracer
    sizes = dict(zip(a_labels, a.dims))
    summed = "".join(label for label in a_labels if label in b_labels and label not in wanted)
    for value, labels in ((a, a_labels), (b, b_labels)):
        if value.row_axis is not None and labels[value.row_axis] not in wanted:
            tracer.mixes_rows(f"a product of shapes {a.shape} and {b.shape}")
    for label, dim in zip(b_labels, b.dims):
        if sizes.setdefault(label, dim) != dim and (label in summed or 1 not in (dim, sizes[label])):
            tracer.reject(f"a product of shapes {a.shape} and {b.shape}, whose lengths differ")
        sizes[label] = max(dim, sizes[label])
    if isinstance(b, Rows) or not summed or _has_too_many_lines(a, a_labels, b, b_labels, wanted):
        # The lanes are to run along the rows of the right factor.
        ends_alike = wanted[-1:] == b_labels[-1:] and not tracer.unrolls and sizes.get(wanted[-1:], 1) > 1
        order = wanted[:-1] + summed + wanted[-1] if ends_alike else wanted + summed
        return arranged(
            elementwise(tracer, Op.multiply, arranged(a, a_labels, order), arranged(b, b_labels, order)),
            order,
            wanted,
        )

    # One label is the rows of a product, one its columns and one its depth. The others are looped over, as heads are.
    if a.row_axis is None:
        rows = [label for label in wanted if label not in b_labels][-1:] or ["<"]
    else:
        rows = [a_labels[a.row_axis]]
        if sizes[rows[0]] > 1:
            tracer.mixes_rows(f"a product of shapes {a.shape} and {b.shape}")
    columns = [label for label in wanted if label not in a_labels][-1:] or [">"]
    loops = "".join(label for label in wanted if label not in (*rows, *columns))
    counts, depths = ([sizes[label] for label in labels] for labels in (loops, summed[:-1]))
    a = arranged(a, a_labels, loops + summed[:-1] + rows[0] + summed[-1])
    b = arranged(b, b_labels, loops + summed + columns[0])
    a, b = (operand.expanded((*counts, *operand.dims[len(counts) :])) for operand in (a, b))
    assert isinstance(b, Weights)
    tracer.most_heads = max(tracer.most_heads, math.prod(counts))
    dims = (*counts, a.dims[-2], b.dims[-1])
    dtype = result_type([a, b])
    tracer.check_width(1 if a.row_axis is None else math.prod(dims))

    def product(at: tuple[int, ...], term: Callable[[Any], Term]) -> Term:
        keys = [(*at, *depth, ALL, ALL) for depth in tracer.indices(depths)]
        return total([term(a.picked(key)) @ b.picked(key).as_matrix() for key in keys])

    result: Traced
    if a.row_axis is None:
        target = tracer.derive(dims)
        result = Weights(tracer, target, dtype)
        for at in tracer.indices(counts):
            scope = Scope(Builder())
            scope.finish(tracer, product(at, scope.term), target[at])
    else:
        result = Rows.of(
            tracer, concatenated([product(at, flat) for at in tracer.indices(counts)]), dims, len(counts), dtype
        )
    labels = loops + rows[0] + columns[0]
    result = result.picked(tuple(ALL if label in wanted else 0 for label in labels))
    return arranged(result, "".join(label for label in labels if label in wanted), wanted)
