"""Program: what a front end says of a model, for its export."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rnnl.descriptors.enums import DataType
from rnnl.engines.contract.formulas import Size
from rnnl.engines.contract.plan import Link, Linked, Port
from rnnl.engines.memory.buffers import Array

STEPS, BATCH = "steps", "batch"


class Tensor(NamedTuple):
    """A field of C's struct, which points at floats."""

    name: str
    shape: tuple[int | str, ...]  # with BATCH, and perhaps STEPS
    is_written: bool
    remark: str = ""  # for the header

    @property
    def width(self) -> int:
        """Its elements for each row, or for each step of each row."""
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def three_dims(self) -> tuple[int | str, ...]:
        """Its shape, with the axes after the batch and the steps as one."""
        count = 1 + max(axis for axis, dim in enumerate(self.shape) if isinstance(dim, str))
        return (*[1] * (2 - count), *self.shape[:count], math.prod(map(int, self.shape[count:])))


class Move(NamedTuple):
    """A link that copies a dense tensor, from its first port to its second."""

    shape: tuple[int | str, ...]  # three dims
    source: DataType
    target: DataType
    reverses: bool = False  # the steps


class Route(NamedTuple):
    """A chain. The slots of its ports are the program's tensors, the lengths, its spares, and then its weights."""

    links: Sequence[Link | Move]
    ports: Callable[[Size, Size], Sequence[Sequence[Port]]]


class Program:
    """A front end asks for all the spares, then adds the weights, and then the two routes."""

    whole: Route  # every row has all the steps
    ragged: Route  # which reads the lengths

    def __init__(self, tensors: Sequence[Tensor], summary: Sequence[str]) -> None:
        self.tensors = tensors
        self.summary = summary  # lines for the header
        self.lengths = Port(len(tensors))
        self.spares: list[Callable[[Size, Size], Size]] = []  # the bytes of each, from T and N
        self.weights: list[Array] = []  # each is laid out as the plans that read it ask
        self.needs_lengths = False
        self.checks: Port | None = None  # a float for each step of each row, which is 0 unless an integer was bad
        self.initial: Mapping[str, Array] = {}  # states that the model starts from in place of zeros, by their tensors
        self.before: list[tuple[Link | Move, list[Port]]] = []  # the links around those of a route
        self.after: list[tuple[Link | Move, list[Port]]] = []

    @property
    def first_weight(self) -> int:
        return self.lengths.slot + 1 + len(self.spares)

    def spare(self, size: Callable[[Size, Size], Size]) -> Port:
        """Memory in the context."""
        assert not self.weights
        self.spares.append(size)
        return Port(self.first_weight - 1)

    def room_for(self, tensor: Tensor, kind: DataType) -> Port:
        size = tensor.width * kind.itemsize
        return self.spare(lambda steps, batch: batch * size * (steps if STEPS in tensor.shape else 1))

    def inside(self, tensor: Tensor, kind: DataType, reverses: bool = False) -> Port:
        """Where the kernels have one of C's tensors in their own type: in place, or in a copy."""
        outside = Port(self.tensors.index(tensor))
        if kind == DataType.f32 and not reverses:
            return outside
        own = self.room_for(tensor, kind)
        if not tensor.is_written or STEPS not in tensor.shape:
            self.before.append((Move(tensor.three_dims, DataType.f32, kind), [outside, own]))
        if tensor.is_written:
            self.after.append((Move(tensor.three_dims, kind, DataType.f32, reverses), [own, outside]))
        return own

    def weight(self, array: Array) -> Port:
        self.weights.append(array)
        return Port(self.first_weight + len(self.weights) - 1)

    def route(self, chain: Linked, slots: Sequence[Port]) -> Route:
        """A chain between ``before`` and ``after``. ``slots`` says where its own arguments lie."""

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            inner = [[slots[slot].shifted(offset) for slot, offset in own] for own in chain.wiring.ports(steps, batch)]
            return [*(own for _, own in self.before), *inner, *(own for _, own in self.after)]

        return Route([*(link for link, _ in self.before), *chain.links, *(link for link, _ in self.after)], ports)
