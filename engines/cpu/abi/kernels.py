"""Loads the compiled parts. Each is compiled apart, on first use, and records join them by their symbols."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Literal

from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.isa import X86, Isa, atomic_features
from rnnl.engines.cpu.target.jit import Symbol

Loop = Literal["entry", "chain", "forward", "backward", "transfer", "threads", "guest"]
LOOPS = "rnnl.engines.cpu.loops"


@functools.cache
def loop(name: Loop) -> Symbol:
    """The function ``enter`` of a module in ``loops``. To import the module is to compile it."""
    features = atomic_features() if name == "threads" else ()
    return jit.load(f"loop {name}", features, lambda: lowered(f"{LOOPS}.{name}", "enter"))


def lowered(module: str, name: str, x86: bool = X86) -> str:
    """The IR of a native function. Only this imports its module, and Numba."""
    lowering = importlib.import_module(f"{LOOPS}.lowering")
    return str(lowering.export(getattr(importlib.import_module(module), name), x86))


@functools.cache
def emitted(isa: Isa, emitter: Callable[..., str], *arguments: object) -> Symbol:
    """The kernel whose IR is ``emitter(*arguments)``. The emitter's name and the arguments are its key in the cache."""
    return jit.load(f"{emitter.__name__}{arguments}", isa.features, lambda: emitter(*arguments))
