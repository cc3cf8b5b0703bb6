"""Values into and out of a Memory on the host, whatever its layout and type. The host has no use for a queue."""

import numpy as np

from rnnl.descriptors.memory_desc import type_of
from rnnl.engines.contract import strips
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.engines.memory.memory import Memory, array_of


def load(memory: Memory, queue: object = None) -> Array:
    """The values, indexed by the logical dims; a view unless they are packed."""
    array = array_of(memory)
    return strips.unpack(array, memory.desc) if memory.desc.format_kind == "rnn_packed" else array


def store(values: Array, memory: Memory, queue: object = None) -> None:
    target = array_of(memory)
    with np.errstate(all="ignore"):  # too large for a float type is infinity, whatever the caller's np.seterr
        values = _in_range(values, dtype_of(type_of(memory.desc)))
        if memory.desc.strides:
            target[...] = values
        else:
            strips.pack(values.copy() if np.may_share_memory(values, target) else values, memory.desc, target)


def _in_range(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Values that a plain cast to ``dtype`` converts correctly: rounded to even and saturated, NaN as 0."""
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
        return values
    limits = np.iinfo(dtype.name)
    return np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), limits.min, limits.max)
