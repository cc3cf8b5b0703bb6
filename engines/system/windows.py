"""Windows, on x86-64."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rnnl.base.errors import Error, OutOfMemory
from rnnl.base.lazy import lazy
from rnnl.engines.system.base import Caches, Clock, Cores, System, address

_PROCESSOR_CORE, _CACHE = 0, 2  # relationships of processors
_INSTRUCTION_CACHE, _TRACE_CACHE = 1, 3
_CPU_RATE_CONTROL = 15  # a class of information on a job
_RATE_ENABLED, _HARD_CAP, _MIN_MAX_RATE = 0x1, 0x4, 0x10
_WHOLE_MACHINE = 10_000  # as a rate
_COMMIT_AND_RESERVE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x04, 0x20
_SIG_GET = 2
_INTEL_OPENMP = "libiomp5md.dll"  # which PyTorch brings
_THIS_PROCESS, _THIS_THREAD = ctypes.c_void_p(-1), ctypes.c_void_p(-2)


class Windows(System):
    """Windows, through private handles to its libraries, so that the types set here reach no other package."""

    @lazy
    def kernel32(self) -> Any:
        library = ctypes.CDLL("kernel32")
        for function in (library.VirtualAlloc, library.GetModuleHandleW, library.GetProcAddress):
            function.restype = ctypes.c_void_p
        return library

    @lazy
    def _libc(self) -> Any:
        library = ctypes.CDLL("ucrtbase")
        library.signal.restype = ctypes.c_void_p
        return library

    def affinity(self) -> tuple[int, int]:
        """A mask of processors, and the group of up to 64 that it counts in."""
        answer = ctypes.create_string_buffer(16)
        self.kernel32.GetThreadGroupAffinity(_THIS_THREAD, answer)  # or it stays empty
        return struct.unpack_from("<QH", answer)

    def _related(self, relationship: int) -> Iterator[bytes]:
        """Each SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX of a kind."""
        ask = self.kernel32.GetLogicalProcessorInformationEx
        length = ctypes.c_uint32()
        ask(relationship, None, ctypes.byref(length))
        answer = ctypes.create_string_buffer(length.value)
        records = answer.raw[: length.value] if ask(relationship, answer, ctypes.byref(length)) else b""
        while size := int.from_bytes(records[4:8], "little"):
            yield records[:size]
            records = records[size:]

    def _usable_cores(self) -> list[tuple[int, int]]:
        """Each core's efficiency class, which is highest for the fastest, and the mask of its processors."""
        allowed, own_group = self.affinity()
        cores = [struct.unpack_from("<9xB22xQH", record) for record in self._related(_PROCESSOR_CORE)]
        return [(rank, mask) for rank, mask, group in cores if group == own_group and mask & allowed]

    def cores(self) -> Cores:
        ranks = [rank for rank, _ in self._usable_cores()] or [0] * (os.cpu_count() or 1)
        return Cores(len(ranks), ranks.count(max(ranks)))

    def quota(self) -> int | None:
        answer = ctypes.create_string_buffer(8)
        known = self.kernel32.QueryInformationJobObject(None, _CPU_RATE_CONTROL, answer, len(answer), None)
        flags, rate = struct.unpack("<II", answer)
        if not (known and flags & _RATE_ENABLED and flags & (_HARD_CAP | _MIN_MAX_RATE)):
            return None
        return int(rate >> 16 if flags & _MIN_MAX_RATE else rate) * (os.cpu_count() or 1) // _WHOLE_MACHINE

    def caches(self) -> Caches:
        _, fastest = max(self._usable_cores(), default=(0, 0))
        own_group = self.affinity()[1]
        found = {}
        for record in self._related(_CACHE):
            level, size, kind, mask, group = struct.unpack_from("<8xB3xII20xQH", record)
            if group == own_group and mask & fastest and size and kind not in (_INSTRUCTION_CACHE, _TRACE_CACHE):
                found[f"l{level}"] = size
        return Caches(**{name: size for name, size in found.items() if name in Caches._fields})

    def memory_bytes(self) -> int:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its size
        self.kernel32.GlobalMemoryStatusEx(status)
        physical, committable = status[1], status[3]
        return int(max(physical, committable))

    def cache_home(self) -> Path:
        return Path(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local"))

    def clock(self) -> Clock:
        rate = ctypes.c_int64()
        self.kernel32.QueryPerformanceFrequency(ctypes.byref(rate))
        return Clock(address(self.kernel32.QueryPerformanceCounter), ticks_per_second=rate.value)

    def give_way(self) -> int:
        return address(self.kernel32.SwitchToThread)

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """There are no forks."""

    def is_forked(self) -> bool:
        return False

    @contextlib.contextmanager
    def keeping_handler(self, signal: int) -> Iterator[None]:
        handler = self._libc.signal(signal, ctypes.c_void_p(_SIG_GET))
        try:
            yield
        finally:
            self._libc.signal(signal, ctypes.c_void_p(handler))

    def openmp_function(self, library: str, name: str) -> int | None:
        """A module's handle does not lead to the libraries that it needs, so this asks for Intel's by its name."""
        module = self.kernel32.GetModuleHandleW(_INTEL_OPENMP)
        return self.kernel32.GetProcAddress(ctypes.c_void_p(module), name.encode()) if module else None

    def compiler_helper(self, name: str) -> int | None:
        """One of the functions that LLVM calls unasked: the stack probe for a frame over a page, and C's memset."""
        function = getattr(ctypes.CDLL("ntdll") if name == "__chkstk" else self._libc, name, None)
        return address(function) if function else None

    def place_code(self, size: int, code_at: Callable[[int], bytes]) -> int:
        """The address of a new executable block, never freed, which holds what ``code_at`` gives for that address."""
        length = ctypes.c_size_t(size)
        base: int | None = self.kernel32.VirtualAlloc(None, length, _COMMIT_AND_RESERVE, _READ_WRITE)
        if not base:
            raise OutOfMemory(f"cannot allocate {size} bytes for a kernel")
        ctypes.memmove(base, code_at(base), size)
        if not self.kernel32.VirtualProtect(ctypes.c_void_p(base), length, _EXECUTE_READ, (ctypes.c_uint32 * 1)()):
            raise Error("Windows does not let this process run compiled kernels: is Arbitrary Code Guard on for it?")
        self.kernel32.FlushInstructionCache(_THIS_PROCESS, ctypes.c_void_p(base), length)
        return base
