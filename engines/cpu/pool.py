"""The process's worker threads, which all engines share, and the running of a launch.

Workers are daemon threads that enter compiled code once and stay there, spinning briefly and then sleeping.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence

from rnnl.engines.cpu import kernels
from rnnl.engines.cpu.records import MAILBOX_BYTES, Launch, Pool
from rnnl.engines.runtime.engine import MAX_THREADS

_RESUME = ctypes.c_int64(1)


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
        # To declare its arguments would double the cost of a call, so callers give ctypes objects, or None for 0.
        self.enter: Callable[[object, object], int] = ctypes.CFUNCTYPE(ctypes.c_int)(kernels.loop("threads"))
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.threads = 1  # as many as have been asked for, the caller included
        self.record.workers = 0
        self._hiring = threading.Lock()

    def hire(self, threads: int) -> None:
        # If the system refuses more threads, those that exist do all the work.
        with self._hiring, contextlib.suppress(RuntimeError):
            first, self.threads = self.threads, max(self.threads, threads)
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


def runner(launches: Sequence[Launch], *referents: object) -> Callable[..., None]:
    """A function that runs the launches in order, without the GIL, and keeps ``referents`` alive."""
    pool, threads = workers(), max(launch.threads for launch in launches)
    addresses, enter = [ctypes.byref(launch) for launch in launches], pool.enter
    for launch in launches:
        launch.pool = ctypes.addressof(pool.record)

    def run(callers_referents: object = None, alive: object = referents) -> None:
        if pool.threads < threads:
            pool.hire(threads)
        for address in addresses:
            unfinished = enter(address, None)
            while unfinished:  # Python handles signals here, while no thread touches the buffers
                unfinished = enter(address, _RESUME)

    return run
