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
# What a block's registers and shared memory hold.
_PRODUCTS = 4
_PLANES = 8
_CODE = 400  # instructions
_SHARED_BYTES = 48 << 10


class Residence(NamedTuple):
    width: int
    shared: tuple[Shared, ...]


def residence_of(program: Program, kind: str) -> Residence | str:
    """How the steps lie in a block, with products of this kind; or the reason why they do not fit."""
    stages = program.stages(program.step)
    products = program.products(program.step)
    if not products:
        return "its steps have no product"
    code = [(stage.refs, instruction) for stage in stages if stage.kernel for instruction in stage.kernel.code]

    def planes(*ops: Op) -> set[tuple[int, int]]:
        return {
            (refs[instruction.port].buffer, refs[instruction.port].plane + instruction.plane)
            for refs, instruction in code
            if instruction.op in ops
        }

    written = planes(*(op for op in Op if op.writes_buffer)) | {(carry.buffer, 0) for carry in program.states}
    for product in products:
        results = {(product.result, plane) for plane in range(product.weights.shape[2])}
        if product.adds and not results <= written:
            return "a product in its steps adds to one before them"
        written |= results
    changing = {buffer for buffer, _ in written}
    operands = {
        (product.operand.buffer, product.operand.plane + run)
        for product in products
        for run in range(product.weights.shape[0])
    }
    crossed = operands | {(buffer, plane) for buffer, plane in planes(Op.broadcast, Op.shift) if buffer in changing}
    if not crossed <= written:
        return "its units meet in a value that is partly made before the steps"

    operand_type = DataType(kind.replace("tf32", "f32"))
    earlier = {product.operand.buffer for product in products if product.late}
    shared = tuple(
        Shared(
            buffer,
            operand_type if any(product.operand.buffer == buffer for product in products) else DataType.f32,
            program.buffers[buffer].planes,
            2 if buffer in earlier or program.buffers[buffer].kind == "history" else 1,
        )
        for buffer in sorted({buffer for buffer, _ in crossed})
    )
    widths = [*(program.buffers[array.buffer].width for array in shared), *(stage.units for stage in stages)]
    if (width := padded(max(widths), operand_type)) > UNITS:
        return f"the weights of more than {UNITS} units do not fit one multiprocessor"
    if (
        len(products) > _PRODUCTS
        or sum(product.weights.shape[2] for product in products) > _PLANES
        or len(code) > _CODE
        or shared_bytes(shared, sum(instruction.op in REDUCTIONS for _, instruction in code), kind, width)
        > _SHARED_BYTES
    ):
        return "its step does not fit one multiprocessor's registers and shared memory"
    return Residence(width, shared)
