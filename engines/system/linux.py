"""Linux, which answers in /proc and /sys."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rnnl.engines.system.base import Caches, Cores, address
from rnnl.engines.system.posix import Posix

_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process
_FAST_CAPACITY = 0.6  # of the highest. Arm's middle cores have about 0.8 of it, and the little ones under 0.5.


class Linux(Posix):
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def affinity(self) -> frozenset[int]:
        return frozenset(os.sched_getaffinity(0))

    def cores(self) -> Cores:
        core_of = {cpu: _read(self._cpu(cpu) / "topology/thread_siblings_list") or cpu for cpu in self.affinity()}
        return Cores(len(set(core_of.values())), len({core_of[cpu] for cpu in self._fast(frozenset(core_of))}))

    def _fast(self, cpus: frozenset[int]) -> frozenset[int]:
        """The fastest kind among these processors. Intel's hybrids list their P-cores, and Arm's rate each core."""
        if listed := re.findall(r"(\d+)(?:-(\d+))?", _read(self._root / "sys/devices/cpu_core/cpus")):
            return cpus & {cpu for first, last in listed for cpu in range(int(first), int(last or first) + 1)} or cpus
        ratings = {cpu: int(text) if (text := _read(self._cpu(cpu) / "cpu_capacity")).isdigit() else 0 for cpu in cpus}
        least = _FAST_CAPACITY * max(ratings.values())
        return frozenset(cpu for cpu in cpus if ratings[cpu] >= least)

    def _cpu(self, number: int) -> Path:
        return self._root / f"sys/devices/system/cpu/cpu{number}"

    def page_advice(self) -> int:
        return address(self.libc.madvise)

    def quota(self) -> int | None:
        return min(_quotas(self._root), default=None)

    def caches(self) -> Caches:
        found = {}
        for folder in (self._cpu(min(self._fast(self.affinity()))) / "cache").glob("index*"):
            name = f"l{_read(folder / 'level')}"
            size = _read(folder / "size").removesuffix("K")
            if name in Caches._fields and _read(folder / "type") != "Instruction" and size.isdigit() and int(size):
                found[name] = int(size) << 10
        return Caches(**found)

    def memory_bytes(self) -> int:
        swap = re.findall(r"^SwapTotal:\s*(\d+)", _read(self._root / "proc/meminfo"), re.MULTILINE)
        return super().memory_bytes() + 1024 * sum(map(int, swap))

    def is_forked(self) -> bool:
        try:
            fields = (self._root / "proc/self/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return True
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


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
    """The folders of a control group and of the groups above it, as far as they are mounted."""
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
