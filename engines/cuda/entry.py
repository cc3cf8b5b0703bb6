"""GpuEntry, which puts the launches of a plan, or of a chain of them, on a stream.

With a fixed T and N, a call is one graph. Otherwise the few launches around the steps are made one by one, and the
steps are replays of graphs that serve every T and N. Launches name only their jobs, so new addresses need no new graph.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from rnnl.base.errors import InvalidArguments
from rnnl.base.lazy import lazy
from rnnl.descriptors.memory_desc import RUNTIME_DIM
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import contents
from rnnl.engines.contract.formulas import FormulaTable, Size
from rnnl.engines.contract.plan import Addresses, Entry, Run, Wiring, one_each
from rnnl.engines.contract.strips import round_up
from rnnl.engines.cpu.abi.fields import Relocation
from rnnl.engines.cuda.host.program import Part, Program
from rnnl.engines.cuda.host.records import GpuCall
from rnnl.engines.cuda.kernels.schedule import BAD_LENGTH
from rnnl.engines.cuda.plan.forward_pass import SCRATCHPAD, WORKSPACE, ForwardPass
from rnnl.engines.cuda.plan.launches import REPLAY_STEPS, Loop, on_device
from rnnl.engines.memory.buffers import bytes_at
from rnnl.engines.memory.device_buffers import ALIGNMENT, Allocation, Event, GrowingBuffer, release
from rnnl.engines.memory.device_queue import Queue
from rnnl.engines.memory.driver import Device, KernelLaunch, check_launches
from rnnl.engines.memory.engine import Stream, queue_of

_KEPT_SHAPES = 64  # of the calls that no formulas serve
_MEASURE = struct.Struct("4q").pack


class GpuLink(NamedTuple):
    lay_out: Callable[[Extent], ForwardPass]
    extent: Extent  # with runtime dims where they are the chain's
    args: Sequence[str]
    has_checkpoints: bool  # so its launches are listed for each segment
    checks_contents: bool


class GpuEntry(Entry):
    """All the links share one scratchpad, as they run one after the other."""

    def __init__(self, device: Device, links: Sequence[GpuLink], wiring: Wiring) -> None:
        self._device = device
        self._links = links
        self._wiring = wiring
        self._has_formulas = not any(link.has_checkpoints for link in links)
        self._idle: list[_Executor] = []
        self._of_extent = lru_cache(_KEPT_SHAPES)(partial(_program, device, links, wiring, FormulaTable()))
        self._explain = _explain if any(link.checks_contents for link in links) else None
        named = [pair for link, ports in zip(links, wiring.ports(1, 1)) for pair in zip(link.args, ports)]
        self._opaque = {port.slot for name, port in named if name in (SCRATCHPAD, WORKSPACE)}  # they may lie anywhere

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        queue_of(stream).begin()  # first: an error drops the executor, and to free its memory would spoil a capture
        try:
            executor = self._idle.pop()
        except IndexError:
            executor = _Executor(self._device)
        self._prepared(executor, stream, steps, batch, addresses, owners)()
        self._idle.append(executor)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        queue = queue_of(stream)
        queue.begin()
        run_one = one_each(lambda: self._prepared(_Executor(self._device), stream, steps, batch, addresses, owners))

        def begin_and_run() -> None:
            queue.begin()
            run_one()

        return begin_and_run

    def _prepared(
        self, executor: _Executor, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object
    ) -> Run:
        """Builds and uploads all that a call needs. Its result only launches, for as long as it has the executor."""
        program = self._general if steps and batch and self._has_formulas else self._of_extent(steps, batch)
        if program.is_empty:
            return lambda: None
        for slot in self._opaque:
            if addresses[slot] % ALIGNMENT:
                addresses = [*addresses[:slot], round_up(addresses[slot], ALIGNMENT), *addresses[slot + 1 :]]
        queue = queue_of(stream)
        if not executor.measure(program, queue, steps, batch):
            executor.measure(self._of_extent(steps, batch), queue, steps, batch)  # which raises for what is too large
        borrowed = executor.upload(stream, queue, addresses, queue.status if self._explain else 0)
        return partial(self._launch, executor, queue, owners, borrowed)

    def _launch(self, executor: _Executor, queue: Queue, owners: object, borrowed: object) -> None:
        """``borrowed`` must live until the work is queued. Its owner then reuses it only in the stream's order."""
        executor.launch(queue)
        queue.note(owners, self._explain)

    @lazy
    def _general(self) -> Program:
        """The program for any T and N but 0."""
        formulas = FormulaTable()
        return _program(self._device, self._links, self._wiring, formulas, formulas.steps, formulas.batch)


def _program(
    device: Device, links: Sequence[GpuLink], wiring: Wiring, formulas: FormulaTable, steps: Size, batch: Size
) -> Program:
    parts = []
    for link, ports in zip(links, wiring.ports(steps, batch)):
        own = [given if dim == RUNTIME_DIM else dim for dim, given in zip(link.extent, (steps, batch))]
        laid_out = link.lay_out(Extent._make([*own, *link.extent[2:]]))
        arguments = {name: Relocation(str(slot), offset) for name, (slot, offset) in zip(link.args, ports, strict=True)}
        parts.append(Part(laid_out.build(), 0 if SCRATCHPAD in arguments else laid_out.scratch.size, arguments))
    return Program(device, parts, formulas, wiring.slots)


class _Graph:
    def __init__(self, device: Device, launches: Iterable[KernelLaunch]) -> None:
        self.handle = device.new_graph(list(launches))
        release(self, device.free_graph, self.handle)


class _LoopGraphs:
    def __init__(self, device: Device, loop: Loop) -> None:
        self._jobs = jobs = Allocation(device, "the jobs", loop.commands[-1].job + loop.commands[-1].size)
        self._graphs = [_Graph(device, on_device(loop.unrolled(steps), device, jobs.address)) for steps in REPLAY_STEPS]
        self.handles = [jobs.address, *(graph.handle for graph in self._graphs)]


class _Executor:
    """The working state of one call at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._jobs = GrowingBuffer(device, "the jobs")
        self._scratch = GrowingBuffer(device, SCRATCHPAD)  # unless the stream lends one
        self._loops: dict[Loop, _LoopGraphs] = {}
        self._done: Event | None = None  # of the queue that was used last
        self._program: Program | None = None
        self._extent = (-1, -1)
        self._uploaded = b""  # the arguments for which the device has the jobs

    def measure(self, program: Program, queue: Queue, steps: int, batch: int) -> bool:
        """Gets ready for a call. False if the kernels cannot count so far."""
        if self._done is not queue.done:
            if self._done:  # that stream may still be at work on the jobs and the scratchpad
                self._device.follow(self._done.handle, queue.handle)
            self._done = queue.done
        if program is not self._program:
            self._take(program, queue)
        if (steps, batch) != self._extent:
            self._fill(self._pointer, _MEASURE(steps, batch, 0, -1))
            self._extent, self._needed = (steps, batch), self._call.scratchpad_needed
        return not self._record.too_large

    def upload(self, stream: Stream, queue: Queue, addresses: Addresses, status: int) -> object:
        """Gives the device the jobs for these addresses. Returns the scratchpad, if the stream has lent it."""
        borrowed = None
        if not self._needed:
            scratch = 0
        elif stream._lend:
            borrowed = stream._lend(self._needed)
            scratch = borrowed.data_ptr()
        else:
            scratch = self._scratch.address(self._needed, queue.handle)
        arguments = self._pack(*self._extent, 0, 0, scratch, *addresses, status, *self._own)
        if arguments != self._uploaded:
            self._uploaded = b""  # in case what follows fails
            self._fill(self._pointer, arguments)
            self._device.upload(self._own[0], self._image_of_jobs, queue.handle)
            self._uploaded = arguments
        return borrowed

    def launch(self, queue: Queue) -> None:
        check_launches(self._give(self._address, queue.handle))

    def _take(self, program: Program, queue: Queue) -> None:
        """Makes a working copy of a program, and the graphs that it lacks."""
        device, template = self._device, program.template
        self._program, self._extent, self._uploaded = None, (-1, -1), b""
        self._own = [self._jobs.address(program.job_bytes, queue.handle)]
        for loop in program.loops:
            self._loops[loop] = self._loops.get(loop) or _LoopGraphs(device, loop)
            self._own += self._loops[loop].handles
        if program.whole:
            self._whole = _Graph(device, on_device(program.whole, device, self._own[0]))
            self._own.append(self._whole.handle)
        self._words = template.image.copy()
        self._record = GpuCall.from_buffer(self._words.data)
        self._call, self._pointer = self._record.call, ctypes.byref(self._record)
        self._address = ctypes.addressof(self._record)
        self._image_of_jobs = bytes_at(self._record.jobs, program.job_bytes)
        self._fill, self._pack, self._give = template.enter, template.pack, program.give
        self._program = program


def _explain(code: int, detail: int, row: int, steps: int) -> InvalidArguments:
    return contents.bad_length(detail, row, steps) if code == BAD_LENGTH else contents.stale_workspace(detail)
