"""reorder: a copy that converts the layout and the data type."""

from __future__ import annotations

import time

import numpy as np

from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen
from rnnl.descriptors.errors import instance, mismatch
from rnnl.descriptors.tensors import TENSORS
from rnnl.engines import buffers, convert
from rnnl.engines.buffers import Array
from rnnl.engines.engine import Stream
from rnnl.engines.memory import Memory, array_of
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
    source = src if isinstance(src, Memory) else _numbers(src)
    dims = source.desc.dims if isinstance(source, Memory) else source.shape
    if dims != dst.desc.dims:
        raise mismatch("src", f"the logical dims of dst, {dst.desc.dims}", dims)
    overlap.check_writable("dst", array_of(dst))
    if dst.desc:
        values, layout = (convert.load(source), source.desc) if isinstance(source, Memory) else (source, None)
        with np.errstate(all="ignore"):
            convert.store(quantizing.rescaled(values, layout, dst.desc, attributes, arg), dst)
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
