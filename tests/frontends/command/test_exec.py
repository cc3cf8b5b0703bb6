"""``rnnl exec`` beside ``python``, on the same programs."""

import os
import py_compile
import subprocess
import sys
import zipfile

import pytest
from helpers.processes import HANG, needs_posix

from rnnl.frontends.command.parser import MISUSED, execute

SHOW = """
import atexit, pickle, sys, warnings
class Own: pass
def annotated(x: int): pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
print(sorted(globals()), annotated.__annotations__, "torch" in sys.modules)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
warnings.warn("as usual")
"""
FILES = {
    "folder/show.py": SHOW,
    "folder/__main__.py": SHOW,
    "own/statistics.py": "MINE = True",
    "own/os.py": "",
    "own/__main__.py": "import os, statistics; print(statistics.MINE, os.sep)",
    "status.py": "raise SystemExit(7)",
    "words.py": "import sys; sys.exit('no')",
    "fails.py": "def f():\n    open('missing')\nf()",
    "hooked.py": "import sys, traceback\nsys.excepthook = lambda *e: print(traceback.format_tb(e[2]))\n1 / 0",
    "invalid.py": "def (",
    "interrupted.py": "import atexit; atexit.register(print, 'bye')\nraise KeyboardInterrupt",
}
CALLS = [
    "folder/show.py --report -h -- -m x",
    "-- ./folder/show.py -- a",
    "-m folder.show --report -h",
    "-mfolder a",
    "folder a",
    "packed.zip a",
    "compiled.pyc",
    "own/__main__.py",
    "own",
    "status.py",
    "words.py",
    "fails.py",
    "-m fails",
    "hooked.py",
    "invalid.py",
    "missing.py",
    "-m missing",
    pytest.param("interrupted.py", marks=needs_posix),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    with zipfile.ZipFile(folder / "packed.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)
    py_compile.compile(folder / "folder/show.py", folder / "compiled.pyc")
    return folder


def outcome(folder, *arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=HANG
    )
    return done.returncode, done.stdout, done.stderr.replace(f"{sys.executable}:", "rnnl exec:")


@pytest.mark.parametrize("call", CALLS)
def test_a_program_runs_as_under_python(folder, call):
    assert outcome(folder, "-m", "rnnl", "exec", *call.split()) == outcome(folder, *call.split())


def test_a_safe_path_stays_as_it_is(folder):
    expected = outcome(folder, "folder/show.py", PYTHONSAFEPATH="1")
    assert outcome(folder, "-m", "rnnl", "exec", "folder/show.py", PYTHONSAFEPATH="1") == expected


def test_the_report_comes_last_even_after_a_failure(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.GRU(5, 7)(torch.ones(4, 3, 5))\nraise SystemExit('no')")
    status, out, err = outcome(tmp_path, "-m", "rnnl", "exec", "--report", "train.py")
    assert (status, out) == (1, "")
    assert err.split() == ["no", "framework", "what", "calls", "on", "rnnl", "torch", "GRU", "5", "->", "7", "1", "yes"]


def test_a_script_with_the_name_of_a_standard_module_runs_once(tmp_path):
    pytest.importorskip("torch")
    lines = "import sys, torch", "torch.nn.GRU(5, 7)(torch.ones(3, 5))", "print(__name__, 'profile' in sys.modules)"
    (tmp_path / "profile.py").write_text("\n".join(lines))
    status, out, err = outcome(tmp_path, "-m", "rnnl", "exec", "--report", "profile.py")
    assert (status, out, err.split()[-2:]) == (0, "__main__ False\n", ["1", "yes"])


@pytest.mark.parametrize("call", ["", "--report", "-m", "--unknown train.py"])
def test_misuse_is_one_line(call, capsys):
    with pytest.raises(SystemExit) as exit:
        execute(["exec", *call.split()], "0")
    assert exit.value.code == MISUSED and capsys.readouterr().err.count("\n") == 1
