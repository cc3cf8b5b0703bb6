"""Program: the primitives of a recorded step, run on tensors' own memory, for every T and N."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnl.cells import nests
from rnnl.cells.tracing.integers import CHECKS, check_given, raise_failure
from rnnl.cells.tracing.trace import Example, Leaf, Trace, target_of, traced
from rnnl.descriptors.cell_desc import CellDesc, dense, matrices_of
from rnnl.descriptors.enums import Direction, PropKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.tensors import VALIDITY, Extent, is_sequence
from rnnl.engines.runtime.engine import Engine
from rnnl.frontends.torch import tensors
from rnnl.frontends.torch.scan.aten import numpy_type
from rnnl.frontends.torch.scan.records import Setting
from rnnl.frontends.torch.scan.steps import Step
from rnnl.frontends.torch.tensors import DATA_TYPES
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc

_ANY_EXTENT = Extent(RUNTIME_DIM, RUNTIME_DIM)


class Program:
    """Its arguments are x, the state and the weights, and its results the outputs and the final state.

    Each is dense, has its type in ``types``, and, unless it is a weight, one axis of units.
    """

    def __init__(self, name: str, step: Step, setting: Setting) -> None:
        self.name, self.device = name, setting.device
        self.output_form, self.step_results = step.output_form, tuple(step.results)
        given = [*setting.given, *step.weights]
        self.arguments = tuple(rows.name for rows in given)
        self.results = tuple(target_of(rows.name) for rows in step.results)
        self._reach = step.reach
        # A final state is the initial one if no step is valid.
        self._sources = [self._reached_from([name], len(step.results)) | {name} for name in step.reach]
        reached = frozenset[str]().union(*step.reach.values())
        self.learned = tuple(name in reached or not name.startswith("weights") for name in self.arguments)
        self.trace = trace = _trace_of(step, setting, given, self.learned)

        self._type = _type_of_products(step, setting, trace)
        narrow = matrices_of(trace)
        self.types = {
            name: self._type if dtype == self._type or name in narrow else torch.float32 for name, _, dtype in given
        }
        self.dims = {
            name: (shape or (1,)) if name.startswith("weights") else (math.prod(shape),) for name, shape, _ in given
        }
        for name, (source, shape, dtype) in zip(self.results, step.results):
            self.types[name] = self.types.get(source, self._type if dtype == self._type else torch.float32)
            self.dims[name] = (math.prod(shape),)
        if trace.range_checks:
            self.types[CHECKS], self.dims[CHECKS] = torch.float32, (1,)
        self._captured = {
            name: torch.tensor(array, dtype=self._type if name in narrow else torch.float32, device=self.device)
            for name, array in trace.captured.items()
        }
        contents = [array.tobytes() for array in trace.captured.values()]
        reach = [sorted(names) for names in step.reach.values()]
        identity = repr((trace.digest, self.types, self.dims, self.learned, self.device, contents, reach))
        self.key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()

    def empty_results(self, x: Tensor) -> list[Tensor]:
        return [
            x.new_empty((*x.shape[not is_sequence(name) : 2], *self.dims[name]), dtype=self.types[name])
            for name in self.results
        ]

    def empty_gradients(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensor.new_empty(tensor.shape, dtype=self.types[name])
            for tensor, name, is_learned in zip(arguments, self.arguments, self.learned)
            if is_learned
        ]

    def workspace_bound(self, validity: Sequence[str]) -> tuple[int, int]:
        engine = tensors.engine_for(self.device, 1)
        return workspace_bound(PrimitiveDesc(self.desc("forward_training", False, validity), engine))

    def forward(
        self, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], reverse: bool, workspace_size: int | None
    ) -> list[Tensor]:
        """The results, and then the workspace: of the size that it needs for None, and for 0 empty, with no tape."""
        x, prop = arguments[0], "forward_inference" if workspace_size == 0 else "forward_training"
        primitive, results = self._primitive(prop, reverse, validity), self.empty_results(x)
        if workspace_size is None:
            workspace_size = primitive.pd.arg_desc("workspace", steps=x.shape[0], batch=x.shape[1]).size
        workspace = tensors.workspace(workspace_size, x)
        named = self._in_types(arguments) | {**dict(zip(self.results, results)), **validity}
        if self.trace.range_checks:
            named[CHECKS] = x.new_empty((*x.shape[:2], 1), dtype=torch.float32)
        self._execute(primitive, named | ({"workspace": workspace} if workspace_size else {}))
        if self.trace.range_checks and x.numel():
            raise_failure(self.trace.range_checks, named[CHECKS].max().item())
        return [*results, workspace]

    def backward(
        self,
        arguments: Sequence[Tensor],
        validity: Mapping[str, Tensor],
        reverse: bool,
        workspace: Tensor,
        incoming: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """The gradients of the arguments that are learned. A result whose gradient is None contributes nothing."""
        gradients = self.empty_gradients(arguments)
        learned = [name for name, is_learned in zip(self.arguments, self.learned) if is_learned]
        seeds = {name: tensors.dense(seed) for name, seed in zip(self.results, incoming) if seed is not None}
        named = self._in_types(arguments) | {**validity, "workspace": workspace}
        named |= seeds  # no kernel reads the results again, so the caller may change them
        named |= {f"diff_{name}": tensor for name, tensor in (*seeds.items(), *zip(learned, gradients))}
        self._execute(self._primitive("backward", reverse, validity, tuple(seeds)), named)
        return gradients

    def have_gradients(self, required: Sequence[bool]) -> list[bool]:
        """Whether each result would require a gradient in a loop, given which of the arguments do."""
        wanted = set(itertools.compress(self.arguments, required))
        return [not wanted.isdisjoint(sources) for sources in self._sources]

    def _reached_from(self, results: Sequence[str], earlier_steps: int) -> frozenset[str]:
        """The arguments that the gradients of these results reach, in their own step and some earlier ones."""
        reached = frozenset[str]().union(*(self._reach[name] for name in results))
        for _ in range(earlier_steps):
            reached = reached.union(*(self._reach.get(name, ()) for name in reached))
        return reached

    def where_reached(
        self, gradients: Sequence[Tensor], incoming: Sequence[Tensor | None], steps: Any
    ) -> list[Tensor | None]:
        """A gradient for each argument, which is None where a loop of so many steps would pass none to it."""
        seeded = [rows.name for rows, seed in zip(self.step_results, incoming) if seed is not None]
        longest = len(self.step_results)  # of the ways back through the states
        reached = self._reached_from(seeded, min(steps - 1, longest) if isinstance(steps, int) else longest)
        if isinstance(steps, int) and not steps:
            reached = frozenset(seeded)
        learned = [name for name, is_learned in zip(self.arguments, self.learned) if is_learned]
        found = dict(zip(learned, gradients))
        return [found[name] if name in reached else None for name in self.arguments]

    def desc(self, prop: str, reverse: bool, validity: Sequence[str], seeded: Sequence[str] = ()) -> CellDesc:
        """``seeded`` has the results whose gradients a backward pass gets."""
        layouts = {}
        for name, dims in self.dims.items():
            kind = DATA_TYPES[self.types[name]]
            is_weight, extent = name.startswith("weights"), _ANY_EXTENT[not is_sequence(name) : 2]
            if prop != "backward" or name in (*self.arguments, *seeded):
                layouts[name] = dense(dims, kind) if is_weight else MemoryDesc((*extent, *dims), kind)
        if prop == "backward":
            layouts |= {f"diff_{name}": it for name, it in layouts.items() if name not in self.trace.graph.fixed}
        layouts |= {name: MemoryDesc(_ANY_EXTENT[name == "seq_lengths" : 2], VALIDITY[name]) for name in validity}
        direction = Direction.right2left if reverse else Direction.left2right
        flags, kind = "diff_weights_overwrite" if prop == "backward" else None, DATA_TYPES[self._type]
        narrow = [name for name, dtype in self.types.items() if dtype == self._type != torch.float32]
        desc = CellDesc(self.name, self.trace, PropKind(prop), direction, layouts, _ANY_EXTENT, kind, flags, narrow)
        return desc.with_captured()

    def _in_types(self, arguments: Sequence[Tensor]) -> dict[str, Tensor]:
        """The arguments by name, with integers and truth values as floats."""
        named = dict(zip(self.arguments, arguments))
        for name, tensor in named.items():
            if not tensor.is_floating_point():
                if tensor.itemsize > 2 and tensor.numel():
                    smallest, largest = torch.aminmax(tensor if tensor.dtype.is_signed else tensor.double())
                    check_given(name, tensor.dtype, int(smallest), int(largest))
                named[name] = tensor.to(self.types[name])
        return named

    def _primitive(
        self, prop: str, reverse: bool, validity: Mapping[str, Tensor], seeded: tuple[str, ...] = ()
    ) -> Primitive:
        engine = tensors.engine_for(self.device, torch.get_num_threads())
        return _primitive(self, prop, reverse, tuple(validity), seeded, engine)

    def _execute(self, primitive: Primitive, named: Mapping[str, Tensor]) -> None:
        args = {name: tensors.dense(tensor.detach()) for name, tensor in named.items()}
        primitive.execute(tensors.stream_for(primitive.pd.engine), args | self._captured)


def _type_of_products(step: Step, setting: Setting, trace: Trace) -> torch.dtype:
    """A narrow type if all the cell's products have it, as under autocast, and nothing else would be rounded."""
    types = step.product_types or {rows.dtype for rows in setting.given if rows.name.startswith("src_layer")}
    if len(types) != 1 or not types <= DATA_TYPES.keys():
        return torch.float32
    (dtype,) = types
    read_plainly = set(trace.graph.windows("vector"))
    for prelude in trace.preludes:
        read_plainly |= {*prelude.graph.windows("vector"), *(window.tensor for window in prelude.inputs)}
    wider = {rows.name for rows in step.weights if rows.dtype != dtype}
    return torch.float32 if wider & read_plainly & matrices_of(trace) else dtype


def workspace_bound(pd: PrimitiveDesc) -> tuple[int, int]:
    """Bytes, and more for each step of each row, for a graph that must know the size before T and N."""
    least, most = (pd.arg_desc("workspace", steps=steps, batch=1024).size for steps in (0, 1))
    return 2 * pd.arg_desc("workspace", steps=1, batch=1).size + least, -(-most // 1024)


@lru_cache(maxsize=128)
def _primitive(
    program: Program, prop: str, reverse: bool, validity: tuple[str, ...], seeded: tuple[str, ...], engine: Engine
) -> Primitive:
    hint = _primitive(program, "forward_training", reverse, validity, (), engine).pd if prop == "backward" else None
    return Primitive(PrimitiveDesc(program.desc(prop, reverse, validity, seeded), engine, hint=hint))


def _trace_of(step: Step, setting: Setting, given: Sequence[Any], learned: Sequence[bool]) -> Trace:
    def replay(*arguments: Any) -> Any:
        found = (nests.flattened(*pair)[1] for pair in zip(("src_layer", "src_iter", "weights"), arguments))
        return step.replay(setting.forms[1], {name: it for arrays in found for name, it in arrays.items()})

    leaves = tuple(
        Leaf(name, shape, np.dtype("f4") if dtype.is_floating_point else numpy_type(dtype))
        for name, shape, dtype in given
    )
    trace = traced(replay, Example((*setting.forms, nests.flattened("weights", [0] * len(step.weights))[0]), leaves))
    fixed = (*trace.graph.fixed, *(leaf.name for leaf, is_learned in zip(leaves, learned) if not is_learned))
    preludes = tuple(it._replace(graph=replace(it.graph, fixed=fixed)) for it in trace.preludes)
    return replace(trace, graph=replace(trace.graph, fixed=fixed), preludes=preludes)
