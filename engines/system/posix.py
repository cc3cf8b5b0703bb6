"""What Linux and macOS share, which is also all that another Unix gets."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rnnl.base.lazy import lazy
from rnnl.engines.system.base import Clock, Cores, System, address

_SIGACTION_BYTES = 512  # more than any system's struct sigaction


class Posix(System):
    @lazy
    def libc(self) -> Any:
        return ctypes.CDLL(None)

    def cores(self) -> Cores:
        count = os.cpu_count() or 1
        return Cores(count, count)

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def cache_home(self) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))

    def clock(self) -> Clock:
        return Clock(address(self.libc.clock_gettime), time.CLOCK_MONOTONIC)

    def give_way(self) -> int:
        return address(self.libc.sched_yield)

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def is_forked(self) -> bool:
        return True

    @contextlib.contextmanager
    def keeping_handler(self, signal: int) -> Iterator[None]:
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self.libc.sigaction(signal, None, action)
        try:
            yield
        finally:
            self.libc.sigaction(signal, action, None)

    def openmp_function(self, library: str, name: str) -> int | None:
        try:
            return address(ctypes.CDLL(library, os.RTLD_NOLOAD)[name])
        except (OSError, AttributeError):
            return None
