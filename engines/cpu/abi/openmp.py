"""Finds another library's OpenMP threads, so that they can run a launch in place of rnnl's workers."""

import ctypes
import functools
import os

from rnnl.engines import system
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import HostTeam
from rnnl.engines.cpu.target import jit

# Where a parallel region lies in its source, as Intel's interface wants it: four integers and a text.
_PLACE_TEXT = ctypes.create_string_buffer(b";unknown;rnnl;0;0;;")
_FROM_C = 2  # a flag, in the second of the integers
_PLACE = (ctypes.c_uint64 * 3)(_FROM_C << 32, 0, ctypes.addressof(_PLACE_TEXT))


@functools.cache
def host_team(library: str) -> HostTeam | None:
    """The OpenMP threads of a shared library that is loaded already, if it has any that spin between their jobs."""
    find = functools.partial(system.host.openmp_function, library)
    thread_number = find("omp_get_thread_num")
    if not thread_number or _sleeps_at_once(find("kmp_get_blocktime")):
        return None
    parallel = find("GOMP_parallel")
    if not parallel and (fork_call := find("__kmpc_fork_call")):  # as on Windows
        parallel = _as_gomp_parallel(fork_call)
    return HostTeam(parallel, thread_number, kernels.loop("guest").address) if parallel else None


def _sleeps_at_once(get_block_time: int | None) -> bool:
    """Such threads leave the cores to ours, and each launch would have to wake them. LLVM's do so on Apple's Arm."""
    if get_block_time:
        return not ctypes.CFUNCTYPE(ctypes.c_int)(get_block_time)()
    return os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive"


def _as_gomp_parallel(fork_call: int) -> int:
    """The address of a function that is called like GOMP_parallel, and starts the team by __kmpc_fork_call."""
    return jit.unshared(f"""
        define void @member(ptr %global_number, ptr %number, ptr %function, ptr %argument) {{
            call void %function(ptr %argument)
            ret void
        }}
        define void @{jit.ENTRY}(ptr %function, ptr %argument) {{
            %fork_call = inttoptr i64 {fork_call} to ptr
            %place = inttoptr i64 {ctypes.addressof(_PLACE)} to ptr
            call void (ptr, i32, ptr, ...) %fork_call(ptr %place, i32 2, ptr @member, ptr %function, ptr %argument)
            ret void
        }}""")
