"""What the compiler makes of the kernels, for every x86 instruction set, whether or not this host can run it."""

import dataclasses
import re

import pytest
from helpers import harness, problems
from llvmlite import binding

from rnnl import DataType
from rnnl.cells.compiler.passes import passes_of
from rnnl.descriptors.rnn_desc import graph_of
from rnnl.engines.cpu.codegen import moves, tiles
from rnnl.engines.cpu.codegen.stages import plain
from rnnl.engines.cpu.target import isa as sets
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.dots import dot_for

X86 = "x86_64-unknown-linux-gnu"
PASSES = passes_of(graph_of(harness.describe(problems.make("peephole"))))
INFERENCE, TRAINING, BACKWARD = (
    it.step[0].stages[0].kernel for it in (PASSES.inference, PASSES.training, PASSES.backward)
)


@pytest.fixture(scope="module", autouse=True)
def all_targets():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def inner_loops(text):
    """The instructions of the unrolled loop of each tile, by its rows and strips."""
    found = {}
    for rows, strips, body in re.findall(r"^tile_(\d+)x(\d):(.*?)^\.Lfunc_end", text, re.M | re.S):
        blocks = re.split(r"^(?:\.LBB\w+:|\tj\w+\t.*)\n", body, flags=re.M)
        products = max(blocks, key=lambda block: len(re.findall(r"\t(?:vfmadd|vpmadd|vpdp|vdp|tdp)", block)))
        loops = re.findall(r"^(?=(\.LBB\w+):\n(.*\tj\w+\t\1\n))", body, re.M | re.S)  # to the last jump back
        found[int(rows), int(strips)] = min((loop for _, loop in loops if products in loop), key=len)
    return found


@pytest.mark.parametrize(("record", "register"), [(sets.AVX2, "ymm"), (sets.AVX512, "zmm")], ids=["avx2", "avx512"])
def test_tiles_are_full_width_fmas_without_spills(record, register):
    loops = inner_loops(jit.assembly(tiles.emit(dot_for(record, DataType.f32)), record.features, X86))
    assert (record.tile_rows, record.tile_strips(record.tile_rows)) in loops
    for (rows, strips), loop in loops.items():
        assert len(re.findall(rf"vfmadd\w+ps\t.*%{register}\d+$", loop, re.M)) >= 2 * rows * strips * 16 // record.lanes
        assert not re.search(r"mm\d+, -?\d*\(%rsp\)", loop), (rows, strips)


@pytest.mark.parametrize("record", [sets.AVX2, sets.AVX512], ids=["avx2", "avx512"])
def test_tiles_keep_their_addresses_in_registers(record):
    loops = inner_loops(jit.assembly(tiles.emit(dot_for(record, DataType.f32), 1024), record.features, X86))
    for (rows, strips), loop in loops.items():
        assert loop.count("\tmovq\t") <= 2, (rows, strips)
        assert ("prefetcht0\t1024(" in loop) == (rows > 2)


@pytest.mark.parametrize(
    ("record", "forbidden"),
    [(sets.AVX2, r"zmm|%k\d|mm(1[6-9]|[23]\d)"), (sets.GENERIC, r"[yz]mm|\tv")],
    ids=["avx2", "generic"],
)
def test_a_set_uses_nothing_of_a_later_one(record, forbidden):
    sources = [
        tiles.emit(dot_for(record, DataType.f32)),
        moves.emit(record),
        plain.emit(record, TRAINING),
        plain.emit(record, BACKWARD),
    ]
    for source in sources:
        text = jit.assembly(source, record.features, X86)
        assert "xmm" in text or "ymm" in text
        assert not re.search(forbidden, text)


def test_avx512_cells_use_whole_registers():
    text = jit.assembly(plain.emit(sets.AVX512, INFERENCE), sets.AVX512.features, X86)
    assert len(re.findall(r"vdivps\t.*zmm", text)) == 3


def test_the_generic_record_compiles_for_arm():
    neon = dataclasses.replace(sets.GENERIC, accumulators=24)
    assert "fmla\tv" in jit.assembly(tiles.emit(dot_for(neon, DataType.f32)), (), "aarch64-unknown-linux-gnu")
    assert "fdiv\tv" in jit.assembly(plain.emit(neon, BACKWARD), (), "aarch64-unknown-linux-gnu")


@pytest.mark.parametrize(
    ("record", "data_type", "instruction"),
    [
        (sets.AVX2, "s8", r"vpmaddwd\t.*ymm"),
        (sets.AVX2, "bf16", r"vfmadd\w+\t.*ymm"),
        (sets.AVX2, "f16", r"vcvtph2ps\t.*ymm"),
        (sets.AVX2_VNNI, "s8", r"\{vex\}\tvpdpbusd\t.*ymm"),
        (sets.AVX512, "bf16", r"vfmadd\w+\t.*zmm"),
        (sets.AVX512, "f16", r"vcvtph2ps\t.*zmm"),
        (sets.AVX512, "s8", r"vpmaddwd\t.*zmm"),
        (sets.AVX512_VNNI, "s8", r"vpdpbusd\t.*zmm"),
        (sets.AVX512_BF16, "bf16", r"vdpbf16ps\t.*zmm"),
        (sets.AMX, "s8", r"tdpbusd\t"),
        (sets.AMX, "bf16", r"tdpbf16ps\t"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_narrow_tiles_use_their_instruction_without_spills(record, data_type, instruction):
    dot = dot_for(record, DataType(data_type))
    text = jit.assembly(tiles.emit(dot), record.features, X86)
    for rows in (dot.max_rows, dot.lone_rows):
        loop = inner_loops(text)[rows, dot.strips(rows)]
        assert re.search(instruction, loop)
        assert not re.search(r"mm\d+, -?\d*\(%rsp\)", loop)
    assert record.lanes == 16 or not re.search(r"zmm|%k\d|mm(1[6-9]|[23]\d)", text)
