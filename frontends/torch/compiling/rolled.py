"""Rolled: a body over all its steps, as one primitive. It takes a Scan's way, with the batch first."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnnl.base.errors import Error
from rnnl.frontends.shared import usage
from rnnl.frontends.torch.compiling.batch_axes import Axis, Misfit, Placement, placement_of
from rnnl.frontends.torch.compiling.bodies import Body, Call, Ref, Role
from rnnl.frontends.torch.compiling.lifting import has_no_batch, lifted
from rnnl.frontends.torch.compiling.stepping import Values, given_values, looped, result_of, stepped
from rnnl.frontends.torch.scan import calls, places
from rnnl.frontends.torch.scan.draws import drawn_in_turn
from rnnl.frontends.torch.scan.plain.origin import Origin
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.traces import Traces, remember
from rnnl.frontends.torch.support.internals import any_requires_grad
from rnnl.frontends.torch.support.tools import active_tool, needs_the_loop

_MARK = re.compile(r" \[place (-?\d+)\]")


def title_of(steps: int) -> str:
    return f"loop of {steps} steps"


class Rolled:
    def __init__(self, body: Body, steps: int) -> None:
        self.body = body
        self._steps = steps
        self._title = title_of(steps)
        self._traces = Traces()
        self._scans: dict[Hashable, _Scan | str] = {}  # by the sizes; or why there is none

    def try_out(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> None:
        """Raises a Misfit if the body cannot be compiled for tensors like these. It computes nothing."""
        self._new_scan(inputs, states, fixed)

    def run(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> Any:
        """The outputs, each with the steps first, and the final states."""
        scan = f"under {active_tool()}" if needs_the_loop() else self._scan_for(inputs, states, fixed)
        if isinstance(scan, _Scan):
            generator = torch.get_rng_state() if scan.draws else None
            try:
                results = scan.run(inputs, states, fixed)
            except Error as error:  # as for a bad index, of which PyTorch should tell, or an integer past 2^24
                scan = _MARK.sub("", str(error))
                if generator is not None:
                    torch.set_rng_state(generator)
            else:
                usage.count("torch", self._title, None)
                return results
        usage.count("torch", self._title, scan)
        return looped(self.body, self._steps, inputs, states, fixed)

    def _scan_for(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> _Scan | str:
        key = tuple([_key_of(value) for value in (*inputs, *states, *fixed)])
        if (scan := self._scans.get(key)) is None:
            try:
                scan = self._new_scan(inputs, states, fixed)
            except Exception as error:  # of any kind: if the sizes are wrong, the loop will tell in PyTorch's words
                scan = str(error)
            remember(self._scans, key, scan)
        return scan

    def _new_scan(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> _Scan:
        given = given_values([sequence[0] for sequence in inputs], states, fixed)
        try:
            placement = placement_of(self.body, given)
        except Misfit as misfit:
            if misfit.place is None or not has_no_batch(self.body, given):
                raise
            placement = lifted(self.body, given)
        scan = _Scan(placement, self._steps, self._traces)
        try:
            scan.prepare(inputs, states, fixed)
        except Exception as error:  # of any kind: the graph's own step has run on fake tensors, so it is the Scan's
            mark = _MARK.search(str(error))
            raise Misfit(int(mark[1]) if mark else scan.failed_at, _MARK.sub("", str(error))) from None
        return scan


def _key_of(value: Any) -> Hashable:
    """What no guard of Dynamo's holds fixed. A float is left out, as it may be new at every call."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad, type(value)
    return tuple(map(_key_of, value)) if isinstance(value, tuple | list) else type(value) is float or value


class _Scan:
    """A placement as the cell of a Scan."""

    def __init__(self, placement: Placement, steps: int, traces: Traces) -> None:
        self._body, self._batch, self._axes, self._output_axes = placement
        self._steps = steps
        self._traces = traces
        self._rows: dict[Role, list[tuple[Ref, Axis]]] = {role: [] for role in (Role.INPUT, Role.STATE, Role.FIXED)}
        for ref in sorted(self._axes, key=lambda ref: ref.number):
            if axis := self._axes[ref]:
                self._rows[ref.role].append((ref, axis))
        self._known: tuple[StepSetting, Program, list[int]] | None = None
        self.draws = False
        self.failed_at: int | None = None

    def prepare(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> None:
        """Finds the program. Dynamo's guards answer for the step, so later calls only need to hand it the weights."""
        with torch.no_grad():
            setting, given = self._arguments(inputs, states, fixed)
        setting = setting._replace(follows_gradients=torch.is_grad_enabled())
        program, weights = self._traces.find(self._cell(fixed), setting, given)
        self.draws = bool(program.draws)
        numbers = {id(value): number for number, value in enumerate(fixed)}
        # A step that computes weights of its own, or may compile a value in, is recorded at each call.
        if all(id(weight) in numbers for weight in weights) and not self._may_compile_in(fixed):
            self._known = setting, program, [numbers[id(weight)] for weight in weights]

    def _may_compile_in(self, fixed: Sequence[Any]) -> bool:
        """Whether the step has a float that may change, or indexes by integers that all the rows share."""
        shared = set(range(len(fixed))) - {ref.number for ref, _ in self._rows[Role.FIXED]}
        values = [fixed[number] for number in shared]
        if any(isinstance(value, float | tuple | list) for value in values):
            return True
        has_integers = any(isinstance(value, Tensor) and not value.is_floating_point() for value in values)
        indexing = [call for call in self._body.calls if call.operation.name.strip("_") in ("getitem", "setitem")]
        return has_integers and any(isinstance(leaf, Ref) for call in indexing for leaf in call.leaves[1:])

    def run(self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]) -> Any:
        if torch.is_grad_enabled() and any_requires_grad(*inputs, *states, *fixed):
            # Backward reads all these. The loop may have saved none, so the program is free to change them.
            inputs, states = [self._own(number, steps) for number, steps in enumerate(inputs)], [*map(_copy_of, states)]
            fixed = [value if isinstance(value, nn.Parameter) else _copy_of(value) for value in fixed]
        setting, given = self._arguments(inputs, states, fixed)
        if self._known and setting == self._known[0]:
            program, weights = self._known[1], [fixed[number] for number in self._known[2]]
        else:
            program, weights = self._traces.find(self._cell(fixed), setting, given)
        arguments = [*given, *weights, *drawn_in_turn(program.draws, given[0])]
        origin = Origin(self._traces, self._cell(fixed), setting, weights) if program.step.functions else None
        results = calls.computed(program, setting, arguments, {}, False, origin)
        outputs = [axis.back(y, 1) for y, axis in zip(results, self._output_axes)]
        finals = zip(results[len(outputs) :], self._rows[Role.STATE])
        return outputs, [axis.back(final, 0) for final, (_, axis) in finals]

    def _own(self, number: int, steps: Tensor) -> Tensor:
        """An input, copied unless it will be anyway, to put its batch first."""
        axis = self._axes.get(Ref(Role.INPUT, number))
        return steps if axis is None or not self._in_rows(steps, axis).is_contiguous() else _copy_of(steps)

    def _arguments(
        self, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]
    ) -> tuple[StepSetting, list[Tensor]]:
        x = [self._in_rows(inputs[ref.number], axis).contiguous() for ref, axis in self._rows[Role.INPUT]]
        initial = [axis.to(states[ref.number], 0) for ref, axis in self._rows[Role.STATE]]
        constants = [axis.to(fixed[ref.number], 0) for ref, axis in self._rows[Role.FIXED]]
        x = x or [torch.empty(self._steps, self._batch, 1, dtype=torch.float32, device="cpu")]  # it only gives T and N
        return calls.recognized(self._traces.settings, x, initial, constants)

    def _in_rows(self, steps: Tensor, axis: Axis) -> Tensor:
        if axis.rank is not None:
            steps = steps.reshape(len(steps), *axis.shape_for(steps.shape[1:], 1))
            steps = steps.expand(len(steps), *axis.shape_for(steps.shape[1:], self._batch))
        return axis.to(steps, 1)

    def _cell(self, fixed: Sequence[Any]) -> Any:
        def loop(*rows: Sequence[Tensor]) -> Any:
            values = given_values((), (), fixed)
            for tensors, listed in zip(rows, self._rows.values()):
                for tensor, (ref, axis) in zip(tensors, listed):
                    values[ref] = tensor if axis.is_new else axis.back(tensor, 0)
            batch = rows[0][0].shape[0]
            outputs, new = stepped(self._body, values, lambda call, known: self._result_of(call, known, batch))
            outputs = [_batch_first(y, axis) for y, axis in zip(outputs, self._output_axes)]
            new = [_batch_first(state, axis) for state, (_, axis) in zip(new, self._rows[Role.STATE], strict=True)]
            return [{"outputs": outputs}, new]

        return loop

    def _result_of(self, call: Call, values: Values, batch: Any) -> Any:
        before = places.line_of_graph.set(f"{call.operation.place} [place {call.place}]")
        try:
            return result_of(call, values, batch)
        except Exception:
            self.failed_at = call.place
            raise
        finally:
            places.line_of_graph.reset(before)


def _batch_first(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor if axis.is_new else axis.to(tensor, 0)


def _copy_of(value: Any) -> Any:
    return value.clone(memory_format=torch.contiguous_format) if isinstance(value, Tensor) else value
