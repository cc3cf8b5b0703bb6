"""How one layout is reordered into another: by a kernel of the CPU's or a GPU's, or else by NumPy on the host."""

from __future__ import annotations

import functools
import math

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of
from rnnl.engines.contract.plan import Entry, Run
from rnnl.engines.contract.precision import RANGES
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, Stream, device_of, queue_on, same_device
from rnnl.engines.memory.memory import Memory, address_of, array_of, check_unmoved, snapshot
from rnnl.primitives import back_ends, overlap
from rnnl.primitives.reorder_scales import Scaling, scaling_of

_REPEATS = 8  # calls after which a reorder is likely part of a loop, and worth compiling
_LARGE = 1 << 24  # elements, for which one call is worth it
_MOST_PLANS = 256


class ReorderPlan:
    """A reorder between two layouts. Making it checks the scales, and compiles nothing."""

    def __init__(self, src: MemoryDesc, dst: MemoryDesc, attr: Attributes, arg: str | None, engine: Engine) -> None:
        self._src = src
        self._dst = dst
        self._threads = engine.threads
        self._scaling = scaling_of(src.data_type, src, dst, attr, arg)
        self._sizes = src.size, dst.size
        self._entry: Entry | None = None
        self._is_compiled = False
        self._calls = _REPEATS if math.prod(dst.dims) >= _LARGE else 0
        self._has_passed = False  # once it has, the elements of dst are known not to overlap
        self._stream = Stream(Engine("cpu", threads=1))  # for calls that name none

    def compile(self) -> None:
        """Compile or load the CPU's kernels, if it has any for these layouts."""
        packing = packing_of(self._dst)
        if not self._is_compiled and (not packing or packing.engine == "cpu"):
            qparams = self._scaling.quantize or self._scaling.dequantize
            self._entry = back_ends.cpu_reorders().entry(self._src, self._dst, qparams, self._threads)
        self._is_compiled = True

    def run(self, src: Memory, dst: Memory, stream: Stream | None) -> None:
        """Check and copy Memory objects of this plan's layouts. Repeated on the host, it compiles."""
        source, target = src._handle, dst._handle  # read once, as another thread may set new ones
        if (entry := self._entry) and self._has_passed and src._engine.kind == dst._engine.kind == "cpu":
            addresses = first, second = source.address, target.address
            are_apart = first + self._sizes[0] <= second or second + self._sizes[1] <= first
            if are_apart and not source.watch and not target.watch and target.array.flags.writeable:
                entry.run(stream or self._stream, 0, 0, addresses)
                return
        src, dst = snapshot(src), snapshot(dst)
        self._calls += 1
        if entry := self._checked(src, dst, compiles=self._calls > _REPEATS):
            entry.run(stream or self._stream, 0, 0, (address_of(src), address_of(dst)))
        else:
            transfer(src, dst, self._scaling, stream)

    def bind(self, src: Memory, dst: Memory, stream: Stream) -> Run:
        """Check snapshots of this plan's layouts, and return a run that keeps them alive."""
        if entry := self._checked(src, dst, compiles=True):
            return entry.bind(stream, 0, 0, (address_of(src), address_of(dst)), (src, dst))
        return functools.partial(transfer, src, dst, self._scaling, stream)

    def _checked(self, src: Memory, dst: Memory, compiles: bool) -> Entry | None:
        """The CPU's entry, if it can take these bytes. Raises if nothing can."""
        check_bytes(src, dst, check_strides=not self._has_passed)
        self._has_passed = True
        if not src.engine.kind == dst.engine.kind == "cpu":
            return None
        if compiles:
            self.compile()
        return self._entry if self._entry and not overlap.share_a_byte(array_of(src), array_of(dst)) else None


_equal_plan = functools.lru_cache(_MOST_PLANS)(ReorderPlan)
_by_identity: dict[tuple[object, ...], tuple[ReorderPlan, object]] = {}  # with the objects, which so keep their ids


def plan_for(src: MemoryDesc, dst: MemoryDesc, attr: Attributes, arg: str | None, engine: Engine) -> ReorderPlan:
    """The plan, from a cache. To compare packed layouts or scales by value takes longer than a small reorder."""
    key = (id(src), id(dst), id(attr), arg, engine.threads)
    found = _by_identity.get(key)
    if not found:
        if len(_by_identity) >= _MOST_PLANS:
            _by_identity.clear()
        found = _by_identity[key] = _equal_plan(src, dst, attr, arg, engine), (src, dst, attr)
    return found[0]


def check_bytes(src: Memory | Array, dst: Memory, check_strides: bool = True) -> None:
    """Refuse bytes that have moved, and a destination that cannot be written."""
    if isinstance(src, Memory):
        check_unmoved("src", src)
    check_unmoved("dst", dst)
    overlap.check_writable("dst", array_of(dst), check_strides)


def transfer(src: Memory | Array, dst: Memory, scaling: Scaling, stream: Stream | None) -> None:
    """Copy checked values: floats within one GPU there, and the rest with NumPy, which the CPU's kernels must match."""
    if not dst.desc:
        return
    with np.errstate(all="ignore"):
        if isinstance(src, Memory):
            back_end = back_ends.transfer_of(src.engine)
            with queue_on(src.engine, stream) as queue:
                if _stays_on_device(src, dst):
                    back_end.copy(src, dst, queue)
                    return
                values = back_end.load(src, queue)
        else:
            values = src
        with queue_on(dst.engine, stream) as queue:
            back_ends.transfer_of(dst.engine).store(scaling.applied(values, dst.desc), dst, queue)


def _stays_on_device(src: Memory, dst: Memory) -> bool:
    """Whether a kernel of the device can spare the values the way to the host and back."""
    return (
        not device_of(src.engine).is_host
        and same_device(src.engine, dst.engine)
        and bool(src.desc.strides or dst.desc.strides)
        and not RANGES.keys() & {src.desc.data_type, dst.desc.data_type}
        and not overlap.share_a_byte(array_of(src), array_of(dst))
    )
