"""GpuEntry, which puts a call's launches on a stream.

With a fixed T and N, a call is one graph. Otherwise the few launches around the steps are made one by one, and the
steps are replays of graphs that serve every T and N. Launches name only their jobs, so new addresses need no new graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import contents
from rnnl.engines.contract.plan import Addresses, Entry, Plan, Run, one_each
from rnnl.engines.contract.strips import round_up
from rnnl.engines.cuda.kernels.schedule import BAD_LENGTH
from rnnl.engines.cuda.plan.forward_pass import SCRATCHPAD, STATUS, WORKSPACE
from rnnl.engines.cuda.plan.launches import CONSTANTS, JOBS, REPLAY_STEPS, Command, Launches, Loop, on_device
from rnnl.engines.memory.device_buffers import ALIGNMENT, Allocation, Event, GrowingBuffer, release
from rnnl.engines.memory.driver import Device, KernelLaunch
from rnnl.engines.memory.engine import Stream, queue_of


class PlannedCall(NamedTuple):
    launches: Launches
    scratch_bytes: int


class _Graph:
    def __init__(self, device: Device, launches: Iterable[KernelLaunch]) -> None:
        self.handle = device.new_graph(list(launches))
        release(self, device.free_graph, self.handle)


class _LoopGraphs:
    def __init__(self, device: Device, loop: Loop) -> None:
        self.jobs = Allocation(device, "the jobs", loop.commands[-1].job + loop.commands[-1].size)
        self.graphs = {
            steps: _Graph(device, on_device(loop.unrolled(steps), device, self.jobs.address)) for steps in REPLAY_STEPS
        }


class GpuEntry(Entry):
    def __init__(self, device: Device, planned: Callable[[Extent], PlannedCall], plan: Plan) -> None:
        self._names = plan.args
        self._described = extent_of(plan.desc)
        self._new_executor = partial(_Executor, device, planned, plan.desc.prop_kind == "backward")
        self._idle: list[_Executor] = []

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            executor = self._idle.pop()
        except IndexError:
            executor = self._new_executor()
        executor.bind(stream, *self._named(steps, batch, addresses), owners)()
        self._idle.append(executor)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        return one_each(lambda: self._new_executor().bind(stream, *self._named(steps, batch, addresses), owners))

    def _named(self, steps: int, batch: int, addresses: Addresses) -> tuple[Extent, dict[str, int]]:
        return self._described._replace(steps=steps, batch=batch), dict(zip(self._names, addresses, strict=True))


class _Executor:
    """The working state of one call at a time."""

    def __init__(self, device: Device, planned: Callable[[Extent], PlannedCall], is_backward: bool) -> None:
        self._device = device
        self._planned = planned
        self._is_backward = is_backward
        self._jobs = GrowingBuffer(device, "the jobs")
        self._scratch = GrowingBuffer(device, SCRATCHPAD)
        self._loops: dict[Loop, _LoopGraphs] = {}
        self._done: Event | None = None  # of the queue that was used last
        self._extent: Extent | None = None
        self._addresses: dict[str, int] = {}
        self._work: list[KernelLaunch | _Graph] = []
        self._buffers: dict[str, int] = {}  # of the loops

    def bind(self, stream: Stream, extent: Extent, addresses: dict[str, int], owners: object) -> Run:
        """A function that runs on these arguments, valid until the next ``bind``."""
        device = self._device
        queue = queue_of(stream)
        launches, scratch_bytes = self._planned(extent)
        if not launches.commands:
            return lambda: None
        if self._done and self._done is not queue.done:  # that stream may still be at work on the jobs and scratchpad
            device.follow(self._done.handle, queue.handle)
        self._done = queue.done
        prepared, self._extent = self._extent, None  # in case what follows fails
        if SCRATCHPAD not in addresses:
            addresses[SCRATCHPAD] = self._scratch.address(scratch_bytes, queue.handle)
        for name in addresses.keys() & (SCRATCHPAD, WORKSPACE):
            addresses[name] = round_up(addresses[name], ALIGNMENT)
        explain = _explain if "seq_lengths" in addresses or self._is_backward else None
        constants = launches.constants
        start = self._jobs.address(constants.size + launches.record_bytes, queue.handle)
        addresses |= {CONSTANTS: start, JOBS: start + constants.size, STATUS: queue.status if explain else 0}
        if extent != prepared:
            self._addresses = {}
            self._prepare(launches, addresses[JOBS])
        if addresses != self._addresses:
            records = launches.records(addresses | self._buffers).view(np.uint8)
            device.upload(start, np.concatenate([constants, records]), queue.handle)
            self._addresses = addresses
        self._extent = extent

        def run() -> None:
            queue.begin()
            for item in self._work:  # which also keeps the jobs and the scratchpad alive
                if isinstance(item, KernelLaunch):
                    device.launch(item, queue.handle)
                else:
                    device.replay(item.handle, queue.handle)
            queue.note(owners, explain)

        return run

    def _prepare(self, launches: Launches, jobs: int) -> None:
        """Make the graphs and the launches for a new T and N, whose records lie at the address ``jobs``."""
        device = self._device
        if not launches.varies:
            self._work = [_Graph(device, launches.on_device(device, jobs))]
            return
        loops = {}
        for loop in launches.loops:
            loops[loop.buffer] = self._loops[loop] = self._loops.get(loop) or _LoopGraphs(device, loop)
        self._buffers = {name: graphs.jobs.address for name, graphs in loops.items()}
        single = launches.on_device(device, jobs)
        self._work = [
            next(single) if isinstance(command, Command) else loops[command.loop.buffer].graphs[command.steps]
            for command in launches.commands
        ]


def _explain(code: int, detail: int, row: int, steps: int) -> InvalidArguments:
    return contents.bad_length(detail, row, steps) if code == BAD_LENGTH else contents.stale_workspace(detail)
