"""The one module that differs on a real device."""

import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers.paths import ROOT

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


def test_the_check_for_a_real_device_runs_and_leaves_a_report(tmp_path):
    python(ROOT / "scripts/gpu-check", "--only", "intrinsics", "--report", tmp_path / "report")
    assert (tmp_path / "report").read_text().split()[-3:] == ["summary", "intrinsics", "passed"]


def test_the_check_goes_on_after_a_failure_a_hang_and_a_missing_package():
    check, said = runpy.run_path(str(ROOT / "scripts/gpu-check"))["check"], []
    Part = check.__globals__["Part"]
    parts = {
        "fails": Part(60, "-c 'raise SystemExit(3)'"),
        "hangs": Part(1, "-c 'import time; time.sleep(600)'"),
        "lacks": Part(60, "-c pass", ("no_such_package",)),
    }
    rounds = [(600, parts), (0, {"late": Part(60, "-c pass")}), (600, {"works": Part(60, "-c 'print(6 * 7)'")})]
    check.__globals__.update(ROUNDS=rounds, CENSUS="print(1)")
    assert check([*parts, "late", "works"], os.environ, said.append) == {
        "fails": "FAILED with status 3",
        "hangs": "FAILED: stopped after 1 s",
        "lacks": "skipped: needs no_such_package",
        "late": "FAILED: no time was left",
        "works": "passed",
    }
    assert said[-1].split() == ["==", "works", "42"]


def test_the_extras_leave_the_version_of_cuda_to_other_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra in ("cuda12", "cuda13"):
        assert [re.match(r"[\w-]+", need)[0] for need in extras[extra]] == ["cuda-core", "numba-cuda"]


@pytest.mark.parametrize("broken", ["cuda.core", "cuda.pathfinder"])
def test_a_broken_install_says_how_to_mend_it(tmp_path, monkeypatch, broken):
    monkeypatch.setenv("RNNL_CACHE_DIR", str(tmp_path))
    program = f"import sys, runpy; sys.modules[{broken!r}] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    with pytest.raises(AssertionError, match=r"Unimplemented: .*cannot be imported.*pip install"):
        python("-c", program, FOLDER / "compile_a_kernel.py")


def test_one_module_uses_numba_cuda():
    sources = [it for folder in ("engines", "frontends", "primitives") for it in (ROOT / folder).rglob("*.py")]
    uses = re.compile(r"(from |import |\")numba\.cuda|from numba import .*\bcuda\b")
    assert [it.name for it in sources if uses.search(it.read_text())] == ["compiler.py"]
