"""The optional Arm64 instructions that this processor has, by LLVM's names. LLVM itself does not report them."""

import ctypes
import sys
from typing import Any, NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    """What each operating system calls a feature."""

    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: bytes
    windows: int


_FEATURES = {
    "lse": _Feature((_AT_HWCAP, 8), b"hw.optional.arm.FEAT_LSE", 34),
    "dotprod": _Feature((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Feature((_AT_HWCAP2, 13), b"hw.optional.arm.FEAT_I8MM", 66),
    "bf16": _Feature((_AT_HWCAP2, 14), b"hw.optional.arm.FEAT_BF16", 68),
}


def present(system: str = sys.platform) -> frozenset[str]:
    """The features' names, NEON's always. A system that is unknown, or too old to know one, is taken to lack it."""
    found = {"neon"}
    if has := {"linux": _on_linux, "darwin": _on_macos, "win32": _on_windows}.get(system):
        library = ctypes.CDLL("kernel32" if system == "win32" else None)  # our own handle, whose types we may set
        found |= {name for name, feature in _FEATURES.items() if has(library, feature)}
    return frozenset(found)


def place_on_linux(name: str) -> tuple[int, int]:
    """A feature's entry in the auxiliary vector, and its bit."""
    return _FEATURES[name].linux


def _on_linux(libc: Any, feature: _Feature) -> bool:
    entry, bit = feature.linux
    libc.getauxval.restype = ctypes.c_ulong
    return bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def _on_macos(libc: Any, feature: _Feature) -> bool:
    value = ctypes.c_int64(0)
    size = ctypes.c_size_t(8)
    failed = libc.sysctlbyname(feature.macos, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return not failed and value.value != 0


def _on_windows(kernel32: Any, feature: _Feature) -> bool:
    return bool(kernel32.IsProcessorFeaturePresent(feature.windows))
