"""One step of a built-in cell inside a step that is being traced, by the equations that the primitives run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnl.base.nests import Nest
from rnnl.cells.builtin import CELLS, StepInputs, checked_options
from rnnl.cells.kinds import CellKind
from rnnl.cells.recording.stand_ins import StandIn, called
from rnnl.cells.tracing.algebra import flat, lifted
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.weights import Weights
from rnnl.cells.windows import Window
from rnnl.frontends.tf.cells.fused import FusableCell
from rnnl.frontends.tf.support.arrays import tensor
from rnnl.frontends.tf.support.layer import CellSpec


def traced_step(cell: FusableCell, x: StandIn, state: Nest) -> tuple[Nest, Nest]:
    rows, channels = x.shape
    widths = cell.output_size, cell._units
    states = [tensor("state", part, shape=(rows, width)) for part, width in zip(cell._split(state), widths)]
    variables = cell._variables(channels, x.dtype)
    blocks = cell._blocks({name: x.recorder.lifted(variable) for name, variable in variables.items()})
    if cell._cell.kind == "lstm":
        blocks["bias"][1] = blocks["bias"][1] + cell._forget_bias
    new = called(x.recorder, type(cell).__name__, _Equations(cell._cell), (x, *states), blocks)
    return new[0].copy(), cell._join(new)


@dataclass(frozen=True)
class _Equations:
    """A function from traced arrays to a built-in cell's new states. Its keywords are the cell's blocks."""

    cell: CellSpec

    def __call__(self, x: Rows, *states: Any, **blocks: Sequence[Any]) -> list[Rows]:
        tracer = x.tracer
        kind = CellKind(self.cell.kind)
        channels = x.dims[1]
        width = states[0].shape[1]

        def stacked(gates: Sequence[Any]) -> Window:
            whole = lifted(tracer, np.stack(gates, -2))
            assert isinstance(whole, Weights)
            return whole.as_matrix()

        windows = {name: stacked(gates) for name, gates in blocks.items()}
        kernel = windows["kernel"]
        projection = windows.get("weights_projection")
        step = StepInputs(
            options=checked_options(kind, bool(projection), dict(self.cell.options)),
            x=x.flat(),
            h=flat(lifted(tracer, states[0])),
            c=flat(lifted(tracer, states[-1])),
            w=kernel.part(0, 0, channels),
            u=kernel.part(0, channels, width),
            b=windows["bias"],
            b_iter=None,
            peephole=windows.get("weights_peephole"),
            projection=projection and projection[:, 0],
            attention=None,
        )
        return [Rows.of(tracer, term, (1, term.width), 0, x.dtype) for term in CELLS[kind].equations(step)]
