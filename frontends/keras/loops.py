"""Loop: the loop of one of Keras' three cells, and its Recurrence."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.nests import Form
from rnnl.cells.builtin import CELLS, StepInputs, checked_options
from rnnl.cells.graph import Term
from rnnl.cells.kinds import CellKind
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.trace import Example, Leaf
from rnnl.cells.tracing.weights import Weights
from rnnl.cells.windows import Window
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.keras import conventions
from rnnl.frontends.shared.recurrence import Recurrence


class Loop(NamedTuple):
    """Its tensors are x, the states, the weights, the dropout masks of x and of h, and any mask of the steps."""

    cell_class: type
    kind: str
    inputs: int
    units: int
    use_bias: bool
    activations: tuple[Any, ...]  # Keras' functions, in the order of ``conventions.activation_arguments``
    input_masks: int  # none, one for all gates, or one for each
    state_masks: int
    go_backwards: bool
    masked: bool
    repeats: bool  # a masked step gives the last output, which is zeros at first
    has_outputs: bool  # or its results are only the states

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1


@functools.lru_cache(maxsize=256)
def recurrence_of(loop: Loop, threads: int | None) -> Recurrence:
    return Recurrence(
        loop.cell_class.__name__,
        functools.partial(_step, loop),
        _example(loop),
        reverse=loop.go_backwards,
        batch_first=True,
        masked=loop.masked,
        repeats=loop.repeats,
        left_out=() if loop.has_outputs else ("dst_layer",),
        engine=Engine("cpu", threads=threads) if threads else None,
    )


def _example(loop: Loop) -> Example:
    inputs, units = (loop.inputs,), (loop.units,)
    weights = conventions.weight_shapes(loop.kind, loop.inputs, loop.units)
    shapes_of_lists: dict[str, Sequence[tuple[int, ...]]] = {
        "src_iter": [units] * loop.states,
        "weights": weights if loop.use_bias else weights[:2],
        "constants": [inputs] * loop.input_masks + [units] * loop.state_masks,
    }
    forms: list[Form | str] = ["src_layer"]
    leaves = [Leaf("src_layer", inputs, np.dtype("f4"))]
    for argument, shapes in shapes_of_lists.items():
        positions = tuple(range(len(shapes)))
        names = tuple(f"{argument}.{position}" for position in positions)
        forms.append(Form(list, positions, names))
        leaves += [Leaf(name, shape, np.dtype("f4")) for name, shape in zip(names, shapes)]
    return Example(tuple(forms), tuple(leaves))


def _step(loop: Loop, x: Rows, states: list[Rows], weights: list[Any], masks: list[Rows]) -> tuple[Rows, list[Rows]]:
    """The built-in cell's equations, on windows of Keras' weights."""
    kind = CellKind(loop.kind)
    cell = CELLS[kind]
    kernel, recurrent_kernel, *bias = weights
    if not bias:
        bias = [np.zeros((cell.bias_rows, loop.units), np.float32)]
    elif loop.kind == "lbr_gru":
        bias = [bias[0][0], bias[0][1]]

    def by_gate(array: Any, *leading: int) -> Window:
        whole = lifted(x.tracer, array.reshape(*leading, -1, loop.units))
        assert isinstance(whole, Weights)
        return whole.as_matrix()

    def dropped(value: Rows, masks: Sequence[Rows]) -> tuple[Term, ...]:
        terms = tuple(value.flat() * mask.flat() for mask in masks)
        return terms * cell.gates if len(terms) == 1 else terms

    activations = map(conventions.activation_named_as, loop.activations)
    inputs = StepInputs(
        options=checked_options(kind, False, dict(zip(conventions.activation_arguments(loop.kind), activations))),
        x=x.flat(),
        h=states[0].flat(),
        c=states[-1].flat(),
        w=by_gate(kernel, loop.inputs),
        u=by_gate(recurrent_kernel, loop.units),
        b=by_gate(bias[0]),
        b_iter=by_gate(bias[1]) if len(bias) == 2 else None,
        peephole=None,
        projection=None,
        attention=None,
        x_by_gate=dropped(x, masks[: loop.input_masks]),
        h_by_gate=dropped(states[0], masks[loop.input_masks :]),
    )
    new = [Rows.of(x.tracer, term, (1, term.width), 0, x.dtype) for term in cell.equations(inputs)]
    return new[0], new
