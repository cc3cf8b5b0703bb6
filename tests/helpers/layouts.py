"""The layouts that a tensor can be given, and buffers with guard bytes around and between the elements."""

import numpy as np

import rnnl

LAYOUTS = ("any", "plain", "other", "padded", "spaced", "permuted")

_TAGS = {  # plain, and the other one
    "src_layer": ("tnc", "ntc"),
    "dst_layer": ("tnc", "ntc"),
    "attention": ("tnc", "ntc"),
    "seq_lengths": ("x", "x"),
    "mask": ("tn", "nt"),
    "resets": ("tn", "nt"),
    "weights_layer": ("ldigo", "ldgoi"),
    "weights_iter": ("ldigo", "ldgoi"),
    "weights_projection": ("ldio", "ldoi"),
    "weights_peephole": ("ldgo", "ldgo"),
    "bias": ("ldgo", "ldgo"),
}
_GUARD = 512
# A signalling NaN as f32, and NaN in both halves: a stray read poisons the results, and a stray write shows
# even if it was computed from these very bytes.
_PATTERN = 0x7FA5FFA5


def memory_desc(name, dims, data_type, layout):
    """``padded`` leaves a gap after each axis, ``spaced`` between channels too, ``permuted`` reverses the axes."""
    assert layout in LAYOUTS
    plain, other = _TAGS.get(name.removeprefix("diff_"), ("ldnc", "ldnc"))
    if layout in ("any", "plain", "other") or rnnl.RUNTIME_DIM in dims:  # runtime dims take no strides
        return rnnl.MemoryDesc(dims, data_type, {"any": "any", "other": other}.get(layout, plain))
    strides, stride = [0] * len(dims), 2 if layout == "spaced" else 1
    for axis in range(len(dims))[:: 1 if layout == "permuted" else -1]:
        strides[axis] = stride
        stride = stride * max(dims[axis], 1) + (0 if layout == "permuted" else 3)
    return rnnl.MemoryDesc(dims, data_type, strides=strides)


class Guarded:
    """A Memory full of NaN that starts ``offset`` bytes past a cache line, in the middle of a larger buffer."""

    def __init__(self, desc, engine, offset=0):
        room = np.empty(desc.size + 2 * _GUARD + 128, np.uint8)
        start = (offset - room.ctypes.data) % 64
        self._raw = room[start : start + 2 * _GUARD + desc.size + -desc.size % 4]
        self._raw.view(np.uint32)[:] = _PATTERN
        self.bytes = self._raw[_GUARD : _GUARD + desc.size]
        self.memory = rnnl.Memory(desc, engine, self.bytes)
        self._before = None

    def read(self):
        return self.memory.numpy().copy()

    def remember(self):
        self._before = self._raw.copy()

    def is_unchanged(self):
        return np.array_equal(self._raw, self._before)

    def guards_are_intact(self):
        """Whether only the tensor's own elements have changed."""
        changed = (self._raw != self._before).view(np.uint8)
        own = self.memory.numpy()
        if own.size:
            np.ndarray((*own.shape, own.itemsize), np.uint8, changed, _GUARD, (*own.strides, 1))[...] = 0
        return not changed.any()


class _GuardedOnGpu(Guarded):
    """A GPU needs each element aligned, and packed weights at a multiple of 16."""

    def __init__(self, desc, engine, offset):
        from helpers.gpu import Foreign

        self._start = offset - offset % (desc.data_type.itemsize if desc.strides else 16)
        size = 2 * _GUARD + desc.size + -desc.size % 4
        pattern = np.full(size // 4, _PATTERN, np.uint32).view(np.uint8)
        self._room = rnnl.Memory(rnnl.MemoryDesc((self._start + size,), "u8", "x"), engine)
        rnnl.reorder(np.pad(pattern, (self._start, 0)), self._room)
        self.memory = rnnl.Memory(desc, engine, Foreign(self._room, (desc.size,), offset=self._start + _GUARD))

    @property
    def _raw(self):
        return self._room.numpy()[self._start :]


def guarded(desc, engine, offset=0):
    return (_GuardedOnGpu if engine.kind == "gpu" else Guarded)(desc, engine, offset)
