"""The one module that differs on a real device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rnnl

FOLDER = Path(__file__).parent


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(FOLDER.parent), *sys.path])}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_every_call_crosses_the_bindings(tmp_path):
    python(FOLDER / "fake_libcuda.py", tmp_path)


def test_the_engine_exists_or_says_what_is_missing():
    if count := rnnl.Engine.count("gpu"):
        assert rnnl.Engine("gpu", count - 1).kind == "gpu"
    else:
        with pytest.raises(rnnl.Unimplemented, match="NVIDIA driver"):
            rnnl.Engine("gpu")


def test_importing_loads_nothing_of_cuda():
    python("-c", "import rnnl, sys; assert not {'cuda.bindings', 'numba', 'rnnl.engines.cuda'} & sys.modules.keys()")


def test_the_checks_for_a_real_device_run():
    python(FOLDER.parents[1] / "benchmarks/gpu.py", "--interpreter", "--only", "intrinsics", "paths")
