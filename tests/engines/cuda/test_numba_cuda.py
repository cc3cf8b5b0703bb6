"""The streams and device arrays of numba.cuda. Without a driver, its own classes wrap the interpreter's handles."""

import ctypes

import numpy as np
import pytest
from cuda.bindings.driver import CUstream
from helpers import harness, oracle
from helpers.problems import make
from numba import cuda
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer, Stream

import rnnl
from rnnl.engines.memory import driver


class OnDevice:
    new_stream, to_device = staticmethod(cuda.stream), staticmethod(cuda.to_device)

    def to_host(self, array, stream):
        result = array.copy_to_host(stream=stream)
        stream.synchronize()
        return result


class OnInterpreter:
    """Its streams do not wait for the default one, so a missing wait gives a wrong result."""

    def __init__(self, device):
        self._device = device

    def new_stream(self):
        return Stream(CUstream(self._device.new_stream(blocking=False)))

    def to_device(self, values, stream):
        address = self._device.allocate(values.nbytes)
        self._device.upload(address, values, int(stream))
        pointer = MemoryPointer(None, ctypes.c_void_p(address), values.nbytes)
        return DeviceNDArray(values.shape, values.strides, values.dtype, stream, pointer)

    def to_host(self, array, stream):
        data = self._device.download(array.device_ctypes_pointer.value, array.nbytes, int(stream))
        return data.view(array.dtype).reshape(array.shape)


@pytest.fixture
def library(gpu_engine):
    device = driver.device(0)
    return OnDevice() if isinstance(device, driver.Device) else OnInterpreter(device)


@pytest.mark.parametrize(("theirs", "ours"), [(0, 0), (1, 1), (2, 1)], ids=["default", "legacy", "per thread"])
def test_its_default_streams_are_handles(gpu_engine, theirs, ours):
    assert rnnl.Stream(gpu_engine, handle=Stream(CUstream(theirs))).handle == ours


@pytest.mark.parametrize("upload", ["same stream", "another stream"])
def test_a_primitive_runs_on_its_stream_and_arrays(gpu_engine, library, upload):
    problem, theirs = make("lstm", validity="seq_lengths"), library.new_stream()
    run, data = harness.Pass(problem, "forward_inference", harness.Setup("steps", "gpu")), problem.data()
    args, stream = run.memories(data), rnnl.Stream(gpu_engine, handle=theirs)
    assert stream.handle == int(theirs)
    run.primitive.execute(stream, args)  # as loading and allocating could wait
    data["src_layer"] = 2 * data["src_layer"]
    x = library.to_device(np.float32(data["src_layer"]), theirs if upload == "same stream" else library.new_stream())
    y = library.to_device(np.zeros(args["dst_layer"].desc.dims, np.float32), theirs)
    run.primitive.execute(stream, args | {"src_layer": x, "dst_layer": y})
    harness.assert_close({"dst_layer": library.to_host(y, theirs)}, oracle.forward(problem, data))
