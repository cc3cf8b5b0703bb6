"""Whether strided arrays share bytes, exactly, so that interleaved views of one buffer pass."""

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.engines.memory.buffers import Array

_MAX_WORK = 1_000_000  # the question is NP-hard, and no input may hang


def share_a_byte(first: Array, second: Array) -> bool:
    """Whether two arrays overlap; True if that is too hard to tell."""
    try:
        return np.shares_memory(first, second, _MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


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
