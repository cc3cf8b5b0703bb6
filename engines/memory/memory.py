"""Memory: bytes on an engine, with the descriptor that says how to read them."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from rnnl.base.errors import InvalidArguments, instance, mismatch
from rnnl.descriptors.memory_desc import (
    RUNTIME_DIM,
    MemoryDesc,
    byte_strides,
    packing_of,
    parents_of,
    type_of,
    with_dims,
)
from rnnl.engines.memory import buffers, loans
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, device_of, same_device
from rnnl.engines.memory.loans import Loan

# All that a check of an argument depends on, but its address: the shape, the strides, the dtype, whether it is
# writable, and for a Memory the kind of engine and the descriptor if that is packed.
Form = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any], bool, tuple[str, MemoryDesc | None] | None]


class Handle:
    """The bytes that a Memory points at. It never changes, so whoever holds it has an address that stays good."""

    __slots__ = ("address", "array", "form", "loan", "public_view", "watch")

    def __init__(self, array: Array, form: Form, loan: Loan | None) -> None:
        self.array = array  # the logical view, or the flat bytes of packed memory
        self.address = buffers.address_of(array)
        self.form = form
        self.loan = loan
        self.watch = loan.watch if loan else None
        self.public_view: Array | None = None  # made on first use


# A new object after each ``set_data_handle`` anywhere. While it stays, a bound call need not look at its handles.
HANDLES_VERSION = [object()]

_PLAIN_ON_HOST = ("cpu", None)  # the end of a Form


class Memory:
    """Zeroed bytes for ``desc``, or those of ``data``, wrapped without a copy.

    ``data`` is an array indexed by the logical dims, with the descriptor's type and strides, or a flat buffer
    of at least ``desc.size`` bytes. For a window it is the parent: a Memory, or such an array or buffer for that.
    """

    __slots__ = ("__weakref__", "_desc", "_engine", "_handle")

    def __init__(self, desc: MemoryDesc, engine: Engine, data: object = None) -> None:
        instance("desc", desc, MemoryDesc)
        instance("engine", engine, Engine)
        if desc.format_kind == "any":
            raise mismatch("desc", "a resolved layout, such as pd.arg_desc(name)", desc)
        if (packing := packing_of(desc)) and packing.engine != engine.kind:
            raise mismatch("engine", f"a {packing.engine} engine for {desc}", engine)
        self._engine = engine
        if data is None:
            self._desc, array = _fitted("data", desc, engine, device_of(engine).allocate("desc", desc.size))
            self._handle = _new_handle(self._desc, engine, array)
        else:
            self._desc, self._handle = _borrowed(desc, engine, data)

    def set_data_handle(self, data: object) -> None:
        """Point at the bytes of ``data``, with the constructor's checks. Calls that are bound to this object follow.

        Views and windows that were made earlier, and calls that are running, keep the old bytes.
        """
        form = self._handle.form
        if (
            type(data) is np.ndarray
            and (data.shape, data.strides, data.dtype, data.flags.writeable, _PLAIN_ON_HOST) == form
            and not self._desc._parents
        ):  # just like the present array, which has passed the checks
            self._handle = Handle(data.view(), form, loans.loan_of(data))
        else:
            self._handle = _borrowed(self._desc, self._engine, data)[1]
        HANDLES_VERSION[0] = object()

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    @property
    def engine(self) -> Engine:
        return self._engine

    def numpy(self) -> Array:
        """The values, indexed by the logical dims: a view on the CPU, and from a GPU a copy, once it is idle."""
        return device_of(self._engine).to_numpy(self._plain())

    def _plain(self) -> Array:
        """The logical view, fit to outlive this object."""
        handle = self._handle
        if handle.watch:
            handle.watch.check("data")
        if self._desc.format_kind == "rnn_packed":
            raise InvalidArguments(f"{self._desc} is packed and has no array view: reorder it into a plain Memory")
        if handle.public_view is None:
            handle.public_view = handle.loan.view(handle.array) if handle.loan else handle.array
        return handle.public_view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(device_of(self._engine).to_numpy(self._plain(), may_copy=copy is not False), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return device_of(self._engine).to_dlpack(self._plain(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._engine).dlpack_kind, self._engine.index

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._desc.strides:
            raise AttributeError("only plain memory has __cuda_array_interface__")
        check_unmoved("data", self)
        return device_of(self._engine).cuda_array_interface(self._handle.array)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Memory cannot be pickled or copied: store memory.numpy(), or reorder it into a new one")

    def __repr__(self) -> str:
        return f"Memory({self._desc}, {self._engine})"


def wrap(name: str, desc: MemoryDesc, engine: Engine, data: object) -> Memory:
    """``Memory(desc, engine, data)`` for one call, with errors that name the argument. It takes no loan.

    For a window, ``data`` may also be an array of the window itself.
    """
    if parents_of(desc):
        array = borrow(name, engine, data)
        data = array if array.shape == desc.dims else _window_in(name, desc, array)
    desc, array = _fitted(name, desc, engine, data)
    return assembled(desc, engine, _new_handle(desc, engine, array))


def assembled(desc: MemoryDesc, engine: Engine, handle: Handle) -> Memory:
    """A Memory of these parts, unchecked."""
    memory = Memory.__new__(Memory)
    memory._desc = desc
    memory._engine = engine
    memory._handle = handle
    return memory


def snapshot(memory: Memory) -> Memory:
    """A Memory of the same bytes, which no ``set_data_handle`` reaches.

    Whatever checks a user's Memory and then runs on its address must do both on a snapshot, and keep it meanwhile:
    another thread may set a new handle, and so free the old bytes.
    """
    return assembled(memory._desc, memory._engine, memory._handle)


def with_loan(memory: Memory, data: object) -> Memory:
    """What ``wrap`` made of ``data``, fit to be kept from one call to the next."""
    handle = memory._handle
    return assembled(memory._desc, memory._engine, Handle(handle.array, handle.form, loan_of(data)))


def loan_of(data: object) -> Loan:
    """What a user of these bytes must keep, and check, from one call to the next."""
    return (data._handle.loan or Loan()) if isinstance(data, Memory) else loans.loan_of(data)


def check_unmoved(name: str, memory: Memory) -> None:
    if watch := memory._handle.watch:
        watch.check(name)


def borrow(name: str, engine: Engine, data: object) -> Array:
    return engine._device.borrow(name, data)


def array_of(memory: Memory) -> Array:
    """The logical view, or the flat bytes of packed memory. On a GPU it only describes them: reading it would crash."""
    return memory._handle.array


def address_of(memory: Memory) -> int:
    return memory._handle.address


def _new_handle(desc: MemoryDesc, engine: Engine, array: Array, loan: Loan | None = None) -> Handle:
    owner = (engine.kind, desc if packing_of(desc) else None)
    return Handle(array, (array.shape, array.strides, array.dtype, array.flags.writeable, owner), loan)


def _borrowed(desc: MemoryDesc, engine: Engine, data: object) -> tuple[MemoryDesc, Handle]:
    """The descriptor without runtime dims, and a handle on the bytes of ``data`` that may be kept."""
    lender = source = snapshot(data) if isinstance(data, Memory) else data
    if isinstance(lender, Memory) and lender.desc.strides and same_device(lender.engine, engine):
        check_unmoved("data", lender)
        source = array_of(lender)  # an export through DLPack would wait for a GPU
    if parents_of(desc):
        source = _window_in("data", desc, borrow("data", engine, source))
    desc, array = _fitted("data", desc, engine, source)
    return desc, _new_handle(desc, engine, array, loan_of(lender))


def _window_in(name: str, window: MemoryDesc, array: Array) -> Array:
    """The view of a window in one of its parents. The shape tells which; a flat buffer holds the outermost."""
    parents = parents_of(window)
    layout, offsets = next((parent for parent in parents if parent.layout.dims == array.shape), parents[0])
    if not _is_logical_view(layout, array):
        array = _from_flat(f"{name} (the window's parent)", layout, array)
    return array[tuple([slice(first, first + count) for first, count in zip(offsets, window.dims)])]


def _fitted(name: str, desc: MemoryDesc, engine: Engine, data: object) -> tuple[MemoryDesc, Array]:
    """The descriptor without runtime dims, and the bytes of ``data`` as it describes them."""
    device = engine._device
    array = device.borrow(name, data)
    if RUNTIME_DIM in desc.dims:
        desc = _concrete(name, desc, array)
    array = array if _is_logical_view(desc, array) else _from_flat(name, desc, array)
    return desc, device.aligned(name, array, desc)


def _concrete(name: str, desc: MemoryDesc, array: Array) -> MemoryDesc:
    if array.ndim != len(desc.dims):
        raise mismatch(name, f"an array of shape {desc.dims}, which gives the runtime dims", f"shape {array.shape}")
    return with_dims(desc, [have if dim == RUNTIME_DIM else dim for dim, have in zip(desc.dims, array.shape)])


def _has_type(desc: MemoryDesc, array: Array) -> bool:
    return array.dtype == buffers.dtype_of(type_of(desc)) or (desc.data_type == "u8" and array.dtype == np.bool_)


def _is_logical_view(desc: MemoryDesc, array: Array) -> bool:
    if array.shape != desc.dims or not desc.strides or array.dtype != buffers.dtype_of(type_of(desc)):
        return False
    itemsize = array.itemsize
    for dim, have, want in zip(desc.dims, array.strides, desc.strides):
        if have != want * itemsize and dim > 1:
            return not array.size
    return True


def _from_flat(name: str, desc: MemoryDesc, array: Array) -> Array:
    """The logical view of a flat buffer; for any other array, the reason why it does not fit."""
    if desc.data_type == "u8" and array.dtype == np.bool_:
        array = array.view(np.uint8)
        if _is_logical_view(desc, array):
            return array
    if array.ndim != 1 or not array.flags.c_contiguous:
        raise _misfit(name, desc, array)
    # Numbers of another type are a mistake, not a buffer, unless the bytes are opaque anyway.
    opaque = not desc.strides or (desc.data_type == "u8" and len(desc.dims) == 1 and array.shape != desc.dims)
    if array.dtype.hasobject or not (array.dtype.char in "bBcS" or opaque or _has_type(desc, array)):
        raise _misfit(name, desc, array)
    if array.itemsize > 1 and not opaque and array.shape != desc.dims and name == "seq_lengths":
        raise _misfit(name, desc, array)  # those of another batch, far more likely than a buffer with room to spare
    if array.nbytes < desc.size:
        raise mismatch(name, f"at least {desc.size} bytes for {desc}", f"{array.nbytes} bytes, of shape {array.shape}")
    flat = array.view(np.uint8)[: desc.size]
    if not desc.strides:
        return flat
    return np.ndarray(desc.dims, buffers.dtype_of(type_of(desc)), flat, strides=byte_strides(desc))


def _misfit(name: str, desc: MemoryDesc, array: Array) -> InvalidArguments:
    if not desc.strides:
        expected = f"a Memory that reorder() has filled, or a flat buffer, for {desc}"
        return mismatch(name, expected, f"an array of shape {array.shape}")
    if not _has_type(desc, array):
        return mismatch(name, f"data type {desc.data_type} ({buffers.dtype_of(type_of(desc))})", array.dtype)
    if array.shape != desc.dims:
        return mismatch(name, f"an array indexed by the logical dims {desc.dims}", f"shape {array.shape}")
    strides = tuple(s // array.itemsize if s % array.itemsize == 0 else s / array.itemsize for s in array.strides)
    return mismatch(name, f"strides {desc.strides}, in elements, for {desc}", f"strides {strides}")
