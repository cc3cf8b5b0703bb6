"""The instruction sets, as records that the emitters read."""

import functools
import os
import platform
from dataclasses import dataclass

from rnnl.descriptors.errors import mismatch
from rnnl.engines.cpu import jit
from rnnl.engines.strips import WIDTH

X86 = platform.machine().lower() in ("x86_64", "amd64")
LEVELS = ("generic", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")
MAX_TILE_ROWS = 6
MAX_TILE_STRIPS = 4


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # f32 values in a register
    accumulators: int  # the registers that a tile may fill with sums
    features: tuple[str, ...]  # all that the compiler may use

    @property
    def tile_rows(self) -> int:
        return min(MAX_TILE_ROWS, self.accumulators * self.lanes // WIDTH)

    def tile_strips(self, rows: int) -> int:
        """Fewer rows leave room for more strips, which keeps enough independent sums in flight."""
        return min(MAX_TILE_STRIPS, self.accumulators * self.lanes // (WIDTH * rows))


_AVX2 = ("avx", "avx2", "bmi2", "f16c", "fma")

GENERIC = Isa("generic", 4, 8 if X86 else 24, ())
AVX2 = Isa("avx2", 8, 12, _AVX2)
AVX512 = Isa("avx512", 16, 24, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
ALL = (AVX512, AVX2, GENERIC)


def max_level() -> str:
    name = os.environ.get("RNNL_MAX_CPU_ISA", "").strip().lower() or LEVELS[-1]
    if name not in LEVELS:
        raise mismatch("RNNL_MAX_CPU_ISA", "one of " + ", ".join(LEVELS), repr(name))
    return name


def allowed() -> list[Isa]:
    """The sets that this host has and RNNL_MAX_CPU_ISA permits, best first."""
    highest = LEVELS.index(max_level())
    return [isa for isa in _on_host() if LEVELS.index(isa.name) <= highest]


@functools.cache
def _on_host() -> tuple[Isa, ...]:
    features = jit.host_features()
    return tuple(isa for isa in ALL if features.issuperset(isa.features))
