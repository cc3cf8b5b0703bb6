"""Order, lifetimes and late errors on GPU streams, and what a call costs the host."""

import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.gpu import Foreign
from helpers.harness import assert_close
from helpers.problems import make

import rnnl
from rnnl.engines.memory.memory import address_of

pytestmark = pytest.mark.usefixtures("gpu_engine")
PROBLEM = make("lstm", validity="seq_lengths")


def inference(problem=PROBLEM, path="steps"):
    return harness.Pass(problem, "forward_inference", harness.Setup(path, "gpu", user_scratchpad=False))


def test_a_bound_call_is_one_replay_and_sees_new_contents(interpreter):
    run = inference()
    args = run.memories(PROBLEM.data())
    bound = run.primitive.bind(run.stream, args)
    for seed in (1, 2):
        data = replace(PROBLEM, seed=seed).data()
        for name in PROBLEM.inputs():
            rnnl.reorder(data[name], args[name], stream=run.stream)
        before = interpreter.counts.copy()
        bound()
        assert interpreter.counts - before == {"replay": 1, "nodes": PROBLEM.steps + 4}
        assert_close({"dst_layer": args["dst_layer"].numpy()}, oracle.forward(PROBLEM, data))


def test_new_addresses_cost_one_upload_and_the_persistent_path_four_launches(interpreter):
    problem = make("lstm", steps=20)
    run = inference(problem, "persistent")
    first, second = (run.memories(problem.data()) for _ in range(2))
    run.primitive.execute(run.stream, first)
    before = interpreter.counts.copy()
    run.primitive.execute(run.stream, second)
    assert interpreter.counts - before == {"upload": 1, "replay": 1, "nodes": 4}
    assert_close({"dst_layer": second["dst_layer"].numpy()}, oracle.forward(problem, problem.data()))


def test_streams_that_share_a_primitive_take_turns_with_its_working_memory(gpu_engine):
    run, datas = inference(), [replace(PROBLEM, seed=seed).data() for seed in range(3)]
    calls = [(rnnl.Stream(gpu_engine), run.memories(data)) for data in datas]
    for stream, args in calls:
        run.primitive.execute(stream, args)
    calls[-1][0].wait()
    for (_, args), data in zip(calls, datas):
        assert_close({"dst_layer": args["dst_layer"].numpy()}, oracle.forward(PROBLEM, data))


def test_threads_share_a_primitive_and_a_stream():
    run, datas = inference(), [replace(PROBLEM, seed=seed).data() for seed in range(8)]

    def output(data):
        run.primitive.execute(run.stream, args := run.memories(data))
        run.stream.wait()
        return {"dst_layer": args["dst_layer"].numpy()}

    with ThreadPoolExecutor(4) as pool:
        for results, data in zip(pool.map(output, datas), datas):
            assert_close(results, oracle.forward(PROBLEM, data))


def test_a_stream_keeps_arrays_alive_until_it_is_done():
    run, data = inference(), PROBLEM.data()
    args = run.memories(data)
    source = Foreign(args["src_layer"], data["src_layer"].shape, np.float32)
    alive = weakref.ref(source)
    run.primitive.execute(run.stream, args | {"src_layer": source})
    del source
    gc.collect()
    assert alive()
    run.stream.wait()
    assert not alive()


@pytest.mark.parametrize("form", ["address", "cuda_stream", "__cuda_stream__"])
def test_a_stream_may_be_another_librarys(gpu_engine, form):
    run, theirs = inference(), rnnl.Stream(gpu_engine)
    attributes = {form: theirs.handle if form == "cuda_stream" else lambda: (0, theirs.handle)}
    ours = rnnl.Stream(gpu_engine, handle=theirs.handle if form == "address" else types.SimpleNamespace(**attributes))
    assert ours.handle == theirs.handle
    args = run.memories(PROBLEM.data())
    run.primitive.execute(ours, args)
    del ours
    host = rnnl.reorder(args["dst_layer"], rnnl.Memory(args["dst_layer"].desc, rnnl.Engine("cpu")), stream=theirs)
    assert_close({"dst_layer": host.numpy()}, oracle.forward(PROBLEM, PROBLEM.data()))


def test_the_legacy_stream_stands_in_for_the_default_streams_of_threads(gpu_engine):
    assert rnnl.Stream(gpu_engine, handle=2).handle == 1


class Producer:
    """Another library's array, whose values its own non-blocking stream has yet to write."""

    def __init__(self, device, memory, values, protocol):
        self._device, self._memory, self._stream = device, memory, device.new_stream(blocking=False)
        interface = memory.__cuda_array_interface__ | {"stream": 1 if protocol == "default stream" else self._stream}
        device.upload(address_of(memory), np.float32(values), interface["stream"])
        if protocol == "managed":
            self.__dlpack_device__ = lambda: (13, 0)
        elif protocol == "dlpack":
            self.__dlpack_device__ = memory.__dlpack_device__
        else:
            self.__cuda_array_interface__ = interface

    def __dlpack__(self, stream, **options):
        self._device.record(event := self._device.new_event(), self._stream)
        self._device.follow(event, stream)
        return self._memory.__dlpack__(stream=-1, **options)


@pytest.mark.parametrize("protocol", ["dlpack", "managed", "interface", "default stream"])
@pytest.mark.parametrize("use", ["execute", "wrapped first", "reorder", "download"])
def test_a_non_blocking_stream_waits_for_what_is_imported(interpreter, protocol, use):
    run, data, engine = inference(), PROBLEM.data(), rnnl.Engine("gpu")
    args, stream = run.memories(data), rnnl.Stream(engine, handle=interpreter.new_stream(blocking=False))
    desc = args["src_layer"].desc
    run.primitive.execute(stream, args)  # as allocating could wait
    copy = rnnl.Memory(desc, engine if use == "reorder" else rnnl.Engine("cpu"))
    source = Producer(interpreter, rnnl.Memory(desc, engine), data["src_layer"] * 2, protocol)
    if use in ("reorder", "download"):
        rnnl.reorder(source, copy, stream=stream)
    else:
        given = source if use == "execute" else rnnl.Memory(desc, engine, source)
        run.primitive.execute(stream, args | {"src_layer": given})
    stream.wait()
    if use in ("reorder", "download"):
        np.testing.assert_array_equal(copy.numpy(), np.float32(data["src_layer"] * 2))
    else:
        expected = oracle.forward(PROBLEM, data | {"src_layer": data["src_layer"] * 2})
        assert_close({"dst_layer": args["dst_layer"].numpy()}, expected)


def test_a_cpu_engine_refuses_managed_memory_as_it_would_not_wait(interpreter):
    desc = rnnl.MemoryDesc((3,), "f32", "x")
    source = Producer(interpreter, rnnl.Memory(desc, rnnl.Engine("gpu")), [1, 2, 3], "managed")
    with pytest.raises(rnnl.InvalidArguments, match=r"host memory.*managed"):
        rnnl.Memory(desc, rnnl.Engine("cpu"), source)


def test_an_export_names_a_stream_that_waits_for_a_non_blocking_one(interpreter):
    run, data = inference(), PROBLEM.data()
    args = run.memories(data)
    run.primitive.execute(rnnl.Stream(rnnl.Engine("gpu"), handle=interpreter.new_stream(blocking=False)), args)
    interface = args["dst_layer"].__cuda_array_interface__
    seen = interpreter.download(interface["data"][0], args["dst_layer"].desc.size, interface["stream"])
    assert_close({"dst_layer": seen.view(np.float32).reshape(interface["shape"])}, oracle.forward(PROBLEM, data))


def test_bad_handles_and_other_engines_are_refused(gpu_engine, engine):
    for kind, handle in ((engine, 0), (gpu_engine, "default"), (gpu_engine, -1)):
        with pytest.raises(rnnl.InvalidArguments, match="handle"):
            rnnl.Stream(kind, handle=handle)
    call, host = inference().prepare(PROBLEM.data()), harness.inference_call(PROBLEM, harness.REFERENCE)
    assert "reorder it first" in call.refusal(src_layer=host.args["src_layer"])
    assert "reorder it first" in host.refusal(src_layer=call.args["src_layer"])
    assert "on GPU 0" in call.refusal(src_layer=PROBLEM.data()["src_layer"])
    assert "overlaps" in call.refusal(dst_iter=call.args["src_iter_c"])
    for own, other in ((call, host), (host, call)):
        with pytest.raises(rnnl.InvalidArguments, match="stream"):
            own.owner.primitive.execute(other.owner.stream, own.args)


@pytest.mark.parametrize("path", ["steps", "persistent"])
@pytest.mark.parametrize("length", [-1, 6, 2**31 - 1])
def test_a_bad_length_is_raised_by_wait_and_only_once(path, length):
    call = inference(path=path).prepare(PROBLEM.data(seq_lengths=[1, 5, length]))
    with pytest.raises(rnnl.InvalidArguments, match=f"seq_lengths: .* T = 5, got {length} in row 2"):
        call.run()
    assert all(call.buffers[name].guards_are_intact() for name in PROBLEM.outputs())
    call.write(PROBLEM.data())
    assert_close(call.run(), oracle.forward(PROBLEM, PROBLEM.data()))


def test_a_stale_workspace_is_raised_by_wait():
    data = PROBLEM.data(seq_lengths=[1, 5, 3])
    forward, backward = harness.training_calls(PROBLEM, "steps", data, engine="gpu", overwrite=True)
    harness.assert_identical(backward.run(), backward.run())
    backward.write({"seq_lengths": np.array([5, 1, 3])})
    with pytest.raises(rnnl.InvalidArguments, match="other seq_lengths"):
        backward.run()
    backward.write(data)
    other = harness.training_calls(replace(PROBLEM, direction="right2left"), "steps", data, engine="gpu")[0]
    rnnl.reorder(other.args["workspace"], forward.args["workspace"])
    with pytest.raises(rnnl.InvalidArguments, match="another cell, direction"):
        backward.run()
    rnnl.reorder(np.zeros(forward.args["workspace"].desc.dims), forward.args["workspace"])
    with pytest.raises(rnnl.InvalidArguments, match="no forward pass"):
        backward.run()


def test_the_stamp_covers_the_resets():
    problem = make("projection", resets=True)
    _, backward = harness.training_calls(problem, "steps", engine="gpu")
    backward.write({"resets": problem.data()["resets"] == 0})
    with pytest.raises(rnnl.InvalidArguments, match="other resets"):
        backward.run()
