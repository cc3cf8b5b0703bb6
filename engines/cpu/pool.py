"""The process's worker threads, which all engines share.

Workers are daemon threads that enter compiled code once and stay there, spinning briefly and then sleeping.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable

from rnnl.engines.cpu import kernels
from rnnl.engines.cpu.records import MAILBOX_BYTES, HostTeam, Pool
from rnnl.engines.runtime import forks
from rnnl.engines.runtime.engine import MAX_THREADS


class _Workers:
    def __init__(self) -> None:
        process = ctypes.CDLL(None)  # our own handle, so that the types set here reach no other library
        process.calloc.restype = process.PyThread_allocate_lock.restype = ctypes.c_void_p
        self._process = process
        # Never freed: the workers read it until the process ends.
        base = process.calloc(ctypes.c_size_t(MAX_THREADS + 2), ctypes.c_size_t(MAILBOX_BYTES))
        base += -base % MAILBOX_BYTES
        self.record = Pool.from_address(base)
        self.record.mailboxes, self.record.clock_id = base + MAILBOX_BYTES, time.CLOCK_MONOTONIC
        for field, function in (
            ("clock", process.clock_gettime),
            ("give_way", process.sched_yield),
            ("acquire", process.PyThread_acquire_lock),
            ("release", process.PyThread_release_lock),
        ):
            setattr(self.record, field, ctypes.cast(function, ctypes.c_void_p).value)
        self.address, self.record.run = base, kernels.loop("threads")
        self.enter: Callable[[object, object], int] = ctypes.CFUNCTYPE(ctypes.c_int)(self.record.run)
        self._forget(forks.is_forked())
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self, forked: bool = True) -> None:
        # A host's team did not come along into a forked child, and OpenMP would wait for it there for ever.
        self.record.hired, self.record.workers, self.record.forked = 1, 0, forked
        self._hiring = threading.Lock()

    def hire(self, threads: int) -> None:
        # If the system refuses more threads, those that exist do all the work.
        with self._hiring, contextlib.suppress(RuntimeError):
            first, self.record.hired = self.record.hired, max(self.record.hired, threads)
            for number in range(first, threads):
                mailbox = self.record.mailboxes + (number - 1) * MAILBOX_BYTES
                lock = self._process.PyThread_allocate_lock()
                self._process.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
                (ctypes.c_int64 * 2).from_address(mailbox)[:] = [0, lock]
                arguments = ctypes.byref(self.record), ctypes.c_int64(mailbox)
                threading.Thread(target=self.enter, args=arguments, name=f"rnnl-{number}", daemon=True).start()
                self.record.workers = number


_pools: dict[str, _Workers] = {}


def workers() -> _Workers:
    return _pools.get("only") or _pools.setdefault("only", _Workers())  # atomic, so that racing callers agree


@functools.cache
def host_team(library: str) -> HostTeam | None:
    """The OpenMP threads of a shared library that is loaded already, if it has any that spin between their jobs."""
    if os.environ.get("OMP_WAIT_POLICY", "").strip().lower() == "passive":
        return None
    try:
        host = ctypes.CDLL(library, os.RTLD_NOLOAD)
        functions = [ctypes.cast(host[name], ctypes.c_void_p).value for name in ("GOMP_parallel", "omp_get_thread_num")]
    except (OSError, AttributeError):
        return None
    return HostTeam(*functions, kernels.loop("guest"))
