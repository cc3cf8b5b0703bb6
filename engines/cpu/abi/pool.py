"""The process's worker threads, which all engines share.

Workers are daemon threads that enter compiled code once and stay there, spinning briefly and then sleeping.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable

from rnnl.engines import system
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import MAILBOX_BYTES, Pool
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.engine import MAX_THREADS


class _Workers:
    def __init__(self) -> None:
        calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        # Never freed: the workers read it until the process ends.
        base = calloc(("PyMem_RawCalloc", ctypes.pythonapi))(MAX_THREADS + 2, MAILBOX_BYTES)
        base += -base % MAILBOX_BYTES
        self.record = record = Pool.from_address(base)
        record.mailboxes = base + MAILBOX_BYTES
        record.give_way = system.host.give_way()
        record.clock, record.clock_id, record.ticks_per_second = system.host.clock()
        record.acquire, record.release = system.host.lock_functions()
        record.run = kernels.loop("threads").address
        self.symbol = Symbol("pool", base)
        self.enter: Callable[[object, object], int] = ctypes.CFUNCTYPE(ctypes.c_int)(self.record.run)
        self._forget(system.host.is_forked())
        system.host.at_fork(after_in_child=self._forget)

    def _forget(self, forked: bool = True) -> None:
        # A host's team did not come along into a forked child, and OpenMP would wait for it there for ever.
        self.record.hired, self.record.workers, self.record.forked = 1, 0, forked
        self._hiring = threading.Lock()

    def hire(self, threads: int) -> None:
        # If the system refuses more threads, those that exist do all the work.
        with self._hiring, contextlib.suppress(RuntimeError):
            first = self.record.hired
            self.record.hired = max(first, threads)
            for number in range(first, threads):
                mailbox = self.record.mailboxes + (number - 1) * MAILBOX_BYTES
                (ctypes.c_int64 * 2).from_address(mailbox)[:] = [0, system.host.held_lock()]
                arguments = ctypes.byref(self.record), ctypes.c_int64(mailbox)
                threading.Thread(target=self.enter, args=arguments, name=f"rnnl-{number}", daemon=True).start()
                self.record.workers = number  # start() has met the thread, so all cores see the mailbox before this


_pools: dict[str, _Workers] = {}


def workers() -> _Workers:
    return _pools.get("only") or _pools.setdefault("only", _Workers())  # atomic, so that racing callers agree
