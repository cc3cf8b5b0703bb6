"""Program: the primitives of a recorded step, run on tensors' own memory, for every T and N."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnl.base import nests
from rnnl.cells.operations import Op
from rnnl.cells.tracing.integers import CHECKS, check_given, raise_failure
from rnnl.cells.tracing.trace import Example, Leaf, Trace, target_of, traced
from rnnl.descriptors.cell_desc import matrices_of
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.frontends.shared import scanner
from rnnl.frontends.torch.scan.aten import numpy_type
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.steps import Step
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.internals import _empty_strided_cpu, _len_torch_dispatch_stack
from rnnl.frontends.torch.support.tensors import DATA_TYPES, TORCH_TYPES
from rnnl.primitives.primitive_desc import PrimitiveDesc


class _Layout(NamedTuple):
    """A dense tensor whose shape is ``(T, N)[first_axis:] + dims``."""

    first_axis: int
    dims: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()  # of all the axes but T


_VALIDITY_LAYOUTS = {
    "seq_lengths": _Layout(1, (), torch.int32),
    "mask": _Layout(0, (), torch.uint8),
    "resets": _Layout(0, (), torch.uint8),
}


class Program:
    """Takes x, the state and the weights as its arguments, and gives the outputs and the final state as results.

    Each is dense, has its type in ``types``, and, unless it is a weight, one axis of units.
    """

    def __init__(self, name: str, step: Step, setting: StepSetting) -> None:
        self.name = name
        self.device = setting.device
        self.output_form = step.output_form
        self.step_results = tuple(step.results)
        given = [*setting.given, *step.weights]
        self.arguments = tuple(spec.name for spec in given)
        self.results = tuple(target_of(spec.name) for spec in step.results)
        self._reach = step.reach
        # A final state is the initial one if no step is valid.
        self._sources = [self._reached_from([name], len(step.results)) | {name} for name in step.reach]
        reached = frozenset[str]().union(*step.reach.values())
        self.learned = tuple(name in reached or not name.startswith("weights") for name in self.arguments)
        self.trace = trace = _trace_of(step, setting, given, self.learned)

        described = {name: scanner.Tensor(shape, DATA_TYPES.get(dtype, DataType.f32)) for name, shape, dtype in given}
        for name, shape, dtype in step.results:
            described.setdefault(name, scanner.Tensor(shape, DATA_TYPES.get(dtype, DataType.f32)))
        if trace.range_checks:
            described[CHECKS] = scanner.Tensor((1,), DataType.f32)
        self.scanner = scanner.Scanner(self.name, trace, DATA_TYPES[_type_of_products(step, setting, trace)], described)
        self.types = {name: TORCH_TYPES[data_type] for name, data_type in self.scanner.types.items()}
        self.dims = self.scanner.dims
        self.argument_types = tuple(self.types[name] for name in self.arguments)
        self.unlearned = tuple(position for position, is_learned in enumerate(self.learned) if not is_learned)
        # The positions of the arguments that need one axis of units, each with the count of the axes before that.
        self.reshaped = tuple(
            (position, len(scanner.leading_dims(name, 1, 1)))
            for position, (name, shape, _) in enumerate(given)
            if (len(shape) != 1 if position < len(setting.given) else not shape)
        )
        self._on_cpu = self.device.type == "cpu"
        self.have_gradients = lru_cache(maxsize=64)(self._have_gradients)
        self._wanted = lru_cache(maxsize=64)(self._find_wanted)
        self._captured = {
            name: torch.tensor(array, dtype=self.types[name], device=self.device).reshape(self.dims[name])
            for name, array in trace.captured.items()
        }
        self._captured_addresses = {name: tensor.data_ptr() for name, tensor in self._captured.items()}
        self._layouts = dict(_VALIDITY_LAYOUTS)
        for name, dims in self.dims.items():
            first_axis = 2 - len(scanner.leading_dims(name, 1, 1))
            strides = tuple(math.prod(dims[axis:]) for axis in range(first_axis == 2, len(dims) + 1))
            self._layouts[name] = self._layouts[f"diff_{name}"] = _Layout(first_axis, dims, self.types[name], strides)
        self._argument_shapes = [self._layouts[name][:2] for name in self.arguments]
        self._only_type = self.argument_types[0] if len(set(self.argument_types)) == 1 else None
        contents = [array.tobytes() for array in trace.captured.values()]
        reach = [sorted(names) for names in step.reach.values()]
        identity = repr((trace.digest, self.types, self.dims, self.learned, self.device, contents, reach))
        self.key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()

    def empty_results(self, x: Tensor) -> list[Tensor]:
        return self._empty(self.results, x)

    def empty_gradients(self, x: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        return self._empty(itertools.compress(self.arguments, wanted), x)

    def workspace_bound(self, validity: Sequence[str]) -> tuple[int, int]:
        options = scanner.Options(tensors.engine_for(self.device, 1), False, tuple(validity))
        return workspace_bound(self.scanner.forward(options, True).pd)

    def forward(
        self, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], reverse: bool, workspace_size: int | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The results and the workspace. A size of None gives it what it needs, and 0 means inference, with none."""
        x = arguments[0]
        is_training = workspace_size != 0
        forward = self.scanner.forward(self._options(validity, reverse), is_training)
        if workspace_size is None:
            workspace_size = forward.workspace_size(x.shape[0], x.shape[1])
        results = self._empty(self.scanner.results, x)
        workspace = tensors.workspace(workspace_size, x) if is_training else None
        self._run(forward, arguments, validity, workspace, self.scanner.results, results)
        named = dict(zip(self.scanner.results, results))
        if self.trace.range_checks and x.numel():
            raise_failure(self.trace.range_checks, named[CHECKS].max().item())
        return [named[name] for name in self.results], workspace

    def backward(
        self,
        arguments: Sequence[Tensor],
        validity: Mapping[str, Tensor],
        reverse: bool,
        workspace: Tensor,
        incoming: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor]:
        """The gradients of the arguments that are wanted. A result whose gradient is None contributes nothing."""
        names = tuple(itertools.compress(self.arguments, wanted))
        gradients = self._empty(names, arguments[0])
        seeds = {name: seed for name, seed in zip(self.results, incoming) if seed is not None}
        backward = self.scanner.backward(self._options(validity, reverse), tuple(seeds), names)
        others = {f"diff_{name}": seed for name, seed in seeds.items()} | dict(validity)
        self._run(backward, arguments, others, workspace, [f"diff_{name}" for name in names], gradients)
        return gradients

    def wanted(self, required: Sequence[bool], incoming: Sequence[Tensor | None], steps: Any) -> tuple[bool, ...]:
        """Whether each argument gets a gradient: it requires one, and a loop of so many steps would pass one to it."""
        enough = len(self.step_results) + 1  # for the longest of the ways back through the states
        are_seeded = tuple([seed is not None for seed in incoming])
        return self._wanted(tuple(required), are_seeded, min(steps, enough) if isinstance(steps, int) else enough)

    def _find_wanted(self, required: Sequence[bool], are_seeded: Sequence[bool], steps: int) -> tuple[bool, ...]:
        seeded = [spec.name for spec in itertools.compress(self.step_results, are_seeded)]
        reached = self._reached_from(seeded, steps - 1) if steps else frozenset(seeded)
        return tuple(is_required and name in reached for name, is_required in zip(self.arguments, required))

    def _have_gradients(self, required: tuple[bool, ...]) -> list[bool]:
        """Whether each result would require a gradient in a loop, given which of the arguments do."""
        wanted = set(itertools.compress(self.arguments, required))
        return [not wanted.isdisjoint(sources) for sources in self._sources]

    def _reached_from(self, results: Sequence[str], earlier_steps: int) -> frozenset[str]:
        """The arguments that the gradients of these results reach, in their own step and some earlier ones."""
        reached = frozenset[str]().union(*(self._reach[name] for name in results))
        for _ in range(earlier_steps):
            reached = reached.union(*(self._reach.get(name, ()) for name in reached))
        return reached

    def _options(self, validity: Mapping[str, Tensor], reverse: bool) -> scanner.Options:
        return _options_for(self.device, torch.get_num_threads(), reverse, tuple(validity))

    def _empty(self, names: Iterable[str], x: Tensor) -> list[Tensor]:
        """New tensors for a call on ``x``."""
        steps, batch, _ = x.shape
        is_plain = self._on_cpu and type(x) is Tensor and not _len_torch_dispatch_stack()
        made = []
        for name in names:
            first_axis, dims, dtype, strides = self._layouts[name]
            shape = (steps, batch)[first_axis:] + dims
            if is_plain and batch:  # this takes half the time of any other way to a new tensor
                made.append(_empty_strided_cpu(shape, strides if first_axis else (batch * strides[0], *strides), dtype))
            else:
                made.append(x.new_empty(shape, dtype=dtype))
        return made

    def _run(
        self,
        one_pass: scanner.Pass,
        arguments: Sequence[Tensor],
        others: Mapping[str, Tensor],
        workspace: Tensor | None,
        result_names: Sequence[str],
        results: Sequence[Tensor],
    ) -> None:
        """Runs a pass. It checks all but the results, which are new: a graph or a hook may hand over any tensor."""
        steps, batch, _ = arguments[0].shape
        device = self.device
        addresses = dict(self._captured_addresses)
        addresses.update(zip(result_names, map(Tensor.data_ptr, results)))
        copies = []  # which must outlive the run

        # Nearly always, the arguments have one type, and can all be read where they lie.
        leading = (steps, batch), (batch,), ()
        shapes = [leading[first_axis] + dims for first_axis, dims in self._argument_shapes]
        found = self._only_type and tensors.addresses(arguments, shapes, self._only_type, device)
        if found and len(found) == len(shapes):
            addresses.update(zip(self.arguments, found))
        else:
            others = {**dict(zip(self.arguments, arguments)), **others}
        for name, tensor in others.items():
            first_axis, dims, dtype, _ = self._layouts[name]
            shape = leading[first_axis] + dims
            found = tensors.addresses((tensor,), (shape,), dtype, device)
            if found is None:
                if name in self.arguments and not tensor.is_floating_point():
                    tensor = _as_floats(name, tensor, dtype)
                copies.append(tensors.as_described(name, tensor, shape, dtype, device))
                found = [copies[-1].data_ptr()]
            addresses[name] = found[0]
        if workspace is not None:
            size = max(workspace.numel(), one_pass.workspace_size(steps, batch))
            workspace = tensors.as_described("workspace", workspace, (size,), torch.uint8, device)
            addresses["workspace"] = workspace.data_ptr()
        one_pass.run(_stream_for(one_pass.pd.engine), steps, batch, addresses)


def _as_floats(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers or truth values as floats. Raises unless those are exact."""
    if tensor.itemsize > 2 and tensor.numel():
        smallest, largest = torch.aminmax(tensor if tensor.dtype.is_signed else tensor.double())
        check_given(name, tensor.dtype, int(smallest), int(largest))
    return tensor.to(dtype)


@lru_cache(maxsize=256)
def _options_for(device: torch.device, threads: int, reverse: bool, validity: tuple[str, ...]) -> scanner.Options:
    return scanner.Options(_engine_for(device, threads), reverse, validity)


_engine_for = lru_cache(maxsize=64)(tensors.engine_for)
_host_stream_for = lru_cache(maxsize=64)(tensors.stream_for)


def _stream_for(engine: Engine) -> Stream:
    """The stream of a call. Only the CPU's is kept, as PyTorch's current stream of a GPU may change."""
    return _host_stream_for(engine) if engine.kind == "cpu" else tensors.stream_for(engine)


def _type_of_products(step: Step, setting: StepSetting, trace: Trace) -> torch.dtype:
    """A narrow type if all the cell's products have it, as under autocast, and nothing else would be rounded."""
    types = step.product_types or {spec.dtype for spec in setting.given if spec.name.startswith("src_layer")}
    if len(types) != 1 or not types <= DATA_TYPES.keys():
        return torch.float32
    (dtype,) = types
    read_plainly = set(trace.graph.windows(Op.vector))
    for prelude in trace.preludes:
        read_plainly |= {*prelude.graph.windows(Op.vector), *(window.tensor for window in prelude.inputs)}
    wider = {spec.name for spec in step.weights if spec.dtype != dtype}
    return torch.float32 if wider & read_plainly & matrices_of(trace) else dtype


def workspace_bound(pd: PrimitiveDesc) -> tuple[int, int]:
    """A bound on the workspace that holds for any T and N: fixed bytes, and bytes for each step of each row."""
    least, most = (pd.arg_desc("workspace", steps=steps, batch=1024).size for steps in (0, 1))
    return 2 * pd.arg_desc("workspace", steps=1, batch=1).size + least, -(-most // 1024)


def _trace_of(step: Step, setting: StepSetting, given: Sequence[Any], learned: Sequence[bool]) -> Trace:
    def replay(*arguments: Any) -> Any:
        found = (nests.flattened(*pair)[1] for pair in zip(("src_layer", "src_iter", "weights"), arguments))
        return step.replay(setting.forms[1], {name: array for arrays in found for name, array in arrays.items()})

    leaves = tuple(
        Leaf(name, shape, np.dtype("f4") if dtype.is_floating_point else numpy_type(dtype))
        for name, shape, dtype in given
    )
    trace = traced(replay, Example((*setting.forms, nests.flattened("weights", [0] * len(step.weights))[0]), leaves))
    fixed = (*trace.graph.fixed, *(leaf.name for leaf, is_learned in zip(leaves, learned) if not is_learned))
    preludes = tuple(prelude._replace(graph=replace(prelude.graph, fixed=fixed)) for prelude in trace.preludes)
    return replace(trace, graph=replace(trace.graph, fixed=fixed), preludes=preludes)
