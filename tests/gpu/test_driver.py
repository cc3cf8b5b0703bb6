"""The one module that differs on a real device."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_libcuda import SOURCE

import rnnl

FOLDER = Path(__file__).parent


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(FOLDER.parent)}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.mark.skipif(not shutil.which("cc") and not os.environ.get("CI"), reason="needs a C compiler")
def test_every_call_crosses_the_bindings(tmp_path):
    (tmp_path / "cuda.c").write_text(SOURCE)
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, tmp_path / "cuda.c"], check=True
    )
    python(FOLDER / "fake_libcuda.py", library)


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
