"""TensorArray and its gradient accumulators, with the rules of TensorFlow's graph mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from rnnl.base.errors import InvalidArguments, integer, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.tf.support.arrays import DType, as_dtype, tensor
from rnnl.frontends.tf.support.stored import Field, StoredByName

_MAX_SIZE = 2**31 - 1

Shape = tuple[int | None, ...] | None


class TensorArray(StoredByName):
    """A list of arrays, each written once. It keeps copies, and an operation that fails changes nothing."""

    # As class attributes, they also serve arrays pickled without them.
    _closed = False
    _handle: TensorArray | None = None

    _stored: ClassVar = {
        "_dtype": Field("dtype"),
        "_size": Field("size"),
        "_grows": Field("dynamic_size"),
        "_clears": Field("clear_after_read"),
        "_element_shape": Field("element_shape"),
        "_identical": Field("identical_element_shapes"),
        "_values": Field("values"),
        "_shapes": Field("shapes"),
        "_read": Field("read"),
        "_accumulates": Field("accumulates"),
        "_accumulators": Field("accumulators"),
        "_closed": Field("closed"),
        "_handle": Field("handle"),
    }

    def __init__(
        self,
        dtype: Any,
        size: int | None = 0,
        dynamic_size: bool | None = False,
        clear_after_read: bool | None = True,
        tensor_array_name: str | None = None,
        handle: TensorArray | None = None,
        flow: Any = None,
        infer_shape: bool | None = False,
        element_shape: Iterable[int | None] | int | None = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
        *,
        identical_element_shapes: bool = False,
    ) -> None:
        """With the ``handle`` and ``flow`` of another array, this one has the same slots and options."""
        clears = clear_after_read is None or bool(clear_after_read)
        if handle is not None:
            own = {"size": size, "dynamic_size": dynamic_size, "clear_after_read": not clears}
            own |= {"tensor_array_name": bool(tensor_array_name), "element_shape": element_shape is not None}
            self._share(handle, as_dtype("dtype", dtype), flow, [option for option, given in own.items() if given])
            return
        if flow is not None:
            raise mismatch("handle", "that of the flow's array, as a flow holds no values", None)
        if size is None:
            raise mismatch("size", "an integer, as there is no handle", None)
        self._dtype = as_dtype("dtype", dtype)
        self._size = integer("size", size, 0, _MAX_SIZE)
        self._grows = bool(dynamic_size)
        self._clears = clears
        self._element_shape = _checked_shape(element_shape)
        self._identical = bool(infer_shape or identical_element_shapes)
        self._values: dict[int, Array] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}  # kept after a read has cleared the value
        self._read: set[int] = set()
        self._accumulates = False
        self._accumulators: dict[str, TensorArray] = {}

    def _share(self, handle: TensorArray, dtype: DType, flow: Any, options: Sequence[str]) -> None:
        _check_handle(handle)
        if options:
            raise InvalidArguments(f"{options[0]}: it cannot be given with a handle, whose array has its own")
        if flow is None:
            raise mismatch("flow", "that of the handle's array", None)
        if dtype != handle.dtype:
            raise mismatch("dtype", f"{handle.dtype}, that of the handle", dtype)
        handle._handle = handle.handle
        self.__dict__ = handle.__dict__

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self.__dict__ = self.handle.__dict__

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def dynamic_size(self) -> bool:
        return self._grows

    @property
    def element_shape(self) -> Shape:
        return self._element_shape

    @property
    def handle(self) -> TensorArray:
        return self._handle or self

    @property
    def flow(self) -> np.float32:
        """A scalar whose value means nothing: the order of the calls does what it does in a graph."""
        return np.float32(0)

    def size(self, name: str | None = None) -> int:
        return self._size

    def identity(self) -> Self:
        return self

    def close(self, name: str | None = None) -> None:
        """Free the values. Nothing can be read or written afterwards."""
        self._closed = True
        self._values.clear()

    def write(self, index: int, value: Any, name: str | None = None) -> Self:
        return self._store([integer("index", index, 0, _MAX_SIZE - 1)], [tensor("value", value, self._dtype)])

    def read(self, index: int, name: str | None = None) -> Array:
        return self._load([integer("index", index, 0, _MAX_SIZE - 1)], lambda values: values[0].copy())

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> Self:
        positions = _counts("indices", indices)
        rows = self._rows(value)
        if len(rows) != len(positions):
            raise mismatch("value", f"a row for each of the {len(positions)} indices", f"shape {rows.shape}")
        return self._store(positions, rows)

    def gather(self, indices: Any, name: str | None = None) -> Array:
        return self._load(_counts("indices", indices), self._stacked)

    def unstack(self, value: Any, name: str | None = None) -> Self:
        rows = self._rows(value)
        return self._store(range(len(rows)), rows)

    def stack(self, name: str | None = None) -> Array:
        return self._load(range(self._size), self._stacked)

    def split(self, value: Any, lengths: Any, name: str | None = None) -> Self:
        """Write consecutive runs of the rows of ``value`` to all the slots."""
        counts = _counts("lengths", lengths)
        rows = self._rows(value)
        if sum(counts) != len(rows):
            raise mismatch("lengths", f"a sum of {len(rows)}, the rows of value", sum(counts))
        if len(counts) < self._size:
            raise mismatch("lengths", f"one for each of the {self._size} slots", len(counts))
        return self._store(range(len(counts)), np.split(rows, np.cumsum(counts[:-1], dtype=int)))

    def concat(self, name: str | None = None) -> Array:
        """All the elements, joined along their first axis."""
        return self._load(range(self._size), self._joined)

    def grad(self, source: str, flow: Any = None, name: str | None = None) -> TensorArray:
        """The accumulator for ``source``, whose writes add up. From now on this array does not grow."""
        if not isinstance(source, str):
            raise TypeError(f"source: expected a string, got {type(source).__name__}")
        self._check_open()
        if self._accumulates:
            raise InvalidArguments("handle: a gradient accumulator has no accumulator of its own")
        self._grows = False
        if source not in self._accumulators:
            made = TensorArray(self._dtype, self._size, element_shape=self._element_shape)
            made._accumulates = True
            made._identical = self._identical
            made._shapes = self._shapes.copy()
            self._accumulators.setdefault(source, made)
        return self._accumulators[source]

    def __repr__(self) -> str:
        return f"<TensorArray of {self._size} {self._dtype} elements of shape {self._element_shape}>"

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidArguments("handle: this TensorArray has been closed")

    def _rows(self, value: Any) -> Array:
        array = tensor("value", value, self._dtype)
        if not array.ndim:
            raise mismatch("value", "at least one axis", "a scalar")
        return array

    def _store(self, indices: Sequence[int], values: Iterable[Array]) -> Self:
        self._check_open()
        pending: dict[int, Array] = {}
        element_shape = self._element_shape
        for index, value in zip(indices, values):
            if index >= self._size and not self._grows:
                raise mismatch("index", f"less than {self._size}, the size of an array that does not grow", index)
            if index in self._read:
                raise InvalidArguments(f"index: cannot write slot {index}, as it has been read")
            earlier = pending.get(index, self._values.get(index))
            if earlier is not None and not self._accumulates:
                raise InvalidArguments(f"index: cannot write slot {index}, as it has been written")
            for shape in (element_shape, self._shapes.get(index) if earlier is None else earlier.shape):
                if not _fits(value.shape, shape):
                    raise mismatch("value", f"shape {shape} in slot {index}", value.shape)
            element_shape = value.shape if self._identical else element_shape
            pending[index] = np.array(value) if earlier is None else np.asarray(earlier + value)
        self._values |= pending
        self._shapes |= {index: value.shape for index, value in pending.items()}
        self._element_shape = element_shape
        self._size = max(self._size, max(pending, default=-1) + 1)
        return self

    def _load(self, indices: Sequence[int], combine: Callable[[list[Array]], Array]) -> Array:
        self._check_open()
        values = []
        seen = {}
        for index in indices:
            if index >= self._size and not (self._accumulates and self._known_shape() is not None):
                raise mismatch("index", f"less than the size, {self._size}", index)
            if self._clears and (index in self._read or index in seen):
                raise InvalidArguments(f"index: cannot read slot {index} twice, as it is cleared after a read")
            values.append(self._values[index] if index in self._values else self._zeros(index))
            seen[index] = values[-1].shape
        result = combine(values)
        self._read.update(seen)
        self._shapes |= seen
        self._size = max(self._size, max(seen, default=-1) + 1)
        if self._clears:
            for index in seen:
                self._values.pop(index, None)
        return result

    def _known_shape(self) -> Any:
        return None if self._element_shape is None or None in self._element_shape else self._element_shape

    def _zeros(self, index: int) -> Array:
        shape = self._shapes.get(index, self._known_shape())
        if shape is None:
            raise InvalidArguments(f"index: slot {index} is unwritten, and element_shape is not fully known")
        return np.zeros(shape, self._dtype)

    def _stacked(self, values: list[Array]) -> Array:
        shapes = {value.shape for value in values} or {self._known_shape()}
        if None in shapes:
            raise InvalidArguments("cannot stack no elements, as element_shape is not fully known")
        if len(shapes) > 1:
            raise InvalidArguments(f"cannot stack elements of the shapes {sorted(shapes)}")
        return np.stack(values) if values else np.zeros((0, *shapes.pop()), self._dtype)

    def _joined(self, values: list[Array]) -> Array:
        shapes: set[Any] = {value.shape for value in values} or {self._element_shape}
        tails = {shape[1:] if shape else (None,) for shape in shapes}
        tail = tails.pop()
        if tails or None in tail:
            raise InvalidArguments(f"cannot concatenate elements of the shapes {list(shapes)} along their first axis")
        return np.concatenate(values) if values else np.zeros((0, *tail), self._dtype)


def tensor_array_grad(
    handle: TensorArray, flow_in: Any, source: str, name: str | None = None
) -> tuple[TensorArray, Any]:
    """``tf.raw_ops.TensorArrayGradV3``: the accumulator of this array and source, and the flow."""
    _check_handle(handle)
    flow = np.float32(tensor("flow_in", flow_in, shape=())[()])
    return handle.grad(source), flow


def _check_handle(handle: Any) -> None:
    if not isinstance(handle, TensorArray):
        raise TypeError(f"handle: expected a TensorArray, got {type(handle).__name__}")


def _counts(name: str, value: Any) -> list[int]:
    array = tensor(name, value)
    if array.ndim != 1:
        raise mismatch(name, "a vector", f"shape {array.shape}")
    return [integer(name, item, 0, _MAX_SIZE - 1) for item in array.tolist()]


def _checked_shape(shape: Any) -> Shape:
    if shape is None or getattr(shape, "rank", 0) is None:  # tf.TensorShape(None)
        return None
    shape = [shape] if isinstance(shape, int | np.integer) else shape
    if not isinstance(shape, Iterable):
        raise TypeError(f"element_shape: expected a sequence of sizes or None, got {shape!r}")
    dims = [-1 if dim is None else integer("element_shape", dim, -1) for dim in shape]
    return tuple([None if dim < 0 else dim for dim in dims])


def _fits(shape: tuple[int, ...], pattern: Shape) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (None, have) for have, want in zip(shape, pattern))
