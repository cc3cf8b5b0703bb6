"""Program: the primitives of a recorded step, run on tensors' own memory, for every T and N."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments
from rnnl.cells.operations import PLAIN_READERS
from rnnl.cells.tracing.integers import CHECKS, check_given, failure_of
from rnnl.cells.tracing.stopping import LENGTHS, stopping
from rnnl.cells.tracing.trace import Example, Leaf, Trace, target_of, traced
from rnnl.descriptors.cell_desc import matrices_of
from rnnl.descriptors.enums import DataType, FpmathMode
from rnnl.descriptors.tensors import gradient_name, is_sequence
from rnnl.frontends.shared import scanner
from rnnl.frontends.torch.scan.aten.types import numpy_type
from rnnl.frontends.torch.scan.launches import Launch, Layout
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.steps import Step, TensorSpec
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.tensors import DATA_TYPES, TORCH_TYPES
from rnnl.primitives.primitive_desc import PrimitiveDesc

_KEPT = 64  # entries of each cache
_VALIDITY_LAYOUTS = {
    "seq_lengths": Layout(1, (), torch.int32),
    "mask": Layout(0, (), torch.uint8),
    "resets": Layout(0, (), torch.uint8),
}


class Program:
    """Its arguments are x, the state, the constants, the weights and the draws; its results, outputs and final state.

    Each is dense, has its type in ``types``, and, unless it is a weight, one axis of units.
    """

    def __init__(self, name: str, step: Step, setting: StepSetting) -> None:
        self.name = name
        self.step = step
        self.setting = setting
        self.device = setting.device
        # Where rows stop, the last output is the condition, which becomes the rows' lengths: a last result.
        output_form = step.output_form.parts[0] if setting.stops else step.output_form  # type: ignore[union-attr]
        kept = {*nests.names(output_form), *nests.names(setting.forms[1])}
        self.step_results = tuple(spec for spec in step.results if spec.name in kept)
        order = [spec.name for spec in self.step_results]
        self.output_of = nests.builder(output_form, order)  # of a list of the results
        self.state_of = nests.builder(setting.forms[1], order)
        self.draws = tuple(step.draws)
        given = [*setting.given, *step.weights, *(TensorSpec(it.name, (it.width,), it.dtype) for it in step.draws)]
        self.given = tuple(given)  # in the cell's shapes and types
        self.arguments = tuple(spec.name for spec in given)
        self.results = tuple(target_of(spec.name) for spec in self.step_results) + (LENGTHS,) * setting.stops
        self._reach = step.reach
        # A final state is the initial one if no step is valid.
        self._sources = [self._reached_from([name], len(step.results)) | {name} for name in step.reach]
        reached = frozenset[str]().union(*step.reach.values())
        self.learned = tuple(name in reached or not name.startswith("weights") for name in self.arguments)
        self.trace = trace = _trace_of(step, setting, given, self.learned)

        described = {name: scanner.Tensor(shape, DATA_TYPES.get(dtype, DataType.f32)) for name, shape, dtype in given}
        for name, shape, dtype in self.step_results:
            described.setdefault(name, scanner.Tensor(shape, DATA_TYPES.get(dtype, DataType.f32)))
        if trace.range_checks:
            described[CHECKS] = scanner.Tensor((1,), DataType.f32)
        self.scanner = scanner.Scanner(self.name, trace, DATA_TYPES[_type_of_products(step, setting, trace)], described)
        self.types = {name: TORCH_TYPES[data_type] for name, data_type in self.scanner.types.items()}
        self.dims = self.scanner.dims
        uses_tf32 = setting.allows_tf32 and self.scanner.data_type == DataType.f32
        self._fpmath_mode = FpmathMode.tf32 if uses_tf32 else FpmathMode.strict
        self.argument_types = tuple(self.types[name] for name in self.arguments)
        self.unlearned = tuple(position for position, is_learned in enumerate(self.learned) if not is_learned)
        # The positions of the arguments that need one axis of units, each with the count of the axes before that.
        self.reshaped = tuple(
            (position, len(scanner.leading_dims(name, 1, 1)))
            for position, (name, shape, _) in enumerate(given)
            if (len(shape) != 1 if position < len(setting.given) else not shape)
        )
        # Those that may have another type or device, in a call of this setting. A number's tensor has the default type.
        self.converted = tuple(
            position
            for position, (name, shape, dtype) in enumerate(given)
            if dtype is not self.types[name] or not shape or self.device.type != "cpu"
        )
        # The positions of the results that the cell gives in another shape or type.
        self.restored = tuple(
            position
            for position, (spec, name) in enumerate(zip(self.step_results, self.results))
            if len(spec.shape) != 1 or spec.dtype is not self.types[name]
        )
        self._launches: dict[object, Launch] = {}
        self.have_gradients = lru_cache(maxsize=_KEPT)(self._have_gradients)
        self._wanted = lru_cache(maxsize=_KEPT)(self._find_wanted)
        self._captured = {
            name: torch.tensor(array, dtype=self.types[name], device=self.device).reshape(self.dims[name])
            for name, array in trace.captured.items()
        }
        self._layouts = dict(_VALIDITY_LAYOUTS)
        for name, dims in self.dims.items():
            first_axis = 2 - len(scanner.leading_dims(name, 1, 1))
            layout = Layout(first_axis, dims, self.types[name], is_cleared=setting.stops)
            self._layouts[name] = self._layouts[gradient_name(name)] = layout
        # The scanner's results may have an order of their own, and the checks too.
        self._positions = [self.scanner.results.index(name) for name in self.results]
        contents = [array.tobytes() for array in trace.captured.values()]
        reach = [sorted(names) for names in step.reach.values()]
        traits = self.types, self.dims, self.learned, self.device, self._fpmath_mode, step.functions
        identity = repr((trace.digest, *traits, contents, reach))
        self.key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()

    def empty_results(self, x: Tensor) -> list[Tensor]:
        return [self._layouts[name].empty(x) for name in self.results]

    def empty_gradients(self, x: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        return [self._layouts[name].empty(x) for name in itertools.compress(self.arguments, wanted)]

    def workspace_bound(self, validity: Sequence[str]) -> tuple[int, int]:
        options = self._options(1, False, tuple(validity))
        return workspace_bound(self.scanner.forward(options, True).pd)

    def forward(
        self, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], reverse: bool, workspace_size: int | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The results and the workspace. A size of None gives it what it needs, and 0 means inference, with none."""
        x = arguments[0]
        is_training = workspace_size != 0
        launch = self._launch(reverse, tuple(validity), is_training)
        if workspace_size is None:
            workspace_size = launch.one_pass.workspace_size(x.shape[0], x.shape[1])
        workspace = tensors.workspace(workspace_size, x) if is_training else None
        results = launch.run([*arguments, *validity.values()], workspace)
        if self.trace.range_checks or launch.converts_integers:
            self._check(arguments, validity, results)
        return [*map(results.__getitem__, self._positions)], workspace

    def _check(self, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], results: Sequence[Tensor]) -> None:
        """Raises if an index or an integer was out of range, at a step that is valid."""
        steps, batch, _ = arguments[0].shape
        if self.setting.stops and batch:
            validity = {"seq_lengths": results[self.scanner.results.index(LENGTHS)][:, 0]}
            steps = int(validity["seq_lengths"].max())
        failure = None
        checks = self.trace.range_checks
        if checks and steps * batch and (failed := results[self.scanner.results.index(CHECKS)][:steps].max().item()):
            failure = failure_of(checks, failed)
        if not isinstance(failure, InvalidArguments):  # an index is out of bounds, however it was rounded
            for name, tensor in zip(self.arguments, arguments):
                if not tensor.is_floating_point() and tensor.itemsize > 2:
                    _check_exact(name, _at_valid_steps(tensor[:steps], validity) if is_sequence(name) else tensor)
        if failure:  # only now, as it may just follow from an argument that is too large
            raise failure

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
        seeds = {name: seed for name, seed in zip(self.results, incoming) if seed is not None}
        launch = self._launch(reverse, tuple(validity), True, tuple(seeds), tuple(wanted))
        return launch.run([*arguments, *validity.values(), *seeds.values()], workspace)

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

    def _launch(self, *request: Any) -> Launch:
        """What ``_new_launch`` gives, on PyTorch's present number of threads."""
        key: tuple[Any, ...] = (torch.get_num_threads(), *request)
        if (launch := self._launches.get(key)) is None:
            if len(self._launches) >= _KEPT:
                self._launches.clear()
            launch = self._launches[key] = self._new_launch(*key)
        return launch

    def _options(self, threads: int, reverse: bool, validity: tuple[str, ...]) -> scanner.Options:
        return scanner.Options(_engine_for(self.device, threads), reverse, validity, fpmath_mode=self._fpmath_mode)

    def _new_launch(
        self,
        threads: int,
        reverse: bool,
        validity: tuple[str, ...],
        is_training: bool,
        seeded: tuple[str, ...] = (),
        wanted: tuple[bool, ...] = (),
    ) -> Launch:
        """The backward pass if ``wanted`` is given, and otherwise the forward one."""
        options = self._options(threads, reverse, validity)
        if wanted:
            learned = tuple(itertools.compress(self.arguments, wanted))
            one_pass = self.scanner.backward(options, seeded, learned)
            results = tuple(map(gradient_name, learned))
        else:
            one_pass = self.scanner.forward(options, is_training)
            results = self.scanner.results
        read = {name: self._layouts[name] for name in (*self.arguments, *validity, *map(gradient_name, seeded))}
        return Launch(one_pass, self._captured, read, {name: self._layouts[name] for name in results})


_engine_for = lru_cache(maxsize=_KEPT)(tensors.engine_for)


def _at_valid_steps(sequence: Tensor, validity: Mapping[str, Tensor]) -> Tensor:
    if "seq_lengths" in validity:
        return sequence[torch.arange(len(sequence), device=sequence.device)[:, None] < validity["seq_lengths"]]
    return sequence[validity["mask"].bool()] if "mask" in validity else sequence


def _check_exact(name: str, integers: Tensor) -> None:
    if integers.numel():
        smallest, largest = torch.aminmax(integers if integers.dtype.is_signed else integers.double())
        check_given(name, integers.dtype, int(smallest), int(largest))


def _type_of_products(step: Step, setting: StepSetting, trace: Trace) -> torch.dtype:
    """A narrow type if all the cell's products have it, as under autocast, and nothing else would be rounded."""
    types = step.product_types or {spec.dtype for spec in setting.given if spec.name.startswith("src_layer")}
    if len(types) != 1 or not types <= DATA_TYPES.keys():
        return torch.float32
    (dtype,) = types
    read_plainly = set(trace.graph.windows(*PLAIN_READERS))
    for prelude in trace.preludes:
        read_plainly |= {*prelude.graph.windows(*PLAIN_READERS), *(window.tensor for window in prelude.inputs)}
    wider = {spec.name for spec in step.weights if spec.dtype != dtype}
    return torch.float32 if wider & read_plainly & matrices_of(trace) else dtype


def workspace_bound(pd: PrimitiveDesc) -> tuple[int, int]:
    """A bound on the workspace that holds for any T and N: fixed bytes, and bytes for each step of each row."""
    least, most = (pd.arg_desc("workspace", steps=steps, batch=1024).size for steps in (0, 1))
    return 2 * pd.arg_desc("workspace", steps=1, batch=1).size + least, -(-most // 1024)


def _trace_of(step: Step, setting: StepSetting, given: Sequence[Any], learned: Sequence[bool]) -> Trace:
    state_form = setting.forms[1]
    names = tuple(spec.name for spec in given)
    leaves = tuple(
        Leaf(name, shape, np.dtype("f4") if dtype.is_floating_point else numpy_type(dtype))
        for name, shape, dtype in given
    )
    example = Example((nests.Form(dict, names, names), state_form), leaves)  # the step takes all the arrays by name
    trace = traced(lambda arrays, _: step.replay(state_form, arrays), example)
    trace = stopping(trace) if setting.stops else trace
    fixed = (*trace.graph.fixed, *(leaf.name for leaf, is_learned in zip(leaves, learned) if not is_learned))
    preludes = tuple(prelude._replace(graph=replace(prelude.graph, fixed=fixed)) for prelude in trace.preludes)
    return replace(trace, graph=replace(trace.graph, fixed=fixed), preludes=preludes)
