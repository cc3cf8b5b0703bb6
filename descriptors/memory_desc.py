"""MemoryDesc: the dims, type and layout of one tensor."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Protocol

from rnnl.base.errors import InvalidArguments, integer, mismatch
from rnnl.descriptors import pickling
from rnnl.descriptors.enums import DataType, FormatKind, FormatTag
from rnnl.descriptors.scales import Scales

MAX_BYTES = 2**63 - 1
MAX_RANK = 12


class _RuntimeDim(int):
    def __repr__(self) -> str:
        return "RUNTIME_DIM"

    def __reduce__(self) -> str:
        return "RUNTIME_DIM"


RUNTIME_DIM: int = _RuntimeDim(-(2**63))
"""Stands for a T or an N that is known only at each call."""

_LOGICAL_ORDER = {"nt": "tn", "ntc": "tnc", "ldgoi": "ldigo", "ldoi": "ldio"}


class Packing(Hashable, Protocol):
    """A layout that an engine chose for its own use."""

    engine: ClassVar[str]

    @property
    def scales(self) -> Scales | None: ...

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int: ...


class Parent(NamedTuple):
    """A tensor that a window lies in, and the index of the window's first element there."""

    layout: MemoryDesc
    offsets: tuple[int, ...]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MemoryDesc:
    """Describes a tensor. ``dims`` are in logical order whatever the layout, and ``strides`` count elements.

    ``MemoryDesc()`` is the zero descriptor, which stands for an absent tensor.
    """

    dims: tuple[int, ...]
    data_type: DataType | None
    format_kind: FormatKind
    strides: tuple[int, ...] | None
    _tag: FormatTag | None
    _packing: Packing | None
    _parents: tuple[Parent, ...]  # of a window, from the outermost in
    _layout: Hashable  # all that a kernel sees
    _identity: Hashable
    _size: int | None

    def __init__(
        self,
        dims: Iterable[int] = (),
        data_type: DataType | str | None = None,
        format_tag: FormatTag | str = "any",
        *,
        strides: Iterable[int] | None = None,
    ) -> None:
        shape = _integers("dims", dims)
        tag = FormatTag(format_tag)
        kind = DataType(data_type) if shape or data_type is not None else None  # type: ignore[arg-type]
        if strides is not None:
            self._set(shape, kind, FormatKind.blocked, _checked_strides(shape, tag, strides))
        elif tag != "any":
            self._set(shape, kind, FormatKind.blocked, _dense_strides(shape, tag), tag)
        elif shape:
            self._set(shape, kind, FormatKind.any)
        else:
            self._set((), None, FormatKind.undef)

    def _set(
        self,
        dims: tuple[int, ...],
        data_type: DataType | None,
        format_kind: FormatKind,
        strides: tuple[int, ...] | None = None,
        tag: FormatTag | None = None,
        packing: Packing | None = None,
        parents: tuple[Parent, ...] = (),
    ) -> None:
        significant = strides and tuple(stride for dim, stride in zip(dims, strides) if dim != 1)
        layout = (dims, data_type, significant, packing)
        offset = sum(map(operator.mul, parents[0].offsets, strides or ())) if parents else 0
        vars(self).update(
            dims=dims,
            data_type=data_type,
            format_kind=format_kind,
            strides=strides,
            _tag=tag,
            _packing=packing,
            _parents=parents,
            _layout=layout,
            _identity=(*layout, offset),
            _size=_size(dims, data_type, strides, packing) if data_type else 0,
        )

    @property
    def size(self) -> int:
        """The bytes from the first element to the end of the last; 0 for format ``any``."""
        if self._size is None:
            raise InvalidArguments(f"{self} has no size: use pd.arg_desc(name, steps=T, batch=N) for the concrete one")
        return self._size

    def submemory_desc(self, dims: Iterable[int], offsets: Iterable[int]) -> MemoryDesc:
        """A window of this plain tensor: ``dims`` elements along the axes, from the index ``offsets`` on.

        It has this tensor's strides. ``Memory(window, engine, parent)`` is a view of the parent's bytes.
        """
        if not self.strides or RUNTIME_DIM in self.dims:
            raise mismatch("submemory_desc", "a parent with a format tag or strides, and no RUNTIME_DIM", self)
        shape, start = _integers("dims", dims), _integers("offsets", offsets)
        for name, values in (("dims", shape), ("offsets", start)):
            if len(values) != len(self.dims) or RUNTIME_DIM in values:
                raise mismatch(name, f"a number for each of the parent's dims {self.dims}", values)
        if any(first + count > room for first, count, room in zip(start, shape, self.dims)):
            raise mismatch("dims and offsets", f"a window within the parent's dims {self.dims}", f"{shape} at {start}")
        outer = [Parent(layout, tuple(map(operator.add, earlier, start))) for layout, earlier in self._parents]
        window = MemoryDesc()
        parents = (*outer, Parent(detached(self), start))
        window._set(shape, self.data_type, self.format_kind, self.strides, parents=parents)
        return window

    def __bool__(self) -> bool:
        return bool(self.dims)

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, MemoryDesc) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __getstate__(self) -> pickling.State:
        if self._parents:
            return pickling.window_state(self._parents[0].layout.__getstate__(), _cuts(self))
        return pickling.memory_desc_state(self, self._tag, self._packing)

    def __setstate__(self, state: pickling.State) -> None:
        arguments, packing, cuts = pickling.memory_desc_arguments(state)
        MemoryDesc.__init__(self, **arguments)
        if packing:
            self._set(self.dims, self.data_type, FormatKind.rnn_packed, packing=packing)
        if cuts:
            window = MemoryDesc(**arguments)
            for dims, offsets in cuts:
                window = window.submemory_desc(dims, offsets)
            vars(self).update(vars(window))

    def __repr__(self) -> str:
        if self._parents:
            calls = [f".submemory_desc({dims}, {offsets})" for dims, offsets in _cuts(self)]
            return repr(self._parents[0].layout) + "".join(calls)
        if not self:
            return "MemoryDesc()"
        if self.strides and not self._tag:
            layout = f"strides={self.strides}"
        else:
            layout = repr(self._packing or layout_name(self))
        if pitch_of(self) > max(self.dims[-1], 1):
            layout += f", within {pitch_of(self)} channels"
        return f"MemoryDesc({self.dims}, {self.data_type!r}, {layout})"


def dense(dims: tuple[int, ...], data_type: DataType) -> MemoryDesc:
    """The row-major layout of any rank."""
    return MemoryDesc(dims, data_type, strides=[math.prod(dims[axis + 1 :]) for axis in range(len(dims))])


def type_of(desc: MemoryDesc) -> DataType:
    assert desc.data_type, "the zero descriptor has no type"
    return desc.data_type


def byte_strides(desc: MemoryDesc) -> tuple[int, ...]:
    """The strides in bytes, with 0 for the axes along which there is nowhere to go."""
    assert desc.strides, "only a plain descriptor has strides"
    itemsize = type_of(desc).itemsize if desc.size else 0
    return tuple([stride * itemsize if dim > 1 else 0 for dim, stride in zip(desc.dims, desc.strides)])


def layout_name(desc: MemoryDesc) -> str:
    return str(desc._tag or ("strided" if desc.strides else desc.format_kind))


def same_layout(first: MemoryDesc, second: MemoryDesc) -> bool:
    """Whether two descriptors are equal but for where a window begins, which the address of a Memory includes."""
    return first._layout == second._layout


def parents_of(desc: MemoryDesc) -> tuple[Parent, ...]:
    """The tensors that a window lies in, from the outermost in; none for any other descriptor."""
    return desc._parents


def detached(desc: MemoryDesc) -> MemoryDesc:
    """A window's dims and strides alone, as plans and kernels see it. Any other descriptor stays as it is."""
    return MemoryDesc(desc.dims, desc.data_type, strides=desc.strides) if desc._parents else desc


def packing_of(desc: MemoryDesc) -> Packing | None:
    return desc._packing


def packed(desc: MemoryDesc, packing: Packing) -> MemoryDesc:
    """The same tensor in a packed layout."""
    result = MemoryDesc()
    result._set(desc.dims, desc.data_type, FormatKind.rnn_packed, packing=packing)
    return result


def with_dims(desc: MemoryDesc, dims: Iterable[int]) -> MemoryDesc:
    """The same layout with these dims in place of its runtime ones."""
    result = MemoryDesc(dims, desc.data_type, desc._tag or "any")
    if pitch_of(desc) <= max(desc.dims[-1], 1):
        return result
    return MemoryDesc(result.dims, desc.data_type, strides=spaced(result, pitch_of(desc)).strides)


def spaced(desc: MemoryDesc, pitch: int) -> MemoryDesc:
    """The layout of some channels of a sequence that has ``pitch`` of them. Unlike strides, it allows runtime dims."""
    assert desc._tag in ("tnc", "ntc")
    result = MemoryDesc()
    strides = _dense_strides((*desc.dims[:-1], pitch), desc._tag)
    result._set(desc.dims, desc.data_type, desc.format_kind, strides, desc._tag)
    return result


def strides_for(desc: MemoryDesc, dims: Sequence[Any]) -> tuple[Any, ...]:
    """The strides that a descriptor with runtime dims has for these dims, which may be anything that multiplies."""
    assert desc._tag
    logical = _LOGICAL_ORDER.get(desc._tag, desc._tag)
    strides = [0] * len(dims)
    stride = 1
    for letter in reversed(desc._tag):
        axis = logical.index(letter)
        strides[axis], stride = stride, stride * (pitch_of(desc) if letter == "c" else dims[axis])
    return tuple(strides)


def pitch_of(desc: MemoryDesc) -> int:
    """The length that a tag's last axis has room for."""
    if not desc.strides or desc._tag not in ("tnc", "ntc"):
        return desc.dims[-1]
    return desc.strides[1 if desc._tag == "tnc" else 0]


def _cuts(window: MemoryDesc) -> list[pickling.Cut]:
    """The arguments of the calls of ``submemory_desc`` that lead from the outermost parent to a window."""
    nest = [*window._parents, Parent(window, (0,) * len(window.dims))]
    return [
        (inner.layout.dims, tuple(map(operator.sub, outer.offsets, inner.offsets)))
        for outer, inner in itertools.pairwise(nest)
    ]


def _integers(name: str, values: Any) -> tuple[int, ...]:
    try:
        items = list(values) if len(values) <= MAX_RANK and not isinstance(values, str | bytes | Set) else None
    except (TypeError, OverflowError):
        items = None
    if items is None:
        raise mismatch(name, f"a sequence of at most {MAX_RANK} integers", repr(values))
    return tuple(
        [
            RUNTIME_DIM if isinstance(item, Integral) and item == RUNTIME_DIM else integer(f"{name}[{axis}]", item)
            for axis, item in enumerate(items)
        ]
    )


def _checked_strides(dims: tuple[int, ...], tag: FormatTag, strides: Iterable[int]) -> tuple[int, ...]:
    result = _integers("strides", strides)
    if tag != "any":
        raise mismatch("strides", "either a format tag or strides", f"both {tag!r} and {result}")
    if RUNTIME_DIM in dims or RUNTIME_DIM in result:
        raise mismatch("strides", "a format tag with RUNTIME_DIM", f"strides {result}")
    if len(result) != len(dims) or not dims:
        raise mismatch("strides", f"one for each of the dims {dims}", result)
    return result


def _dense_strides(dims: tuple[int, ...], tag: FormatTag) -> tuple[int, ...]:
    if len(tag) != len(dims):
        raise mismatch("dims", f"{len(tag)} of them for format tag {tag!r}", dims)
    logical = _LOGICAL_ORDER.get(tag, tag)
    strides = [0] * len(dims)
    stride = 1
    for letter in reversed(tag):
        axis = logical.index(letter)
        strides[axis] = stride
        stride = RUNTIME_DIM if RUNTIME_DIM in (stride, dims[axis]) else stride * max(dims[axis], 1)
    return tuple(strides)


def _size(
    dims: tuple[int, ...], data_type: DataType, strides: tuple[int, ...] | None, packing: Packing | None
) -> int | None:
    if RUNTIME_DIM in dims:
        size = None
    elif packing:
        size = packing.size(dims, data_type)
    elif strides and all(dims):
        size = (1 + sum([(dim - 1) * stride for dim, stride in zip(dims, strides)])) * data_type.itemsize
    else:
        size = 0
    largest = max(size or 0, math.prod([dim for dim in dims if dim > 0]) * data_type.itemsize)
    if largest > MAX_BYTES:
        raise mismatch("dims", f"a tensor of at most {MAX_BYTES} bytes", f"{dims}, which overflows with {largest}")
    return size
