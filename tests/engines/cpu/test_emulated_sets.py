"""The tiles and layouts of AVX-512, VNNI, AMX and Arm's sets, on any host."""

import pytest
from helpers import emulation, harness, recordings
from helpers.problems import make

import rnnl
from rnnl.engines.cpu.target import isa as sets
from rnnl.engines.cpu.target import jit

INT8 = ("amx", "avx512_vnni", "avx512", "avx2_vnni")
BF16 = ("amx", "avx512_bf16", "avx512")
ARM_INT8, ARM_BF16 = ("neon_i8mm", "neon_dot", "neon"), ("neon_bf16", "neon")
SHAPES = [(1, 70), (3, 15), (4, 64), (7, 129), (16, 33), (17, 65), (32, 31), (35, 100), (70, 48)]


@pytest.fixture(scope="module", autouse=True)
def every_set():
    capacity = rnnl.get_primitive_cache_capacity()
    rnnl.set_primitive_cache_capacity(0)  # plans are found by name, and the stand-ins have the real names
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RNNL_MAX_CPU_ISA", raising=False)
        emulation.install(patch)
        yield
    rnnl.set_primitive_cache_capacity(capacity)


def test_each_type_lists_only_the_sets_that_add_to_it():
    assert harness.host_isas("f32")[0] == harness.host_isas("f16")[0] == "avx512"
    assert tuple(harness.host_isas("u8")) == INT8 + ARM_INT8
    assert tuple(harness.host_isas("bf16")) == BF16 + ARM_BF16


def test_a_cap_or_a_refusal_of_amx_gives_the_next_set(monkeypatch):
    monkeypatch.setattr(sets, "amx_is_granted", lambda: False)
    assert harness.host_isas("u8")[0] == "avx512_vnni"
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", "avx2_vnni")
    assert harness.host_isas("u8")[0] == "avx2_vnni"


@pytest.mark.parametrize("name", INT8)
def test_golden_int8_on_a_stand_in(name):
    for path in recordings.find(recordings.INT8):
        recordings.check_int8(path, name)


@pytest.mark.parametrize("name", BF16)
def test_golden_bf16_on_a_stand_in(name):
    for path in recordings.find(recordings.BF16):
        recordings.check_bf16(path, name)


def test_golden_f32_on_a_stand_in():
    for path in recordings.find(recordings.F32):
        problem, data, recorded = recordings.load(path)
        harness.assert_close(harness.train(problem, "avx512", data), recorded, path.stem)


@pytest.mark.parametrize(("batch", "width"), SHAPES)
@pytest.mark.parametrize("data_type", ["u8", "s8", "rows", "rows+f32"])
def test_int8_has_the_same_bits_on_every_set(data_type, batch, width):
    problem = make("gru", steps=3, batch=batch, input=width + 2, hidden=width, validity="mask", data_type=data_type)
    first, *others = (harness.check_int8(problem, name, threads=3) for name in INT8)
    for results in others:
        harness.assert_identical(results, first)


@pytest.mark.parametrize(("batch", "width"), SHAPES)
@pytest.mark.parametrize(
    ("name", "data_type"), [*((name, "bf16") for name in BF16), ("avx512", "f32"), ("avx512", "f16")]
)
def test_floats_around_the_edges_of_tiles(name, data_type, batch, width):
    variant = ("projection", "lbr_gru")[batch % 2]
    problem = make(
        variant, steps=3, batch=batch, input=width + 2, hidden=width, validity="seq_lengths", data_type=data_type
    )
    harness.check(problem, name, layout="mixed", threads=1 + batch % 3, checkpoint=2 * (width % 2))


@pytest.mark.parametrize("batch", range(7, 14))
@pytest.mark.parametrize(
    ("name", "data_type"),
    [*(("avx512", kind) for kind in ("f32", "f16", "bf16", "u8")), ("avx512_bf16", "bf16"), ("avx512_vnni", "u8")],
)
def test_tall_tiles_of_each_height_and_width(name, data_type, batch):
    problem = make("gru", steps=2, batch=batch, input=21, hidden=41, data_type=data_type)
    (harness.check_int8 if data_type == "u8" else harness.check)(problem, name, threads=1)


@pytest.mark.parametrize("data_type", ["u8", "s8", "rows"])
@pytest.mark.parametrize("name", ARM_INT8)
def test_int8_on_arm_has_the_bits_of_x86(name, data_type):
    for batch, width in enumerate((70, 33, 47, 17, 8, 61, 25), 1):
        problem = make("tanh", steps=2, batch=batch, input=width + 5, hidden=width, data_type=data_type)
        results = harness.check_int8(problem, name, threads=1, layout=("any", "plain")[batch % 2])
        harness.assert_identical(results, harness.infer(problem, "avx512_vnni"))


@pytest.mark.parametrize(("name", "data_type"), [("neon", "f32"), ("neon", "f16"), *((n, "bf16") for n in ARM_BF16)])
def test_floats_on_arm_at_each_height_and_tail(name, data_type):
    for batch, width in enumerate((70, 33, 47, 17, 8, 61, 28), 1):
        problem = make("tanh", steps=2, batch=batch, input=width + 5, hidden=width, data_type=data_type)
        harness.check(problem, name, threads=1)


@pytest.mark.parametrize("layout", ["plain", "other"])
def test_tails_of_plain_weights_without_masks(layout):
    for batch, width in enumerate((1, 18, 39, 24, 7, 45, 3), 1):
        harness.check(make("tanh", steps=1, batch=batch, input=width + 1, hidden=width), "neon", layout=layout)


def test_amx_has_all_its_kernels_before_it_knows_the_batch(monkeypatch):
    problem, late, load = make("tanh", steps=5, batch=3, data_type="u8"), [], jit.load
    forward = harness.Pass(problem, "forward_inference", harness.Setup("amx", runtime_dims=True))
    monkeypatch.setattr(jit, "load", lambda name, *rest: late.append(name) or load(name, *rest))
    forward.prepare(problem.data()).run()
    assert late == []


@pytest.mark.parametrize("name", BF16)
def test_fpmath_on_a_stand_in(name):
    problem = make("lbr_gru", batch=20, input=41, hidden=35)
    expected = harness.train(problem, "avx512")
    harness.assert_close(harness.train(problem, name, fpmath="any", layout="plain"), expected, name, "bf16")
