"""The fixtures. This folder is on sys.path, so tests at any depth can import ``helpers``."""

import functools
import gc
import os
import platform
import sys

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the oracle's idle BLAS threads would spin beside the kernels

from helpers import harness

import rnnl

# The stand-ins for a GPU and its driver need Linux.
collect_ignore = [] if sys.platform == "linux" else ["engines/cuda"]
host_isas = functools.cache(harness.host_isas)


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", host_isas(), indirect=True)
    for name, data_type in (("int8_isa", "u8"), ("bf16_isa", "bf16")):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, host_isas(data_type))


@pytest.fixture
def isa(request, monkeypatch):
    """Each tuned instruction set of the host in turn, such as "avx2", with RNNL_MAX_CPU_ISA set to it."""
    if request.param != harness.REFERENCE:
        monkeypatch.setenv("RNNL_MAX_CPU_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def best_isa():
    """For tests of what all instruction sets share."""
    return host_isas()[0]


@pytest.fixture
def engine():
    return rnnl.Engine("cpu", threads=2)


@functools.cache
def interpreted_device():
    from helpers.gpu import InterpretedDevice  # only now, as it imports numba

    return InterpretedDevice()


@pytest.fixture
def interpreter(monkeypatch):
    """The interpreted device, which ``Engine("gpu")`` now stands for even if there is a real one."""
    pytest.importorskip("numba_cuda")
    from helpers.gpu import install

    install(monkeypatch, interpreted_device())
    return interpreted_device()


@pytest.fixture
def gpu_engine(request):
    """``Engine("gpu")``: a real device if there is one, else the compiled PTX on the interpreter."""
    if not rnnl.Engine.count("gpu"):
        request.getfixturevalue("interpreter")
    return rnnl.Engine("gpu")


@pytest.fixture(autouse=True)
def quantized_engine():
    """On Arm, PyTorch may start with no engine for its own quantized modules, or with one that it lacks."""
    if (torch := sys.modules.get("torch")) and platform.machine() in ("arm64", "aarch64"):
        torch.backends.quantized.engine = "qnnpack"


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """With PyTorch and all the tests loaded, each full collection would take seconds."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(request, tmp_path_factory):
    """Compiled kernels go into pytest's cache instead of the user's, unless RNNL_CACHE_DIR names a folder."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("RNNL_CACHE_DIR"):
            cache = getattr(request.config, "cache", None)
            folder = cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")
            patch.setenv("RNNL_CACHE_DIR", str(folder))
        yield
