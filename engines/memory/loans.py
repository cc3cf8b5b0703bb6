"""Borrowed bytes must stay where they are, as kernels hold their addresses.

NumPy and the buffer protocol can be made to refuse a move. PyTorch cannot, so its tensors are watched instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnl.base.errors import InvalidArguments, mismatch

_VIEWS = (np.ndarray, memoryview)
_keepers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the address of their bytes


class StorageWatch:
    """Remembers where a tensor's bytes were, and keeps their storage, which the tensor may give up."""

    __slots__ = ("_address", "_size", "_start", "_storage", "_tensor")

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._address = tensor.data_ptr()
        self._storage = storage = tensor.untyped_storage()
        self._start = storage.data_ptr()
        self._size = storage.nbytes()

    def check(self, name: str) -> None:
        storage = self._storage
        if (
            self._tensor.data_ptr() != self._address
            or storage.data_ptr() != self._start
            or storage.nbytes() < self._size
        ):
            raise InvalidArguments(
                f"{name}: the tensor's storage has moved since it was wrapped or bound, as it does after `.data =`, "
                "set_, resize_ or share_memory_: wrap or bind it again"
            )

    def keeper(self) -> object:
        """An owner of the bytes that outlasts a move, for views, which nothing can check.

        A storage on the host gives it the allocation and borrows that back. As after ``tensor.numpy()``, it cannot be
        resized. One on a GPU must stay in the hands of PyTorch's allocator, which knows its streams.
        """
        storage = self._storage
        torch = sys.modules["torch"]
        if storage.device.type != "cpu":
            return storage
        if not self._size or storage.is_shared() or not hasattr(storage, "_swap_data_ptr_"):
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        keeper: Any = _keepers.get(self._start)
        if keeper is None or keeper.lent_to() is not storage:
            keeper = (ctypes.c_char * self._size).from_address(self._start)
            keeper.allocation = torch.frombuffer(keeper, dtype=torch.uint8).untyped_storage()
            keeper.allocation._swap_data_ptr_(storage)
            keeper.lent_to, _keepers[self._start] = weakref.ref(storage), keeper
        return keeper


@dataclass(slots=True)
class Loan:
    """What keeps borrowed bytes in place, or notices that they have moved."""

    pin: object = None  # while it lives, the owner refuses to move its bytes
    watch: StorageWatch | None = None

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of borrowed bytes that stays safe to use on its own."""
        kept = array, self.pin, self.watch and self.watch.keeper()
        holder = SimpleNamespace(__array_interface__=array.__array_interface__, kept=kept)
        return np.asarray(holder).view(array.dtype, type(array))


def loan_of(data: Any) -> Loan:
    """The loan on the bytes of a borrowed array, from whatever object owns them."""
    while isinstance(data, _VIEWS):
        owner = data.base if isinstance(data, np.ndarray) else data.obj
        if owner is None:
            return Loan(weakref.ref(data))  # which NumPy heeds even in resize(refcheck=False)
        data = owner
    if is_tensor(data):
        return Loan(watch=StorageWatch(data) if data.numel() else None)
    # An array made by np.ndarray(buffer=...) or np.memmap refers to its bytearray or mmap, but does not lock it.
    with contextlib.suppress(BufferError, TypeError, ValueError):
        return Loan(memoryview(data))
    return Loan()


def is_tensor(data: object) -> bool:
    return hasattr(data, "untyped_storage")


def materialized(tensor: Any) -> Any:
    """The tensor, or a copy if its bytes are not its values."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def check_tensor(name: str, tensor: Any) -> None:
    """Refuse a tensor whose bytes are not its values, of which DLPack says nothing."""
    if tensor.is_neg() or tensor.is_conj():
        bit, cure = ("negative", "resolve_neg") if tensor.is_neg() else ("conjugate", "resolve_conj")
        raise mismatch(name, "a tensor that holds its values", f"a view with the {bit} bit set; use .{cure}()")
    if not tensor.numel():
        return
    if tensor._is_zerotensor():
        raise mismatch(name, "a tensor that holds its values", "a ZeroTensor, which has no storage; use .clone()")
    storage = tensor.untyped_storage()
    last = tensor.storage_offset() + sum([(dim - 1) * stride for dim, stride in zip(tensor.shape, tensor.stride())])
    if storage.nbytes() <= last * tensor.element_size() or not storage.data_ptr():
        raise mismatch(name, "a tensor that holds its values", "one whose storage is absent, freed or too small")
