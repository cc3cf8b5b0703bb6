"""Every path of the GPU engine against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import formats, gpu, harness, oracle
from helpers.cell_options import case, each_case
from helpers.harness import assert_close, assert_identical, random_options
from helpers.problems import DIRECTIONS, SMOOTH, VARIANTS, make, random_problem

import rnnl

pytestmark = pytest.mark.usefixtures("gpu_engine")


def check(problem, data=None, **options):
    return harness.check(problem, "steps", data, engine="gpu", **options)


def check_persistent(problem, data=None, **options):
    return harness.check(problem, "persistent", data, engine="gpu", **options)


def infer_persistent(problem, data=None, tolerance=None, **options):
    data = data or problem.data()
    results = harness.infer(problem, "persistent", data, engine="gpu", **options)
    assert_close(results, oracle.forward(problem, data), problem, tolerance or problem.data_type)


@pytest.mark.parametrize("seed", range(len(VARIANTS)))
def test_random_problems_in_f32(seed):
    check(random_problem(seed, list(VARIANTS)[seed]), **random_options(seed))


@pytest.mark.parametrize(("variant", "data_type"), [("projection", "f32"), ("gru", "bf16"), ("lstm", "u8")])
def test_resets(variant, data_type):
    for seed, (direction, validity) in enumerate(zip(DIRECTIONS, (None, "seq_lengths", "mask", "mask"))):
        fixed = {"validity": validity, "repeat": seed % 2 == 1, "data_type": data_type, "seed": seed}
        problem = make(variant, direction, steps=7, batch=9, layers=2, resets=True, **fixed)
        if data_type == "u8":
            harness.check_int8(problem, "steps", engine="gpu")
        else:
            check(problem, checkpoint=3 * (seed > 1))
            check_persistent(problem)


def test_no_nan_crosses_a_reset():
    problem = make("projection", resets=True)
    data = problem.data(resets=np.arange(15).reshape(5, 3) // 3 == [0, 2, 4])
    expected = oracle.train(problem, data)
    data["src_iter_c"][:, :, 0] = data["src_layer"][1, 1] = data["diff_dst_layer"][4, 2] = np.nan
    results = harness.train(problem, "steps", data, engine="gpu")
    for name in ("dst_layer", "diff_src_layer"):
        results[name][:2, 1] = expected[name][:2, 1]
    results["diff_src_layer"][4, 2] = expected["diff_src_layer"][4, 2]
    assert_close({name: results[name] for name in ("dst_layer", "dst_iter_c", "diff_src_layer")}, expected)
    assert not results["diff_src_iter_c"][:, :, 0].any()


@pytest.mark.parametrize(
    ("variant", "data_type"),
    [("tanh", "bf16"), ("lstm", "f16"), ("peephole_projection", "bf16"), ("augru", "f16"), ("lbr_augru", "bf16")],
)
def test_random_problems_in_16_bits(variant, data_type):
    seed = len(variant + data_type)
    narrow = ("bias", "src_iter_c", "dst_iter_c", "diff_src_layer", "diff_weights_iter") if seed % 2 else ()
    check(random_problem(seed, variant, data_type=data_type, other_type=narrow), **random_options(seed))


@pytest.mark.parametrize(
    ("variant", "data_type"),
    list(zip(["relu", "peephole_projection", "augru", "lstm", "lbr_gru"] * 2, [*formats.STATIC, *formats.DYNAMIC] * 2)),
)
def test_random_problems_in_int8(variant, data_type):
    for seed, direction in enumerate(DIRECTIONS, sum(map(ord, variant + data_type))):
        real = tuple(name for bit, name in enumerate(formats.STATES[1:]) if seed >> bit & 1)
        fixed = {"direction": direction, "steps": 1 + seed % 4, "data_type": data_type, "other_type": real}
        harness.check_int8(random_problem(seed, variant, **fixed), "steps", engine="gpu", **random_options(seed))


@pytest.mark.parametrize("variant", ["tanh", "projection", "peephole_projection", "gru", "lbr_augru"])
def test_the_persistent_kernel(variant):
    """The recordings have the other cells."""
    seed = SMOOTH.index(variant)
    fixed = {"hidden": 29, "projection": (18, 3)[seed % 2], "data_type": ("bf16", "f32")[seed % 2]}
    check_persistent(random_problem(seed, variant, **fixed), **random_options(seed))


@pytest.mark.parametrize(("variant", "data_type"), [("lstm", "f32"), ("gru", "f16")])
def test_the_persistent_kernel_at_its_widest(variant, data_type):
    check_persistent(make(variant, steps=3, batch=9, hidden=128, validity="seq_lengths", data_type=data_type))


@each_case
def test_cell_options(variant, options):
    problem, data = case(variant, options)
    check(problem, data)
    if not problem.projection:
        infer_persistent(problem, data)


@pytest.mark.parametrize("path", ["steps", "persistent"])
@pytest.mark.parametrize("variant", ["lstm", "lbr_gru"])
def test_a_second_bias(gpu_engine, variant, path):
    """It adds to the first, except in the candidate of a linear-before-reset GRU, where it is the fourth row."""
    problem = make(variant, "bidirectional_concat", layers=2, validity="seq_lengths")
    data = problem.data()
    expected, rows = oracle.train(problem, data), [0, 1, 2, 3] if variant == "lstm" else [0, 1, 3]
    second = data["bias"][:, :, rows] * ([[0.25]] * 4 if variant == "lstm" else [[0.25], [0.25], [1]])
    first = data["bias"].copy()
    first[:, :, rows] -= second
    data |= {"bias": first[:, :, : len(rows)], "bias_iter": second}
    expected |= {
        "diff_bias": expected["diff_bias"][:, :, : len(rows)],
        "diff_bias_iter": expected["diff_bias"][:, :, rows],
    }
    memories, stream = {}, rnnl.Stream(gpu_engine)
    for prop, prefixes in (("forward_training", [""]), ("backward", ["", "diff_"])):
        biases = {
            p + name: rnnl.MemoryDesc(second.shape, "f32", "ldgo") for p in prefixes for name in ("bias", "bias_iter")
        }
        desc = harness.describe(problem, prop, harness.Setup(path, layout="plain"), **biases)
        pd = next(it for it in harness.candidates(rnnl.PrimitiveDesc(desc, gpu_engine)) if path in it.impl_info)
        for name in set(pd.args) - memories.keys():
            memories[name] = rnnl.Memory(pd.arg_desc(name), gpu_engine)
            if name in data:
                rnnl.reorder(data[name], memories[name])
        rnnl.Primitive(pd).execute(stream, {name: memories[name] for name in pd.args})
    assert_close({name: memories[name].numpy() for name in expected}, expected)


def test_gradients_of_weights_that_nothing_reads_are_zeroed():
    check(make("lstm", input_forget=True), overwrite=True)


def test_tf32_is_used_only_when_allowed():
    problem = make("lstm", input=40)
    expected = oracle.train(problem, problem.data())
    loose = harness.train(problem, "steps", engine="gpu", fpmath="tf32")
    assert_close(loose, expected, "tf32", "f16")
    assert np.abs(loose["dst_layer"] - expected["dst_layer"]).max() > 2e-5
    infer_persistent(problem, tolerance="f16", fpmath="any")


def test_tiny_f16_gradients_survive():
    problem = make("lstm", data_type="f16")
    data = {name: value * 1e-10 if name.startswith("diff") else value for name, value in problem.data().items()}
    results, expected = harness.train(problem, "steps", data, engine="gpu"), oracle.train(problem, data)
    assert_close(
        *({name: found[name] * 1e10 for name in problem.gradients()} for found in (results, expected)), "", "f16"
    )


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
def test_large_tiles_and_split_sums_are_right_and_repeatable(data_type):
    for problem in (
        make("lstm", steps=5, batch=29, input=70, hidden=67, data_type=data_type),
        make("tanh", steps=9, batch=130, input=5, hidden=7, validity="mask", data_type=data_type),
    ):
        assert_identical(check(problem), harness.train(problem, "steps", engine="gpu", layout="mixed"))


@pytest.mark.parametrize(("variant", "data_type"), [("lstm", "bf16"), ("gru", "bf16"), ("gru", "f32")])
def test_deep_products(variant, data_type):
    check(make(variant, steps=2, batch=2, hidden=530 if variant == "gru" else 270, data_type=data_type))


@pytest.mark.parametrize("path", ["steps", "persistent"])
def test_ranked_rows_beyond_one_ranking_and_steps_beyond_one_graph(path):
    for sizes in ({"steps": 3, "batch": 530}, {"steps": 61, "batch": 3}):
        problem = make("tanh", "bidirectional_concat", validity="seq_lengths", input=3, hidden=3, **sizes)
        harness.check(problem, path, engine="gpu", runtime_dims=True, checkpoint=37)


def test_large_tiles_in_int8():
    harness.check_int8(make("lstm", steps=2, batch=70, input=130, hidden=70, data_type="u8"), "steps", engine="gpu")


@pytest.mark.parametrize(("direction", "interval"), list(zip([*DIRECTIONS[1:], DIRECTIONS[3]], [1, 7, 3, 100])))
def test_checkpoints(direction, interval):
    for variant in ("peephole_projection", "gru"):
        check(make(variant, direction, steps=7, layers=2, validity="mask", repeat=True), checkpoint=interval)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0), (0, 0)])
@pytest.mark.parametrize("variant", ["lstm", "gru"])
def test_empty_problems(variant, steps, batch):
    problem = make(variant, "bidirectional_sum", steps=steps, batch=batch, validity="seq_lengths")
    check(problem, overwrite=True)
    check(problem, checkpoint=2)
    check_persistent(problem)


@pytest.mark.parametrize("initial", [5, 40])
def test_one_step_from_a_state_of_another_width(initial):
    problem = make("lstm", steps=1, batch=4, initial=initial)
    check(problem)
    infer_persistent(problem)
    ragged = replace(problem, validity="seq_lengths")
    data = ragged.data(seq_lengths=[1, 0, 1, 0])
    assert_close(harness.train(ragged, "steps", data, engine="gpu"), harness.train(ragged, harness.REFERENCE, data))


def test_a_row_without_steps_keeps_its_nan_to_itself():
    problem = make("gru", validity="seq_lengths")
    data = problem.data(seq_lengths=[5, 0, 2])
    expected = oracle.train(problem, data)
    data["src_iter"][:, :, 1] = np.nan
    results = harness.train(problem, "steps", data, engine="gpu")
    assert np.isnan(results.pop("dst_iter")[:, :, 1]).all()
    assert_close(results, expected)


@pytest.mark.parametrize("path", ["steps", "persistent"])
def test_gates_saturate(path):
    problem = make("lstm")
    data = problem.data()
    data["bias"] *= 1e30
    assert_close(harness.infer(problem, path, data, engine="gpu"), oracle.forward(problem, data))


@pytest.mark.parametrize("path", ["steps", "persistent"])
def test_one_primitive_streams_chunks_of_any_length_in_place(path):
    problem = make("lstm", steps=6, layers=2)
    data = problem.data()
    run = harness.Pass(problem, "forward_inference", harness.Setup(path, "gpu", runtime_dims=True))
    kept, outputs = run.memories(data), []
    for x in np.split(data["src_layer"], [1, 4, 5]):
        args = run.memories(data | {"src_layer": x})
        args |= {name: kept[name.replace("dst", "src")] for name in args if "_iter" in name}
        run.primitive.execute(run.stream, args)
        outputs.append(args["dst_layer"])
    run.stream.wait()
    results = {"dst_layer": np.concatenate(outputs), "dst_iter_c": kept["src_iter_c"].numpy()}
    assert_close(results, oracle.forward(problem, data))


def test_the_ptx_for_sm_90(monkeypatch):
    gpu.install(monkeypatch, gpu.InterpretedDevice((9, 0)))
    for data_type in ("f32", "bf16"):
        check(make("lstm", validity="mask", data_type=data_type))
        infer_persistent(make("lstm", data_type=data_type))
    harness.check_int8(make("lstm", data_type="rows"), "steps", engine="gpu")


@pytest.mark.parametrize("data_type", ["f32", "bf16", "f16"])
def test_dropout_has_the_masks_of_the_cpu(gpu_engine, data_type):
    x = np.random.default_rng(0).normal(size=(7, 5, 33))
    results = []
    for engine in (rnnl.Engine("cpu"), gpu_engine):
        src, dst = (rnnl.Memory(rnnl.MemoryDesc(x.shape, data_type, tag), engine) for tag in ("ntc", "tnc"))
        rnnl.dropout(rnnl.reorder(x, src), dst, 0.3, seed=2**64 - 5, offset=2**63 + 1)
        rnnl.dropout(src, src, 0.6, seed=1)
        results.append({"copied": dst.numpy(), "in place": src.numpy()})
    assert 0.2 < (results[1]["copied"] == 0).mean() < 0.4
    assert_identical(*results)
