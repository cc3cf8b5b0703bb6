"""Device memory, its exchange with other libraries, and reorders between engines."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from helpers import formats, harness
from helpers.gpu import Foreign
from helpers.layouts import LAYOUTS, guarded, memory_desc
from helpers.problems import make

import rnnl

CPU = rnnl.Engine("cpu")
DIMS = (3, 4, 5)


def filled(engine, data_type="f32", tag="tnc"):
    values = np.arange(60).reshape(DIMS)
    return rnnl.reorder(values, rnnl.Memory(rnnl.MemoryDesc(DIMS, data_type, tag), engine)), values


class OnlyDlpack:
    def __init__(self, memory, versioned):
        self._memory, self._versioned = memory, versioned
        self.__dlpack_device__ = memory.__dlpack_device__

    def __dlpack__(self, stream=None, **options):
        if options and not self._versioned:
            raise TypeError("an older library")
        return self._memory.__dlpack__(stream=stream, **options)


def test_new_memory_is_zero_and_numpy_copies(gpu_engine):
    memory = rnnl.Memory(rnnl.MemoryDesc(DIMS, "f32", "ntc"), gpu_engine)
    memory.numpy()[...] = 1
    assert memory.numpy().shape == DIMS and not np.asarray(memory).any()
    with pytest.raises(ValueError, match="copy"):
        np.array(memory, copy=False)
    assert not hasattr(filled(CPU)[0], "__cuda_array_interface__")


@pytest.mark.parametrize("data_type", ["f32", "bf16", "f16", "u8"])
@pytest.mark.parametrize("protocol", ["interface", "dlpack", "old dlpack"])
def test_wrapping_shares_the_bytes_and_keeps_them_alive(gpu_engine, protocol, data_type):
    owner, values = filled(gpu_engine, data_type, "ntc")
    assert owner.__dlpack_device__() == (2, 0)
    if protocol == "interface":
        other = Foreign(owner, DIMS)
        other.__cuda_array_interface__ = owner.__cuda_array_interface__
    else:
        other = OnlyDlpack(owner, protocol == "dlpack")
    wrapped = rnnl.Memory(owner.desc, gpu_engine, other)
    rnnl.reorder(values + 1, owner)
    np.testing.assert_array_equal(rnnl.reorder(other, filled(CPU)[0]).numpy(), values + 1)
    del owner, other
    gc.collect()
    np.testing.assert_array_equal(wrapped.numpy(), values + 1)


def test_what_does_not_fit_is_refused(gpu_engine):
    owner, values = filled(gpu_engine)
    host = np.float32(values)
    for data, message in [
        (host, "on GPU 0"),
        (Foreign(owner, DIMS, np.float32, data=(host.ctypes.data, False)), "on GPU 0"),
        (Foreign(owner, DIMS, np.float32, mask=owner), "no mask"),
        (Foreign(owner, DIMS, np.float32, offset=2), "multiple of 4"),
        (Foreign(owner, DIMS, np.int32), "data type f32"),
        (Foreign(owner, DIMS, object), "objects"),
        (Foreign(owner, DIMS, np.float32, strides=(4, 12, 48)), "strides"),
        (Foreign(owner, (239,)), "at least 240 bytes"),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.Memory(owner.desc, gpu_engine, data)
    with pytest.raises(rnnl.InvalidArguments, match="data"):
        rnnl.Memory(owner.desc, CPU, owner)
    with pytest.raises(rnnl.InvalidArguments, match="read-only"):
        rnnl.reorder(host, rnnl.Memory(owner.desc, gpu_engine, Foreign(owner, DIMS, np.float32, read_only=True)))
    with pytest.raises(MemoryError, match="GPU 0"):
        rnnl.Memory(rnnl.MemoryDesc((2**50,), "u8", "x"), gpu_engine)


def test_memory_is_freed(interpreter):
    memory = filled(rnnl.Engine("gpu"))[0]
    address, gone = memory.__cuda_array_interface__["data"][0], weakref.ref(memory)
    del memory
    assert gone() is None and not interpreter.owns(address)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["f32", "bf16", "f16", "s32", "s8"], repeat=2)))
def test_reorders_convert_as_on_the_cpu(gpu_engine, first, second):
    values = np.random.default_rng(0).normal(size=DIMS) * 100
    values[0, 0] = 2.5, -1e30, 2**24 + 1, np.inf, 1e-7
    for index, layout in enumerate(LAYOUTS[1:], 1):
        results = []
        for engine in (CPU, gpu_engine):
            src = rnnl.reorder(values, rnnl.Memory(memory_desc("src_layer", DIMS, first, layout), engine))
            dst = guarded(memory_desc("src_layer", DIMS, second, LAYOUTS[-index]), engine)
            dst.remember()
            rnnl.reorder(src, dst.memory)
            assert dst.guards_are_intact()
            results.append({"dst": rnnl.reorder(dst.memory, rnnl.Memory(dst.memory.desc, CPU)).numpy()})
        harness.assert_identical(*results)


@pytest.mark.parametrize("dims", [(7,), (2, 3, 2, 3, 2, 2, 3), (3, 0, 2), (523, 511)], ids=str)
def test_a_transposition_of_any_rank_and_size(gpu_engine, dims):
    values = np.random.default_rng(0).normal(size=dims).astype(np.float32)
    src, dst = (
        rnnl.Memory(rnnl.MemoryDesc(dims, "f32", strides=np.array(values.copy(order).strides) // 4), gpu_engine)
        for order in "CF"
    )
    np.testing.assert_array_equal(rnnl.reorder(rnnl.reorder(values, src), dst).numpy(), values)


def test_a_reorder_from_overlapping_bytes_and_odd_arrays(gpu_engine):
    owner, values = filled(gpu_engine)
    rnnl.reorder(owner, view := rnnl.Memory(rnnl.MemoryDesc(DIMS, "f32", "ntc"), gpu_engine, Foreign(owner, (240,))))
    np.testing.assert_array_equal(view.numpy(), values)
    rnnl.reorder(Foreign(filled(gpu_engine)[0], DIMS, np.float32, 160, (-80, 20, 4)), owner)
    np.testing.assert_array_equal(owner.numpy(), values[::-1])


@pytest.mark.parametrize(
    ("data_type", "prop"),
    [*itertools.product(["f32", "bf16", "f16"], ["forward_inference", "backward"]), ("rows", "forward_inference")],
)
def test_packed_weights_move_between_engines(gpu_engine, data_type, prop):
    problem = make("projection", "bidirectional_sum", layers=2, data_type=data_type)
    host, device = (
        rnnl.PrimitiveDesc(harness.describe(problem, prop), engine, formats.attributes(problem))
        for engine in (CPU, gpu_engine)
    )
    for name in formats.MATRICES:
        values = problem.data()[name]
        assert device.arg_desc(name).format_kind == "rnn_packed" and device.arg_desc(name) != host.arg_desc(name)
        on_host = rnnl.reorder(values, rnnl.Memory(host.arg_desc(name), CPU))
        on_device = rnnl.reorder(on_host, rnnl.Memory(device.arg_desc(name), gpu_engine))
        plain = memory_desc(name, values.shape, "f32", "other")
        expected = rnnl.reorder(on_host, rnnl.Memory(plain, CPU)).numpy()
        for engine in (CPU, gpu_engine):
            np.testing.assert_array_equal(rnnl.reorder(on_device, rnnl.Memory(plain, engine)).numpy(), expected)
        with pytest.raises(rnnl.InvalidArguments, match="engine"):
            rnnl.Memory(device.arg_desc(name), CPU)
        with pytest.raises(rnnl.InvalidArguments, match="packed"):
            on_device.numpy()
        for pd, other in ((host, device), (device, host)):
            with pytest.raises(rnnl.Unimplemented, match="packed for another"):
                rnnl.PrimitiveDesc(harness.describe(problem, prop, **{name: other.arg_desc(name)}), pd.engine, pd.attr)
