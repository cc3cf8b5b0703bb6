"""Runs a body's calls, on real tensors, on fake ones, or on a Scan's stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.frontends.torch.compiling.bodies import Body, Call, Ref, Role
from rnnl.frontends.torch.compiling.effects import called
from rnnl.frontends.torch.compiling.examples import hint_of, part_of
from rnnl.frontends.torch.compiling.reading import Operation
from rnnl.frontends.torch.modules import functions, stock
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.scan.plain import loop
from rnnl.frontends.torch.scan.plain.loop import Operands
from rnnl.frontends.torch.scan.symbols import with_batch

Values = dict[Ref, Any]  # by Refs without a path


def given_values(inputs: Sequence[Any], states: Sequence[Any], fixed: Sequence[Any]) -> Values:
    roles = (Role.INPUT, inputs), (Role.STATE, states), (Role.FIXED, fixed)
    return {Ref(role, number): value for role, values in roles for number, value in enumerate(values)}


def value_of(values: Mapping[Ref, Any], ref: Ref) -> Any:
    return part_of(values[Ref(ref.role, ref.number)], ref.path)


def result_of(call: Call, values: Mapping[Ref, Any], batch: Any = None, by_cells: bool = True) -> Any:
    """With ``by_cells``, recurrent layers are written out, so that a Scan can look into them."""
    if call.lifted:
        return call.lifted(values, batch)
    leaves = [value_of(values, leaf) if isinstance(leaf, Ref) else with_batch(leaf, batch) for leaf in call.leaves]
    args, keywords = call.operation.arguments(leaves)
    node = call.operation.node
    if by_cells and node.target in functions.COUNTED:
        return functions.as_cells(node.target, *args, **keywords)
    if by_cells and node.target is torch.ops.rnnl.recurrence.default:
        x, initial, parameters, resets, mode, sizes, _ = args
        return stock.run(Form(mode, *sizes), x, initial, parameters, None, resets)
    if call.operation.name == "_get_data_attr":
        return args[0].detach()
    if by_cells and call.operation.name == "squeeze" and args:
        return args[0].squeeze(_squeezed_axes(call.operation))
    return called(node, args, keywords)


def _squeezed_axes(operation: Operation) -> list[int]:
    """The axes that a ``squeeze`` removed. A Scan could not tell whether the batch's is among them."""
    source, *dims = operation.leaves
    shape = [*map(hint_of, source.example.shape)]
    return [axis for axis in dims or range(len(shape)) if shape and shape[axis] == 1]


def stepped(body: Body, values: Values, run: Callable[[Call, Values], Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the new states of one step. ``values`` has what the step is given, and gets its results."""
    new = [state.new or Ref(Role.STATE, number) for number, state in enumerate(body.states)]
    for state, ref in zip(body.states, new):
        if state.new is None:
            values[ref] = values[ref].clone()
    for call in body.calls:
        if call.operation.modes.follows_gradients or not torch.is_grad_enabled():
            values[Ref(Role.RESULT, call.place)] = run(call, values)
        else:
            with torch.no_grad():
                values[Ref(Role.RESULT, call.place)] = run(call, values)
    return [value_of(values, ref) for ref in body.outputs], [value_of(values, ref) for ref in new]


def looped(
    body: Body, steps: int, inputs: Sequence[Tensor], states: Sequence[Tensor], fixed: Sequence[Any]
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs of all the steps and the final states, by the very functions that the graph had."""

    def step(operands: Operands) -> tuple[list[Tensor], list[Tensor]]:
        values = given_values(operands.x, operands.state, fixed)
        return stepped(body, values, lambda call, known: result_of(call, known, by_cells=False))

    x = [*inputs] or [torch.empty(steps, device="cpu")]  # which only gives T
    results = loop.run(step, Operands(x, [*states], []), {}, False)
    return results[: len(body.outputs)], results[len(body.outputs) :]
