"""The modules that do each kind of engine's work. They are imported on first use, as the GPU's import llvmlite."""

from typing import Any, NamedTuple

from rnnl.engines.runtime import forks
from rnnl.engines.runtime.engine import Engine


class _BackEnd(NamedTuple):
    dropout: str  # has run(stream, src, dst, draw), for checked Memory objects that are not empty
    transfer: str  # has load(memory, queue) and store(values, memory, queue); off the host, copy(src, dst, queue) too


_BACK_ENDS = {
    "cpu": _BackEnd("rnnl.engines.cpu.dropout", "rnnl.engines.runtime.convert"),
    "gpu": _BackEnd("rnnl.engines.cuda.dropout", "rnnl.engines.cuda.transfer"),
}


def dropout_of(engine: Engine) -> Any:
    return forks.imported(_BACK_ENDS[engine.kind].dropout)


def transfer_of(engine: Engine) -> Any:
    return forks.imported(_BACK_ENDS[engine.kind].transfer)
