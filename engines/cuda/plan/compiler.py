"""From a traced kernel to PTX, by way of a cache on disk. It needs no driver, and is our only use of numba.cuda."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.engines.cuda.kernels.trace import ENTRY, GpuFunction
from rnnl.engines.memory.driver import INSTALL_ADVICE, Device
from rnnl.engines.system import cache_files, forks

# The first version of PTX that has each target. Nothing that a kernel uses is younger than its target.
PTX_VERSIONS = {80: "7.0", 90: "7.8"}


class Recipe(NamedTuple):
    """A function that traces a kernel and returns the threads of its block, with its other arguments."""

    trace: Callable[..., int]
    options: tuple[Hashable, ...] = ()


class Compiled(NamedTuple):
    ptx: str
    threads: int


def architecture(capability: tuple[int, int]) -> int:
    """The target to compile for. The driver translates its PTX for any later GPU."""
    return 90 if capability >= (9, 0) else 80


@functools.cache
def loaded(device: Device, recipe: Recipe) -> tuple[int, int]:
    """The device's function, and the threads of its block."""
    ptx, threads = compiled(recipe, architecture(device.capability))
    return device.load(ptx, ENTRY), threads


def compiled(recipe: Recipe, sm: int) -> Compiled:
    k = GpuFunction()
    threads = recipe.trace(k, *recipe.options)
    k.finish()
    key = hashlib.sha256(f"{k.module} {threads} {sm} {_toolchain()}".encode()).digest()
    code = cache_files.cached(f"rnnl_{key.hex()[:32]}.ptx", key, lambda: _to_ptx(k, threads, sm))
    return Compiled(code.decode(), threads)


@forks.undisturbed()
def _to_ptx(k: GpuFunction, threads: int, sm: int) -> bytes:
    nvvm = _imported("numba.cuda.cudadrv.nvvm")
    k.module.triple = "nvptx64-nvidia-cuda"
    k.module.data_layout = nvvm.NVVM().data_layout
    nvvm.add_ir_version(k.module)
    nvvm.set_cuda_kernel(k.raw)
    nvvm.set_launch_bounds(k.raw, (threads, 1))  # or ptxas would spill a little to fit one more block
    # Without libdevice, which no kernel calls, and with no multiply-add but those that the kernel asks for.
    unit = nvvm.CompilationUnit({"arch": f"compute_{sm}", "opt": 3, "fma": False})
    unit.add_module(str(k.module).encode())
    unit.verify()
    ptx = bytes(unit.compile()).rstrip(b"\0")
    # NVVM states its own version, which any driver older than itself would refuse.
    return re.sub(rb"(?m)^\.version .*$", f".version {PTX_VERSIONS[sm]}".encode(), ptx, count=1)


@functools.cache
@forks.undisturbed()
def _toolchain() -> str:
    """A fingerprint of this module and of the build of NVVM."""
    pathfinder = _imported("cuda.pathfinder")
    try:
        path = pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path
    except RuntimeError:
        raise Unimplemented(f"the GPU kernels need NVIDIA's compiler library, NVVM: {INSTALL_ADVICE}") from None
    return f"{path and os.path.getsize(path)} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"


def _imported(name: str) -> Any:
    try:
        return forks.imported(name)
    except (AttributeError, ImportError, OSError, RuntimeError) as error:  # NVIDIA's packages do not fit each other
        problem = f"the GPU kernels need {name}, which cannot be imported ({error})"
        raise Unimplemented(f"{problem}: {INSTALL_ADVICE}") from error
