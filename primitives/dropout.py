"""dropout: zero a random share of a tensor's elements, the same ones for the same seed and offset."""

from __future__ import annotations

import time

import numpy as np

from rnnl.base.errors import finite, instance, integer, mismatch
from rnnl.descriptors.memory_desc import same_layout
from rnnl.engines.codegen.dropout import Draw
from rnnl.engines.memory.engine import Stream, same_device
from rnnl.engines.memory.memory import Memory, address_of, array_of, check_unmoved, snapshot, wrap
from rnnl.primitives import back_ends, overlap, verbose


def dropout(
    src: object, dst: Memory, rate: float, *, seed: int, offset: int = 0, stream: Stream | None = None
) -> Memory:
    """Copy ``src`` into ``dst``, zeroing each element with probability ``rate`` and dividing the rest by ``1 - rate``.

    ``src`` is a Memory with the dims and the type (f32, bf16 or f16) of ``dst``, ``dst`` itself, or an array that fits
    its descriptor. Whether an element is kept depends on ``seed``, ``offset`` (both unsigned 64-bit integers), ``rate``
    and its logical index alone, so the same call on a gradient is the backward pass. Returns ``dst``; without a
    stream, it is complete.
    """
    start = time.perf_counter()
    draw = _draw(rate, seed, offset)
    target = snapshot(instance("dst", dst, Memory))
    desc, engine = dst.desc, dst.engine
    queue = Stream(engine) if stream is None else instance("stream", stream, Stream)
    if desc.data_type not in ("f32", "bf16", "f16") or not desc.strides:
        raise mismatch("dst", "plain memory of f32, bf16 or f16", desc)
    source = snapshot(src) if isinstance(src, Memory) else wrap("src", desc, engine, src)
    if (source.desc.dims, source.desc.data_type) != (desc.dims, desc.data_type) or not source.desc.strides:
        raise mismatch("src", f"plain memory with the dims and the type of dst, {desc}", source.desc)
    for name, other in (("src", source.engine), ("stream", queue.engine)):
        if not same_device(other, engine):
            raise mismatch(name, f"the device of dst, {engine}", other)
    check_unmoved("src", source)
    check_unmoved("dst", target)
    overlap.check_writable("dst", array_of(target))
    in_place = address_of(source) == address_of(target) and same_layout(source.desc, desc)
    if not in_place and overlap.share_a_byte(array_of(source), array_of(target)):
        raise mismatch("dst", "src itself, or bytes of its own", "memory that overlaps src")
    if desc.size:
        back_ends.dropout_of(engine).run(queue, source, target, draw)
    if stream is None:
        queue.wait()
    verbose.report_copy(f"{engine.kind}:dropout", desc, start)
    return dst


def _draw(rate: float, seed: int, offset: int) -> Draw:
    rate = finite("rate", rate)
    if not 0 <= rate <= 1:
        raise mismatch("rate", "a probability from 0 to 1", rate)
    seed, offset = integer("seed", seed, 0, 2**64 - 1), integer("offset", offset, 0, 2**64 - 1)
    scale = float(np.float32(1 / (1 - rate))) if rate < 1 else 0.0
    return Draw(_signed(seed), _signed(offset), round(rate * 2**32), scale)


def _signed(word: int) -> int:
    """The signed integer with the same 64 bits."""
    return word - 2**64 if word >= 2**63 else word
