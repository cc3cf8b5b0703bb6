"""reorder: a copy that converts the layout and the data type."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import numpy as np

from rnnl.base.errors import instance, mismatch
from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import TENSORS, is_public_name
from rnnl.engines.contract.precision import RANGES
from rnnl.engines.memory import buffers, loans
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, Stream, device_of, engine_holding, queue_on, same_device
from rnnl.engines.memory.memory import Memory, array_of, borrow, check_unmoved, wrap
from rnnl.primitives import back_ends, overlap, verbose
from rnnl.primitives.reorder_scales import rescaled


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
    vague = arg == "weights" and attr is None  # more likely a slip than the one array of a user's cell
    if arg is not None and (vague or not is_public_name(arg)):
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
    rescale = functools.partial(rescaled, src=layout, dst=dst.desc, attr=attributes, arg=arg)
    if dst.desc:
        with np.errstate(all="ignore"):
            _transfer(source, dst, rescale, stream)
    verbose.report_copy(f"{dst.engine.kind}:reorder", dst.desc, start)
    return dst


def _transfer(src: Memory | Array, dst: Memory, rescale: Callable[[Array], Array], stream: Stream | None) -> None:
    """Copy the values: floats within one device there, and the rest by way of the host, which knows the scales."""
    if isinstance(src, Memory):
        transfer = back_ends.transfer_of(src.engine)
        with queue_on(src.engine, stream) as queue:
            if _stays_on_device(src, dst):
                transfer.copy(src, dst, queue)
                return
            values = transfer.load(src, queue)
    else:
        values = src
    with queue_on(dst.engine, stream) as queue:
        back_ends.transfer_of(dst.engine).store(rescale(values), dst, queue)


def _stays_on_device(src: Memory, dst: Memory) -> bool:
    """Whether a kernel of the device can spare the values the way to the host and back."""
    return (
        not device_of(src.engine).is_host
        and same_device(src.engine, dst.engine)
        and bool(src.desc.strides or dst.desc.strides)
        and not RANGES.keys() & {src.desc.data_type, dst.desc.data_type}
        and not overlap.share_a_byte(array_of(src), array_of(dst))
    )


def _on_device(src: object, engine: Engine) -> Memory | Array:
    """Another library's array as a Memory; or, if no descriptor fits it, as a copy on the host."""
    array = borrow("src", engine, src)
    types = [kind for kind in DataType if buffers.dtype_of(kind) == array.dtype]
    if types and array.ndim and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
        strides = [stride // array.itemsize for stride in array.strides]
        return wrap("src", MemoryDesc(array.shape, types[0], strides=strides), engine, array)
    return _numbers(device_of(engine).to_numpy(array), engine)


def _numbers(src: object, engine: Engine) -> Memory | Array:
    """Whatever the user passed as ``src``, as an array of real numbers on the host or a Memory on a GPU."""
    if loans.is_tensor(src):
        src = loans.materialized(src)
    if holder := engine_holding("src", src, engine):
        return _on_device(src, holder)
    if isinstance(src, list | tuple):
        try:
            src = np.array(src)
        except ValueError:
            raise mismatch("src", "an array", "lists of unequal lengths") from None
    array = buffers.borrow("src", src)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise mismatch("src", "real numbers", array.dtype)
    return array
