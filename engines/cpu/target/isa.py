"""The instruction sets. A record says all that sets one apart, and names the module that emits its instructions."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
import sysconfig
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rnnl.base.errors import mismatch
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.target import jit
from rnnl.engines.system import arm_features

# Windows names the processor, even to an x86 Python that it emulates on Arm.
_MACHINE = (sysconfig.get_platform() if sys.platform == "win32" else platform.machine()).lower()
X86, ARM = _MACHINE.endswith(("x86_64", "amd64")), _MACHINE.endswith(("aarch64", "arm64"))
MAX_TILE_ROWS = 6
MAX_TILE_STRIPS = 4
LOOKAHEAD = 1024  # bytes
AMX_REQUEST = 158, 0x1023, 18  # Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

Operand = Literal["f32", "bf16", "s16", "u8", "s8"]


class Instruction(NamedTuple):
    """What adds the products of an operand and some weights to a register of sums."""

    name: str  # of a function in the set's emitter
    operand: Operand
    group: int  # rows of the weights that are interleaved for it
    speed: int  # about how many times as fast as f32 it multiplies
    tile: Literal["broadcast", "lanes", "pairs", "amx"] = "broadcast"  # how it takes the operand


_FMA, _FMA_OF_PAIRS = Instruction("fma", "f32", 1, 1), Instruction("fma", "f32", 2, 1)


@dataclass(frozen=True)
class Isa:
    name: str
    emitter: Literal["portable", "x86", "arm"]  # a module in ``codegen``
    lanes: int  # f32 values in a register
    accumulators: int  # the registers that a tile may fill with sums
    features: tuple[str, ...]  # all that the compiler may use
    s8: Instruction
    bf16: Instruction = _FMA_OF_PAIRS
    f32: Instruction = _FMA  # and f16, which is widened
    converts_f16: bool = False
    masks: bool = True  # the tail of a row is left to LLVM's masked loads and stores
    scales_exponents: bool = False  # its emitter has ``fraction`` and ``scale``
    extends: Isa | None = None  # a set with the same registers, to which this one only adds dot products

    @property
    def vectors(self) -> Isa:
        """The set for everything but those dot products."""
        return self.extends.vectors if self.extends else self

    @property
    def converts_bf16(self) -> bool:
        return self.bf16.operand == "bf16"

    @property
    def amx(self) -> bool:
        return self.s8.tile == "amx"

    @property
    def tile_rows(self) -> int:
        return min(MAX_TILE_ROWS, self.accumulators * self.lanes // WIDTH)

    def tile_strips(self, rows: int) -> int:
        """Fewer rows leave room for more strips, which keeps enough independent sums in flight."""
        return min(MAX_TILE_STRIPS, self.accumulators * self.lanes // (WIDTH * rows))

    def instruction(self, stored: str) -> Instruction:
        return self.s8 if stored == "s8" else self.bf16 if stored == "bf16" else self.f32

    def plus(self, name: str, *features: str, **instructions: Any) -> Isa:
        return replace(self, name=name, features=self.features + features, extends=self, **instructions)


# vpmaddubsw would be quicker, but its sums saturate. This takes two instructions for the work of two FMAs.
_WIDENING = Instruction("dot_s16", "s16", 2, 1)
_VNNI = Instruction("dot_u8_s8", "u8", 4, 4)

GENERIC = Isa("generic", "portable", 4, 8 if X86 else 24, (), _WIDENING)

AVX2 = Isa("avx2", "x86", 8, 12, ("avx", "avx2", "bmi2", "f16c", "fma"), _WIDENING, converts_f16=True)
AVX2_VNNI = AVX2.plus("avx2_vnni", "avxvnni", s8=_VNNI)
_AVX512_FEATURES = (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX512 = Isa("avx512", "x86", 16, 24, _AVX512_FEATURES, _WIDENING, converts_f16=True, scales_exponents=True)
AVX512_VNNI = AVX512.plus("avx512_vnni", "avx512vnni", s8=_VNNI)
AVX512_BF16 = AVX512_VNNI.plus("avx512_bf16", "avx512bf16", bf16=Instruction("dot_bf16", "bf16", 2, 2))
AMX = AVX512_BF16.plus(
    "amx",
    *("amx-tile", "amx-int8", "amx-bf16"),
    s8=_VNNI._replace(speed=12, tile="amx"),
    bf16=AVX512_BF16.bf16._replace(speed=6, tile="amx"),
)

NEON = Isa(
    "neon",
    "arm",
    lanes=4,
    accumulators=24,
    features=("neon",),
    s8=Instruction("smull_sadalp", "s8", 2, 1),
    bf16=Instruction("fmla", "f32", 2, 1, "lanes"),
    f32=Instruction("fmla", "f32", 1, 1, "lanes"),
    converts_f16=True,
    masks=False,
)
NEON_DOT = NEON.plus("neon_dot", "dotprod", s8=Instruction("sdot", "s8", 4, 4, "lanes"))
NEON_I8MM = NEON_DOT.plus("neon_i8mm", "i8mm", s8=Instruction("smmla", "s8", 8, 8, "pairs"))
NEON_BF16 = NEON_I8MM.plus("neon_bf16", "bf16", bf16=Instruction("bfdot", "bf16", 2, 2))  # LLVM 22 takes none by lane

ALL = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_BF16, NEON_I8MM, NEON_DOT, NEON, GENERIC)


def allowed() -> list[Isa]:
    """The sets that this host has and RNNL_MAX_CPU_ISA permits, best first."""
    names, highest = [isa.name for isa in ALL], os.environ.get("RNNL_MAX_CPU_ISA", "").strip().lower()
    if not highest:
        return list(on_host())
    if highest not in names:
        raise mismatch("RNNL_MAX_CPU_ISA", "one of " + ", ".join(reversed(names)), repr(highest))
    lower = ALL[names.index(highest) :]
    permitted = [isa.name for isa in lower if isa.emitter in (lower[0].emitter, GENERIC.emitter)]
    return [isa for isa in on_host() if isa.name in permitted]


@functools.cache
def on_host() -> tuple[Isa, ...]:
    features = arm_features.present() if ARM else jit.host_features()
    return tuple(isa for isa in ALL if features.issuperset(isa.features))


def atomic_features() -> tuple[str, ...]:
    """With LSE, an Arm's atomic is one instruction. Without, it is a loop that starts over if another core writes."""
    return ("lse",) if ARM and "lse" in arm_features.present() else ()


def lookahead() -> int:
    """Intel's cores need to be told what a tile reads next. AMD's, the only ones with SSE4a, foresee it."""
    return LOOKAHEAD if X86 and "sse4a" not in jit.host_features() else 0


@functools.cache
def amx_is_granted() -> bool:
    """Linux lets a process use AMX only once it has asked."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST))
