"""What the compiler makes of the kernels for Arm64. An emulator says nothing of speed, and macOS has none."""

import importlib
import pkgutil
import re

import pytest
from helpers import cross, harness, problems
from helpers.processes import assert_passes_alone

from rnnl import DataType
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.graph import Builder, Channels, Graph
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern
from rnnl.descriptors.rnn_desc import graph_of
from rnnl.engines.cpu import codegen, loops
from rnnl.engines.cpu.codegen import (
    conversions,
    dropout,
    integer_strips,
    moves,
    operands,
    plain_products,
    tiles,
)
from rnnl.engines.cpu.codegen.stages import grids, plain
from rnnl.engines.cpu.plan.grids import grid_of
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.dots import dot_for
from rnnl.engines.cpu.target.isa import NEON, NEON_BF16, NEON_DOT, NEON_I8MM

JUMP = r"\t(?:b|b\.\w+|[ct]bn?z)\t"


@pytest.fixture(scope="module", autouse=True)
def all_targets():
    cross.initialize()


def compiled(source, features, triple=cross.MACOS):
    """Without comments. It calls nothing but itself, as a cached kernel has no library to lean on."""
    text = re.sub(r"[ \t]*(//|;).*", "", jit.assembly(source, features, triple))
    assert set(re.findall(r"\tbl?\t(\S+)", text)) <= set(re.findall(r"^(\S+):", text, re.M))
    return text


def count(pattern, text):
    return len(re.findall(rf"^\t(?:{pattern})", text, re.M))


def inner_loops(text, multiply):
    """The instructions of the unrolled loop of each tile, by its rows and strips."""
    found = {}
    for rows, strips, body in re.findall(r"^_?tile_(\d)x(\d):(.*?)(?=^_?tile_|\Z)", text, re.M | re.S):
        blocks = re.split(rf"^(?:\.?LBB\w+:|{JUMP}.*)\n", body, flags=re.M)
        products = max(blocks, key=lambda block: count(multiply, block))
        cycles = re.findall(rf"^(?=(\.?LBB\w+):\n(.*{JUMP}[^\n]*\1\n))", body, re.M | re.S)  # to the last jump back
        found[int(rows), int(strips)] = min((loop for _, loop in cycles if products in loop), key=len)
    return found


@pytest.mark.parametrize(
    ("record", "data_type", "multiply", "triple"),
    [
        (NEON, "f32", r"fmla\b.*\[\d\]", cross.LINUX),
        (NEON, "f32", r"fmla\b.*\[\d\]", cross.MACOS),
        (NEON, "f16", r"fmla\b.*\[\d\]", cross.MACOS),
        (NEON, "bf16", r"fmla\b.*\[\d\]", cross.MACOS),
        (NEON, "s8", r"smull\b", cross.MACOS),
        (NEON_DOT, "s8", r"sdot\b.*\[\d\]", cross.LINUX),
        (NEON_DOT, "s8", r"sdot\b.*\[\d\]", cross.MACOS),
        (NEON_I8MM, "s8", r"smmla\b", cross.MACOS),
        (NEON_BF16, "bf16", r"bfdot\b", cross.MACOS),
    ],
    ids=["f32-linux", "f32", "f16", "widened_bf16", "smull", "sdot-linux", "sdot", "smmla", "bfdot"],
)
def test_tiles_use_their_instruction_without_spills(record, data_type, multiply, triple):
    dot = dot_for(record, DataType(data_type), static=triple == cross.LINUX)
    found = inner_loops(compiled(tiles.emit(dot), record.features, triple), multiply)
    assert set(found) == {(rows, n + 1) for rows in range(1, 7) for n in range(dot.strips(rows))}
    for (rows, strips), loop in found.items():
        assert count(multiply, loop) >= 8 * rows * strips, (rows, strips)
        assert not count("st", loop) and not re.search(r"\[(sp|x29)\b", loop), (rows, strips)
    full = found[6, 1]
    assert len(set(re.findall(r"\bv(\d+)", full))) >= (32 if dot.instruction.tile == "lanes" else 26)
    if dot.instruction.tile == "lanes":
        registers_loaded = count("ld", full) + count("ldp", full)
        assert count(multiply, full) >= 3 * registers_loaded > 0
    assert (count("fcvtl", full) > 0) == (data_type == "f16")


def stage(record, data_type, step, held):
    passes = passes_of(graph_of(harness.describe(problems.make("peephole", data_type=data_type))), False, data_type)
    return plain.emit(record, getattr(passes, step).step[0].stages[0].kernel, held)


def grid():
    """That of a product of a matrix with a vector."""
    builder = Builder()
    matrix, vector = (builder.add(Op.input, (), width, (f"src_layer.{width}", 0)) for width in (6, 3))
    product = (matrix * vector.viewed(Pattern.of((2, 3), (0, 1)))).folded(Op.sum, Pattern.of((2, 3), (1, 0)), 2)
    inputs = tuple(Channels(term.node.tensor, 0, term.number) for term in (matrix, vector))
    program = passes_of(Graph(tuple(builder.nodes), inputs, (), (Channels("dst_layer", 0, product.number),))).inference
    return grids.emit(NEON, grid_of(program.stages()[0], program)[0])


OTHERS = {
    "grids": (NEON, "fmla", grid),
    "plain stages of inference": (NEON, "fdiv", lambda: stage(NEON, "u8", "inference", "u8-128")),
    "plain stages of training": (NEON_BF16, "bfcvtn", lambda: stage(NEON_BF16, "bf16", "training", "bf16")),
    "plain stages of backward": (NEON, "fmla", lambda: stage(NEON, "f32", "backward", "f32")),
    "moves": (NEON, "fcvtn", lambda: moves.emit(NEON, "f16", "f32")),
    "conversions": (NEON, "fcvtl", lambda: conversions.emit(NEON, "u8", "f16", False)),
    "operands of int8": (NEON_DOT, "smax", lambda: operands.emit(dot_for(NEON_DOT, DataType.s8))),
    "operands of bf16": (NEON_BF16, "bfcvtn", lambda: operands.emit(dot_for(NEON_BF16, DataType.bf16))),
    "integer_strips": (NEON, "str", lambda: integer_strips.emit(dot_for(NEON_I8MM, DataType.s8).weave)),
    "plain_products strided": (NEON, "fmla", lambda: plain_products.emit_strided(NEON)),
    "plain_products dotted": (NEON, "fmla", lambda: plain_products.emit_dotted(NEON)),
    "dropout": (NEON, "fcvtl", lambda: dropout.emit(NEON, DataType.f16)),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_kernels_compile_for_macos_without_masks(kind):
    record, instruction, emit = OTHERS[kind]
    source = emit()
    assert "llvm.masked" not in source
    assert count(instruction, compiled(source, record.features))


def test_no_kind_of_kernel_is_left_out():
    modules = [
        importlib.import_module(it.name) for it in pkgutil.walk_packages(codegen.__path__, f"{codegen.__name__}.")
    ]
    emitters = {m.__name__.split(".")[-1] for m in modules if any(re.fullmatch("emit(_.*)?", name) for name in vars(m))}
    assert emitters == {kind.split()[0] for kind in OTHERS} | {"tiles", "amx_tile"}


def compile_loops():
    cross.lower_loops_for_arm()
    modules = {
        it.name: importlib.import_module(f"{loops.__name__}.{it.name}") for it in pkgutil.iter_modules(loops.__path__)
    }
    entered = {name: module.enter for name, module in modules.items() if hasattr(module, "enter")}
    texts = {name: compiled(modules["lowering"].export(enter), ()) for name, enter in entered.items()}
    assert texts.keys() >= {"entry", "threads", "guest", "transfer", "forward", "backward"}
    assert all(re.search(r"^_entry:", text, re.M) for text in texts.values())
    assert count(r"msr\tFPCR", texts["threads"]) and count("isb", texts["threads"]) and count("prfm", texts["forward"])


def test_the_loops_compile_for_macos():
    assert_passes_alone(compile_loops)
