"""Long inputs, whole and in pieces with the state carried in place."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import Pass, Setup, assert_close, describe, tensor_descs
from helpers.problems import KINDS, VARIANTS, make

import rnnl


def carry_in_place(args):
    args.update({name.replace("src", "dst"): args[name] for name in ("src_iter", "src_iter_c") if name in args})
    return args


def outputs_of(problem, args):
    return {name: np.array(args[name]) for name in problem.outputs()}


def whole(problem, setup, data):
    once = Pass(problem, "forward_inference", setup)
    args = once.memories(data)
    once.primitive.execute(once.stream, args)
    return outputs_of(problem, args)


def in_pieces(problem, setup, data, steps):
    """One bound function, called again and again."""
    piece = Pass(replace(problem, steps=steps), "forward_inference", setup)
    timed = data.keys() & {"src_layer", "attention"}
    args = carry_in_place(piece.memories(data | {name: data[name][:steps] for name in timed}))
    run, outputs = piece.primitive.bind(piece.stream, args), []
    for start in range(0, problem.steps, steps):
        for name in timed:
            args[name].numpy()[...] = data[name][start : start + steps]
        run()
        outputs.append(args["dst_layer"].numpy().copy())
    return outputs_of(problem, args) | {"dst_layer": np.concatenate(outputs)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_thousand_single_steps_equal_one_long_call(best_isa, variant):
    problem = make(variant, steps=1000, batch=1, input=16, hidden=512)
    setup, data = Setup(best_isa, threads=max(2, rnnl.Engine("cpu").threads)), problem.data()
    assert_close(in_pieces(problem, setup, data, 1), whole(problem, setup, data))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_streams_of_several_rows_and_layers(isa, variant, steps):
    problem = make(variant, steps=12, batch=9, hidden=130, layers=2)
    data = problem.data()
    assert_close(in_pieces(problem, Setup(isa, threads=3), data, steps), oracle.forward(problem, data))


@pytest.mark.parametrize(("variant", "direction"), KINDS)
def test_state_in_place_with_a_mask(isa, variant, direction):
    problem = make(variant, direction, batch=8, layers=2, validity="mask", repeat=True)
    data, once = problem.data(), Pass(problem, "forward_inference", Setup(isa, layout="padded"))
    args = carry_in_place(once.memories(data))
    once.primitive.execute(once.stream, args)
    assert_close(outputs_of(problem, args), oracle.forward(problem, data))


@pytest.mark.parametrize("variant", ["tanh", "peephole_projection", "gru", "lbr_augru"])
def test_two_hundred_thousand_steps(isa, variant):
    problem = make(variant, steps=200_000, batch=1, input=3, hidden=8)
    data = problem.data()
    assert_close(whole(problem, Setup(isa), data), in_pieces(problem, Setup(isa), data, 1000))


def test_an_input_of_more_than_two_gib(best_isa):
    problem = make("tanh", steps=17_000, batch=16, input=2048, hidden=16)
    data = replace(problem, steps=100).data()
    x = np.zeros(problem.dims()["src_layer"], np.float32)  # pages that are only read take no memory
    x[:100], x[-100:] = data["src_layer"], -data["src_layer"]
    assert x[:-100].nbytes > 2**31
    once = Pass(problem, "forward_inference", Setup(best_isa))
    args = {name: rnnl.Memory(once.pd.arg_desc(name), once.pd.engine) for name in once.pd.args if name != "src_layer"}
    for name in args.keys() & data.keys():
        rnnl.reorder(data[name], args[name])
    once.primitive.execute(once.stream, args | {"src_layer": x})
    assert_close(outputs_of(problem, args), in_pieces(problem, Setup(best_isa), data | {"src_layer": x}, 100))


def test_steps_that_lie_gigabytes_apart(isa, engine):
    """Byte offsets beyond 32 bits, in inputs and outputs of both passes. They interleave in one sparse buffer."""
    problem, stride = make("lstm", "bidirectional_concat", steps=3), 2**29 + 1024
    data, room = problem.data(), np.zeros(2 * stride + 1024, np.float32)
    dims, args, far = problem.dims(backward=True), {}, {}
    for place, name in enumerate(["src_layer", "dst_layer", "diff_src_layer", "diff_dst_layer"]):
        far[name] = rnnl.MemoryDesc(dims[name], "f32", strides=(stride, dims[name][2], 1))
        args[name] = rnnl.Memory(far[name], engine, room[256 * place :])
    for prop in ("forward_training", "backward"):
        setup = Setup(isa, layout="plain")
        changes = {name: far[name] for name in far.keys() & tensor_descs(problem, prop).keys()}
        pd = rnnl.PrimitiveDesc(describe(problem, prop, setup, **changes), engine)
        assert pd.impl_info == f"cpu:{isa}"
        args |= {name: rnnl.Memory(pd.arg_desc(name), engine) for name in pd.args if name not in args}
        for name in data.keys() & args.keys():
            rnnl.reorder(data[name], args[name])
        rnnl.Primitive(pd).execute(rnnl.Stream(engine), {name: args[name] for name in pd.args})
    expected = oracle.train(problem, data)
    assert_close({name: args[name].numpy() for name in expected}, expected)
