"""The GPU's implementations: the persistent kernel for small cells, and a graph of steps for everything."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial

from rnnl.cells.errors import InvalidArguments
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import RUNTIME_DIM, packed, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc, extent_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.cuda import compiler
from rnnl.engines.cuda.backward_pass import BackwardPass
from rnnl.engines.cuda.forward_pass import SCRATCHPAD, STATUS, TAPE_FORMAT, WORKSPACE, Decisions, ForwardPass
from rnnl.engines.cuda.kernels.schedule import BAD_LENGTH
from rnnl.engines.cuda.launches import CONSTANTS, Launches
from rnnl.engines.cuda.packing import fragments_for
from rnnl.engines.cuda.phases import not_persistent
from rnnl.engines.runtime import contents, driver, precision
from rnnl.engines.runtime.device_buffers import ALIGNMENT, Allocation, release
from rnnl.engines.runtime.device_queue import Queue
from rnnl.engines.runtime.driver import Device
from rnnl.engines.runtime.engine import Engine, Stream, queue_of
from rnnl.engines.runtime.memory import Memory, address_of
from rnnl.engines.runtime.operation import Operation
from rnnl.engines.runtime.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice
from rnnl.engines.runtime.strips import round_up

_KEPT_SHAPES = 16


def _plan(persistent: bool, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    return plan_for(persistent, desc, attr, driver.device(engine.index).processors, engine.index)


IMPLEMENTATIONS = (
    Implementation("gpu:persistent", partial(_plan, True)),
    Implementation("gpu:steps", partial(_plan, False)),
)


def plan_for(persistent: bool, desc: RnnDesc, attr: Attributes, processors: int, index: int = 0) -> GpuPlan | str:
    """The plan for a device with so many multiprocessors, or the reason for declining."""
    if reason := precision.objection(desc, attr):
        return reason
    operation = Operation(desc, attr)
    if persistent:
        if desc.prop_kind != "forward_inference" or operation.scheme != "float":
            return "it is for float inference only"
        if reason := not_persistent(operation.forward):
            return reason
    fragments = {name: fragments_for(operation, name) for name in operation.matrices}
    layouts = {}
    for name, tensor in desc.tensors.items():
        own = fragments[name] if name in fragments and operation.can_be_packed(name) else None
        if packing_of(tensor) not in (None, own):
            return repack_advice(name)
        layouts[name] = packed(tensor, own) if own and tensor.format_kind == "any" else plain_layout(name, tensor)
    return GpuPlan(Decisions(operation, layouts, fragments, persistent, processors), index)


class GpuPlan(Plan):
    tape_format = TAPE_FORMAT

    def __init__(self, decisions: Decisions, index: int) -> None:
        self.name = "gpu:persistent" if decisions.persistent else "gpu:steps"
        self.operation, self.layouts = decisions.operation, dict(decisions.layouts)
        self._decisions, self._index, self._compiled = decisions, index, False

    def laid_out(self, extent: Extent) -> ForwardPass:
        return (BackwardPass if self.operation.is_backward else ForwardPass)(self._decisions, extent)

    def scratchpad_size(self, extent: Extent) -> int:
        return self.laid_out(extent).scratch.size + ALIGNMENT

    def workspace_size(self, extent: Extent) -> int:
        return self.laid_out(extent).workspace.size + ALIGNMENT

    def compile(self) -> Callable[[], Executor]:
        """The kernels of one step. A long sequence may add the product with the larger tile when it is bound."""
        device, extent = driver.device(self._index), extent_of(self.operation.desc)
        if not self._compiled:
            one_step = extent._replace(steps=1, batch=1 if extent.batch == RUNTIME_DIM else extent.batch)
            for command in self.laid_out(one_step).build().commands:
                compiler.loaded(device, command.recipe)
            self._compiled = True
        return partial(_Executor, self, device)


class _Graph:
    """Launches on the device. They name only their jobs, so new addresses need no new graph."""

    def __init__(self, device: Device, launches: Launches, scratch_bytes: int, queue: Queue) -> None:
        self.launches, self.scratch_bytes, constants = launches, scratch_bytes, launches.constants
        self._storage = Allocation(device, "the jobs", constants.size + launches.record_bytes)
        self.constants, self.records = self._storage.address, self._storage.address + constants.size
        self.addresses: dict[str, int] = {}
        self.handle = None
        if launches.commands:
            self.handle = device.new_graph(list(launches.on_device(device, self.records)))
            release(self, device.free_graph, self.handle)
            if constants.size:
                device.upload(self.constants, constants, queue.handle)


class _Executor:
    def __init__(self, plan: GpuPlan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._graphs: dict[Extent, _Graph] = {}
        self._scratch: Allocation | None = None
        self._queue: Callable[[], Queue | None] = lambda: None  # the one that was used last
        self._done = device.new_event()
        release(self, device.free_event, self._done)

    def bind(self, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> Run:
        device, queue = self._device, queue_of(stream)
        if self._queue() is not queue:  # another stream may still be at work on the jobs and the scratchpad
            device.follow(self._done, queue.handle)
            self._queue = weakref.ref(queue)
        graph = self._graphs.get(extent) or self._prepare(extent, queue)
        if graph.handle is None:
            return lambda: None
        addresses = {name: address_of(memory) for name, memory in memories.items()}
        if SCRATCHPAD not in addresses:
            if not self._scratch or self._scratch.size < graph.scratch_bytes:
                self._scratch = None  # freed first
                self._scratch = Allocation(device, SCRATCHPAD, graph.scratch_bytes)
            addresses[SCRATCHPAD] = self._scratch.address
        for name in addresses.keys() & (SCRATCHPAD, WORKSPACE):
            addresses[name] = round_up(addresses[name], ALIGNMENT)
        explain = _explain if "seq_lengths" in memories or self._plan.operation.is_backward else None
        addresses |= {CONSTANTS: graph.constants, STATUS: queue.status if explain else 0}
        if addresses != graph.addresses:
            device.upload(graph.records, graph.launches.records(addresses), queue.handle)
            graph.addresses = addresses

        def run() -> None:
            device.replay(graph.handle, queue.handle)
            device.record(self._done, queue.handle)
            queue.note(memories, explain)

        return run

    def _prepare(self, extent: Extent, queue: Queue) -> _Graph:
        if len(self._graphs) == _KEPT_SHAPES:
            del self._graphs[next(iter(self._graphs))]
        plan = self._plan.laid_out(extent)
        graph = self._graphs[extent] = _Graph(self._device, plan.build(), plan.scratch.size, queue)
        return graph


def _explain(code: int, detail: int, row: int, steps: int) -> InvalidArguments:
    return contents.bad_length(detail, row, steps) if code == BAD_LENGTH else contents.stale_workspace(detail)
