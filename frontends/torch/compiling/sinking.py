"""Takes into a body a product that shrinks the stack of its states, as Mamba's ``stack(states, 1) @ C`` does."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from rnnl.frontends.torch.compiling import joins
from rnnl.frontends.torch.compiling.bodies import Body, Call, Ref, Role, Sunk
from rnnl.frontends.torch.compiling.effects import effects_of
from rnnl.frontends.torch.compiling.examples import order_of, size_of
from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.compiling.reading import Operation, Value, storages_of
from rnnl.frontends.torch.compiling.slices import Slice, Timeline, Times

_SHRINKS_BY = 4  # at least


def sunk(loop: Loop, body: Body) -> Body:
    for ref in body.outputs:
        values = [Value(operation.node, ref.path) for operation in loop.columns[ref.number]]
        for stack in loop.reading.readers[values[0]]:
            join = joins.join_of(stack)
            if (
                join
                and join[2]
                and list(join[0]) == values
                and (larger := _with_product(loop, body, ref, stack, join[1]))
            ):
                return larger
    return body


def _with_product(loop: Loop, body: Body, ref: Ref, stack: Operation, axis: int) -> Body | None:
    reading, stacked = loop.reading, Value(stack.node)
    if len(stack.node.users) != 1 or len(reading.readers[stacked]) != 1:
        return None
    (product,) = reading.readers[stacked]
    if product.name != "matmul" or len(product.leaves) != 2 or product.leaves[0] != stacked:
        return None
    other, result = product.leaves[1], Value(product.node)
    shapes = [[*map(str, value.example.shape)] for value in (stacked, other)]
    is_by_step = len(shapes[0]) == len(shapes[1]) > axis + 2 and shapes[0][axis] == shapes[1][axis]
    if not is_by_step or size_of(result.example) * _SHRINKS_BY > size_of(stacked.example) or order_of(result.example):
        return None

    # The other operand must be there before the loop, or be a view of what is, made afterwards.
    early = [] if reading.position[other.node] < loop.span.start else [reading.operation_of.get(other.node)]
    for view in early:
        if view is None or other.path or view.node in loop.spots or not _can_run_early(loop, view):
            return None
    modes = body.calls[-1].operation.modes
    values = [Value(loop.columns[ref.number][0].node, ref.path), stacked, other, result]
    if any(storages_of(value) & reading.written for value in values):
        return None
    if any(operation and operation.modes != modes for operation in (*loop.steps[0], stack, product, *early)):
        return None

    steps = Timeline(Slice(other, ()), Times(axis, 0, 1, len(loop.steps), None), modes.follows_gradients)
    call = Call(len(loop.columns), product, [ref, Ref(Role.INPUT, len(body.inputs))], False, False)
    output = Ref(Role.RESULT, call.place)
    return replace(
        body,
        calls=[*body.calls, call],
        inputs=[*body.inputs, steps],
        outputs=[*body.outputs, output],
        sunk=Sunk(stack.node, product.node, output, axis),
    )


def _can_run_early(loop: Loop, operation: Operation) -> bool:
    reading = loop.reading
    effects = effects_of(reading, operation)
    return (
        effects is not None
        and effects.are_none
        and all(isinstance(value.example, Tensor) for value in operation.values)
        and all(reading.position[source] < loop.span.start for source in operation.node.all_input_nodes)
        and not any(storages_of(value) & reading.written for value in operation.values)
    )
