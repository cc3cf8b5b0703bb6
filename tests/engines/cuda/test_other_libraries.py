"""Exchange with the arrays and streams of PyTorch and CuPy, which need a real device."""

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.problems import make

import rnnl

pytestmark = pytest.mark.skipif("not rnnl.Engine.count('gpu')", reason="needs a GPU")


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        self.upload, self.download = lambda array: torch.as_tensor(array).cuda(), lambda array: array.cpu().numpy()
        self.stream, self.other = torch.cuda.Stream(), torch.cuda.Stream()
        self.synchronize = torch.cuda.synchronize


class Cupy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.upload, self.download, self.synchronize = cupy.asarray, cupy.asnumpy, cupy.cuda.Device().synchronize
        self.stream, self.other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))


@pytest.fixture(params=[Torch, Cupy])
def library(request):
    return request.param()


def test_arrays_are_shared_both_ways(library):
    values, engine = np.arange(60, dtype=np.float32).reshape(3, 4, 5), rnnl.Engine("gpu")
    theirs = library.upload(values.swapaxes(0, 1).copy()).swapaxes(0, 1)
    memory = rnnl.Memory(rnnl.MemoryDesc(values.shape, "f32", "ntc"), engine, theirs)
    theirs += 1
    np.testing.assert_array_equal(memory.numpy(), values + 1)
    exports = [library.module.from_dlpack(memory), library.module.asarray(memory)]
    rnnl.reorder(values * 2, memory)
    for array in (theirs, *exports):
        np.testing.assert_array_equal(library.download(array), values * 2)


@pytest.mark.parametrize("export", ["from_dlpack", "asarray"])
def test_a_side_stream_waits_for_a_busy_one_and_an_export_for_both(library, export):
    values, engine = np.arange(60, dtype=np.float32).reshape(3, 4, 5), rnnl.Engine("gpu")
    theirs, ballast = library.upload(values), library.upload(np.zeros(1 << 26, np.float32))
    memory = rnnl.Memory(rnnl.MemoryDesc(values.shape, "f32", "ntc"), engine)
    stream = rnnl.Stream(engine, handle=library.stream)
    for turn in (1, 2):  # the first loads the kernels, which may wait for the device
        library.synchronize()
        with library.other:
            for _ in range(200):
                ballast += 1
            theirs += 1
            rnnl.reorder(theirs, memory, stream=stream)
        np.testing.assert_array_equal(library.download(getattr(library.module, export)(memory)), values + turn)


def test_a_managed_array_is_read_after_its_queued_work():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        theirs = cupy.zeros(60, np.float32)
    ballast = cupy.zeros(1 << 26, np.float32)
    memory = rnnl.Memory(rnnl.MemoryDesc((60,), "f32", "x"), rnnl.Engine("cpu"))
    for turn in (1, 2):  # the first loads the kernels, which may wait for the device
        for _ in range(200):
            ballast += 1
        theirs += 1
        np.testing.assert_array_equal(rnnl.reorder(theirs, memory).numpy(), turn)


@pytest.mark.parametrize("own_stream", [True, False])
def test_a_primitive_runs_on_their_arrays(library, own_stream):
    problem = make("lstm", validity="seq_lengths")
    run, data = harness.Pass(problem, "forward_inference", harness.Setup("steps", "gpu")), problem.data()
    args = run.memories(data)
    stream = run.stream if own_stream else rnnl.Stream(run.stream.engine, handle=library.stream)
    with library.stream:
        x = library.upload(np.float32(data["src_layer"]))
        y = library.upload(np.zeros(args["dst_layer"].desc.dims, np.float32))
        run.primitive.execute(stream, args | {"src_layer": x, "dst_layer": y})
        if own_stream:
            stream.wait()
        harness.assert_close({"dst_layer": library.download(y)}, oracle.forward(problem, data))
