"""The arguments of execute and bind: what is accepted, and what is refused before any byte is written."""

import copy
import gc
import pickle
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.harness import Pass, Setup, assert_close, describe, inference_call, training_calls
from helpers.problems import Problem, make

import rnnl
from rnnl import InvalidArguments, MemoryDesc

LSTM = make("lstm", input=19, validity="seq_lengths")


@pytest.fixture(params=["forward_inference", "forward_training", "backward"])
def call(request, best_isa):
    if request.param == "forward_inference":
        return inference_call(LSTM, best_isa, layout="plain")
    return training_calls(LSTM, best_isa, layout="plain")[request.param == "backward"]


def arrays_for(problem):
    data = problem.data()
    return {name: data.get(name, np.zeros(dims, np.float32)) for name, dims in problem.dims().items()}


def plain_primitive(problem, engine, **changes):
    desc = describe(problem, setup=Setup("", layout="plain"), **changes)
    return rnnl.Primitive(rnnl.PrimitiveDesc(desc, engine))


def assert_right(problem, args):
    assert_close({name: args[name] for name in problem.outputs()}, oracle.forward(problem, problem.data()))


def test_arrays_are_arguments_and_inputs_may_be_read_only(engine):
    args = arrays_for(LSTM)
    for name in LSTM.inputs():
        args[name].flags.writeable = False
    plain_primitive(LSTM, engine).execute(rnnl.Stream(engine), args)
    assert_right(LSTM, args)


def test_one_primitive_follows_its_arguments_to_new_buffers(engine):
    primitive, problems = plain_primitive(LSTM, engine), [replace(LSTM, seed=seed) for seed in range(3)]
    batches = [arrays_for(problem) for problem in problems]
    for args in batches:
        primitive.execute(rnnl.Stream(engine), args)
    for problem, args in zip(problems, batches):
        assert_right(problem, args)


def test_a_mask_may_be_boolean(engine):
    problem = make("gru", validity="mask")
    args = arrays_for(problem)
    plain_primitive(problem, engine).execute(rnnl.Stream(engine), args | {"mask": args["mask"] != 0})
    assert_right(problem, args)


def test_every_missing_argument_is_named(call):
    for name in call.args:
        assert f"{name} is missing" in call.refusal(without=[name])
        assert name in call.refusal(**{name: None})


def test_unknown_arguments_are_named(call):
    assert "weights_peephole" in call.refusal(weights_peephole=np.zeros((1, 1, 3, 19), np.float32))
    assert "input" in call.refusal(input=np.zeros(3))


def test_every_mismatched_argument_is_named(call):
    for name in call.args.keys() - {"workspace", "scratchpad"}:
        own = call.args[name].numpy()
        assert re.match(f"{name}: expected .*, got float64", call.refusal(**{name: np.zeros(own.shape)}))
        assert call.refusal(**{name: own[..., 1:].copy()}).startswith(f"{name}:")
        assert call.refusal(**{name: np.repeat(own, 2, -1)[..., ::2]}).startswith(f"{name}:")


@pytest.mark.parametrize("layout", ["plain", "other"])
def test_a_batch_first_array_is_refused_under_either_tag(best_isa, layout):
    call = inference_call(LSTM, best_isa, layout=layout)
    message = call.refusal(src_layer=np.zeros((3, 5, 19), np.float32))
    assert re.match(r"src_layer: expected .*\(5, 3, 19\), got .*\(3, 5, 19\)", message)


def test_memory_in_another_layout_is_refused(best_isa, engine):
    call = inference_call(LSTM, best_isa, layouts={"weights_iter": "plain"})
    transposed = rnnl.Memory(MemoryDesc((1, 1, 19, 4, 19), "f32", "ldgoi"), engine)
    for name in ("weights_layer", "weights_iter"):
        assert re.match(f"{name}: .*ldgoi.*reorder", call.refusal(**{name: transposed}))


def test_runtime_dims_must_agree_with_src_layer(best_isa):
    call = inference_call(LSTM, best_isa, runtime_dims=True)
    assert "dst_layer" in call.refusal(dst_layer=np.zeros((6, 3, 19), np.float32))
    assert "src_iter" in call.refusal(src_iter=np.zeros((1, 1, 4, 19), np.float32))
    assert "src_layer" in call.refusal(src_layer=np.zeros((5, 3, 18), np.float32))
    assert "src_layer" in call.refusal(src_layer=np.zeros(5 * 3 * 19, np.float32))


@pytest.mark.parametrize("length", [6, -1, 2**31 - 1, -(2**31)])
def test_a_length_outside_zero_to_t_is_refused(call, length):
    message = call.refusal(seq_lengths=np.array([2, length, 3], np.int32))
    assert re.match(f"seq_lengths: expected .*5, got {length}", message)


def test_a_short_scratchpad_is_refused(call):
    assert "scratchpad" in call.refusal(scratchpad=call.buffers["scratchpad"].bytes[:-1])


def test_a_larger_scratchpad_will_do(call):
    roomy = rnnl.Memory(MemoryDesc((call.args["scratchpad"].desc.size + 1000,), "u8", "x"), call.owner.pd.engine)
    call.args["scratchpad"] = roomy
    assert_close(call.run(), oracle.train(LSTM, LSTM.data()))


def test_read_only_outputs_are_refused(call):
    for name in call.owner.results:
        frozen = call.args[name].numpy().copy()
        frozen.flags.writeable = False
        assert re.match(f"{name}: .*read-only", call.refusal(**{name: frozen}))


def test_an_output_may_not_be_another_argument(call):
    prefix = "diff_src" if call.owner.prop == "backward" else "dst"
    for output, other in [("layer", "src_layer"), ("iter", "src_iter_c"), ("iter", f"{prefix}_iter_c")]:
        message = call.refusal(**{f"{prefix}_{output}": call.args[other]})
        assert f"{prefix}_{output}" in message
        assert other in message


def test_one_shared_byte_is_enough(call):
    name = call.owner.results[0]
    size = call.args["src_layer"].desc.size
    room = np.zeros(2 * size, np.uint8)
    assert "overlaps" in call.refusal(src_layer=room[:size], **{name: room[size - 1 : -1]})


def test_the_scratchpad_and_the_workspace_overlap_nothing(call):
    for name in call.args.keys() & {"workspace", "scratchpad"}:
        room = np.zeros(call.args[name].desc.size + 4096, np.uint8)
        assert "overlaps" in call.refusal(**{name: room, call.owner.results[0]: room[32:]})


def test_a_state_is_in_place_only_in_inference_and_only_exactly(best_isa):
    forward, backward = training_calls(LSTM, best_isa)
    assert "dst_iter" in forward.refusal(dst_iter=forward.args["src_iter"])
    assert "diff_src_iter" in backward.refusal(diff_src_iter=backward.args["diff_dst_iter"])
    room = np.zeros(3 * 19 + 1, np.float32)
    assert "dst_iter" in inference_call(LSTM, best_isa).refusal(src_iter=room[:-1], dst_iter=room[1:])


@pytest.mark.parametrize("strides", [(0, 19, 1), (57, 18, 1), (19, 19, 1)])
def test_an_output_may_not_overlap_itself(engine, strides):
    room = np.zeros(1000, np.float32)
    with pytest.raises(InvalidArguments, match="dst_layer"):
        primitive = plain_primitive(LSTM, engine, dst_layer=MemoryDesc((5, 3, 19), "f32", strides=strides))
        primitive.execute(rnnl.Stream(engine), arrays_for(LSTM) | {"dst_layer": room})
    assert not room.any()


def test_inputs_may_share_a_buffer(engine):
    args = arrays_for(LSTM)
    args |= {"weights_iter": args["weights_layer"], "src_iter_c": args["src_iter"]}
    plain_primitive(LSTM, engine).execute(rnnl.Stream(engine), args)
    assert_close({name: args[name] for name in LSTM.outputs()}, oracle.forward(LSTM, args))


@pytest.mark.parametrize("parts", [(np.s_[..., :19], np.s_[..., 19:]), (np.s_[..., ::2], np.s_[..., 1::2])])
def test_interleaved_views_of_one_buffer_are_fine(isa, engine, parts):
    args, room = arrays_for(LSTM), np.zeros((5, 3, 38), np.float32)
    room[parts[0]] = args["src_layer"]
    args["src_layer"], args["dst_layer"] = room[parts[0]], room[parts[1]]
    desc = MemoryDesc((5, 3, 19), "f32", strides=[stride // 4 for stride in args["src_layer"].strides])
    primitive = plain_primitive(LSTM, engine, src_layer=desc, dst_layer=desc)
    primitive.execute(rnnl.Stream(engine), args)
    assert primitive.pd.impl_info == f"cpu:{isa}"
    assert_right(LSTM, args)
    np.testing.assert_array_equal(args["src_layer"], LSTM.data()["src_layer"])


@pytest.mark.parametrize("method", ["execute", "bind"])
def test_both_ways_to_run_check_their_arguments(engine, method):
    run, args = getattr(plain_primitive(LSTM, engine), method), arrays_for(LSTM)
    for stream, given, pattern in [
        (engine, args, "stream"),
        (rnnl.Stream(engine), list(args.values()), "args"),
        (rnnl.Stream(engine), args | {"dst_layer": args["src_layer"]}, "dst_layer"),
    ]:
        with pytest.raises(InvalidArguments, match=pattern):
            run(stream, given)


def test_bind_keeps_its_buffers_alive_and_then_lets_go(engine):
    args = {name: value.copy() for name, value in arrays_for(LSTM).items()}
    alive, outputs = weakref.ref(args["weights_iter"]), {name: args[name] for name in LSTM.outputs()}
    bound = plain_primitive(LSTM, engine).bind(rnnl.Stream(engine), args)
    assert not outputs["dst_layer"].any()
    args.clear()
    gc.collect()
    assert alive() is not None
    bound()
    assert_right(LSTM, outputs)
    del bound
    gc.collect()
    assert alive() is None


def test_execute_keeps_no_buffer_alive(engine):
    args, primitive = {name: value.copy() for name, value in arrays_for(LSTM).items()}, plain_primitive(LSTM, engine)
    alive = {name: weakref.ref(value) for name, value in args.items()}
    primitive.execute(rnnl.Stream(engine), args)
    args.clear()
    gc.collect()
    assert [name for name, reference in alive.items() if reference() is not None] == []


def test_bind_checks_the_lengths_on_every_run(isa):
    call = inference_call(LSTM, isa)
    bound = call.bind()
    for lengths in ([5, 1, 3], [0, 4, 5]):
        data = LSTM.data(seq_lengths=lengths)
        call.write(data)
        assert_close(call.run(bound), oracle.forward(LSTM, data))
        call.args["seq_lengths"].numpy()[1] = 6
        assert "seq_lengths" in call.refusal(bound)


def test_bound_functions_of_one_primitive_are_independent(isa):
    lstm = Pass(LSTM, "forward_inference", Setup(isa, runtime_dims=True, user_scratchpad=False))
    problems = [LSTM, replace(LSTM, steps=9, batch=20, seed=1)]
    calls = [lstm.prepare(problem.data()) for problem in problems]
    functions = [call.bind() for call in calls]
    for i in (0, 1, 0):
        assert_close(calls[i].run(functions[i]), oracle.forward(problems[i], problems[i].data()))
        assert_close(calls[1 - i].run(), oracle.forward(problems[1 - i], problems[1 - i].data()))


def test_a_deep_copy_of_a_used_primitive_runs_on_its_own_arguments(best_isa):
    problem = Problem("lstm")
    first = harness.inference_call(problem, best_isa, user_scratchpad=False)
    expected = first.run()
    first.owner.primitive = copy.deepcopy(first.owner.primitive)
    harness.assert_identical(first.owner.prepare(problem.data()).run(), expected)
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(first.owner.primitive)


def test_lengths_of_a_larger_batch_are_refused(best_isa):
    call = harness.inference_call(Problem("gru", validity="seq_lengths"), best_isa)
    assert "seq_lengths" in call.refusal(seq_lengths=np.ones(5, np.int32))


@pytest.mark.parametrize(("steps", "batch"), [(0, 2**40), (2**40, 0)])
def test_an_empty_problem_is_done_at_once_however_large_its_other_dim(steps, batch, best_isa):
    problem = Problem("gru", steps=steps, batch=batch, src_iter=False, dst_iter=False)
    run = harness.Pass(problem, "forward_inference", harness.Setup(best_isa))
    args = {name: rnnl.Memory(run.pd.arg_desc(name), run.pd.engine) for name in run.pd.args}
    run.primitive.execute(run.stream, args)
    assert args["dst_layer"].numpy().shape == (steps, batch, problem.hidden)
