"""One stage of one backward step: the product that brings its output's gradient, then its pullback."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.engines.cells import Stage
from rnnl.engines.codegen.values import F32
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.forward import STEP_THREADS, StageJob, block_product, cell_inputs, is_valid, step_place
from rnnl.engines.cuda.kernels.fragments import UNITS
from rnnl.engines.cuda.kernels.intrinsics import ScalarMath, store_number
from rnnl.engines.cuda.kernels.trace import Kernel
from rnnl.engines.cuda.tensor import Tensor


class BackwardJob(NamedTuple):
    """The operand is the gradient of the sums of the stage that came next, and the weights are that stage's."""

    common: StageJob
    dy: Tensor
    dh: Tensor  # what reaches h other than through a product; it and dc are updated in place
    dc: Tensor
    dz: Tensor  # (..., planes, units), as ``planes`` lists them


def planes(stage: Stage) -> list[tuple[str, int]]:
    """The gradients that a stage leaves for later products, each with its gate."""
    recurrent = [("recurrent", gate) for gate in stage.recurrent_gates if stage.input_gates_differ]
    extras = [("peephole", gate) for gate in range(3 * stage.peephole)] + [("attention", 0)] * stage.attention
    return [("input", gate) for gate in stage.input_gates] + recurrent + extras


def backward_step(k: Kernel, stage: Stage, last: bool, kind: str) -> int:
    job = records.read(k, BackwardJob)
    common = job.common
    (_, units, direction), (place, exists) = k.block(), step_place(k, common)
    chunks = (k.step + 1 < common.steps).select(common.chunks, 0) if last else common.chunks
    (d_out,) = block_product(k, kind, 1, common, [common.weights.row(direction, units * UNITS)], chunks)
    with k.when(exists):
        if last:
            d_out = d_out + k.load(job.dh[place], F32) + k.load(job.dy[place], F32, constant=True)
        z = [k.load(common.tape[(*place[:3], plane, place[3])], F32, True) for plane in range(len(stage.sums))]
        d_c = k.load(job.dc[place], F32) if stage.writes_c else None
        d = stage(ScalarMath(), cell_inputs(k, stage, common, place, stage.reads_h)._replace(z=z)).pullback(d_out, d_c)

        counts = is_valid(k, common, place) & (place[3] < common.units)
        if last:
            k.store(job.dh[place], counts.select(d.h if stage.reads_h else d_out.like(0), d_out))
        elif stage.reads_h:
            k.store(job.dh[place], k.load(job.dh[place], F32) + counts.select(d.h, 0))
        if stage.reads_c:
            k.store(job.dc[place], counts.select(d.c, d_c or 0))
        gradients = {("attention", 0): d.attention} | {("peephole", gate): v for gate, v in enumerate(d.peephole)}
        for (input_gate, recurrent_gate, _), dz in zip(stage.sums, d.z):
            gradients |= {("input", input_gate): dz, ("recurrent", recurrent_gate): dz}  # type: ignore[dict-item]
        for plane, name in enumerate(planes(stage)):
            target = job.dz[(*place[:3], plane, place[3])]
            store_number(target, "f32" if kind == "tf32" else kind, counts.select(gradients[name], 0))
    return STEP_THREADS
