"""Which recurrent nodes of an ONNX graph are one stack, and what it gives them as weights, lengths and states."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import (
    CASTS,
    FILLS,
    RESHAPING,
    Graph,
    Node,
    Value,
    ancestors,
    contents,
    is_constant,
    operands,
    origin,
)
from rnnl.frontends.importers.onnx.node import INPUTS, OPERATORS, QUANTIZED, is_batch_first
from rnnl.frontends.importers.onnx.values import SizedValues, Values
from rnnl.frontends.model.layer import owned

_X, _R, _LENGTHS, _H, _C = map(INPUTS.index, ("X", "R", "sequence_lens", "initial_h", "initial_c"))
_SIZES = ((5, 3), (2, 4))  # T and N of the probes. Two, so that a size written into the graph cannot pass by chance
_MAX_PROBE = 1 << 26
SELECTING = (*RESHAPING, *CASTS, "Slice", "Split", "Gather", "Expand", "Tile")
_INT32, _INT64 = 6, 7  # ONNX's numbers
_BACK_END = "rnnl.frontends.onnx.Backend"


def stacks(graph: Graph) -> list[list[Node]]:
    """The longest runs of nodes that a Model can stand for."""
    found: dict[int, list[Node]] = {}
    continued: set[int] = set()
    for node in graph.nodes:
        if node.op not in OPERATORS:
            continue
        y = origin(node.input(_X), lambda before: before.op in (*RESHAPING, *CASTS))
        below = found.get(id(y.producer), [])
        if not (below and y.name == y.producer.output(0).name and _continues(graph, below, node)):
            below = []
        found[id(node)] = [*below, node]
        continued.update(map(id, below))
    return [stack for last, stack in found.items() if last not in continued]


def _continues(graph: Graph, below: list[Node], node: Node) -> bool:
    sources = {id(source) for position in (_H, _C) for source in ancestors(node.input(position), contents)}
    if sources & set(map(id, below)):
        return False  # a decoder, which starts from another's final state
    stack = [*below, node]
    if not _same_integers(below[-1].input(_LENGTHS), node.input(_LENGTHS)):
        with contextlib.suppress(Unimplemented):
            return all(_runs_to_the_end(graph, stack, member) for member in stack[-2:]) and _gets_output(
                graph, below, node
            )
        return False
    return _gets_output(graph, below, node)


def _gets_output(graph: Graph, below: list[Node], node: Node) -> bool:
    """Whether X is the Y below, with its directions concatenated. A probe goes through, so any spelling will do."""
    producer = below[-1]
    try:
        directions, *sizes = weight(graph, below, producer, _R).shape
        hidden = sizes[0 if producer.op == QUANTIZED else 1]
        for steps, batch in _sizes_between(graph, producer, node):
            values = SizedValues(graph, below, steps, batch)
            fits = values.steps * values.batch * directions * hidden <= _MAX_PROBE
            steps_and_batch = (values.steps, values.batch) if fits else (steps, batch)
            y = _test_values((*steps_and_batch, directions, hidden))
            values.assume(producer.output(0), y.swapaxes(0, 1) if is_batch_first(producer) else y.swapaxes(1, 2))
            x = values.of(node.input(_X), "X")
            wanted = y.reshape(*y.shape[:2], -1)
            if not np.array_equal(x.astype(np.float32), wanted.swapaxes(0, 1) if is_batch_first(node) else wanted):
                return False
    except (Unimplemented, ValueError, IndexError, MemoryError):
        return False
    return True


def _sizes_between(graph: Graph, below: Node, above: Node) -> Sequence[tuple[int, int]]:
    """The T and N to probe with. Behind an operator that ONNX does not know, only the file has those of ``below``.

    They count if the graph itself fixes the same ones for ``above``.
    """
    stated = graph.stated_sizes(below.output(0))
    fixed = graph.declared(above.input(_X)).dims or []
    if len(stated) == 4 and fixed[:2] == stated[::2] and not is_batch_first(below):
        return [(stated[0], stated[2])]
    return _SIZES


def _test_values(shape: tuple[int, ...]) -> Array:
    """Seeded fractions of 8 bits: a cast to f16 or bf16 keeps them, and one to integers or to 8 bits does not."""
    odd = np.arange(129, 256, 2, dtype=np.float32) / 256
    choices = np.concatenate([-odd, -odd / 2, odd / 4, odd])
    return choices[np.random.default_rng(0).integers(len(choices), size=shape, dtype=np.uint8)]


def _integers(value: Value) -> Value:
    """The value before the nodes that change no integer and keep their order."""

    def passes(node: Node) -> bool:
        if node.op == "Cast":
            return node.attributes().get("to") in (_INT32, _INT64)
        return node.op in RESHAPING and node.op != "Transpose"

    return origin(value, passes)


def _same_integers(first: Value, second: Value) -> bool:
    """Whether two values are the same, or are computed alike. No probe could show that for all inputs."""
    pending = [(_integers(first), _integers(second))]
    seen = set()
    for a, b in pending:
        if a.key == b.key or (a.key, b.key) in seen:
            continue
        seen.add((a.key, b.key))
        if a.producer is None or b.producer is None or a.op != b.op:
            return False
        if not a.op:
            if _nameless(a.producer) != _nameless(b.producer):
                return False
            continue
        forms = [(list(side.producer.proto.output).index(side.name), len(side.producer.inputs)) for side in (a, b)]
        settings = [{name: _nameless(value) for name, value in side.producer.attributes().items()} for side in (a, b)]
        if forms[0] != forms[1] or settings[0] != settings[1] or a.producer.is_random or a.producer.bodies:
            return False
        pending += zip(a.producer.inputs, b.producer.inputs)
    return True


def _nameless(value: object) -> object:
    """A tensor without its name; anything else as it is."""
    if not hasattr(value, "ListFields"):
        return value
    return [(field.name, content) for field, content in value.ListFields() if field.name != "name"]


def _runs_to_the_end(graph: Graph, stack: Sequence[Node], node: Node) -> bool:
    """Whether the graph gives every row T steps. False if the lengths are the caller's; an error if neither."""
    lengths = node.input(_LENGTHS)
    role = f"sequence_lens of {node.name}"
    if not lengths.name:
        return True
    if not is_constant(lengths, contents):
        return False
    for sizes in _SIZES:
        values = SizedValues(graph, stack, *sizes)
        if (values.of(lengths, role) != values.steps).any():
            if values.guessed:  # they follow the size of something that comes before the stack
                return False
            raise Unimplemented(
                f"{role} is fixed by the graph and is not T, but a Model takes lengths at each call: "
                f"make it an input of the graph, or use {_BACK_END}"
            )
    return True


def weight(graph: Graph, stack: Sequence[Node], node: Node, position: int) -> Array:
    """The value of a node's weight, which PyTorch may cut into gates by a size read from the shape of an input."""
    value = node.input(position)
    role = f"{INPUTS[position]} of {node.name}"
    if is_constant(value):
        return Values(graph).of(value, role)
    if is_constant(value, contents):
        first, second = (SizedValues(graph, stack, *sizes).of(value, role) for sizes in _SIZES)
        if np.array_equal(first, second):
            return first
    raise Unimplemented(f"{role} is known only at run time: use {_BACK_END}")


def check_lengths(graph: Graph, stack: Sequence[Node]) -> None:
    _runs_to_the_end(graph, stack, stack[0])  # the others have the same


def fixed_state(graph: Graph, stack: Sequence[Node], node: Node, position: int, dims: tuple[int, int]) -> Array | None:
    """The initial state as (D, 1 or N, H), or None if it depends on the inputs or is random.

    ``dims`` are its directions and its channels.
    """
    state = node.input(position)
    role = f"{INPUTS[position]} of {node.name}"
    if not state.name or is_zero(graph, state, role):
        return np.zeros((dims[0], 1, dims[1]), np.float32)
    producers = list(ancestors(state, lambda source: source.inputs[:1] if _picks_rows(source) else contents(source)))
    nodes = [source for source in producers if isinstance(source, Node)]
    if any(source is None for source in producers) or any(source.is_random for source in nodes):
        return None
    found = []
    for sizes in (*_SIZES, (1, 1)):
        values = SizedValues(graph, stack, *sizes)
        for pick in filter(_picks_rows, reversed(nodes)):
            rows = values.of(pick.input(0), role)
            if not (_sorts_by_length(pick, node) or (rows.ndim == 3 and (rows == rows[:, :1]).all())):
                return None  # a table, in which an input looks the state up
            values.assume(pick.output(0), rows)
        found.append(_rows(values.of(state, role), node, role, dims))
    if not all(np.array_equal(rows, found[0], equal_nan=True) for rows in found):
        raise Unimplemented(f"{role} changes with the size of the input, so no Model can store it: use {_BACK_END}")
    return found[0]


def _picks_rows(node: Node) -> bool:
    """Whether the node gathers rows of a state by indices that are known only at run time."""
    return node.op == "Gather" and node.attributes().get("axis") in (1, -2) and not is_constant(node.input(1), contents)


def _sorts_by_length(pick: Node, node: Node) -> bool:
    """Whether ``pick`` sorts the state as PyTorch sorts a packed batch. A Model takes the rows in any order."""
    order = _integers(pick.input(1))
    return order.op == "TopK" and any(source is order.producer for source in ancestors(node.input(_LENGTHS)))


def _rows(state: Array, node: Node, role: str, dims: tuple[int, int]) -> Array:
    """The state as (D, N, H), or (D, 1, H) if all rows are the same."""
    if not state.any():
        return np.zeros((dims[0], 1, dims[1]), np.float32)
    turned = state.swapaxes(0, 1) if is_batch_first(node) and state.ndim == 3 else state
    if turned.ndim != 3 or turned.shape[::2] != dims:
        raise mismatch(role, f"{dims[0]} directions of N rows of {dims[1]} channels", f"shape {state.shape}")
    return owned(turned[:, :1] if (turned == turned[:, :1]).all() else turned)


def selected_from(node: Node) -> list[Value]:
    """The operands whose elements a node passes on, if it only selects; else all that it depends on."""
    if node.op in FILLS:
        return []
    if node.op == "If":
        return [output for branch in node.bodies.values() for output in branch]
    return node.inputs[:1] if node.op in SELECTING else operands(node)


def is_zero(graph: Graph, state: Value, role: str, *, inputs_are_zero: bool = False) -> bool:
    """Whether a state is only selected from zeros, and so is zero at all sizes."""
    for source in ancestors(state, selected_from):
        if source is None and inputs_are_zero:
            continue
        if source is None:
            return False
        if not isinstance(source, Node):
            fill = graph.array(source)
        elif source.op == "Constant":
            fill = Values(graph).of(source.output(0), role)
        elif source.op in FILLS:
            value = source.attributes().get("value", 0.0)
            fill = np.asarray(value) if isinstance(value, int | float) else graph.array(value)
        elif source.op in (*SELECTING, "Concat", "If"):
            continue
        else:
            return False
        if fill.any():
            return False
    return True
