"""Loads the compiled parts. Each is compiled apart, on first use, and records join them by their symbols."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Literal

from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.isa import Isa
from rnnl.engines.cpu.target.jit import Symbol

Loop = Literal["entry", "chain", "forward", "backward", "transfer", "threads", "guest"]


@functools.cache
def loop(name: Loop) -> Symbol:
    """The function ``enter`` of a module in ``loops``. To import the module is to compile it."""

    def emit() -> str:
        lowering, module = (importlib.import_module(f"rnnl.engines.cpu.loops.{part}") for part in ("lowering", name))
        return str(lowering.export(module.enter))

    return jit.load(f"loop {name}", (), emit)


@functools.cache
def emitted(isa: Isa, emitter: Callable[..., str], *arguments: object) -> Symbol:
    """The kernel whose IR is ``emitter(*arguments)``. The emitter's name and the arguments are its key in the cache."""
    return jit.load(f"{emitter.__name__}{arguments}", isa.features, lambda: emitter(*arguments))
