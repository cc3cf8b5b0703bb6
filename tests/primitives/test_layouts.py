"""Layouts, alignment, runtime dims, and buffers whose contents change."""

import contextlib
import io
import os
from dataclasses import replace

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import (
    Pass,
    Setup,
    assert_close,
    assert_identical,
    check,
    host_isas,
    inference_call,
    training_calls,
)
from helpers.layouts import LAYOUTS
from helpers.problems import PARAMETERS, VARIANTS, make
from helpers.processes import assert_passes_alone, between_forbidden_pages, needs_posix, needs_proc, resident_bytes

import rnnl


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_layout(isa, variant, layout):
    validity = "mask" if len(variant) % 2 else "seq_lengths"
    check(make(variant, "bidirectional_concat", batch=7, layers=2, validity=validity), isa, layout=layout)
    check(make(variant, "bidirectional_sum", input=32, hidden=32), isa, layout=layout, overwrite=True, checkpoint=2)


@pytest.mark.parametrize("layout", ["other", "spaced"])
@pytest.mark.parametrize("variant", ["peephole_projection", "lbr_augru"])
def test_one_tensor_at_a_time_in_another_layout(isa, variant, layout):
    problem = make(variant, steps=3, validity="mask")
    for name in problem.dims(backward=True):
        check(problem, isa, layouts={name: layout})


@pytest.mark.parametrize("offset", [1, 2, 4, 16, 60])
@pytest.mark.parametrize("layout", ["any", "plain"])
@pytest.mark.parametrize("variant", ["peephole_projection", "augru"])
def test_misaligned_buffers(isa, variant, layout, offset):
    check(make(variant, input=32, hidden=48, projection=32, validity="seq_lengths"), isa, layout=layout, offset=offset)


@pytest.mark.parametrize("layout", ["plain", "other", "padded"])
@pytest.mark.parametrize("direction", ["left2right", "right2left", "bidirectional_concat"])
@pytest.mark.parametrize(("steps", "batch"), [(300, 1), (1, 9), (2, 300), (70, 5)])
def test_inputs_whose_rows_are_evenly_spaced(best_isa, steps, batch, direction, layout):
    for threads in (1, 3):
        problem = make("gru", direction, steps=steps, batch=batch, input=8, hidden=8, layers=2)
        results = inference_call(problem, best_isa, threads=threads, layouts={"src_layer": layout}).run()
        assert_close(results, oracle.forward(problem, problem.data()), f"{threads} threads")


def read_inputs_between_forbidden_pages(data_type):
    pages = between_forbidden_pages(2)
    for isa in host_isas(data_type):
        for steps, batch, channels in [(7, 1, 20), (1, 7, 21), (3, 5, 22), (1, 1, 23), (5, 1, 64), (1, 19, 64)]:
            problem = make("lstm", steps=steps, batch=batch, input=channels, data_type=data_type)
            call = inference_call(problem, isa)
            expected, x = call.run(), call.buffers["src_layer"]
            for place in (pages[: x.bytes.size], pages[-x.bytes.size :]):
                place[:] = x.bytes
                call.args["src_layer"] = rnnl.Memory(x.memory.desc, call.owner.pd.engine, place)
                assert_identical(call.run(), expected)


@needs_posix
@pytest.mark.parametrize("data_type", ["f32", "bf16", "u8"])
def test_nothing_is_read_beyond_the_input(data_type):
    assert_passes_alone(read_inputs_between_forbidden_pages, data_type)


def test_broadcast_inputs(isa):
    problem = make("lstm", batch=4)
    data = problem.data()
    forward = inference_call(problem, isa, data, layout="plain").owner
    tensors, args = forward.pd.desc.tensors, forward.memories(data)
    for name, one in (("src_layer", np.s_[:1]), ("src_iter", np.s_[:, :, :1]), ("bias", np.s_[..., :1])):
        args[name] = data[name] = np.broadcast_to(data[name][one], data[name].shape)
        tensors[name] = rnnl.MemoryDesc(data[name].shape, "f32", strides=[s // 4 for s in data[name].strides])
    pd = rnnl.PrimitiveDesc(rnnl.lstm_forward_desc("forward_inference", "left2right", **tensors), forward.pd.engine)
    assert pd.impl_info == f"cpu:{isa}"
    rnnl.Primitive(pd).execute(forward.stream, {name: args[name] for name in pd.args})
    assert_close({name: args[name].numpy() for name in problem.outputs()}, oracle.forward(problem, data))


@pytest.mark.parametrize("bind", [False, True], ids=["execute", "bind"])
@pytest.mark.parametrize("layout", ["any", "plain", "other"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_changed_in_place_are_used(isa, variant, layout, bind):
    problem, options = make(variant), {"layout": layout, "user_scratchpad": False, "overwrite": True}
    forward, backward = training_calls(problem, isa, **options)
    calls = (inference_call(problem, isa, **options), forward, backward)
    functions = [call.bind() if bind else None for call in calls]
    for seed in (1, 2):
        weights = {name: value for name, value in replace(problem, seed=seed).data().items() if name in PARAMETERS}
        expected = oracle.train(problem, problem.data(**weights))
        for call, function in zip(calls, functions):
            call.write(weights | forward.results())
            assert_close(call.run(function), expected, call.owner.prop)


@pytest.mark.parametrize("layout", ["any", "other"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_primitive_serves_every_t_and_n(isa, variant, layout):
    problem = make(variant, "bidirectional_concat", validity="seq_lengths")
    setup = Setup(isa, runtime_dims=True, layout=layout, user_scratchpad=layout == "any")
    inference, forward = Pass(problem, "forward_inference", setup), Pass(problem, "forward_training", setup)
    backward = Pass(problem, "backward", setup, hint=forward.pd)
    for steps, batch in [(3, 2), (1, 1), (12, 35), (0, 4), (2, 9), (4, 0), (3, 2)]:
        shaped = replace(problem, steps=steps, batch=batch)
        data = shaped.data()
        expected, call = oracle.train(shaped, data), forward.prepare(data)
        assert_close(inference.prepare(data).run(), expected, shaped)
        outputs = call.run()
        assert_close(outputs | backward.prepare(data | outputs, call.buffers["workspace"]).run(), expected, shaped)


def change_shapes(isa, empty_cache):
    problem = make("lstm", steps=40, batch=24, input=64, hidden=128)
    data = problem.data()
    expected = oracle.forward(problem, data)["dst_layer"]
    lstm = Pass(problem, "forward_inference", Setup(isa, runtime_dims=True, user_scratchpad=False))
    weights = {name: memory for name, memory in lstm.memories(data).items() if name in PARAMETERS}

    def run(steps, batch):
        args = {
            name: np.empty(dims, np.float32) for name, dims in replace(problem, steps=steps, batch=batch).dims().items()
        }
        args["src_layer"][...] = data["src_layer"][:steps, :batch]
        for name in ("src_iter", "src_iter_c"):
            args[name][...] = data[name][:, :, :batch]
        lstm.primitive.execute(lstm.stream, args | weights)
        assert_close({"dst_layer": args["dst_layer"]}, {"dst_layer": expected[:steps, :batch]})

    run(40, 24)
    memory = resident_bytes()
    os.environ.update(RNNL_VERBOSE="1", RNNL_CACHE_DIR=empty_cache)  # whatever is compiled from now on lands there
    with contextlib.redirect_stderr(io.StringIO()) as log:
        for call in range(300):
            run(1 + 7 * call % 40, 1 + call % 23)
    lines = log.getvalue().splitlines()
    assert [line.split(",")[1:3] for line in lines] == [["exec", f"cpu:{isa}"]] * 300
    assert not os.listdir(empty_cache)
    assert resident_bytes() - memory < 16 << 20


@needs_proc
def test_new_shapes_compile_nothing_pack_nothing_and_keep_memory_flat(best_isa, tmp_path):
    assert_passes_alone(change_shapes, best_isa, str(tmp_path))
