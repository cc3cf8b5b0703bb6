"""The records of a session's nodes."""

from __future__ import annotations

import ctypes
import secrets
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import Arguments, HostTeam
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.images import Image, new
from rnnl.engines.cpu.implementations import CpuPlan
from rnnl.engines.cpu.plan.partition import CHUNK_SLOTS
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.hosts.onnxruntime import operator, records
from rnnl.hosts.onnxruntime.layout import GuestLayout, dims_of
from rnnl.hosts.onnxruntime.records import BATCH, STEPS, Node, OrtWorkplace, Port, Shared
from rnnl.hosts.records import Buffer, EmbeddedCall, Workplace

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
    weights: Mapping[str, int]  # their addresses
    owner: object  # of the weights


class Nodes:
    """The nodes of one session, which they must outlive.

    Making them registers the operator with ``options``, which are those of ONNX Runtime 1.``minor``.
    """

    def __init__(self, problems: Sequence[Problem], options: Any, minor: int, eager: bool) -> None:
        self._operator = operator.operator()
        allocator = ctypes.c_ssize_t()
        self._operator.register(options)
        self._operator.call(records.GET_ALLOCATOR, ctypes.byref(allocator))
        # The first workplace is ours, as a scratchpad from here lies on huge pages.
        size = _WORKPLACE_BYTES + len(problems) * _BUFFER_BYTES
        needed = max(problem.plan.scratchpad_needed(CHUNK_SLOTS, 1) for problem in problems)
        first, scratchpad = buffers.allocate("a workplace", size), buffers.allocate("scratchpad", needed)
        Workplace.from_buffer(first.data).scratchpad = Buffer(address_of(scratchpad), needed)
        shared = new(Shared, workplaces=address_of(first), workplace_bytes=size, no_memory=b"rnnl: out of memory\0")
        shared.api, shared.allocator = self._operator.api, allocator.value
        shared.borrows_dims = minor >= records.BORROWING_VERSION
        shared.host = new(HostTeam, parallel=operator.compiled("parallel"), guest=operator.compiled("guest"))
        self._shared = Image(shared).copy()
        self._kept: list[object] = [scratchpad, problems]
        self._records = [self._node(number, problem, eager) for number, problem in enumerate(problems)]
        self.keys = [secrets.randbits(63) for _ in problems]
        operator.nodes.update(zip(self.keys, self._records))
        weakref.finalize(self, _free, self._operator, self._shared, first).atexit = False  # a thread may be in a call

    def have_run(self) -> list[bool]:
        return [bool(Node.from_buffer(words.data).has_run) for words in self._records]

    def _node(self, number: int, problem: Problem, eager: bool) -> Array:
        plan, names = problem.plan, problem.plan.names
        axes = {tensor.argument: tensor.axes for tensor in (*problem.inputs, *problem.outputs)}
        layout = GuestLayout(plan.choices, axes, eager)
        template = Template(layout.call_record(), layout.formulas, names)
        leading = [0] * (len(Arguments.types) + 1)
        arguments = template.image.add(template.pack(*leading, *[problem.weights.get(name, 0) for name in names]))
        offsets = {name: arguments + 8 * position for position, name in enumerate(names, len(leading))}
        image = template.image.copy()
        pointers = sorted(set(template.image.pointers))
        self._kept.append(image)

        def port(index: int, tensor: Tensor) -> Port:
            dims = dims_of(plan.choices, tensor.argument, tensor.axes, STEPS, BATCH)
            shape = ", ".join({STEPS: "T", BATCH: "N"}.get(dim, str(dim)) for dim in dims)
            complaint = f"{tensor.title}: expected shape ({shape})\0".encode()
            result = new(Port, index=index, argument=offsets[tensor.argument], complaint=complaint)
            result.rank, result.dims = len(dims), struct.pack(f"{records.MAX_RANK}q", *[*dims, 0, 0, 0][:4])
            result.code = records.FAIL if index > records.LENGTHS else records.INVALID_ARGUMENT  # as its own kernels
            return result

        node = new(Node, shared=address_of(self._shared), copy=_WORKPLACE_BYTES + number * _BUFFER_BYTES)
        node.call = new(
            EmbeddedCall,
            entry=kernels.loop("entry"),
            image=address_of(image),
            image_bytes=image.nbytes,
            pointers=struct.pack(f"{len(pointers)}q", *pointers),
            pointer_count=len(pointers),
            arguments=arguments,
        )
        node.inputs = [port(index, tensor) for index, tensor in enumerate(problem.inputs) if tensor.axes]
        node.outputs = [port(index, tensor) for index, tensor in enumerate(problem.outputs) if tensor.axes]
        lengths = problem.inputs[records.LENGTHS]
        node.lengths = offsets.get(lengths.argument, 0)
        node.bad_length = f"{lengths.title}: expected values from 0 to T\0".encode()
        return Image(node).copy()


def _free(owner: operator.Operator, words: Array, first: Array) -> None:
    """Frees what the calls have taken from ONNX Runtime's allocator."""
    shared = Shared.from_buffer(words.data)
    copies = range(_WORKPLACE_BYTES, shared.workplace_bytes, _BUFFER_BYTES)
    offsets = offset_of(Workplace.scratchpad), offset_of(Workplace.tables), *copies
    workplace = shared.workplaces
    while workplace:
        owned = [Buffer.from_address(workplace + offset).owned for offset in offsets]
        if workplace != address_of(first):
            owned.append(workplace)
        workplace = Workplace.from_address(workplace).following
        for address in filter(None, owned):
            owner.call(records.FREE, shared.allocator, address)
