"""The modules that do each kind of engine's work. They are imported on first use, as the GPU's import llvmlite."""

from typing import Any, NamedTuple

from rnnl.descriptors.pickling import PACKINGS, State
from rnnl.descriptors.scales import Scales
from rnnl.engines.runtime import forks, strips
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


def _strips(sections: Any, weave: Any, scales: State | None) -> strips.Strips:
    return strips.Strips(tuple(map(strips.Section._make, sections)), strips.Weave(*weave), _scales(scales))


def _tiles(scales: State | None, **fields: Any) -> Any:
    return forks.imported("rnnl.engines.cuda.tiles").Tiles(scales=_scales(scales), **fields)


def _scales(fields: State | None) -> Scales | None:
    return Scales(**fields) if fields else None


PACKINGS.update(cpu=_strips, gpu=_tiles)  # for unpickling a MemoryDesc, which knows no engine
