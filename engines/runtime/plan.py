"""What an implementation hands to a primitive descriptor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.cell_desc import dense
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent, kind_of
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory

Run = Callable[[], None]
Entry = Callable[[Stream, int, int, Sequence[int]], None]  # of T, N, and the address of each argument


class Executor(Protocol):
    """The working state of one call at a time. It keeps none of the caller's buffers alive; a ``Run`` does."""

    def bind(self, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> Run:
        """A function that runs on these checked arguments, valid until the next ``bind``."""


class Plan(ABC):
    """How one implementation would run one problem. Making it compiles nothing."""

    name: str
    layouts: dict[str, MemoryDesc]  # every tensor of the descriptor, with format `any` resolved
    tape_format: str  # what forward leaves in the workspace and backward needs there; empty for nothing

    @abstractmethod
    def scratchpad_size(self, extent: Extent) -> int: ...

    @abstractmethod
    def workspace_size(self, extent: Extent) -> int: ...

    @abstractmethod
    def compile(self) -> Callable[[], Executor]:
        """Compile or load the kernels, and return a maker of executors."""

    def native_entry(self, shares_scratchpads: bool) -> Entry | None:
        """If a call needs no Python, and no Memory objects: the way in. Any number of threads may use it at once."""
        return None


class Implementation(NamedTuple):
    name: str
    plan: Callable[[RnnDesc, Attributes, Engine], Plan | str]  # or the reason for declining


def plain_layout(name: str, desc: MemoryDesc) -> MemoryDesc:
    if desc.format_kind != "any":
        return desc
    tags = [tag for tag in (kind_of(name).plain_tag, "nc", "x") if len(tag) == len(desc.dims)]
    return MemoryDesc(desc.dims, desc.data_type, tags[0]) if tags else dense(desc.dims, type_of(desc))


def repack_advice(name: str) -> str:
    return f"{name} is packed for another cell, pass, kernel or scales: describe it as 'any' or plain, and reorder"
