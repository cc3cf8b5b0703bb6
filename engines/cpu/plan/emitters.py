"""The emitters of ``codegen``, each imported only when it is called, so that a warm process builds no IR."""

from rnnl.cells.compiler.program import Kernel
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract.strips import Weave
from rnnl.engines.cpu.abi.grids import Grid
from rnnl.engines.cpu.target.dots import Dot
from rnnl.engines.cpu.target.isa import Isa


def moves(isa: Isa, dst: str, src: str) -> str:
    from rnnl.engines.cpu.codegen.moves import emit

    return emit(isa, dst, src)


def conversions(isa: Isa, dst: str, src: str, by_column: bool) -> str:
    from rnnl.engines.cpu.codegen.conversions import emit

    return emit(isa, dst, src, by_column)


def integer_strips(weave: Weave) -> str:
    from rnnl.engines.cpu.codegen.integer_strips import emit

    return emit(weave)


def stages(isa: Isa, kernel: Kernel, narrow_type: str, table_types: tuple[str, ...]) -> str:
    from rnnl.engines.cpu.codegen.stages.plain import emit

    return emit(isa, kernel, narrow_type, table_types)


def grids(isa: Isa, grid: Grid, table_types: tuple[str, ...]) -> str:
    from rnnl.engines.cpu.codegen.stages.grids import emit

    return emit(isa, grid, table_types)


def plain_products(isa: Isa, dense_rows: bool) -> str:
    from rnnl.engines.cpu.codegen.plain_products import emit_dotted, emit_strided

    return emit_strided(isa) if dense_rows else emit_dotted(isa)


def operands(dot: Dot) -> str:
    from rnnl.engines.cpu.codegen.operands import emit

    return emit(dot)


def tiles(dot: Dot, lookahead: int) -> str:
    from rnnl.engines.cpu.codegen.tiles import emit

    return emit(dot, lookahead)


def amx_release() -> str:
    from rnnl.engines.cpu.codegen.amx_tile import emit_release

    return emit_release()


def dropout(isa: Isa, data_type: DataType) -> str:
    from rnnl.engines.cpu.codegen.dropout import emit

    return emit(isa, data_type)
