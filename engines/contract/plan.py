"""The contract between an engine and the primitives above it.

    Implementation  --(descriptor)-->  Plan  --(compiles)-->  Entry  --(T, N, addresses)-->  a run

An implementation makes a plan, or declines. A plan knows the layouts and the sizes. Its entry runs the kernels.
``Link``, ``Port`` and ``Wiring`` describe several plans that run in a row, which ``primitives/chain.py`` does.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.formulas import Size
from rnnl.engines.memory.engine import Engine, Stream

Addresses = Sequence[int]  # one for each of a plan's ``args``
Run = Callable[[], None]


class Implementation(NamedTuple):
    """One way in which an engine runs problems, such as ``cpu:avx2``."""

    name: str
    plan: Callable[[RnnDesc, Attributes, Engine], Plan | str]  # returns the plan, or the reason for declining


class Plan(ABC):
    """How one implementation would run one problem. Making a plan compiles nothing."""

    tape_format: str  # names what forward leaves in the workspace, and backward needs there; empty for nothing

    def __init__(self, name: str, desc: RnnDesc, attr: Attributes, layouts: Mapping[str, MemoryDesc]) -> None:
        self.name = name  # of the implementation
        self.desc = desc
        self.layouts = dict(layouts)  # of every tensor of the descriptor, with format `any` resolved
        self.args = argument_names(desc, attr)

    @abstractmethod
    def scratchpad_size(self, extent: Extent) -> int:
        """The bytes of working memory that serve a call of this T and N, or of any smaller ones at run time."""

    @abstractmethod
    def workspace_size(self, extent: Extent) -> int:
        """The bytes that a forward training pass leaves for the backward pass."""

    @abstractmethod
    def entry(self, shares_scratchpads: bool = False) -> Entry:
        """A new entry. This is where the kernels are compiled, or loaded from the cache on disk.

        With ``shares_scratchpads``, it takes its working memory from a pool that all such entries use, so the memory
        stays in the processor's cache from layer to layer. Otherwise that memory is freed with the entry.
        """

    def linked(self) -> Linked:
        """The plan as a chain of plans that have no links of their own."""
        ports = [Port(slot) for slot in range(len(self.args))]
        return Linked([Link(self)], Wiring(len(ports), lambda steps, batch: [ports]))

    def joined(self, links: Sequence[Link], wiring: Wiring, shares_scratchpads: bool) -> Entry | None:
        """One native entry for a whole chain that begins with this plan, or None if the engine cannot make one."""
        return None


class Entry(ABC):
    """The one way to run anything: on T, N and the address of each argument. Several threads may use it at once.

    Its callers have checked the arguments. It checks only what lies in them: the lengths and the workspace's stamp.
    """

    @abstractmethod
    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        """Run once. ``owners`` holds the arguments' memory, and a GPU's stream keeps it until the work is done."""

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        """A function that runs on these arguments, and keeps ``owners`` alive."""
        return partial(self.run, stream, steps, batch, addresses, owners)


class Link(NamedTuple):
    """One plan of a chain."""

    plan: Plan
    extent: tuple[int, int] | None = None  # its T and N, unless they are the chain's


class Port(NamedTuple):
    """Where an argument of a link lies: ``offset`` bytes into the chain's argument number ``slot``."""

    slot: int
    offset: Size = 0

    def shifted(self, distance: Size) -> Port:
        return Port(self.slot, self.offset + distance)


class Wiring(NamedTuple):
    """Where the arguments of all the links of a chain lie."""

    slots: int  # how many arguments the chain has
    ports: Callable[[Size, Size], Sequence[Sequence[Port]]]  # of each link, from T and N as numbers or as formulas


class Linked(NamedTuple):
    """The parts of a chain. Its last arguments are ``hidden``: working memory that one call at a time may use."""

    links: Sequence[Link]
    wiring: Wiring
    hidden: Sequence[MemoryDesc] = ()


def argument_names(desc: RnnDesc, attr: Attributes) -> tuple[str, ...]:
    """The arguments of an execution, in the order of an entry's addresses: the tensors, then the opaque bytes."""
    names = list(desc.tensors)
    if desc.prop_kind != "forward_inference":
        names.append("workspace")
    if attr.scratchpad_mode == "user":
        names.append("scratchpad")
    return tuple(names)


def repack_advice(name: str) -> str:
    """The reason for declining a tensor that is packed otherwise than the kernels read it."""
    return f"{name} is packed for another cell, pass, kernel or scales: describe it as 'any' or plain, and reorder"


def one_each(make: Callable[[], Run]) -> Run:
    """A run that several threads may call at once, given a maker of runs that serve one thread at a time.

    A caller takes an idle run, or makes another. A lock would do too, until a fork left it held.
    """
    idle = [make()]

    def run() -> None:
        try:
            own = idle.pop()
        except IndexError:
            own = make()
        own()
        idle.append(own)

    return run
