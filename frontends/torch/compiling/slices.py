"""Slices of time: the parts of one tensor that the steps of a loop read or write, taken together as one view."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnnl.frontends.torch.compiling.examples import hint_of, parts_of
from rnnl.frontends.torch.compiling.reading import Reading, Value, storages_of

_ALL = slice(None)
_PARAMETERS = {
    "select": ("dim", "index"),
    "narrow": ("dim", "start", "length"),
    "unbind": ("dim",),
    "split": ("sizes", "dim"),
    "chunk": ("chunks", "dim"),
}
_FUNCTIONS = {name: getattr(torch, name) for name in _PARAMETERS}
_SLICERS = {operator.getitem, *_FUNCTIONS, *_FUNCTIONS.values()}


class Times(NamedTuple):
    """Where the steps lie along an axis. Without a width, each is one index, and has lost that axis."""

    axis: int
    first: int
    stride: int
    steps: int
    width: int | None


class Slice(NamedTuple):
    """``source[entries]``, where no entry is a tensor or a list."""

    source: Value
    entries: tuple[Any, ...]


class Timeline(NamedTuple):
    """The slices of all the steps: they are ``times`` of ``whole``."""

    whole: Slice
    times: Times
    follows_gradients: bool  # where the slices were taken


def is_whole(part: Slice) -> bool:
    return all(entry == _ALL or entry is ... for entry in part.entries)


def with_sizes(part: Slice, function: Callable[[Value], Any]) -> Any:
    """The index, with the function's result for each bound that is a symbol."""
    return fx.node.map_aggregate(part.entries, lambda leaf: function(leaf) if isinstance(leaf, Value) else leaf)


def is_slice(reading: Reading, node: fx.Node) -> bool:
    """Whether a node only takes one slice of a tensor, or several."""
    value = reading.value(node)
    parts = [Value(value.node, (*value.path, *path)) for path, _ in parts_of(value.example)]
    return node.target in _SLICERS and bool(parts) and _slice_of(reading, parts[0]) is not None


def _slice_of(reading: Reading, value: Value) -> Slice | None:
    """The slice that a value is, or that an assignment writes, in whichever way it was spelled."""
    operation = reading.operation_of.get(value.node)
    if operation is None or not operation.values or not isinstance(operation.values[0].example, Tensor):
        return None
    (source, *args), keywords = operation.arguments(operation.leaves) if operation.node.args else ((None,), {})
    name = operation.name
    if source != operation.values[0] or storages_of(source) & reading.reshaped:
        return None
    if operation.node.target in (operator.getitem, operator.setitem):
        index = args[0] if isinstance(args[0], tuple) else (args[0],)
        return Slice(source, index) if all(map(_is_plain, index)) else None
    if name not in _PARAMETERS or not (operation.node.op == "call_method" or operation.node.target is _FUNCTIONS[name]):
        return None
    given = dict(zip(_PARAMETERS[name], args)) | keywords
    dim = given.pop("dim", 0)
    if type(dim) is not int:
        return None
    dim %= source.example.dim()
    entry = _entry_of(name, given, dim, value)
    return None if entry is None else Slice(source, (*[_ALL] * dim, entry))


def _entry_of(name: str, given: dict[str, Any], dim: int, value: Value) -> int | slice | None:
    if name in ("select", "narrow"):
        if any(type(number) is not int for number in given.values()):
            return None
        return given["index"] if name == "select" else slice(given["start"], given["start"] + given["length"])
    if len(value.path) != 1:
        return None
    if name == "unbind":
        return value.path[0]
    sizes = [piece.shape[dim] for piece in Value(value.node).example[: value.path[0] + 1]]
    return slice(sum(sizes[:-1]), sum(sizes)) if all(type(size) is int for size in sizes) else None


def _is_plain(entry: Any) -> bool:
    return entry is None or entry is ... or type(entry) in (int, slice)


def timeline_of(reading: Reading, values: Sequence[Value]) -> Timeline | None:
    """None unless they are slices of one tensor, whose index moves along one axis by the same amount at each step."""
    known = [each for value in values if (each := _slice_of(reading, value))]
    modes = {reading.modes[value.node].follows_gradients for value in values}
    if len(known) < len(values) or len(modes) > 1 or len({(each.source, len(each.entries)) for each in known}) > 1:
        return None
    source, index = known[0]
    columns = list(zip(*(each.entries for each in known)))
    moving = [place for place, column in enumerate(columns) if any(entry != column[0] for entry in column)]
    if len(moving) != 1:
        return None
    (place,) = moving
    hidden = source.example.dim() - sum(type(entry) in (int, slice) for entry in index)  # by an ellipsis
    before = index[:place]
    axis = sum(hidden if entry is ... else type(entry) is not int for entry in before)
    length = source.example.shape[sum(hidden if entry is ... else entry is not None for entry in before)]
    spans = [_span_of(entry, length) for entry in columns[place]]
    if None in spans:
        return None
    starts, widths = zip(*filter(None, spans))
    stride = starts[1] - starts[0]
    if not stride or len(set(widths)) > 1 or any(b - a != stride for a, b in pairwise(starts)):
        return None
    whole = Slice(source, (*before, _ALL, *index[place + 1 :]))
    return Timeline(whole, Times(axis, starts[0], stride, len(starts), widths[0]), modes.pop())


def _span_of(entry: Any, length: int | torch.SymInt) -> tuple[int, int | None] | None:
    """The start and the width. An axis whose length is a symbol can only be counted from its start."""
    if type(entry) is int:
        return (entry, None) if entry >= 0 else (entry + length, None) if type(length) is int else None
    if type(entry) is not slice or entry.step not in (None, 1):
        return None
    if type(length) is not int or not all(bound is None or type(bound) is int for bound in (entry.start, entry.stop)):
        return None
    start, stop, _ = entry.indices(length)
    return (start, stop - start) if stop > start else None


def shape_of(timeline: Timeline) -> list[int]:
    """That of one step's slice, at the sizes that Dynamo met."""
    source, index = timeline.whole.source, with_sizes(timeline.whole, lambda size: hint_of(size.example))
    shape = list(torch.empty([*map(hint_of, source.example.shape)], device="meta")[index].shape)
    axis, width = timeline.times.axis, timeline.times.width
    shape[axis : axis + 1] = [width] if width else []
    return shape


def read_steps(whole: Tensor, *times: Any) -> Tensor:
    """The slices as one tensor, with the steps first."""
    steps = _rising(whole, Times(*times))
    return steps if Times(*times).stride > 0 else steps.flip(0)


def write_steps(whole: Tensor, values: Tensor, *times: Any) -> None:
    """Assigns each step's value to its slice, which has as many elements."""
    steps = _rising(whole, Times(*times))
    steps.copy_((values if Times(*times).stride > 0 else values.flip(0)).reshape(steps.shape))


def _rising(whole: Tensor, times: Times) -> Tensor:
    axis, first, stride, steps, width = times
    length = abs(stride) * (steps - 1) + (width or 1)
    if length != whole.shape[axis]:  # a needless slice would still cost its gradient a copy
        whole = whole.narrow(axis, min(first, first + stride * (steps - 1)), length)
    if width is None:
        moved = whole.movedim(axis, 0) if axis else whole
        return moved if abs(stride) == 1 else moved[:: abs(stride)]
    if width == abs(stride):
        return whole.unflatten(axis, (steps, width)).movedim(axis, 0)  # type: ignore[no-any-return, no-untyped-call]
    return whole.unfold(axis, width, abs(stride)).movedim(-1, axis + 1).movedim(axis, 0)
