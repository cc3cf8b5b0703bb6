"""The records of a session's nodes."""

from __future__ import annotations

import ctypes
import secrets
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rnnl.engines.cpu.abi.call_records import HostTeam
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.images import Image, new
from rnnl.engines.cpu.implementations import CpuPlan
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.hosts import calls
from rnnl.hosts.onnxruntime import operator, records
from rnnl.hosts.onnxruntime.layout import GuestKernels, GuestLayout, dims_of
from rnnl.hosts.onnxruntime.records import BATCH, STEPS, Node, OrtWorkplace, Port, Shared
from rnnl.hosts.records import Allocator, Buffer, Workplace

_WORKPLACE_BYTES, _BUFFER_BYTES = ctypes.sizeof(OrtWorkplace), ctypes.sizeof(Buffer)


class Tensor(NamedTuple):
    """An input or an output of the operator."""

    argument: str  # of the primitive
    title: str  # in messages
    axes: str  # as a GuestLayout takes them


class Problem(NamedTuple):
    plan: CpuPlan
    inputs: Sequence[Tensor]  # the sequence, the lengths, then the states
    outputs: Sequence[Tensor]  # the sequence, then the states
    weights: Mapping[str, int | Symbol]  # their addresses
    owner: object  # of the weights


class Nodes:
    """The nodes of one session, which they must outlive.

    Making them registers the operator with ``options``, which are those of ONNX Runtime 1.``minor``.
    """

    def __init__(self, problems: Sequence[Problem], options: Any, minor: int, eager: bool) -> None:
        self._operator = operator.operator()
        self._operator.register(options)
        shared = shared_record(len(problems), calls.allocator(), operator.compiled)
        shared.api, shared.borrows_dims = self._operator.api, minor >= records.BORROWING_VERSION
        self._shared = Image(shared).copy()
        self._kept = problems
        self._records = []
        for number, problem in enumerate(problems):
            kernels = GuestKernels(problem.plan.choices.isa, True)
            node = node_record(number, problem, kernels, eager)
            node.shared = address_of(self._shared)
            self._records.append(Image(node).copy())
        self.keys = [secrets.randbits(63) for _ in problems]
        operator.nodes.update(zip(self.keys, self._records))
        weakref.finalize(self, _free, self._shared).atexit = False  # a thread may be in a call

    def run_as(self, others: Nodes) -> None:
        """Each node now runs the problem of its counterpart, which has the same tensors. No run may be under way."""
        for ours, theirs in zip(self._records, others._records, strict=True):
            ctypes.memmove(address_of(ours), address_of(theirs), ctypes.sizeof(Node))
        self._stand_ins = others  # the records now point into theirs

    def have_run(self) -> list[bool]:
        return [bool(Node.from_buffer(words.data).has_run) for words in self._records]


def shared_record(nodes: int, allocator: Allocator, compiled: Callable[[str], Symbol]) -> Shared:
    """``compiled`` gives a function of ``compute`` by its name."""
    size = _WORKPLACE_BYTES + nodes * _BUFFER_BYTES
    shared = new(Shared, workplace_bytes=size, allocator=allocator, no_memory=b"rnnl: out of memory\0")
    shared.host = new(HostTeam, parallel=compiled("parallel"), guest=compiled("guest"))
    return shared


def node_record(number: int, problem: Problem, kernels: KernelSet, eager: bool) -> Node:
    """It lacks only ``shared``."""
    plan, names = problem.plan, problem.plan.names
    axes = {tensor.argument: tensor.axes for tensor in (*problem.inputs, *problem.outputs)}
    layout = GuestLayout(plan.choices, kernels, axes, eager)
    template = Template(layout.call_record(), layout.formulas, names, kernels.loop("entry"))
    call = calls.embedded(template, [problem.weights.get(name, 0) for name in names])
    offsets = {name: calls.offset_of_address(call, position) for position, name in enumerate(names)}

    def port(index: int, tensor: Tensor) -> Port:
        dims = dims_of(plan.choices, tensor.argument, tensor.axes, STEPS, BATCH)
        shape = ", ".join({STEPS: "T", BATCH: "N"}.get(dim, str(dim)) for dim in dims)
        complaint = f"{tensor.title}: expected shape ({shape})\0".encode()
        result = new(Port, index=index, argument=offsets[tensor.argument], complaint=complaint)
        result.rank, result.dims = len(dims), struct.pack(f"{records.MAX_RANK}q", *[*dims, 0, 0, 0][:4])
        result.code = records.FAIL if index > records.LENGTHS else records.INVALID_ARGUMENT  # as its own kernels
        return result

    node = new(Node, call=call, copy=_WORKPLACE_BYTES + number * _BUFFER_BYTES)
    node.inputs = [port(index, tensor) for index, tensor in enumerate(problem.inputs) if tensor.axes]
    node.outputs = [port(index, tensor) for index, tensor in enumerate(problem.outputs) if tensor.axes]
    lengths = problem.inputs[records.LENGTHS]
    node.lengths = offsets.get(lengths.argument, 0)
    node.bad_length = f"{lengths.title}: expected values from 0 to T\0".encode()
    return node


def _free(words: Array) -> None:
    """Frees what the calls have allocated."""
    shared = Shared.from_buffer(words.data)
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(shared.allocator.free)
    copies = range(_WORKPLACE_BYTES, shared.workplace_bytes, _BUFFER_BYTES)
    offsets = offset_of(Workplace.scratchpad), offset_of(Workplace.tables), *copies
    workplace = shared.workplaces
    while workplace:
        owned = [workplace, *(Buffer.from_address(workplace + offset).owned for offset in offsets)]
        workplace = Workplace.from_address(workplace).following
        for address in owned:
            free(address)
