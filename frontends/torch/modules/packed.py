"""Packed: the copy of its weights that a frozen or int8 module runs on."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.engines.memory.engine import Stream, device_of
from rnnl.engines.memory.memory import Memory, address_of, wrap
from rnnl.frontends.shared.runner import runner_of
from rnnl.frontends.torch.modules.form import packed_levels, plain_layout
from rnnl.frontends.torch.modules.network import Ready, Setting
from rnnl.frontends.torch.modules.watch import Watch
from rnnl.frontends.torch.support import tensors
from rnnl.primitives.reorder import reorder

_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Packed:
    """It only ever grows, so an address in ``ready`` stays valid while it lives. Changed weights get a new one."""

    def __init__(self, owner: Any, watch: Watch | None = None) -> None:
        """Without the ``watch`` of the tensors that it is to copy, it holds a place until the next call."""
        _OWNERS[id(owner)] = owner
        self.token = torch.tensor([id(owner)], device="cpu")  # stands for the owner among a compiled graph's inputs
        self.watch = watch
        self.ready: dict[Setting, Ready] = {}
        self.memory: dict[object, Any] = {}

    def is_copy_of(self, weights: Sequence[Any]) -> bool:
        return self.watch is not None and self.watch.holds(weights)

    def add(self, setting: Setting, parameters: Sequence[Tensor]) -> None:
        """``parameters`` have been checked. Settings that agree on a layout share a copy."""
        form = setting.form
        runner, weights, count = runner_of(setting.stack(packed_levels)), [], len(form.names)
        stream = tensors.stream_for(runner.stack.engine)
        for part, pd in zip(runner.parts, runner.descs()):
            own = parameters[part.row * count :][: part.dims[0] * part.dims[1] * count]
            for name, _ in part.weights:
                if (
                    key := (setting.device, setting.dtype, part.row, name, desc := pd.arg_desc(name))
                ) not in self.memory:
                    self.memory.setdefault(key, _copy(name, own[form.names.index(name) :: count], desc, stream))
                weights.append(address_of(self.memory[key]))
        self.ready[setting] = Ready.of(runner, weights)


def owner_of(token: Tensor) -> Any:
    if (owner := _OWNERS.get(int(token))) is None:
        raise InvalidArguments("this graph runs on the packed weights of a module that is gone")
    return owner


def _copy(name: str, rows: Sequence[Tensor], desc: MemoryDesc, stream: Stream) -> Memory:
    """It goes by address, as DLPack exports only from the current CUDA device."""
    stacked, engine = torch.stack(list(rows)), stream.engine
    plain = plain_layout(name, desc.dims, type_of(desc))
    source = wrap(name, plain, engine, device_of(engine).bytes_at(stacked.data_ptr(), plain.size))
    copy = reorder(source, Memory(desc, engine), stream=stream)
    stream.wait()  # later calls may come on other streams
    return copy
