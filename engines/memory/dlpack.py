"""DLPack through NumPy, which refuses bf16 and device memory. So the capsule is edited to say uint16 and host."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnl.engines.memory import loans

CPU, CUDA, MANAGED = 1, 2, 13
ON_GPU = (CUDA, MANAGED)  # the host can read managed memory too, but would not wait for the work that is queued on it

_UINT, _BFLOAT = 1, 4
# Where a capsule of each name holds its DLTensor, and where that holds its device and its type.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DEVICE_OFFSET, _TYPE_OFFSET = 8, 20

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _pair(capsule: object, offset: int, kind: Any) -> Any:
    """Two adjacent fields of a capsule's DLTensor, as a writable ctypes array."""
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("its DLPack capsule is of an unknown kind")
    return (kind * 2).from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + offset)


def _recode(capsule: object, old: int, new: int) -> bool:
    """Whether the capsule's type was 16 bits of code ``old``, in which case its code is now ``new``."""
    kind = _pair(capsule, _TYPE_OFFSET, ctypes.c_uint8)
    if list(kind) != [old, 16]:
        return False
    kind[0] = new
    return True


class _Relay:
    """Exports another object's capsule, with bf16 recoded as uint16."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.recoded = False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(**options)
        self.recoded = _recode(capsule, _BFLOAT, _UINT)
        return capsule


def take(source: Any) -> tuple[NDArray[Any], bool]:
    """An array over the bytes of ``source``, and whether it is bf16 in the guise of uint16."""
    try:
        return _writable(np.from_dlpack(source), source), False
    except (AttributeError, BufferError, RuntimeError):  # NumPy 2.0 looks for the method in the class alone
        relay: Any = _Relay(source)
        return _writable(np.from_dlpack(relay), source), relay.recoded


def _writable(array: NDArray[Any], source: object) -> NDArray[Any]:
    """The array, writable if it is PyTorch's. NumPy makes all read-only before 2.2.5, and those of old capsules."""
    if array.flags.writeable or not loans.is_tensor(source):
        return array
    interface = array.__array_interface__
    interface["data"] = interface["data"][0], False
    return np.asarray(SimpleNamespace(__array_interface__=interface, kept=array))


def take_from_device(source: Any, stream: int) -> tuple[NDArray[Any], bool]:
    """An array that the host must not read, and whether it is bf16. Its library makes ``stream`` wait for it."""
    try:
        capsule = source.__dlpack__(stream=stream, **_newest((1, 0)))
    except TypeError:
        capsule = source.__dlpack__(stream=stream)
    place = _pair(capsule, _DEVICE_OFFSET, ctypes.c_int32)
    recoded = _recode(capsule, _BFLOAT, _UINT)
    true, place[:] = place[:], [CPU, 0]
    try:
        disguised: Any = _Relay(SimpleNamespace(__dlpack__=lambda **_: capsule))
        array = np.from_dlpack(disguised)
    finally:
        place[:] = true
    return _writable(array, source), recoded


def give_from_device(array: NDArray[Any], index: int, max_version: tuple[int, int] | None) -> object:
    capsule = give(array, **_newest(max_version))
    _pair(capsule, _DEVICE_OFFSET, ctypes.c_int32)[:] = [CUDA, index]
    return capsule


def _newest(max_version: tuple[int, int] | None) -> dict[str, Any]:
    """The options that ask for a newer kind of capsule; none on NumPy 2.0, which knows only the old kind."""
    return {} if np.__version__.startswith("2.0.") else {"max_version": max_version}


def give(array: NDArray[Any], **options: Any) -> object:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _recode(capsule, _UINT, _BFLOAT)
    return capsule
