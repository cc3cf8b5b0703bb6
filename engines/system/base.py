"""What each operating system fills in."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple


class Cores(NamedTuple):
    """Counts of physical cores. Two hardware threads share a core's vector units, so the second adds only waiting."""

    total: int
    fast: int  # the performance cores among them


class Caches(NamedTuple):
    """Bytes of data cache that one fast core can use. The defaults stand in where the system does not say."""

    l1: int = 32 << 10
    l2: int = 1 << 20
    l3: int = 16 << 20


class Clock(NamedTuple):
    """A monotonic clock for compiled code: ``clock_gettime`` and its first argument, or a counter and its rate."""

    function: int
    number: int = 0
    ticks_per_second: int = 0


class System(ABC):
    """The questions for an operating system. Making the object asks none. A C function is given as its address."""

    def affinity(self) -> object:
        """A value that is quick to get, and different whenever this thread may run on other processors."""
        return None

    @abstractmethod
    def cores(self) -> Cores:
        """The cores that this thread may run on."""

    def quota(self) -> int | None:
        """The whole cores' worth of time that a container allows."""
        return None

    def caches(self) -> Caches:
        return Caches()

    @abstractmethod
    def memory_bytes(self) -> int:
        """Memory and swap together: the most that one buffer could ever fill."""

    @abstractmethod
    def cache_home(self) -> Path:
        """The folder of the user's caches. It is relative if the user has no home."""

    @abstractmethod
    def clock(self) -> Clock: ...

    @abstractmethod
    def give_way(self) -> int:
        """A C function that offers the core to another thread."""

    def lock_functions(self) -> tuple[int, int]:
        """The C functions that acquire and release a ``held_lock``. Python's serve everywhere, and need no GIL."""
        return address(ctypes.pythonapi["PyThread_acquire_lock"]), address(ctypes.pythonapi["PyThread_release_lock"])

    def memory_functions(self) -> tuple[int, int]:
        """C functions like ``malloc`` and ``free``."""
        return address(ctypes.pythonapi["PyMem_RawMalloc"]), address(ctypes.pythonapi["PyMem_RawFree"])

    def page_advice(self) -> int:
        """``madvise``, where memory gets huge pages by asking; else 0."""
        return 0

    def held_lock(self) -> int:
        """A new lock, which any thread may release. It is never freed."""
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
        if not lock:
            raise RuntimeError("cannot allocate a lock")
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(self.lock_functions()[0])(lock, 0)
        return int(lock)

    @abstractmethod
    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """As ``os.register_at_fork``."""

    @abstractmethod
    def is_forked(self) -> bool:
        """Whether this process is a fork, even from before rnnl was imported. True if the system does not tell."""

    @abstractmethod
    def keeping_handler(self, signal: int) -> AbstractContextManager[None]:
        """A context after which the system has a signal's earlier handler and flags, whatever Python's table says."""

    @abstractmethod
    def openmp_function(self, library: str, name: str) -> int | None:
        """A function of the OpenMP runtime that a shared library uses, if both are loaded already; else None."""


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
