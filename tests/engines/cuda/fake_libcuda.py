"""Runs rnnl's real driver module and NVIDIA's real bindings against a pretended libcuda, in a process of its own.

The library has only cuGetProcAddress. The functions behind it are the ones below, with the C signatures of
cuda.h, and they work on the interpreted device. So every argument crosses the C boundary as it would on a GPU.
"""

import ctypes
import gc
import itertools
import struct
import sys
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from helpers.gpu import LAUNCH_TYPES, Foreign, InterpretedDevice, launch_of

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN = 1, 2, 201, 999
CONTEXT, MEMORY_POOLS = 0xC0, 115

device, functions, called, contexts = InterpretedDevice((9, 0)), {}, set(), []
handles, numbers = {}, itertools.count(0x100000, 0x10)
Out, pinned = POINTER(c_uint64), []
attributes = {75: 9, 76: 0, 16: device.processors, MEMORY_POOLS: 1}


class KernelNode(ctypes.Structure):
    _fields_ = (("func", c_uint64), ("shape", c_uint * 7), ("parameters", POINTER(c_void_p)), ("extra", c_void_p))


def exported(*types, needs_context=True):
    def register(function):
        def guarded(*arguments):
            called.add(function.__name__)
            try:
                return INVALID_CONTEXT if needs_context and contexts[-1:] != [CONTEXT] else function(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(guarded)

    return register


def keep(out, value):
    out[0] = next(numbers)
    handles[out[0]] = value


@exported(c_uint, needs_context=False)
def cuInit(flags):
    assert flags == 0


@exported(POINTER(c_int), needs_context=False)
def cuDeviceGetCount(out):
    out[0] = 1


@exported(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(out, ordinal):
    out[0] = ordinal


@exported(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(out, attribute, ordinal):
    out[0] = attributes[attribute]


@exported(Out, c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(out, ordinal):
    out[0] = CONTEXT


@exported(c_uint64, needs_context=False)
def cuCtxPushCurrent(context):
    contexts.append(context)


@exported(Out)
def cuCtxPopCurrent(out):
    out[0] = contexts.pop()


@exported()
def cuCtxSynchronize():
    device.synchronize()


@exported(Out, c_size_t)
def cuMemAlloc(out, size):
    if size >= 2**31:
        return OUT_OF_MEMORY
    out[0] = device.allocate(size)


@exported(c_uint64)
def cuMemFree(address):
    device.free(address)


@exported(POINTER(c_int), c_int, c_uint64)
def cuPointerGetAttribute(out, attribute, address):
    assert attribute == 9
    out[0] = 0
    return 0 if device.owns(address) else INVALID_VALUE


@exported(c_uint64, c_ubyte, c_size_t, c_uint64)
def cuMemsetD8Async(address, value, size, stream):
    assert value == 0
    device.zero(address, size, stream)


@exported(c_uint64, c_void_p, c_size_t, c_uint64)
def cuMemcpyHtoDAsync(address, host, size, stream):
    """The host's bytes are read as late as the stream's order allows."""
    assert any(0 <= host - block.ctypes.data <= block.size - size for block in pinned), "pageable, so it may wait"
    device._enqueue(stream, lambda: device.machine.write(address, ctypes.string_at(host, size)))


@exported(POINTER(c_void_p), c_size_t, c_uint)
def cuMemHostAlloc(out, size, flags):
    pinned.append(np.zeros(size, np.uint8))
    out[0] = pinned[-1].ctypes.data


@exported(Out, c_size_t, c_uint64)
def cuMemAllocAsync(out, size, stream):
    assert attributes[MEMORY_POOLS]
    out[0] = device.allocate(size, stream)


@exported(c_uint64, c_uint64)
def cuMemFreeAsync(address, stream):
    assert attributes[MEMORY_POOLS]
    device.free(address, stream)


@exported(c_uint64)
def cuEventSynchronize(event):
    device.wait_for(handles[event])


@exported(c_void_p, c_uint64, c_size_t, c_uint64)
def cuMemcpyDtoHAsync(host, address, size, stream):
    ctypes.memmove(host, device.download(address, size, stream).tobytes(), size)


@exported(Out, c_char_p)
def cuModuleLoadData(out, image):
    keep(out, image.decode())


@exported(Out, c_uint64, c_char_p)
def cuModuleGetFunction(out, module, name):
    out[0] = device.load(handles[module], name.decode())


@exported(*LAUNCH_TYPES)
def cuLaunchKernel(function, *rest):
    *shape, stream, parameters, extra = rest
    device.launch(launch_of(function, shape, parameters, extra), stream)


@exported(Out, c_uint)
def cuGraphCreate(out, flags):
    keep(out, [])


@exported(Out, c_uint64, Out, c_size_t, POINTER(KernelNode))
def cuGraphAddKernelNode(out, graph, earlier, count, node):
    nodes, node = handles[graph], node[0]
    assert earlier[:count] == [number for number, _ in nodes[-1:]]
    out[0] = next(numbers)
    nodes.append((out[0], launch_of(node.func, node.shape, node.parameters, node.extra)))


@exported(Out, c_uint64, c_uint64)
def cuGraphInstantiateWithFlags(out, graph, flags):
    keep(out, device.new_graph([launch for _, launch in handles[graph]]))


@exported(c_uint64, c_uint64)
def cuGraphLaunch(graph, stream):
    device.replay(handles[graph], stream)


@exported(c_uint64)
def cuGraphDestroy(graph):
    del handles[graph]


@exported(c_uint64)
def cuGraphExecDestroy(graph):
    del handles[graph]


@exported(Out, c_uint)
def cuStreamCreate(out, flags):
    out[0] = device.new_stream(blocking=flags == 0)


@exported(c_uint64)
def cuStreamDestroy(stream):
    device.free_stream(stream)


@exported(c_uint64)
def cuStreamSynchronize(stream):
    device.synchronize(stream)


@exported(c_uint64, c_uint64, c_uint)
def cuStreamWaitEvent(stream, event, flags):
    device.follow(handles[event], stream)


@exported(c_uint64, POINTER(c_int))
def cuStreamIsCapturing(stream, out):
    out[0] = device.is_capturing(stream)


@exported(c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int), needs_context=False)
def cuGetProcAddress(name, out, version, flags, status):
    assert (version, flags) == (12000, 0)
    out[0], status[0] = ctypes.cast(functions[name], c_void_p), 0


@exported(Out, c_uint)
def cuEventCreate(out, flags):
    keep(out, device.new_event())


@exported(c_uint64, c_uint64)
def cuEventRecord(event, stream):
    device.record(handles[event], stream)


@exported(c_uint64)
def cuEventDestroy(event):
    del handles[event]


@ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, c_uint64, c_void_p)
def get_proc_address(name, out, version, flags, status):
    out[0] = ctypes.cast(functions[name], c_void_p) if name in functions else None
    return 0


def shared_object(soname, symbol, address):
    """An ELF library with no code, so that no C compiler is needed: its one symbol is an absolute address."""
    dynamic, hashes, symbols, strings = 232, 344, 368, 416
    names = b"\0" + symbol + b"\0" + soname + b"\0"
    size, host = strings + len(names), Path("/proc/self/exe").read_bytes()[:24]
    header = host[:16] + struct.pack("=H", 3) + host[18:] + struct.pack("=3QI6H", 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = [(1, 6, 0, 0, 0, size, size, 1 << 16), (2, 6, *[dynamic] * 3, 112, 112, 8), (0x6474E551, 6, *[0] * 6)]
    tags = {4: hashes, 5: strings, 6: symbols, 10: len(names), 11: 24, 14: len(symbol) + 2, 0: 0}
    return b"".join(
        [
            header,
            *(struct.pack("=2I6Q", *segment) for segment in segments),  # load, dynamic, stack
            *(struct.pack("=2Q", *tag) for tag in tags.items()),
            struct.pack("=6I", 1, 2, 1, 0, 0, 0),  # a hash table of one bucket
            bytes(24) + struct.pack("=I2BH2Q", 1, 0x12, 0, 0xFFF1, address, 0),
            names,
        ]
    )


def load(folder):
    library, address = Path(folder, "libcuda.so.1"), ctypes.cast(get_proc_address, c_void_p).value
    library.write_bytes(shared_object(b"libcuda.so.1", b"cuGetProcAddress_v2", address))
    ctypes.CDLL(str(library))


def main(folder):
    load(folder)
    import pytest
    from helpers import harness, oracle
    from helpers.problems import make

    import rnnl
    from rnnl.engines.memory import driver

    engine = rnnl.Engine("gpu")
    harness.check(make("lstm", validity="seq_lengths"), "steps", engine="gpu", user_scratchpad=False)
    stream = rnnl.Stream(engine, handle=0)
    targets = [rnnl.Memory(rnnl.MemoryDesc((size,), "s32", "x"), engine) for size in [70000] + [3] * 80]
    for number, target in enumerate(targets):  # more uploads in flight than the driver module has slots
        rnnl.reorder(np.arange(*target.desc.dims) + number, target, stream=stream)
    stream.wait()
    device.capturing.add(0)
    with pytest.raises(rnnl.Unimplemented, match="capture"):
        rnnl.reorder(np.zeros(3), targets[1], stream=stream)
    device.capturing.clear()
    assert all((it.numpy() == np.arange(*it.desc.dims) + number).all() for number, it in enumerate(targets))
    run = harness.Pass(
        make("tanh"), "forward_inference", harness.Setup("steps", "gpu", runtime_dims=True, user_scratchpad=False)
    )
    for steps in (1, 9):  # the working memory grows
        problem = make("tanh", steps=steps)
        harness.assert_close(run.prepare(problem.data()).run(), oracle.forward(problem, problem.data()))
    memory, host = rnnl.Memory(rnnl.MemoryDesc((8,), "u8", "x"), engine), np.zeros(8, np.uint8)
    with pytest.raises(rnnl.InvalidArguments, match="on GPU 0"):
        rnnl.Memory(memory.desc, engine, Foreign(memory, (8,), data=(host.ctypes.data, False)))
    with pytest.raises(MemoryError):
        rnnl.Memory(rnnl.MemoryDesc((2**40,), "u8", "x"), engine)
    attributes[MEMORY_POOLS] = 0
    without_pools = driver.Device(0)
    without_pools.free(address := without_pools.allocate(8, stream.handle), stream.handle)
    assert not device.owns(address)
    gc.collect()
    assert not contexts
    assert called == {name.decode() for name in functions}, {name.decode() for name in functions} - called


if __name__ == "__main__":
    main(sys.argv[1])
