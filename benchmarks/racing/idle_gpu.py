"""The host's time for a module's call on the GPU engine, with a driver that takes no time.

NVIDIA's real bindings call the tests' pretended libcuda, in which all that a repeated call uses is native and empty.
The tensors are really on the CPU, as nothing reads them, and PyTorch's current stream is a constant.
"""

from __future__ import annotations

import ctypes
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch

import rnnl
from rnnl.frontends.torch import GRU, LSTM
from rnnl.frontends.torch.modules import eager
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.versions import allows_tf32

GOAL = 40  # microseconds for a layer
SHAPES = 600  # more than any cache of sizes holds
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
EMPTY = ("CtxPushCurrent", "CtxPopCurrent", "LaunchKernel", "GraphLaunch", "MemcpyHtoDAsync", "StreamWaitEvent")
MODULES = {
    "LSTM(64, 64)": (LSTM, 64, 1, False),
    "LSTM(64, 256)": (LSTM, 256, 1, False),
    "GRU(64, 256), 4 layers": (GRU, 256, 4, False),
    "LSTM(64, 256), 2 layers, both ways": (LSTM, 256, 2, True),
}


def install() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests/engines/cuda"))
    import fake_libcuda

    @numba.cfunc("int32(uint64, CPointer(int32))")
    def answer_no(stream: int, out: Any) -> int:
        out[0] = 0
        return 0

    nothing = numba.cfunc("int32()")(lambda: 0)
    replaced = dict.fromkeys((*EMPTY, "EventRecord", "EventSynchronize"), nothing) | {"StreamIsCapturing": answer_no}
    for name, function in replaced.items():
        fake_libcuda.functions[f"cu{name}".encode()] = ctypes.c_void_p(function.address)
        fake_libcuda.handles[name] = function  # which keeps its code alive
    fake_libcuda.contexts.append(fake_libcuda.CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        fake_libcuda.load(folder)
    for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):  # so that malloc keeps its blocks, as CUDA's allocator does
        ctypes.CDLL(None).mallopt(option, 32 << 20)
    tensors._HUGE_PAGES_FROM = sys.maxsize
    engine = rnnl.Engine("gpu")
    tensors.engine_for = lambda device, threads: engine
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    eager.get_num_threads = partial(allows_tf32, False)  # what a call asks instead, for CUDA tensors


def median(run: Callable[[Any], object], inputs: Iterator[Any]) -> float:
    times = []
    for x in itertools.islice(inputs, 3 * SHAPES):
        start = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def backward_of(module: torch.nn.Module, x: torch.Tensor) -> tuple[Any, ...]:
    module.zero_grad()
    y = module(x)[0]
    return y, torch.empty_like(y)


def report() -> bool:
    install()
    same = [torch.empty(20, 4, 64) for _ in range(2)]  # two, so that the addresses change
    varied = [torch.empty(1 + number % 60, 1 + number // 60, 64) for number in range(SHAPES)]
    print(f"Microseconds for a layer, with the same T and N / with new ones. The goal is {GOAL} for a call.")
    print(f"{'':<36}{'inference':>16}{'training':>16}{'backward':>16}")
    is_met = True
    for title, (kind, hidden, layers, is_bidirectional) in MODULES.items():
        module = kind(64, hidden, layers, bidirectional=is_bidirectional)
        with torch.no_grad():
            found = [median(module, itertools.cycle(inputs)) for inputs in (same, varied)]
        found += [median(module, itertools.cycle(inputs)) for inputs in (same, varied)]
        is_met &= max(found) <= GOAL * layers
        for inputs in (same, varied):  # with autograd's own time
            passes = map(partial(backward_of, module), itertools.cycle(inputs))
            found.append(median(lambda arguments: torch.autograd.backward(*arguments), passes))
        pairs = [f"{old / layers:.0f} / {new / layers:.0f}" for old, new in zip(found[::2], found[1::2])]
        print(f"{title:<36}" + "".join(f"{pair:>16}" for pair in pairs), flush=True)
    return is_met
