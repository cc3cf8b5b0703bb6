"""Runs a test's function in a fresh interpreter, where a hang or a crash fails that test alone."""

import contextlib
import ctypes
import inspect
import mmap
import os
import platform
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

HANG = 180  # seconds

needs_proc = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's /proc")
REPLACES_NODES = platform.system() in ("Linux", "Windows")
needs_replaced_nodes = pytest.mark.skipif(not REPLACES_NODES, reason="on this system, a session is ONNX Runtime's own")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals, pipes or links as Unix has them")


@contextlib.contextmanager
def started(function, *args, **environment):
    """A process that calls a module-level ``function`` on literals. A variable given as None is unset."""
    source = Path(inspect.getfile(function))
    folders = [str(source.parent), str(Path(__file__).parents[1])]
    code = f"import sys; sys.path[:0] = {folders}; import {source.stem} as m; m.{function.__name__}(*{args!r})"
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None and os.name != "posix":
                process.kill()
            elif process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its own group, with whatever it forked


def assert_succeeds(process):
    output, _ = process.communicate(timeout=HANG)
    assert process.returncode == 0, f"exit status {process.returncode}:\n{output}"


def assert_passes_alone(function, *args, **environment):
    with started(function, *args, **environment) as process:
        assert_succeeds(process)


def fork(function):
    """Call ``function`` in a forked child, which an alarm ends if it hangs. Returns the child's id."""
    child = os.fork()
    if child:
        return child
    status = 1
    try:
        signal.alarm(HANG // 2)
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def assert_children_succeed(children):
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert statuses == [0] * len(children), f"exit statuses {statuses}, where {-signal.SIGALRM} is a hang"


def between_forbidden_pages(count):
    """So many pages of bytes. A read just outside them ends the process."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * count * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for page in pages[::2]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size), 0) == 0
    return pages[1]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def thread_count():
    return len(os.listdir("/proc/self/task"))
