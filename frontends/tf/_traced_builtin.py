"""One step of a built-in cell inside a step that is being traced, by the equations that the primitives run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnl.cells.builtin import CELLS, Step, checked_options
from rnnl.cells.kinds import CellKind
from rnnl.cells.tracing.algebra import flat, lifted
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.weights import Weights
from rnnl.cells.windows import Window
from rnnl.frontends.tf._arrays import tensor
from rnnl.frontends.tf._nest import Nest
from rnnl.frontends.tf._sweep import Variables


def traced_step(cell: Variables, x: Rows, state: Nest) -> tuple[Nest, Nest]:
    recording, (rows, channels), kind = x.recording, x.shape, CellKind(cell._cell.kind)
    widths = cell.output_size, cell._units
    states = [tensor("state", it, shape=(rows, width)) for it, width in zip(cell._split(state), widths)]
    blocks = cell._blocks(cell._variables(channels, x.dtype))
    if kind == "lstm":
        blocks["bias"][1] = blocks["bias"][1] + cell._forget_bias

    def stacked(gates: Sequence[Any]) -> Window:
        whole = lifted(recording, np.stack(gates, -2))
        assert isinstance(whole, Weights)
        return whole.as_matrix()

    windows = {name: stacked(gates) for name, gates in blocks.items()}
    kernel, projection = windows["kernel"], windows.get("weights_projection")
    step = Step(
        options=checked_options(kind, bool(projection), dict(cell._cell.options)),
        x=x.flat(),
        h=flat(lifted(recording, states[0])),
        c=flat(lifted(recording, states[-1])),
        w=kernel.part(0, 0, channels),
        u=kernel.part(0, channels, cell.output_size),
        b=windows["bias"],
        b_iter=None,
        peephole=windows.get("weights_peephole"),
        projection=projection and projection[:, 0],
        attention=None,
    )
    new: Any = [Rows.of(recording, term, (1, term.width), 0, x.dtype) for term in CELLS[kind].equations(step)]
    return new[0].copy(), cell._join(new)
