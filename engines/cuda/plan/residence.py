"""Whether a Program's steps fit the persistent kernel, and what they then keep in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.cells.compiler.program import Program
from rnnl.cells.operations import Op
from rnnl.descriptors.enums import DataType
from rnnl.engines.cuda.kernels.persistent import Shared, shared_bytes
from rnnl.engines.cuda.kernels.regions import padded
from rnnl.engines.cuda.kernels.stage import REDUCTIONS

UNITS = 128  # eight warps, which leaves each thread 255 registers
_PRODUCTS, _PLANES, _CODE, _SHARED_BYTES = 4, 8, 400, 48 << 10  # what a block's registers and shared memory hold


class Residence(NamedTuple):
    width: int
    shared: tuple[Shared, ...]


def residence_of(program: Program, kind: str) -> Residence | str:
    """For products of this kind; or why the steps do not fit."""
    stages, products = program.stages(program.step), program.products(program.step)
    if not products:
        return "its steps have no product"
    code = [(stage.refs, it) for stage in stages if stage.kernel for it in stage.kernel.code]

    def planes(*ops: Op) -> set[tuple[int, int]]:
        return {(refs[it.port].buffer, refs[it.port].plane + it.plane) for refs, it in code if it.op in ops}

    written = planes(*(op for op in Op if op.writes_buffer)) | {(it.buffer, 0) for it in program.states}
    for it in products:
        results = {(it.result, plane) for plane in range(it.weights.shape[2])}
        if it.adds and not results <= written:
            return "a product in its steps adds to one before them"
        written |= results
    changing = {buffer for buffer, _ in written}
    operands = {(it.operand.buffer, it.operand.plane + run) for it in products for run in range(it.weights.shape[0])}
    crossed = operands | {(buffer, plane) for buffer, plane in planes(Op.broadcast, Op.shift) if buffer in changing}
    if not crossed <= written:
        return "its units meet in a value that is partly made before the steps"

    operand_type = DataType(kind.replace("tf32", "f32"))
    earlier = {it.operand.buffer for it in products if it.late}
    shared = tuple(
        Shared(
            buffer,
            operand_type if any(it.operand.buffer == buffer for it in products) else DataType.f32,
            program.buffers[buffer].planes,
            1 + (buffer in earlier or program.buffers[buffer].kind == "history"),
        )
        for buffer in sorted({buffer for buffer, _ in crossed})
    )
    widths = [*(program.buffers[it.buffer].width for it in shared), *(stage.units for stage in stages)]
    if (width := padded(max(widths), operand_type)) > UNITS:
        return f"the weights of more than {UNITS} units do not fit one multiprocessor"
    if (
        len(products) > _PRODUCTS
        or sum(it.weights.shape[2] for it in products) > _PLANES
        or len(code) > _CODE
        or shared_bytes(shared, sum(it.op in REDUCTIONS for _, it in code), kind, width) > _SHARED_BYTES
    ):
        return "its step does not fit one multiprocessor's registers and shared memory"
    return Residence(width, shared)
