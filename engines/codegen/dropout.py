"""Which elements dropout keeps: the generator, written once for every engine.

Element ``i``, counted in row-major order over the logical dims, takes word ``i % 4`` of ``philox(i // 4, ...)``.
"""

from typing import Any, NamedTuple

from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides

Word = Any  # 64-bit integers, signed or not, with + * & ^ >> among their own kind and with constants

WORDS = 4  # in a block
_LOW = 0xFFFFFFFF


class Draw(NamedTuple):
    """One mask. The seed and the offset are given as signed 64-bit integers, as kernels take them."""

    seed: int
    offset: int
    threshold: int  # an element is zeroed if its word is below this; at most 2**32
    scale: float  # an f32, which multiplies the others in f32


def philox(block: Word, seed: Word, offset: Word) -> tuple[Word, Word, Word, Word]:
    """Philox4x32-10 (Salmon et al., 2011) with the counter (block, offset) and the key seed: four 32-bit words."""
    a, b, c, d = block & _LOW, (block >> 32) & _LOW, offset & _LOW, (offset >> 32) & _LOW
    low_key, high_key = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ low_key) & _LOW, second & _LOW
        c, d = ((first >> 32) ^ d ^ high_key) & _LOW, first & _LOW
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


def merged_axes(dst: MemoryDesc, src: MemoryDesc) -> list[list[int]]:
    """The count and both strides of the logical axes from the last on, joined wherever both tensors allow it."""
    axes: list[list[int]] = []
    for count, *strides in reversed(list(zip(dst.dims, byte_strides(dst), byte_strides(src)))):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= count
        elif count > 1:
            axes.append([count, *strides])
    return axes or [[1, 0, 0]]
