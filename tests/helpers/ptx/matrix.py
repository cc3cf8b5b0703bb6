"""mma.sync of shape m16n8, summed in float64, which is exact for the integer types."""

import numpy as np

from . import machine as m
from .machine import f32, f64, i32, native, u8, u16, u32

BF16, F16, TF32, S8, U8 = range(len(m.MMA_TYPES))
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@native
def _unpack(register, kind, width, tile, line_stride, k_stride):
    """A register holds eight lines of A or B. Four lanes share a line, each with `width` consecutive values of k."""
    for line in range(8):
        for k in range(4 * width):
            i = 4 * width * line + k
            if kind == BF16:
                value = np.uint32(u16(register)[i] << 16).view(np.float32)
            elif kind == F16:
                value = _HALVES[u16(register)[i]]
            elif kind == TF32:
                value = np.uint32(u32(register)[i] & 0xFFFFE000).view(np.float32)
            else:
                value = np.float32(np.int8(u8(register)[i])) if kind == S8 else np.float32(u8(register)[i])
            f64(tile)[line * line_stride + k * k_stride] = value


@native
def mma(state, row, registers):
    """The operands are the types of A and B, the number of B's registers, and the registers of D, C, B and A."""
    a_kind, b_kind, parts = row[m.OPERANDS], row[m.OPERANDS + 1], row[m.OPERANDS + 2]
    d_at, c_at, b_at = m.OPERANDS + 3, m.OPERANDS + 7, m.OPERANDS + 11
    width = 1 if a_kind == TF32 else 2 if a_kind < TF32 else 4
    a, b, sums = state[m.SCRATCH], state[m.SCRATCH] + 4096, f64(state[m.SCRATCH] + 8192)  # [k, 16], [k, 8], [8, 16]
    one = np.int64(1)
    for part in range(parts):
        k = 4 * width * part
        _unpack(registers + row[b_at + part], b_kind, width, b + 64 * k, one, 8 * one)
        for half in range(2):
            _unpack(
                registers + row[b_at + parts + 2 * part + half], a_kind, width, a + 128 * k + 64 * half, one, 16 * one
            )
    for n in range(8):
        for first in range(0, 16, 4):
            s0 = s1 = s2 = s3 = 0.0
            for k in range(4 * width * parts):
                column, factor = f64(a + 128 * k + 8 * first), f64(b)[8 * k + n]
                s0, s1 = s0 + column[0] * factor, s1 + column[1] * factor
                s2, s3 = s2 + column[2] * factor, s3 + column[3] * factor
            at = 16 * n + first
            sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = s0, s1, s2, s3
    for i in range(4):
        d, c = registers + row[d_at + i], registers + row[c_at + i]
        for lane in range(32):
            total = sums[16 * (2 * (lane & 3) + (i & 1)) + (lane >> 2) + 8 * (i >> 1)]
            if a_kind >= S8:
                i32(d)[lane] = i32(c)[lane] + np.int64(total)
            else:
                f32(d)[lane] = f32(c)[lane] + total
