"""The GPU's implementations: the persistent kernel for small cells, and a graph of steps for everything."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial

from rnnl.cells.errors import InvalidArguments
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, packed, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc, sizes_of
from rnnl.descriptors.tensors import MATRICES, Sizes
from rnnl.engines.cells import stages_of
from rnnl.engines.cuda import compiler
from rnnl.engines.cuda.backward_pass import BackwardPass
from rnnl.engines.cuda.forward_pass import SCRATCHPAD, STATUS, TAPE_FORMAT, WORKSPACE, ForwardPass, Problem
from rnnl.engines.cuda.kernels.forward import Products
from rnnl.engines.cuda.kernels.schedule import BAD_LENGTH
from rnnl.engines.cuda.program import CONSTANTS, Program
from rnnl.engines.cuda.tensor import CHUNK, round_up
from rnnl.engines.cuda.tiles import Tiles
from rnnl.engines.runtime import contents, driver, precision
from rnnl.engines.runtime.device_buffers import ALIGNMENT, Allocation, release
from rnnl.engines.runtime.device_queue import Queue
from rnnl.engines.runtime.driver import Device
from rnnl.engines.runtime.engine import Engine, Stream, queue_of
from rnnl.engines.runtime.memory import Memory, address_of
from rnnl.engines.runtime.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice

PERSISTENT_UNITS = 128  # eight warps, which leaves each thread 255 registers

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
    tensors, sizes, backward = desc.tensors, sizes_of(desc), desc.prop_kind == "backward"
    multiple = CHUNK // DataType(tensors["weights_iter"].data_type or "f32").itemsize
    if persistent:
        if desc.prop_kind != "forward_inference" or precision.scheme_of(desc, attr) != "float":
            return "it is for float inference only"
        if sizes.hidden > PERSISTENT_UNITS:
            return f"the weights of more than {PERSISTENT_UNITS} units do not fit one multiprocessor"
        if sizes.initial != sizes.state or round_up(sizes.state, multiple) != round_up(sizes.hidden, multiple):
            return "the states differ too much in width"
    tiles = {
        name: Tiles(
            not backward or bool(attr.checkpoint_interval),
            backward,
            multiple,
            precision.matrix_scales(attr, name, tensor.dims) if tensor.data_type == "s8" else None,
        )
        for name, tensor in tensors.items()
        if name in MATRICES
    }
    for name, tensor in tensors.items():
        if packing_of(tensor) not in (None, tiles.get(name)):
            return repack_advice(name)
    layouts = {
        name: packed(tensor, tiles[name])
        if name in tiles and tensor.format_kind == "any"
        else plain_layout(name, tensor)
        for name, tensor in tensors.items()
    }
    products = Products(*(_operand_type(desc, attr, name) for name in MATRICES[:2]))
    return GpuPlan(Problem(desc, attr, layouts, tiles, stages_of(desc), products, persistent, processors), index)


def _operand_type(desc: RnnDesc, attr: Attributes, matrix: str) -> str:
    if precision.scheme_of(desc, attr) == "dynamic":
        return "s8" if precision.matrix_has_scales(attr, matrix) else "f32"
    # tf32 is as exact as f16 and has the range of bf16, so every mode but the strict one allows it.
    return (
        "tf32"
        if precision.state_type(desc) == "f32" and attr.fpmath_mode != "strict"
        else precision.state_type(desc).value
    )


class GpuPlan(Plan):
    tape_format = TAPE_FORMAT

    def __init__(self, problem: Problem, index: int) -> None:
        self.name = "gpu:persistent" if problem.persistent else "gpu:steps"
        self.problem, self.layouts, self._index = problem, dict(problem.layouts), index
        self._compiled = False

    def laid_out(self, sizes: Sizes) -> ForwardPass:
        return (BackwardPass if self.problem.desc.prop_kind == "backward" else ForwardPass)(self.problem, sizes)

    def scratchpad_size(self, sizes: Sizes) -> int:
        return self.laid_out(sizes).scratch.size + ALIGNMENT

    def workspace_size(self, sizes: Sizes) -> int:
        return self.laid_out(sizes).workspace.size + ALIGNMENT

    def compile(self) -> Callable[[], Executor]:
        """The kernels of one step. A long sequence may add the product with the larger tile when it is bound."""
        device, sizes = driver.device(self._index), sizes_of(self.problem.desc)
        if not self._compiled:
            one_step = sizes._replace(steps=1, batch=1 if sizes.batch == RUNTIME_DIM else sizes.batch)
            for call in self.laid_out(one_step).build().calls:
                compiler.loaded(device, call.recipe)
            self._compiled = True
        return partial(_Executor, self, device)


class _Graph:
    """A program on the device. Its launches name only their jobs, so new addresses need no new graph."""

    def __init__(self, device: Device, program: Program, scratch_bytes: int, queue: Queue) -> None:
        self.program, self.scratch_bytes, constants = program, scratch_bytes, program.constants
        self._storage = Allocation(device, "the jobs", constants.size + program.record_bytes)
        self.constants, self.records = self._storage.address, self._storage.address + constants.size
        self.addresses: dict[str, int] = {}
        self.handle = None
        if program.calls:
            self.handle = device.new_graph(list(program.launches(device, self.records)))
            release(self, device.free_graph, self.handle)
            if constants.size:
                device.upload(self.constants, constants, queue.handle)


class _Executor:
    def __init__(self, plan: GpuPlan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._graphs: dict[Sizes, _Graph] = {}
        self._scratch: Allocation | None = None
        self._queue: Callable[[], Queue | None] = lambda: None  # the one that was used last
        self._done = device.new_event()
        release(self, device.free_event, self._done)

    def bind(self, stream: Stream, memories: Mapping[str, Memory], sizes: Sizes) -> Run:
        device, queue = self._device, queue_of(stream)
        if self._queue() is not queue:  # another stream may still be at work on the jobs and the scratchpad
            device.follow(self._done, queue.handle)
            self._queue = weakref.ref(queue)
        graph = self._graphs.get(sizes) or self._prepare(sizes, queue)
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
        explain = _explain if "seq_lengths" in memories or self._plan.problem.desc.prop_kind == "backward" else None
        addresses |= {CONSTANTS: graph.constants, STATUS: queue.status if explain else 0}
        if addresses != graph.addresses:
            device.upload(graph.records, graph.program.records(addresses), queue.handle)
            graph.addresses = addresses

        def run() -> None:
            device.replay(graph.handle, queue.handle)
            device.record(self._done, queue.handle)
            queue.note(memories, explain)

        return run

    def _prepare(self, sizes: Sizes, queue: Queue) -> _Graph:
        if len(self._graphs) == _KEPT_SHAPES:
            del self._graphs[next(iter(self._graphs))]
        plan = self._plan.laid_out(sizes)
        graph = self._graphs[sizes] = _Graph(self._device, plan.build(), plan.scratch.size, queue)
        return graph


def _explain(code: int, detail: int, row: int, steps: int) -> InvalidArguments:
    return contents.bad_length(detail, row, steps) if code == BAD_LENGTH else contents.stale_workspace(detail)
