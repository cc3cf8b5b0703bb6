"""set_data_handle, and the calls that follow it."""

import threading
import weakref

import numpy as np
import pytest

import rnnl
from rnnl import InvalidArguments, Memory, MemoryDesc

CPU = rnnl.Engine("cpu", threads=1)
SEQUENCE = MemoryDesc((1, 2, 4), "f32", "tnc")
MATRIX = MemoryDesc((1, 1, 4, 1, 4), "f32", "ldigo")


def filled(value):
    return np.full(SEQUENCE.dims, value, np.float32)


def doubler(how, engine=CPU):
    """A call that writes twice its positive input, with the Memory objects of the input and the output."""
    descs = {"src_layer": SEQUENCE, "weights_layer": MATRIX, "weights_iter": MATRIX, "dst_layer": SEQUENCE}
    desc = rnnl.vanilla_rnn_forward_desc("forward_inference", "relu", "left2right", **descs)
    primitive, stream = rnnl.Primitive(rnnl.PrimitiveDesc(desc, engine)), rnnl.Stream(engine)
    args = {name: Memory(each, engine) for name, each in descs.items()}
    rnnl.reorder(2 * np.eye(4).reshape(MATRIX.dims), args["weights_layer"])
    call = primitive.bind(stream, args) if how == "bind" else lambda: primitive.execute(stream, args)
    call()
    call()  # so that whatever is remembered has been
    return call, args["src_layer"], args["dst_layer"]


both_ways = pytest.mark.parametrize("how", ["bind", "execute"])


@both_ways
def test_calls_follow_and_earlier_views_stay(how):
    call, x, y = doubler(how)
    views = []
    for value in (1, 2, 3):
        x.set_data_handle(filled(value))
        y.set_data_handle(bytearray(SEQUENCE.size))
        call()
        views.append(y.numpy())
    np.testing.assert_array_equal(views, [filled(2), filled(4), filled(6)])


@both_ways
def test_calls_follow_on_the_gpu(how, gpu_engine):
    call, x, y = doubler(how, gpu_engine)
    outputs = [Memory(SEQUENCE, gpu_engine) for _ in range(2)]
    for value, output in enumerate(outputs, 1):
        x.set_data_handle(rnnl.reorder(filled(value), Memory(SEQUENCE, gpu_engine)))
        y.set_data_handle(output)
        call()
    np.testing.assert_array_equal([output.numpy() for output in outputs], [filled(2), filled(4)])
    with pytest.raises(InvalidArguments, match="data"):
        x.set_data_handle(filled(1))


@pytest.mark.parametrize("bad", [None, 7, filled(1)[:, :1], filled(1).astype(np.int32), filled(1)[..., ::-1], b"short"])
def test_a_failed_set_changes_nothing(bad):
    array = filled(5)
    memory = Memory(SEQUENCE, CPU, array)
    with pytest.raises(InvalidArguments, match="data"):
        memory.set_data_handle(bad)
    assert np.shares_memory(memory.numpy(), array)


@both_ways
def test_unfit_bytes_are_refused_until_they_are_replaced(how):
    call, x, y = doubler(how)
    source, locked = filled(1), filled(7)
    locked.flags.writeable = False
    x.set_data_handle(source)
    for unfit, reason in ((locked, "read-only"), (source, "overlaps")):
        y.set_data_handle(unfit)
        for _ in range(2):
            with pytest.raises(InvalidArguments, match=reason):
                call()
    np.testing.assert_array_equal([source, locked], [filled(1), filled(7)])
    y.set_data_handle(filled(0))
    call()
    np.testing.assert_array_equal(y.numpy(), filled(2))


@both_ways
def test_old_bytes_are_let_go_and_new_ones_pinned(how):
    call, x, _ = doubler(how)
    old, new = filled(1), filled(2)
    gone = weakref.ref(old)
    for array in (old, new):
        x.set_data_handle(array)
        call()
    del old
    assert gone() is None
    with pytest.raises(ValueError, match="resize"):
        new.resize(1000, refcheck=False)


@both_ways
def test_the_watch_goes_with_the_handle(how):
    torch = pytest.importorskip("torch")
    call, x, y = doubler(how)
    tensor = torch.ones(SEQUENCE.dims)
    x.set_data_handle(tensor)
    call()
    tensor.data = torch.zeros(SEQUENCE.dims)
    with pytest.raises(InvalidArguments, match=r"src_layer.*moved"):
        call()
    x.set_data_handle(filled(3))
    call()
    np.testing.assert_array_equal(y.numpy(), filled(6))


@both_ways
def test_another_thread_may_set_handles_during_calls(how):
    call, x, y = doubler(how)
    x.set_data_handle(filled(1))
    stop = threading.Event()

    def keep_setting():
        while not stop.is_set():
            x.set_data_handle(filled(1))
            filled(9)  # takes over bytes that were freed too soon

    thread = threading.Thread(target=keep_setting)
    thread.start()
    try:
        for _ in range(100):
            call()
            np.testing.assert_array_equal(y.numpy(), filled(2))
    finally:
        stop.set()
        thread.join()
