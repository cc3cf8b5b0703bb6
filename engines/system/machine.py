"""This process's share of the machine, from the system's answers, which are too slow to ask for in every call."""

import functools
import time

from rnnl.engines import system
from rnnl.engines.system.base import Caches, System

__all__ = ["Caches", "caches", "memory_bytes", "usable_cores"]

_RECHECK_SECONDS = 10  # a quota may be changed while the process runs
_SLOW_CORES_A_FAST_ONE = 3  # an estimate from their vector units and clocks


def usable_cores() -> int:
    """The physical cores that are worth running on, or fewer if a container's CPU quota is lower."""
    return _cores(system.host, system.host.affinity(), time.monotonic() // _RECHECK_SECONDS)


@functools.lru_cache(maxsize=1)
def _cores(host: System, affinity: object, period: float) -> int:
    """The count, cached for a ``period``: front ends may make an engine in every call, and Linux has a file a CPU."""
    cores = host.cores()
    quota = host.quota()
    # Shares are equal, so a team with one slow core goes at that core's pace.
    count = cores.total if cores.total >= _SLOW_CORES_A_FAST_ONE * cores.fast else cores.fast
    return max(1, count if quota is None else min(count, quota))


@functools.cache
def caches() -> Caches:
    return system.host.caches()


@functools.cache
def memory_bytes() -> int:
    return system.host.memory_bytes()
