"""Whether strided arrays share bytes, exactly, so that interleaved views of one buffer pass."""

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, byte_strides, type_of
from rnnl.engines.memory.buffers import Array

_MAX_WORK = 1_000_000  # the question is NP-hard, and no input may hang


def share_a_byte(first: Array, second: Array) -> bool:
    """Whether two arrays overlap; True if that is too hard to tell."""
    try:
        return np.shares_memory(first, second, _MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def in_place_distances(initial: MemoryDesc, final: MemoryDesc) -> range:
    """How many bytes after the initial state a final one may begin, to be written in place.

    Kernels read a whole row of the initial state before they write that row of the final one. So each final row must
    lie within the same initial row, and within no other.
    """
    if initial == final:
        return range(1)
    if RUNTIME_DIM in initial.dims or not initial.strides or not final.strides:
        return range(0)
    strides = byte_strides(initial)
    spare = initial.dims[-1] - final.dims[-1]
    rows_agree = (initial.data_type, initial.dims[:-1]) == (final.data_type, final.dims[:-1]) and all(
        dim == 1 or one == other for dim, one, other in zip(final.dims, strides, byte_strides(final))
    )
    if spare <= 0 or not rows_agree or not initial.size:
        return range(0)
    outline = np.lib.stride_tricks.as_strided(np.empty(1, f"V{type_of(initial).itemsize}"), initial.dims, strides)
    return range(0) if _overlaps_itself(outline) else range(0, spare * strides[-1] + 1, strides[-1])


def check_writable(name: str, array: Array, check_strides: bool = True) -> None:
    if not array.flags.writeable:
        raise mismatch(name, "a writable output", f"a read-only buffer{_blame_on_numpy(array)}")
    if check_strides and _overlaps_itself(array):
        raise mismatch(name, "an output whose elements do not overlap", f"byte strides {array.strides}")


def _blame_on_numpy(array: Array) -> str:
    """Advice for the error, if an array is read-only only because an old NumPy imported it through DLPack."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_blamed = type(owner).__name__ == "PyCapsule" and np.lib.NumpyVersion(np.__version__) < "2.2.5"
    return "; to write through DLPack needs NumPy 2.2.5 or later" if is_blamed else ""


def _overlaps_itself(array: Array) -> bool:
    if array.flags.c_contiguous:
        return False
    # Two indices that collide first differ along some axis, and still collide when shifted to 0 up to that axis.
    tails = (array[(0,) * axis] for axis in range(array.ndim))
    return any(share_a_byte(tail[:1], tail[1:]) for tail in tails)
