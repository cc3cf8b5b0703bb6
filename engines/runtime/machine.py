"""What the operating system says about this process's share of the machine."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FRESH_SECONDS = 10  # a quota may be changed while the process runs


class Caches(NamedTuple):
    """Bytes of data cache that one core can use. The defaults stand in where the system does not say."""

    l1: int = 32 << 10
    l2: int = 1 << 20
    l3: int = 16 << 20


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, or fewer if a container's CPU quota is lower."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return _cores(root, frozenset(cpus), time.monotonic() // _FRESH_SECONDS)


@functools.lru_cache(maxsize=1)
def _cores(root: Path, cpus: frozenset[int], period: float) -> int:
    """Kept for a ``period``: some front ends make an engine in every call, and this reads a file for each CPU."""
    # Two hardware threads of one core share its vector units, so the second adds only waiting.
    cores = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


@functools.cache
def caches() -> Caches:
    found = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        name, size = f"l{_read(folder / 'level')}", _read(folder / "size").removesuffix("K")
        if name in Caches._fields and _read(folder / "type") != "Instruction" and size.isdigit() and int(size):
            found[name] = int(size) << 10
    return Caches(**found)


@functools.cache
def memory_bytes() -> int:
    """Memory and swap together: the most that one buffer could ever fill."""
    swap = [line.split()[1] for line in _read(Path("/proc/meminfo")).splitlines() if line.startswith("SwapTotal")]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + 1024 * sum(map(int, swap))


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota, in cores, of each control group above this process (versions 1 and 2)."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        for folder in _folders(root, Path("/", path), version=1 if controllers else 2):
            text = _read(folder / "cpu.max") or " ".join(_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period"))
            with contextlib.suppress(ValueError, ZeroDivisionError):  # "max", or no such file
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.floor(quota / period)


def _folders(root: Path, group: Path, version: int) -> Iterator[Path]:
    """Those of a control group and of the groups above it, as far as they are mounted."""
    mounts = []  # the group that each shows, which in a container is not the topmost, and where
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        of_cpu = system[:1] == ["cgroup"] and "cpu" in system[-1].split(",")
        if of_cpu if version == 1 else system[:1] == ["cgroup2"]:
            top, point = (re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path) for path in mount[3:5])
            mounts.append((top, root / point.lstrip("/")))
    usual = ("cpu", "cpu,cpuacct", "cpuacct,cpu") if version == 1 else ("", "unified")
    for top, folder in mounts or [("/", root / "sys/fs/cgroup" / name) for name in usual]:
        inside = group.relative_to(top) if group.is_relative_to(top) else Path()
        yield from (folder / level for level in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""
