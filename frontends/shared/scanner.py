"""Scanner: a traced cell's primitives. It works on addresses, for any T and N, and keeps nothing for a shape.

Its callers check their own arrays or tensors, allocate all the memory, and keep it alive until the work is done.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from rnnl.base.lazy import lazy
from rnnl.cells.tracing.trace import Trace, target_of
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.cell_desc import CellDesc, matrices_of, with_captured
from rnnl.descriptors.enums import DataType, Direction, FpmathMode, PropKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, dense
from rnnl.descriptors.tensors import VALIDITY, Extent, gradient_name, is_sequence, is_weight, kind_of
from rnnl.engines.contract.plan import Plan
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.primitives.chain import Chain
from rnnl.primitives.primitive_desc import PrimitiveDesc

_ANY_EXTENT = Extent(RUNTIME_DIM, RUNTIME_DIM)
_KEPT_PASSES = 64


class Tensor(NamedTuple):
    """An argument or an output of a scan."""

    shape: tuple[int, ...]  # without T and N
    data_type: DataType
    is_transposed: bool = False  # a matrix that lies column by column


class Options(NamedTuple):
    engine: Engine
    reverse: bool
    validity: tuple[str, ...]  # of seq_lengths, mask and resets
    flags: tuple[str, ...] = ()
    checkpoint_interval: int = 0
    highest_isa: str | None = None  # RNNL_MAX_CPU_ISA, for callers that follow it from call to call
    batch_first: bool = False  # the sequences, the mask and the resets lie row by row
    left_out: tuple[str, ...] = ()  # the results that are not computed
    packs: bool = False  # the matrices come as the plan's layouts say
    fpmath_mode: FpmathMode = FpmathMode.strict


class Pass:
    """One primitive of a scan."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        self.pd = pd
        self.plan: Plan = pd._plan
        self.args = self.plan.args

    @lazy
    def chain(self) -> Chain:
        """It takes the addresses of ``args``, in that order. Its first use compiles."""
        return Chain.of(self.plan)

    def workspace_size(self, steps: int, batch: int) -> int:
        return self.plan.workspace_size(Extent(steps, batch))

    def run(self, stream: Stream, steps: int, batch: int, addresses: Mapping[str, int]) -> None:
        """``addresses`` has all of ``args``. The first run compiles."""
        self.chain.run(stream, steps, batch, [addresses[name] for name in self.args])


class Scanner:
    """Every tensor is dense, and has its type in ``types``. Any but a weight has one axis after T and N."""

    def __init__(self, name: str, trace: Trace, data_type: DataType, tensors: Mapping[str, Tensor]) -> None:
        """``data_type`` is that of the products. ``tensors`` are the caller's arguments and outputs."""
        self.name = name
        self.trace = trace
        self.data_type = data_type
        states = [state.source for state in trace.graph.states if state.target]
        self.results = (*trace.output_shapes, *map(target_of, states))
        self.arguments = tuple(name for name in tensors if name not in self.results)
        own = Tensor((), DataType.f32)  # a state that ``stopping`` has added, which starts from zeros
        everything = dict(tensors) | {target_of(name): tensors.get(name, own) for name in states}
        everything |= {name: Tensor(array.shape, DataType.f32) for name, array in trace.captured.items()}

        # Only the operands of products are ever made narrower than the caller has them.
        matrices = matrices_of(trace)
        self.types = {
            name: data_type if tensor.data_type == data_type or name in matrices else DataType.f32
            for name, tensor in everything.items()
        }
        self.layouts = {name: _layout(name, tensor, self.types[name]) for name, tensor in everything.items()}
        self.dims = {  # after T and N
            name: tuple(dim for dim in layout.dims if dim != RUNTIME_DIM) for name, layout in self.layouts.items()
        }
        self.learned = tuple(name for name in self.arguments if name not in trace.graph.fixed)
        self._passes: dict[object, Pass] = {}

    def forward(self, options: Options, is_training: bool) -> Pass:
        """It takes the arguments, the captured arrays, the validity and the results; in training a workspace too."""
        key = options, is_training
        if (found := self._passes.get(key)) is None:
            prop_kind = PropKind.forward_training if is_training else PropKind.forward_inference
            results = {name: self.layouts[name] for name in self.results if name not in options.left_out}
            found = self._new_pass(key, options, prop_kind, results, None)
        return found

    def backward(self, options: Options, seeded: tuple[str, ...], wanted: tuple[str, ...] | None = None) -> Pass:
        """In place of the results, it takes the gradients of those in ``seeded`` and of the arguments in ``wanted``.

        By default those are all in ``learned``. Nothing is computed for the others.
        """
        wanted = self.learned if wanted is None else wanted
        key = options, seeded, wanted
        if (found := self._passes.get(key)) is None:
            gradients = {gradient_name(name): self.layouts[name] for name in (*wanted, *seeded)}
            options = options._replace(flags=(*options.flags, "diff_weights_overwrite"))
            found = self._new_pass(key, options, PropKind.backward, gradients, self.forward(key[0], True).pd)
        return found

    def _new_pass(
        self,
        key: object,
        options: Options,
        prop_kind: PropKind,
        own: Mapping[str, MemoryDesc],
        hint: PrimitiveDesc | None,
    ) -> Pass:
        tensors = {name: self.layouts[name] for name in self.arguments} | dict(own)
        for name in options.validity:
            tensors[name] = MemoryDesc([RUNTIME_DIM] * len(kind_of(name).axes), VALIDITY[name])
        if options.packs:
            matrices = matrices_of(self.trace) & set(self.arguments)
            tensors |= {name: MemoryDesc(tensors[name].dims, self.types[name]) for name in matrices}
        if options.batch_first:
            tensors |= {name: _by_rows(layout) for name, layout in tensors.items() if is_sequence(name)}
        direction = Direction.right2left if options.reverse else Direction.left2right
        narrow = [name for name, data_type in self.types.items() if data_type != DataType.f32]
        desc = CellDesc(
            self.name, self.trace, prop_kind, direction, tensors, _ANY_EXTENT, self.data_type, options.flags, narrow
        )
        attr = PrimitiveAttr()
        attr.set_checkpoint_interval(options.checkpoint_interval)
        attr.set_fpmath_mode(options.fpmath_mode)
        if len(self._passes) >= _KEPT_PASSES:
            self._passes.clear()
        return self._passes.setdefault(key, Pass(PrimitiveDesc(with_captured(desc), options.engine, attr, hint=hint)))


def leading_dims(name: str, steps: int, batch: int) -> tuple[int, ...]:
    """Those of T and N that a tensor has."""
    return () if is_weight(name) else (steps, batch) if is_sequence(name) else (batch,)


def _layout(name: str, tensor: Tensor, data_type: DataType) -> MemoryDesc:
    if not is_weight(name):
        return MemoryDesc((*leading_dims(name, RUNTIME_DIM, RUNTIME_DIM), math.prod(tensor.shape)), data_type)
    if tensor.is_transposed:
        return MemoryDesc(tensor.shape, data_type, strides=(1, tensor.shape[0]))
    return dense(tensor.shape or (1,), data_type)


def _by_rows(sequence: MemoryDesc) -> MemoryDesc:
    return MemoryDesc(sequence.dims, sequence.data_type, "ntc"[: len(sequence.dims)])
