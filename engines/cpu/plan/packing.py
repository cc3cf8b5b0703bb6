"""The copies that pack a plain matrix. Plain weights may change between calls, so every call makes them."""

from collections.abc import Iterator, Sequence

from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.engines.contract import strips
from rnnl.engines.contract.strips import WIDTH, View
from rnnl.engines.cpu.abi.images import Blank, Place
from rnnl.engines.cpu.abi.kernels import Kernels
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.plan.launches import Copy


def copies(
    kernels: Kernels, source: Place, strides: Sequence[int], packed: MemoryDesc, target: Place, zeros: Blank
) -> Iterator[Copy]:
    stored, have = strips.strips_of(packed).weave.stored, type_of(packed)
    if stored == "s8":
        yield from _integers(kernels, source, strides, packed, target)
        return
    for here, there in strips.pieces(packed, strides):
        pairs = here.shape[-1] == 2
        if there is None:
            blank = View(0, here.shape, (0, 0, 0, 0, 0, F32, 0))
            yield _copy(target, here, zeros, blank, kernels.move("f32" if pairs else stored))
        elif pairs and (have, there.strides[-1]) != (stored, stored.itemsize):
            yield _copy(target, here, source, there, kernels.move("pairs", have))._replace(keeps_order=True)
        else:  # a pair that already lies together moves like an f32
            yield _copy(target, here, source, there, kernels.move() if pairs else kernels.move(stored, have))


def _integers(
    kernels: Kernels, source: Place, strides: Sequence[int], desc: MemoryDesc, target: Place
) -> Iterator[Copy]:
    layout = strips.strips_of(desc)
    for section, view in layout.views(desc.dims).items():
        (_, rows, _, columns), (by_plane, by_row, by_column) = section.weights.shape, section.through(strides)
        whole, rest = divmod(columns, WIDTH)
        for block, count, width in ((0, whole, WIDTH), (whole, int(rest > 0), rest)):
            shape, first = (*view.shape[:2], count, view.shape[3], rows, width), section.weights.offset(strides)
            here = View(view.offset + block * view.strides[2], shape, view.strides[:6])
            by_block = WIDTH * by_column
            there = View(first + block * by_block, shape, (*strides[:2], by_block, by_plane, by_row, by_column))
            yield Copy(target, here, source, there, kernels.integer_strip(layout.weave), keeps_order=True)
        scales = strips.by_strip(strips.inverse_scales(desc, section), view)
        yield Copy(
            target, strips.footer(view, 1), scales.tobytes(), View(0, scales.shape, scales.strides), kernels.move()
        )


def _copy(target: Place, here: View, source: Place | Blank, there: View, move: int) -> Copy:
    """The last axis, which runs within a word, is the kernel's business."""
    dst_view, src_view = (View(offset, shape[:-1], strides[:-1]) for offset, shape, strides in (here, there))
    return Copy(target, dst_view, source, src_view, move)
