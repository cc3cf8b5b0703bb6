"""What an implementation hands to a primitive descriptor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.cell_desc import dense
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent, kind_of
from rnnl.engines.contract.formulas import Size
from rnnl.engines.memory.engine import Engine, Stream

Addresses = Sequence[int]
Run = Callable[[], None]


class Entry(ABC):
    """The one way to run anything: on T, N and the address of each argument. Any number of threads may use it at once.

    Its callers have checked the arguments. It checks only what lies in them: the lengths and the workspace's stamp.
    """

    @abstractmethod
    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        """Runs once. A GPU's stream keeps ``owners`` alive until the work is done."""

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        """A function that runs on these arguments, and keeps ``owners`` alive."""
        return partial(self.run, stream, steps, batch, addresses, owners)


def one_each(make: Callable[[], Run]) -> Run:
    """A run for many threads, made of runs that serve one at a time. A lock would do too, until a fork stranded it."""
    idle = [make()]

    def run() -> None:
        try:
            own = idle.pop()
        except IndexError:
            own = make()
        own()
        idle.append(own)

    return run


class Plan(ABC):
    """How one implementation would run one problem. Making it compiles nothing."""

    tape_format: str  # what forward leaves in the workspace and backward needs there; empty for nothing

    def __init__(self, name: str, desc: RnnDesc, attr: Attributes, layouts: Mapping[str, MemoryDesc]) -> None:
        self.name = name
        self.desc = desc
        self.layouts = dict(layouts)  # of every tensor of the descriptor, with format `any` resolved
        self.args = (*desc.tensors, *opaque_arguments(desc, attr))  # in the order of the entry's addresses

    @abstractmethod
    def scratchpad_size(self, extent: Extent) -> int: ...

    @abstractmethod
    def workspace_size(self, extent: Extent) -> int: ...

    @abstractmethod
    def entry(self, shares_scratchpads: bool = False) -> Entry:
        """A new entry, for which the kernels are compiled or loaded.

        Shared scratchpads serve all entries, and stay in the cache from layer to layer. Others go with the entry.
        """

    def joined(self, links: Sequence[Link], wiring: Wiring, shares_scratchpads: bool) -> Entry | None:
        """One native entry for a chain that begins with this plan. None if the engine has no such thing for it."""
        return None


def opaque_arguments(desc: RnnDesc, attr: Attributes) -> tuple[str, ...]:
    """The arguments of an execution that are plain bytes."""
    workspace = () if desc.prop_kind == "forward_inference" else ("workspace",)
    scratchpad = ("scratchpad",) if attr.scratchpad_mode == "user" else ()
    return *workspace, *scratchpad


class Link(NamedTuple):
    """One plan of a chain."""

    plan: Plan
    extent: tuple[int, int] | None = None  # its T and N, unless they are the chain's


class Port(NamedTuple):
    """Where an argument of a link lies: so many bytes into one of the chain's arguments."""

    slot: int
    offset: Size = 0

    def shifted(self, distance: Size) -> Port:
        return Port(self.slot, self.offset + distance)


class Wiring(NamedTuple):
    slots: int  # how many arguments the chain has
    ports: Callable[[Size, Size], Sequence[Sequence[Port]]]  # of each link, from T and N as numbers or as formulas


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
