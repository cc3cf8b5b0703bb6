"""The native entry: sizes worked out at run time, plain weights read where they lie, and a host's threads."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.harness import (
    REFERENCE,
    Pass,
    Setup,
    assert_identical,
    check,
    describe,
    infer,
    train,
    without_weight_gradients,
)
from helpers.problems import make, random_problem

import rnnl
from rnnl.engines.contract import formulas
from rnnl.engines.cpu import implementations as plan


@pytest.mark.parametrize("seed", range(12))
def test_runtime_dims_give_the_bits_of_known_ones(best_isa, seed):
    problem = random_problem(seed, steps=(1, 3, 40)[seed % 3], batch=(1, 9, 35, 300)[seed % 4], resets=seed % 2 == 0)
    options = {"layout": ("any", "plain", "other")[seed // 4], "threads": 1 + seed % 3}
    assert_identical(train(problem, best_isa, runtime_dims=True, **options), train(problem, best_isa, **options))


def test_a_new_shape_lays_nothing_out(best_isa, monkeypatch):
    problem = make("lstm", "bidirectional_sum", validity="seq_lengths")
    runner = Pass(problem, "forward_inference", Setup(best_isa, runtime_dims=True, user_scratchpad=False))
    shapes = [
        replace(problem, steps=steps, batch=batch) for steps, batch in [(3, 2), (1, 1), (70, 9), (2, 300), (3, 2)]
    ]
    wanted = [infer(shaped, best_isa) for shaped in shapes]
    monkeypatch.setattr(plan.CpuPlan, "_laid_out", None)
    monkeypatch.setattr(formulas.Code, "values", None)
    for shaped, expected in zip(shapes, wanted):
        assert_identical(runner.prepare(shaped.data()).run(), expected)


@pytest.mark.parametrize("layout", ["plain", "other", "padded"])
@pytest.mark.parametrize("variant", ["tanh", "peephole_projection", "gru"])
def test_one_step_on_plain_weights(isa, variant, layout):
    for batch, channels, hidden in [(1, 1, 3), (2, 17, 16), (3, 64, 70), (7, 33, 129), (32, 40, 47)]:
        problem = make(
            variant, steps=1, batch=batch, input=channels, hidden=hidden, layers=1 + batch % 2, validity=None
        )
        alone = without_weight_gradients(check(problem, isa, layout=layout, threads=1, overwrite=batch > 2))
        assert_identical(without_weight_gradients(train(problem, isa, layout=layout, threads=3)), alone)


def test_one_step_on_pytorchs_layout_packs_nothing(best_isa):
    problem, setup = make("lstm", steps=1, batch=2, input=256, hidden=256), Setup(best_isa, layout="other")
    for prop in ("forward_inference", "backward"):
        assert Pass(problem, prop, setup).pd.arg_desc("scratchpad").size < 256 * 4 * 256 * 4 // 4


@pytest.mark.parametrize("validity", [None, "seq_lengths", "mask"])
def test_the_reference_reads_the_stamp_that_the_entry_writes(best_isa, validity):
    problem = make("gru", validity=validity, resets=True)
    data = problem.data()
    forward = Pass(problem, "forward_training", Setup(best_isa)).prepare(data)
    data |= forward.run()
    backward = Pass(problem, "backward", Setup(REFERENCE)).prepare(data, forward.buffers["workspace"])
    assert np.allclose(backward.run()["diff_bias"], train(problem, best_isa)["diff_bias"], atol=1e-4)
    backward.write({"resets": data["resets"] == 0})
    assert "other resets" in backward.refusal()


def test_execute_checks_every_call_as_it_does_the_first():
    problem, engine = make("lstm"), rnnl.Engine("cpu")
    pd = rnnl.PrimitiveDesc(describe(problem, setup=Setup("", layout="plain", runtime_dims=True)), engine)
    primitive, stream = rnnl.Primitive(pd), rnnl.Stream(engine)
    args = {name: np.ones(dims, np.float32) for name, dims in problem.dims().items()}
    for _ in range(2):
        primitive.execute(stream, args | {"dst_iter": args["src_iter"]})
    frozen = args["dst_layer"].copy()
    frozen.flags.writeable = False
    for name, wrong in [
        ("dst_layer", frozen),
        ("dst_layer", args["dst_layer"][:-1]),
        ("dst_iter", args["src_iter_c"]),
        ("dst_iter", args["dst_layer"][:1, None]),
        ("src_layer", args["src_layer"][::-1]),
        ("src_iter", args["src_iter"].astype(np.float64)),
        ("weights_iter", np.asfortranarray(args["weights_iter"])),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=name):
            primitive.execute(stream, args | {name: wrong})


@pytest.mark.parametrize("variant", ["lstm", "gru", "lbr_gru"])
def test_a_second_bias_is_added_to_the_first(best_isa, variant):
    problem = make(variant, "bidirectional_concat", validity=None)
    data, gates = problem.data(), 4 if variant == "lstm" else 3
    expected, setup = check(problem, best_isa, data, overwrite=True), Setup(best_isa, layout="plain", overwrite=True)
    second = np.random.default_rng(0).standard_normal(data["bias"][:, :, :gates].shape).astype(np.float32)
    first = data["bias"][:, :, :gates] - second
    rows = [0, 1, 3] if variant == "lbr_gru" else list(range(gates))  # of the one bias, for the second's
    if variant == "lbr_gru":
        first[:, :, 2], second[:, :, 2] = data["bias"][:, :, 2], data["bias"][:, :, 3]
    data, engine, pd = data | {"bias": first, "bias_iter": second}, rnnl.Engine("cpu"), None
    for prop, prefixes in (("forward_training", [""]), ("backward", ["", "diff_"])):
        descs = {at + name: rnnl.MemoryDesc(first.shape, "f32") for at in prefixes for name in ("bias", "bias_iter")}
        pd = rnnl.PrimitiveDesc(describe(problem, prop, setup, **descs), engine, hint=pd)
        for name in pd.args:
            if not isinstance(data.get(name), rnnl.Memory):
                memory = rnnl.Memory(pd.arg_desc(name), engine)
                data[name] = rnnl.reorder(data[name], memory) if name in data else memory
        rnnl.Primitive(pd).execute(rnnl.Stream(engine), {name: data[name] for name in pd.args})
    wanted = {"diff_bias": expected["diff_bias"][:, :, :gates], "diff_bias_iter": expected["diff_bias"][:, :, rows]}
    for name, value in (wanted | {"dst_layer": expected["dst_layer"]}).items():
        np.testing.assert_allclose(data[name].numpy(), value, rtol=1e-4, atol=1e-4, err_msg=name)
