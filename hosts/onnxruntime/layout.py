"""A forward pass whose tensors lie as a host has them, and which runs on the host's threads alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rnnl.engines.contract.formulas import Whole
from rnnl.engines.contract.strips import dense_strides
from rnnl.engines.cpu.abi import pool
from rnnl.engines.cpu.abi.call_records import CallRecord, Launch, Pool
from rnnl.engines.cpu.abi.records import F32, Exchange
from rnnl.engines.cpu.plan.choices import Choices
from rnnl.engines.cpu.plan.forward_layout import ForwardLayout
from rnnl.engines.cpu.plan.kernel_set import KernelSet


def dims_of(choices: Choices, name: str, axes: str, steps: Whole, batch: Whole) -> list[Whole]:
    """The dims of a tensor as the host has it. ``axes`` has a letter for each: time, direction, row (n) and channel."""
    directions, channels = 1 + (choices.operation.desc.direction == "bidirectional_concat"), choices.layouts[name].dims
    width = channels[-1] // (directions if "d" in axes and choices.operation.tensors[name].is_sequence else 1)
    dims: dict[str, Whole] = {"t": steps, "d": directions, "n": batch, "c": width}
    return [dims[axis] for axis in axes]


class GuestKernels(KernelSet):
    def pool(self) -> bytes:
        """A pool without workers, so that only the host's threads run a call."""
        own = Pool.from_buffer_copy(pool.workers().record)
        own.workers = own.forked = 0  # unlike OpenMP, this host waits for no thread that a fork has left behind
        return bytes(own)


class GuestLayout(ForwardLayout):
    """The layout of one layer in f32. Each tensor in ``axes`` is dense in that order, or absent if it has none.

    Those without an axis of directions must lie as they are described. ``eager`` says that the host's threads spin
    between their jobs, so that even a short call gains by them.
    """

    def __init__(self, choices: Choices, kernels: KernelSet, axes: Mapping[str, str], eager: bool) -> None:
        self._axes = axes
        self._eager = eager
        super().__init__(choices, kernels)

    def exchange(self, name: str, start: int, narrow: bool, writes: bool) -> Exchange:
        record = super().exchange(name, start, narrow, writes)
        axes = self._axes.get(name)
        if axes == "":
            record.address = 0 if writes else self.zeros
            record.by_outer = record.by_direction = record.by_row = 0
        elif axes and "d" in axes:
            dims = dims_of(self.choices, name, axes, *self.extent[:2])
            strides = dict(zip(axes, dense_strides(tuple(dims), F32)))
            record.by_outer, record.by_direction, record.by_row = strides.get("t", 0), strides["d"], strides["n"]
        return record

    def fill(self) -> None:
        super().fill()
        if not self._axes["dst_layer"]:
            self.job.routine.outputs, self.job.routine.reverse_outputs = [], []

    def choose_threads(self, call: CallRecord, launches: Sequence[Launch]) -> None:
        super().choose_threads(call, launches)
        for launch in launches if self._eager else ():
            launch.long = True
