"""The modules that do each kind of engine's work. They are imported on first use, as the GPU's import llvmlite."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.system import forks


class _BackEnd(NamedTuple):
    dropout: str  # has run(stream, src, dst, draw), for checked Memory objects that are not empty
    transfer: str  # has load(memory, queue) and store(values, memory, queue); off the host, copy(src, dst, queue) too


_BACK_ENDS = {
    "cpu": _BackEnd("rnnl.engines.cpu.dropout", "rnnl.engines.contract.convert"),
    "gpu": _BackEnd("rnnl.engines.cuda.dropout", "rnnl.engines.cuda.transfer"),
}


def dropout_of(engine: Engine) -> Any:
    return forks.imported(_BACK_ENDS[engine.kind].dropout)


def transfer_of(engine: Engine) -> Any:
    return forks.imported(_BACK_ENDS[engine.kind].transfer)


def cpu_reorders() -> Any:
    return forks.imported("rnnl.engines.cpu.reorder")


def lending_stream(engine: Engine, handle: int, lend: Callable[[int], Any] | None) -> Stream:
    """A framework's GPU stream, on which each call takes its scratchpad from that framework's allocator."""
    stream = Stream(engine, handle=handle)
    vars(stream)["_lend"] = lend
    return stream


def guest_stream(engine: Engine, library: str) -> Stream:
    """A CPU stream that runs on another library's OpenMP team, whose idle threads would otherwise spin against ours."""
    stream = Stream(engine)
    team = forks.imported("rnnl.engines.cpu.abi.openmp").host_team(library)
    vars(stream)["_host"] = ctypes.addressof(team) if team else 0
    return stream
