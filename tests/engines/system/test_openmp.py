"""Launches on another library's OpenMP threads, through each of the interfaces that PyTorch's builds have."""

import ctypes
import sys
import sysconfig
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.processes import assert_passes_alone

import rnnl
from rnnl.engines import system
from rnnl.engines.cpu.abi import openmp
from rnnl.engines.system.windows import Windows
from rnnl.primitives.back_ends import guest_stream

# LLVM's runtime or Intel's, where conda-forge or PyTorch's wheels for macOS and Windows have it.
FOLDERS = Path(sys.prefix, "lib"), Path(sysconfig.get_path("platlib"), "torch/lib")
PLACES = [folder / name for folder in FOLDERS for name in ("libomp.so", "libomp.dylib", "libiomp5md.dll")]
LIBRARY = next((str(place) for place in PLACES if place.is_file()), None)
needs_a_runtime = pytest.mark.skipif(not LIBRARY, reason="needs LLVM's or Intel's OpenMP, as scripts/check-newest has")
THREADS = 3


def outputs_on(stream):
    shapes = {"src_layer": (40, 16, 128), "weights_layer": (1, 1, 128, 3, 128), "weights_iter": (1, 1, 128, 3, 128)}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    arrays["dst_layer"] = np.full(shapes["src_layer"], np.nan, "f4")
    descs = {name: rnnl.MemoryDesc(a.shape, "f32", "tnc" if a.ndim == 3 else "ldigo") for name, a in arrays.items()}
    desc = rnnl.gru_forward_desc("forward_inference", "left2right", **descs)
    rnnl.Primitive(rnnl.PrimitiveDesc(desc, stream.engine)).execute(stream, arrays)
    return arrays["dst_layer"]


def join_a_team(hidden):
    ctypes.CDLL(LIBRARY)
    find = system.host.openmp_function
    system.host.openmp_function = lambda library, name: None if name == hidden else find(library, name)
    team, numbers = openmp.host_team(LIBRARY), []
    get_number = ctypes.CFUNCTYPE(ctypes.c_int)(team.thread_number)

    @ctypes.CFUNCTYPE(None, ctypes.c_int64)
    def member(argument):
        numbers.append((get_number(), argument))

    ctypes.CFUNCTYPE(None, type(member), *[ctypes.c_int64] * 3)(team.parallel)(member, 1 << 40, 0, 0)
    assert sorted(numbers) == [(number, 1 << 40) for number in range(THREADS)]

    engine = rnnl.Engine("cpu", threads=THREADS)
    results = [outputs_on(guest_stream(engine, LIBRARY)) for _ in range(5)]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rnnl")]
    expected = outputs_on(rnnl.Stream(engine))
    assert [thread for thread in threading.enumerate() if thread.name.startswith("rnnl")]
    assert all(np.array_equal(result, expected) for result in results)


@needs_a_runtime
@pytest.mark.parametrize("hidden", ["GOMP_parallel", "__kmpc_fork_call"])
def test_a_team_runs_a_launch(hidden):
    if hidden != "GOMP_parallel" and sys.platform == "win32":
        pytest.skip("Windows has no GNU names")
    assert_passes_alone(join_a_team, hidden, OMP_NUM_THREADS=THREADS, KMP_BLOCKTIME=20, OMP_WAIT_POLICY=None)


def leave_a_team():
    ctypes.CDLL(LIBRARY)
    assert system.host.openmp_function(LIBRARY, "omp_get_thread_num")
    assert openmp.host_team(LIBRARY) is None


@needs_a_runtime
@pytest.mark.parametrize("setting", [{"KMP_BLOCKTIME": 0}, {"OMP_WAIT_POLICY": "passive"}], ids=str)
def test_a_team_that_sleeps_at_once_is_left_alone(setting):
    assert_passes_alone(leave_a_team, **{"KMP_BLOCKTIME": None, "OMP_WAIT_POLICY": None} | setting)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_windows_is_asked_for_intels_runtime(is_loaded):
    host, handle = Windows(), 0x7FFC_0000_0000
    host.kernel32 = SimpleNamespace(
        GetModuleHandleW={"libiomp5md.dll": handle if is_loaded else None}.get,
        GetProcAddress=lambda module, name: {(handle, b"__kmpc_fork_call"): handle + 16}.get((module.value, name)),
    )
    assert host.openmp_function("_C.pyd", "__kmpc_fork_call") == (handle + 16 if is_loaded else None)
    assert host.openmp_function("_C.pyd", "GOMP_parallel") is None
