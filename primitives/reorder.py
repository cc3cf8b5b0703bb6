"""reorder: a copy that converts the layout and the data type."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

from rnnl.cells.errors import instance, mismatch
from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import TENSORS
from rnnl.engines.runtime import buffers, convert, device_buffers, driver, forks, loans
from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.device_queue import Queue
from rnnl.engines.runtime.engine import Engine, Stream, queue_of, same_device
from rnnl.engines.runtime.memory import Memory, array_of, borrow, check_unmoved, wrap
from rnnl.engines.runtime.precision import RANGES
from rnnl.primitives import overlap, quantizing, verbose


def reorder(
    src: object, dst: Memory, *, attr: PrimitiveAttr | None = None, arg: str | None = None, stream: Stream | None = None
) -> Memory:
    """Copy ``src``, a Memory or an array indexed by the logical dims, into ``dst``, and return ``dst``.

    Conversions to an integer type round to even and saturate. Between floats and u8 or s8, packed weights apply their
    own scales, and any other tensor those that ``attr`` gives to the tensor named ``arg``.
    """
    start = time.perf_counter()
    instance("dst", dst, Memory)
    if stream is not None:
        instance("stream", stream, Stream)
    if arg is not None and (not isinstance(arg, str) or arg.removeprefix("diff_") not in TENSORS):
        raise mismatch("arg", "one of " + ", ".join(TENSORS), repr(arg))
    attributes = Attributes() if attr is None else frozen(instance("attr", attr, PrimitiveAttr))
    source = src if isinstance(src, Memory) else _numbers(src, dst.engine)
    dims = source.desc.dims if isinstance(source, Memory) else source.shape
    if dims != dst.desc.dims:
        raise mismatch("src", f"the logical dims of dst, {dst.desc.dims}", dims)
    if isinstance(source, Memory):
        check_unmoved("src", source)
    check_unmoved("dst", dst)
    overlap.check_writable("dst", array_of(dst))
    layout = source.desc if isinstance(source, Memory) else None
    rescale = functools.partial(quantizing.rescaled, src=layout, dst=dst.desc, attr=attributes, arg=arg)
    with np.errstate(all="ignore"):
        if dst.desc and (dst.engine.kind == "gpu" or (isinstance(source, Memory) and source.engine.kind == "gpu")):
            _with_gpu(source, dst, rescale, stream)
        elif dst.desc:
            convert.store(rescale(convert.load(source) if isinstance(source, Memory) else source), dst)
    if verbose.level():
        verbose.report(
            "exec", f"{dst.engine.kind}:reorder", str(dst.desc).replace(", ", " "), time.perf_counter() - start
        )
    return dst


def _with_gpu(src: Memory | Array, dst: Memory, rescale: Callable[[Array], Array], stream: Stream | None) -> None:
    """Floats that stay on one device are converted there. The rest goes by way of the host, which knows the scales."""
    transfer = forks.imported("rnnl.engines.cuda.transfer")

    with contextlib.ExitStack() as finish:

        def queue(memory: Memory) -> Queue:
            if stream and same_device(stream.engine, memory.engine):
                return queue_of(stream)
            default = _default_queue(driver.device(memory.engine.index))
            default.device.synchronize()
            finish.callback(default.wait)
            return default

        if not isinstance(src, Memory):
            values = src
        elif src.engine.kind == "cpu":
            values = convert.load(src)
        elif (
            same_device(src.engine, dst.engine)
            and (src.desc.strides or dst.desc.strides)
            and not RANGES.keys() & {src.desc.data_type, dst.desc.data_type}
            and not overlap.share_a_byte(array_of(src), array_of(dst))
        ):
            transfer.copy(src, dst, queue(dst))
            return
        else:
            values = transfer.load(src, queue(src))
        if dst.engine.kind == "gpu":
            transfer.store(rescale(values), dst, queue(dst))
        else:
            convert.store(rescale(values), dst)


@functools.cache
def _default_queue(device: driver.Device) -> Queue:
    return Queue(device, driver.LEGACY_STREAM)


def _on_gpu(src: object, engine: Engine) -> Memory | Array:
    """Another library's array as a Memory; or, if no descriptor fits it, as a copy on the host."""
    array = borrow("src", engine, src)
    types = [kind for kind in DataType if buffers.dtype_of(kind) == array.dtype]
    if types and array.ndim and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
        strides = [stride // array.itemsize for stride in array.strides]
        return wrap("src", MemoryDesc(array.shape, types[0], strides=strides), engine, array)
    device = driver.device(engine.index)
    device.synchronize()
    return _numbers(device_buffers.download(device, array, driver.LEGACY_STREAM), engine)


def _numbers(src: object, engine: Engine) -> Memory | Array:
    if loans.is_tensor(src):
        src = loans.materialized(src)
    if not isinstance(src, np.ndarray) and (index := device_buffers.index_of(src)) is not None:
        if not Engine.count("gpu"):
            raise mismatch("src", "host memory, as there is no GPU engine", "a CUDA array")
        return _on_gpu(src, Engine("gpu", engine.index if index < 0 else index))
    if isinstance(src, list | tuple):
        try:
            src = np.array(src)
        except ValueError:
            raise mismatch("src", "an array", "lists of unequal lengths") from None
    array = buffers.borrow("src", src)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise mismatch("src", "real numbers", array.dtype)
    return array
