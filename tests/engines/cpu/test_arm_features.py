"""How each system is asked for Arm's optional instructions, and which sets follow from its answers."""

import ctypes
import os
from types import SimpleNamespace

import pytest
from helpers import harness

from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.target import isa as sets
from rnnl.engines.cpu.target import jit
from rnnl.engines.system import arm_features

SYSTEMS = ("linux", "darwin", "win32")
FEATURES = [(), ("dotprod",), ("dotprod", "i8mm"), ("dotprod", "bf16"), ("dotprod", "i8mm", "bf16"), ("lse",)]
# The best sets for f32, int8 and bf16.
EMULATED = {
    "cortex-a72": ["neon", "neon", "neon"],
    "neoverse-n1": ["neon", "neon_dot", "neon"],
    "max": ["neon", "neon_i8mm", "neon_bf16"],
}


def library(features):
    """C functions that answer as the three systems do. Every feature that is not ours is present."""
    lacks = {name: name not in features for name in ("lse", "dotprod", "i8mm", "bf16")}

    @ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)
    def getauxval(entry):
        first = lacks["lse"] << 8 | lacks["dotprod"] << 20
        return 0xFFFFFFFF ^ {16: first, 26: lacks["i8mm"] << 13 | lacks["bf16"] << 14}[entry]

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new, new_size):
        features = {b"LSE": "lse", b"DotProd": "dotprod", b"I8MM": "i8mm", b"BF16": "bf16"}
        feature = features[name.removeprefix(b"hw.optional.arm.FEAT_")]
        room = ctypes.c_size_t.from_address(size)
        if new or new_size or room.value < 4 or (feature == "bf16" and lacks[feature]):  # as if too old to know it
            return -1
        ctypes.c_int32.from_address(value).value, room.value = not lacks[feature], 4
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32)
    def is_present(number):
        return not lacks.get({34: "lse", 43: "dotprod", 66: "i8mm", 68: "bf16"}.get(number))

    return SimpleNamespace(getauxval=getauxval, sysctlbyname=sysctlbyname, IsProcessorFeaturePresent=is_present)


@pytest.mark.parametrize("features", FEATURES, ids="+".join)
@pytest.mark.parametrize("system", SYSTEMS)
def test_each_system_is_asked_in_its_own_way(monkeypatch, system, features):
    monkeypatch.setattr(ctypes, "CDLL", {"kernel32" if system == "win32" else None: library(features)}.get)
    assert arm_features.present(system) == {"neon", *features}


def test_another_system_gets_neon_alone():
    assert arm_features.present("freebsd14") == {"neon"}


@pytest.mark.parametrize(
    ("features", "cap", "expected"),
    [
        ((), "", "neon generic"),
        (("dotprod", "bf16"), "", "neon_dot neon generic"),
        (("dotprod", "i8mm", "bf16"), "", "neon_bf16 neon_i8mm neon_dot neon generic"),
        (("dotprod", "i8mm", "bf16"), "neon_dot", "neon_dot neon generic"),
        (("dotprod",), "neon_bf16", "neon_dot neon generic"),
        (("dotprod",), "generic", "generic"),
        (("dotprod",), "avx2", "generic"),
    ],
)
def test_the_sets_follow_the_features_and_the_cap(monkeypatch, features, cap, expected):
    monkeypatch.setattr(sets, "ARM", True)
    monkeypatch.setattr(sets, "on_host", sets.on_host.__wrapped__)
    monkeypatch.setattr(arm_features, "present", lambda: frozenset({"neon", *features}))
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", cap)
    assert [record.name for record in sets.allowed()] == expected.split()


@pytest.mark.parametrize("features", [(), ("lse",)], ids=str)
def test_the_threads_use_lse_where_there_is_any(monkeypatch, features):
    monkeypatch.setattr(sets, "ARM", True)
    monkeypatch.setattr(arm_features, "present", lambda: frozenset({"neon", *features}))
    monkeypatch.setattr(jit, "load", lambda name, features, emit: features)
    assert kernels.loop.__wrapped__("threads") == features


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="for scripts/check-arm")
def test_an_emulated_processor_gets_its_tuned_sets():
    best = [harness.host_isas(data_type)[0] for data_type in ("f32", "u8", "bf16")]
    processor = os.environ["QEMU_CPU"].partition(",")[0]
    assert best == EMULATED[processor]
    assert sets.atomic_features() == (() if processor == "cortex-a72" else ("lse",))
