"""The copies that pack a plain matrix. Plain weights may change between calls, so every call makes them."""

from collections.abc import Iterator, Sequence

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.engines.contract import strips
from rnnl.engines.contract.strips import WIDTH, View
from rnnl.engines.cpu.abi.fields import Blank, Relocation
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.plan.launches import Copy
from rnnl.engines.cpu.target.jit import Symbol


def copies(
    kernels: KernelSet,
    source: Relocation,
    strides: Sequence[int],
    packed: MemoryDesc,
    target: Relocation,
    zeros: Blank,
    source_type: DataType | None = None,
) -> Iterator[Copy]:
    """The copies that fill every byte of ``target`` that a tile reads, padding included. They do not overlap.

    The source has the type of ``packed``, unless those are floats and ``source_type`` gives another.
    """
    stored = strips.strips_of(packed).weave.stored
    given = source_type or type_of(packed)
    if stored == "s8":
        yield from _integers(kernels, source, strides, packed, target)
        return
    for dst, src in strips.pieces(packed, strides):
        pairs = dst.shape[-1] == 2
        if src is None:
            blank = View(0, dst.shape, (0, 0, 0, 0, 0, F32, 0))
            yield _copy(target, dst, zeros, blank, kernels.move("f32" if pairs else stored))
        elif pairs and (given, src.strides[-1]) != (stored, stored.itemsize):
            yield _copy(target, dst, source, src, kernels.move("pairs", given))._replace(keeps_order=True)
        else:  # a pair that already lies together moves like an f32
            yield _copy(target, dst, source, src, kernels.move() if pairs else kernels.move(stored, given))


def _integers(
    kernels: KernelSet, source: Relocation, strides: Sequence[int], desc: MemoryDesc, target: Relocation
) -> Iterator[Copy]:
    """The copies that pack s8: the whole strips, the last partial one, and the scales in each strip's footer."""
    layout = strips.strips_of(desc)
    for section, view in layout.views(desc.dims).items():
        _, rows, _, columns = section.weights.shape
        by_plane, by_row, by_column = section.through(strides)
        first = section.weights.offset(strides)
        whole, rest = divmod(columns, WIDTH)
        for block, count, width in ((0, whole, WIDTH), (whole, int(rest > 0), rest)):
            shape = (*view.shape[:2], count, view.shape[3], rows, width)
            dst = View(view.offset + block * view.strides[2], shape, view.strides[:6])
            by_block = WIDTH * by_column
            src = View(first + block * by_block, shape, (*strides[:2], by_block, by_plane, by_row, by_column))
            yield Copy(target, dst, source, src, kernels.integer_strip(layout.weave), keeps_order=True)
        scales = strips.by_strip(strips.inverse_scales(desc, section), view)
        yield Copy(
            target, strips.footer(view, 1), scales.tobytes(), View(0, scales.shape, scales.strides), kernels.move()
        )


def _copy(target: Relocation, dst: View, source: Relocation | Blank, src: View, move: Symbol) -> Copy:
    """A copy between two views without their last axis, which runs within a word and is the kernel's business."""
    dst_view, src_view = (View(offset, shape[:-1], strides[:-1]) for offset, shape, strides in (dst, src))
    return Copy(target, dst_view, source, src_view, move)
