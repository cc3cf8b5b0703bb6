"""The instruction sets, as records that the emitters read."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass, replace

from rnnl.cells.errors import mismatch
from rnnl.engines.cpu import jit
from rnnl.engines.runtime.strips import WIDTH

X86 = platform.machine().lower() in ("x86_64", "amd64")
MAX_TILE_ROWS = 6
MAX_TILE_STRIPS = 4


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # f32 values in a register
    accumulators: int  # the registers that a tile may fill with sums
    features: tuple[str, ...]  # all that the compiler may use
    extends: Isa | None = None  # a set with the same registers, to which this one only adds dot products
    vnni: bool = False
    bf16: bool = False
    amx: bool = False

    @property
    def vectors(self) -> Isa:
        """The set for everything but those dot products."""
        return self.extends or self

    @property
    def tile_rows(self) -> int:
        return min(MAX_TILE_ROWS, self.accumulators * self.lanes // WIDTH)

    def tile_strips(self, rows: int) -> int:
        """Fewer rows leave room for more strips, which keeps enough independent sums in flight."""
        return min(MAX_TILE_STRIPS, self.accumulators * self.lanes // (WIDTH * rows))

    def plus(self, name: str, *features: str, **instructions: bool) -> Isa:
        return replace(self, name=name, features=self.features + features, extends=self.vectors, **instructions)


GENERIC = Isa("generic", 4, 8 if X86 else 24, ())
AVX2 = Isa("avx2", 8, 12, ("avx", "avx2", "bmi2", "f16c", "fma"))
AVX2_VNNI = AVX2.plus("avx2_vnni", "avxvnni", vnni=True)
AVX512 = Isa("avx512", 16, 24, (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
AVX512_VNNI = AVX512.plus("avx512_vnni", "avx512vnni", vnni=True)
AVX512_BF16 = AVX512_VNNI.plus("avx512_bf16", "avx512bf16", bf16=True)
AMX = AVX512_BF16.plus("amx", "amx-tile", "amx-int8", "amx-bf16", amx=True)
ALL = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, GENERIC)


def allowed() -> list[Isa]:
    """The sets that this host has and RNNL_MAX_CPU_ISA permits, best first."""
    names = [isa.name for isa in ALL]
    highest = os.environ.get("RNNL_MAX_CPU_ISA", "").strip().lower() or names[0]
    if highest not in names:
        raise mismatch("RNNL_MAX_CPU_ISA", "one of " + ", ".join(reversed(names)), repr(highest))
    return [isa for isa in on_host() if isa.name in names[names.index(highest) :]]


@functools.cache
def on_host() -> tuple[Isa, ...]:
    features = jit.host_features()
    return tuple(isa for isa in ALL if features.issuperset(isa.features))


def lookahead() -> int:
    """Intel's cores need to be told what a tile reads next; AMD's, the only ones with SSE4a, foresee it."""
    return 0 if "sse4a" in jit.host_features() else 1024


@functools.cache
def amx_is_granted() -> bool:
    """Linux lets a process use AMX only once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    arguments = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
