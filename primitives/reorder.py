"""reorder: a copy that converts the layout and the data type."""

from __future__ import annotations

import time

import numpy as np

from rnnl.descriptors.attr import PrimitiveAttr, frozen
from rnnl.descriptors.errors import Unimplemented, instance, mismatch
from rnnl.descriptors.tensors import TENSORS
from rnnl.engines import buffers, convert
from rnnl.engines.buffers import Array
from rnnl.engines.engine import Stream
from rnnl.engines.memory import Memory, array_of
from rnnl.primitives import overlap, verbose


def reorder(
    src: object, dst: Memory, *, attr: PrimitiveAttr | None = None, arg: str | None = None, stream: Stream | None = None
) -> Memory:
    """Copy ``src``, a Memory or an array indexed by the logical dims, into ``dst``, and return ``dst``.

    Conversions to an integer type round to even and saturate.
    """
    start = time.perf_counter()
    instance("dst", dst, Memory)
    if stream is not None:
        instance("stream", stream, Stream)
    if arg is not None and (not isinstance(arg, str) or arg.removeprefix("diff_") not in TENSORS):
        raise mismatch("arg", "one of " + ", ".join(TENSORS), repr(arg))
    if attr is not None and frozen(instance("attr", attr, PrimitiveAttr)).quantizes:
        raise Unimplemented("attr: no reorder quantizes, as no primitive of this release takes int8")
    source = src if isinstance(src, Memory) else _numbers(src)
    dims = source.desc.dims if isinstance(source, Memory) else source.shape
    if dims != dst.desc.dims:
        raise mismatch("src", f"the logical dims of dst, {dst.desc.dims}", dims)
    overlap.check_writable("dst", array_of(dst))
    if dst.desc:
        convert.store(convert.load(source) if isinstance(source, Memory) else source, dst)
    if verbose.level():
        verbose.report(
            "exec", f"{dst.engine.kind}:reorder", str(dst.desc).replace(", ", " "), time.perf_counter() - start
        )
    return dst


def _numbers(src: object) -> Array:
    if isinstance(src, list | tuple):
        try:
            src = np.array(src)
        except ValueError:
            raise mismatch("src", "an array", "lists of unequal lengths") from None
    array = buffers.borrow("src", src)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise mismatch("src", "real numbers", array.dtype)
    return array
