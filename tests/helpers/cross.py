"""Compiles kernels for Arm64 on another processor.

It is also the pytest plugin of scripts/check-arm. Emulated, the compiler is ten times as slow, so there a native
Python puts most kernels into the cache just before they are loaded. The first of each kind is still compiled on Arm.
"""

import contextlib
import functools
import os
import pickle
import subprocess
import sys

from llvmlite import binding

from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.target import isa, jit
from rnnl.engines.system import cache_files

LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"


def initialize():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def lower_loops_for_arm():
    """For a process of its own: a loop is lowered when it is imported."""
    assert "rnnl.engines.cpu.loops.intrinsics" not in sys.modules
    isa.X86 = False
    kernels.lowered = functools.partial(kernels.lowered, x86=False)
    initialize()


class _Stored(Exception):
    """The kernel is in the cache, and must not be linked into this process."""


def _serve(triple):
    class Foreign:
        """LLVM as ``jit`` sees it. Numba needs the true one."""

        def __getattr__(self, name):
            return (lambda: triple) if name == "get_process_triple" else getattr(llvm, name)

    def store(*arguments):
        cached(*arguments)
        raise _Stored

    lower_loops_for_arm()
    llvm, cached = jit._llvm(), cache_files.cached
    jit._llvm, cache_files.cached = Foreign, store
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(_Stored):
            getattr(kernels, name)(*arguments)
        print(flush=True)


def pytest_configure(config):
    """RNNL_NATIVE_PYTHON names the Python that helps, with the same rnnl, llvmlite and cache folder."""
    command = [os.environ["RNNL_NATIVE_PYTHON"], "-m", __name__, binding.get_process_triple()]
    helper, cached, kinds = (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE),
        cache_files.cached,
        set(),
    )
    config.add_cleanup(helper.communicate)

    def is_compiled_here(name, arguments):
        if name == "loop":
            return arguments == ("threads",)
        first = arguments[1] not in kinds
        kinds.add(arguments[1])
        return first

    def refuse():
        raise AssertionError("the native Python stored this kernel under another key: is its llvmlite the same?")

    def helped(name):
        load = getattr(kernels, name)

        @functools.cache
        def ask_and_load(*arguments):
            if is_compiled_here(name, arguments):
                return load(*arguments)
            pickle.dump((name, arguments), helper.stdin)
            helper.stdin.flush()
            assert helper.stdout.readline(), "the native Python has ended"
            cache_files.cached = lambda symbol, key, make: cached(symbol, key, refuse)
            try:
                return load(*arguments)
            finally:
                cache_files.cached = cached

        return ask_and_load

    kernels.loop, kernels.emitted = helped("loop"), helped("emitted")


if __name__ == "__main__":
    _serve(sys.argv[1])
