"""From a graph to a Program. ``Storage`` gives its values buffers, and ``phases_of`` groups their work into stages."""

from __future__ import annotations

from rnnl.cells.compiler.heads import in_heads
from rnnl.cells.compiler.program import (
    Carry,
    Link,
    Program,
    Stack,
    Vector,
)
from rnnl.cells.compiler.simplify import simplified, with_late_products
from rnnl.cells.compiler.stages import phases_of
from rnnl.cells.compiler.storage import Storage, Taped
from rnnl.cells.compiler.times import (
    Section,
)
from rnnl.cells.graph import Graph
from rnnl.cells.operations import Op


def forward_program(graph: Graph, training: bool) -> tuple[Program, Taped]:
    """The program of a forward pass, and where it puts each taped value."""
    storage = Storage(simplified(graph), {}, is_training=training)
    return _program(storage), storage.taped


def backward_program(graph: Graph, forward: Program, taped: Taped, tape_is_late: bool = False) -> Program:
    """The program of a derivative. Its first buffers are the tape that the program ``forward`` writes.

    With ``tape_is_late``, nothing before the steps reads that.
    """
    storage = Storage(*with_late_products(simplified(graph)), is_backward=True, tape_is_late=tape_is_late)
    storage.buffers += [forward.buffers[number] for number in forward.tape]
    numbers = {buffer: number for number, buffer in enumerate(forward.tape)}
    storage.taped |= {position: ref._replace(buffer=numbers[ref.buffer]) for position, ref in taped.items()}
    return _program(storage)


def _program(storage: Storage) -> Program:
    """The whole program. Buffers are made in the order of their claims, as later values may share earlier ones."""
    graph, live = storage.graph, storage.schedule.live
    read = set(live)
    if graph.stacks and not storage.is_backward:  # the layer below writes its output there, even if nothing reads it
        read.add(graph.inputs[0].value)
    inputs = [Link(tensor, start, storage.leaf(value)) for tensor, start, value in graph.inputs if value in read]
    previous = [
        Carry(graph.nodes[value].tensor, "", 0, storage.leaf(value))
        for value in live
        if graph.nodes[value].op is Op.previous
    ]
    states = [Carry(state.source, state.target, state.start, storage.state(state)) for state in graph.states]
    outputs = [Link(tensor, start, storage.output(value)) for tensor, start, value in graph.outputs]
    outers = storage.outer_products()
    storage.add_products()
    storage.add_remaining_writes()
    phases = phases_of(storage)

    stack = None
    if graph.stacks and storage.is_backward:
        buffers = {link.tensor: link.buffer for link in (*inputs, *outputs)}
        stack = Stack(buffers.get("diff_dst_layer"), buffers.get("diff_src_layer"), buffers.get("src_layer"), *previous)
    elif graph.stacks:
        stack = Stack(inputs[0].buffer, outputs[0].buffer)
    program = Program(
        tuple(storage.buffers),
        tuple(inputs),
        tuple(states),
        tuple(outputs),
        tuple(storage.vectors),
        before=tuple(phases[Section.before]),
        step=tuple(phases[Section.step]),
        after=tuple(phases[Section.after]),
        tape=tuple(number for number, buffer in enumerate(storage.buffers) if buffer.kind in ("tape", "kept")),
        totals=tuple(storage.totals),
        outers=tuple(outers),
        stack=stack,
        tables=tuple(Vector(window, ref) for window, ref in storage.tables.items()),
        stop=next((state.buffer for state in states if graph.stop and state.source == graph.stop), None),
    )
    return in_heads(program) if graph.has_axes else program
