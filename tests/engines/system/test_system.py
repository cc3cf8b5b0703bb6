"""What rnnl makes of each operating system's answers: this one's, and those of stand-ins for all three."""

import ctypes
import os
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.processes import assert_children_succeed, assert_passes_alone, fork

from rnnl.engines import system
from rnnl.engines.system import cache_files
from rnnl.engines.system.base import Caches
from rnnl.engines.system.linux import Linux
from rnnl.engines.system.machine import usable_cores
from rnnl.engines.system.macos import MacOS
from rnnl.engines.system.windows import Windows

K, M, G = 1 << 10, 1 << 20, 1 << 30


def test_this_system_describes_a_machine():
    cores, caches = system.host.cores(), system.host.caches()
    assert 1 <= cores.fast <= cores.total <= os.cpu_count()
    assert 8 * K <= caches.l1 <= caches.l2 < G
    assert 256 * M < system.host.memory_bytes() < 1 << 48


def test_this_systems_clock_keeps_pythons_time():
    function, number, rate = system.host.clock()
    words = (ctypes.c_int64 * 2)()

    def now():
        ctypes.CFUNCTYPE(None)(function)(*([] if rate else [number]), words)
        return words[0] / rate if rate else words[0] + words[1] / 1e9

    outer, first, inner = time.perf_counter(), now(), time.perf_counter()
    time.sleep(0.05)
    inner, last, outer = time.perf_counter() - inner, now(), time.perf_counter() - outer
    assert 0.99 * inner <= last - first <= 1.01 * outer


def test_a_lock_is_held_until_it_is_released():
    acquire, release = (ctypes.CFUNCTYPE(ctypes.c_int)(function) for function in system.host.lock_functions())
    lock = ctypes.c_void_p(system.host.held_lock())
    assert not acquire(lock, 0)
    release(lock)
    assert acquire(lock, 0)


def know_a_fork():
    def child():
        assert system.host.is_forked()

    assert not system.host.is_forked()
    if hasattr(os, "fork"):
        assert_children_succeed([fork(child)])


def test_only_a_forked_process_is_taken_for_one():
    assert_passes_alone(know_a_fork)


@pytest.mark.parametrize(
    ("kind", "variable", "usual"),
    [
        (Linux, "XDG_CACHE_HOME", ".cache"),
        (MacOS, "XDG_CACHE_HOME", "Library/Caches"),
        (Windows, "LOCALAPPDATA", "AppData/Local"),
    ],
)
def test_the_cache_is_where_each_system_keeps_them(kind, variable, usual, monkeypatch, tmp_path):
    monkeypatch.setattr(system, "host", kind())
    monkeypatch.delenv("RNNL_CACHE_DIR")
    monkeypatch.setenv(variable, str(tmp_path))
    assert cache_files.cache_folder() == tmp_path / "rnnl"
    monkeypatch.delenv(variable)
    assert cache_files.cache_folder() == Path.home() / usual / "rnnl"


def test_a_file_that_cannot_be_replaced_leaves_no_draft(monkeypatch, tmp_path):
    """Windows refuses while another process reads it, and every system does for a folder."""
    monkeypatch.setenv("RNNL_CACHE_DIR", str(tmp_path))
    (tmp_path / "folder").mkdir()
    (tmp_path / "open").write_bytes(b"stale")
    with (tmp_path / "open").open("rb"):
        assert [cache_files.cached(name, b"key", lambda: b"code") for name in ("folder", "open")] == [b"code"] * 2
    assert sorted(os.listdir(tmp_path)) == ["folder", "open"]


def version_1(quota, folder="sys/fs/cgroup/cpu,cpuacct/job", group="cpu,cpuacct:/job"):
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}
    return files | {"proc/self/cgroup": f"5:memory:/other\n4:{group}"}


def mounted(top, point, system="cgroup cgroup rw,cpuacct,cpu"):
    other = "30 25 0:26 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"
    return {"proc/self/mountinfo": f"{other}\n31 25 0:27 {top} {point} rw,nosuid shared:9 - {system}"}


def version_2(own, parent="max 100000", root="max 100000"):
    quotas = {"sys/fs/cgroup/pod/job/cpu.max": own, "sys/fs/cgroup/pod/cpu.max": parent, "sys/fs/cgroup/cpu.max": root}
    return quotas | {"proc/self/cgroup": "0::/pod/job"}


def rated(*capacities):
    return {f"{CPU}{i}/cpu_capacity": str(capacity) for i, capacity in enumerate(capacities)}


CPU = "sys/devices/system/cpu/cpu"
MACHINES = {
    "no_files": ({}, 16),
    "v2_unlimited": (version_2("max 100000"), 16),
    "v2_quota": (version_2("400000 100000"), 4),
    "v2_fraction": (version_2("250000 100000"), 2),
    "v2_below_one_core": (version_2("10000 100000"), 1),
    "v2_above_the_cores": (version_2("6400000 100000"), 16),
    "v2_lower_parent": (version_2("800000 100000", parent="300000 100000"), 3),
    "v2_container_root": (version_2("max 100000", root="100000 50000"), 2),
    "v2_garbage": (version_2("what", parent="1 0"), 16),
    "v1_quota": (version_1("300000"), 3),
    "v1_unlimited": (version_1("-1"), 16),
    "v1_mounted_in_the_other_order": (version_1("300000", "sys/fs/cgroup/cpuacct,cpu/job"), 3),
    "v1_listed_in_the_other_order": (version_1("300000", group="cpuacct,cpu:/job"), 3),
    "v1_container": (
        version_1("300000", "sys/fs/cgroup/cpuacct,cpu", "cpu,cpuacct:/docker/f00")
        | mounted("/docker/f00", "/sys/fs/cgroup/cpuacct,cpu"),
        3,
    ),
    "v1_group_within_a_container": (
        version_1("300000", "sys/fs/cgroup/cpu/job", "cpu:/docker/f00/job")
        | mounted("/docker/f00", "/sys/fs/cgroup/cpu"),
        3,
    ),
    "v1_mounted_elsewhere": (version_1("300000", "my groups/job") | mounted("/", r"/my\040groups"), 3),
    "v2_mounted_elsewhere": (
        {"proc/self/cgroup": "0::/job", "cgroup2/job/cpu.max": "500000 100000"}
        | mounted("/", "/cgroup2", "cgroup2 none rw"),
        5,
    ),
    "two_threads_a_core": (
        {f"{CPU}{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)},
        8,
    ),
    "six_p_cores_of_two_threads": (
        {f"{CPU}{i}/topology/thread_siblings_list": f"{i & -2}-{i | 1}" for i in range(12)}
        | {"sys/devices/cpu_core/cpus": "0-9,10,11"},
        6,
    ),
    "p_cores_out_of_reach": ({"sys/devices/cpu_core/cpus": "16-19"}, 16),
    "little_middle_and_big": (rated(*[300] * 8, *[850] * 6, 1024, 1024), 8),
    "too_few_big_cores": (rated(*[400] * 14, 1024, 1024), 16),
}


def linux(files, root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return Linux(root)


@pytest.mark.skipif(sys.platform == "win32", reason="its paths are not those of control groups")
@pytest.mark.parametrize("machine", MACHINES)
def test_usable_cores_on_linux(machine, tmp_path, monkeypatch):
    files, cores = MACHINES[machine]
    monkeypatch.setattr(system, "host", linux(files, tmp_path, monkeypatch))
    assert usable_cores() == cores


def test_linux_gives_the_caches_of_a_big_core(tmp_path, monkeypatch):
    files = rated(*[400] * 8, *[1024] * 8)
    for cpu, sizes in ((0, ("32K", "32K", "128K")), (8, ("64K", "96K", "512K"))):
        for index, entry in enumerate(zip("112", ("Data", "Instruction", "Unified"), sizes)):
            files |= {f"{CPU}{cpu}/cache/index{index}/{name}": it for name, it in zip(("level", "type", "size"), entry)}
    assert linux(files, tmp_path, monkeypatch).caches() == Caches(64 * K, 512 * K)


def mac(values, flags=0x4010):
    """Its C library has the prototypes of Apple's headers. As in <sys/sysctl.h>, counts have 32 bits."""
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    @ctypes.CFUNCTYPE(integer, ctypes.c_char_p, pointer, ctypes.POINTER(size), pointer, size)
    def sysctlbyname(name, old, length, new, new_length):
        value = values.get(name.decode())
        data = struct.pack("<i" if b"cpu" in name else "<q", value) if isinstance(value, int) else value
        if data is None or length[0] < len(data) or new or new_length:
            return -1
        ctypes.memmove(old, data, len(data))
        length[0] = len(data)
        return 0

    @ctypes.CFUNCTYPE(integer, integer, integer, ctypes.c_uint64, pointer, integer)
    def proc_pidinfo(process, flavour, argument, buffer, length):
        if flags is None or (process, flavour, argument) != (os.getpid(), 3, 0) or length < 136:
            return 0
        ctypes.memmove(buffer, struct.pack("<I132x", flags), 136)
        return 136

    host = MacOS()
    host.libc = SimpleNamespace(sysctlbyname=sysctlbyname, proc_pidinfo=proc_pidinfo, clock_gettime=pointer(64))
    return host


def sysctls(prefix="hw", **values):
    return {f"{prefix}.{name}": value for name, value in values.items()}


MACS = {
    "apple_silicon": (
        sysctls(physicalcpu=10, l1dcachesize=64 * K, l2cachesize=4 * M)
        | sysctls("hw.perflevel0", physicalcpu=8, l1dcachesize=128 * K, l2cachesize=12 * M, cpusperl2=4),
        8,
        (128 * K, 3 * M, 12 * M),
    ),
    "intel": (
        sysctls(physicalcpu=6, logicalcpu=12, l1dcachesize=32 * K, l2cachesize=256 * K, l3cachesize=9 * M),
        6,
        (32 * K, 256 * K, 9 * M),
    ),
    "silent": ({}, os.cpu_count(), Caches()),
}


@pytest.mark.parametrize("machine", MACS)
def test_cores_and_caches_on_macos(machine, monkeypatch):
    values, cores, caches = MACS[machine]
    monkeypatch.setattr(system, "host", mac(values))
    assert (usable_cores(), system.host.caches()) == (cores, caches)


def test_memory_clock_and_forks_on_macos():
    host = mac({"hw.memsize": 16 * G, "vm.swapusage": struct.pack("<3QIi", 5 * G, 4 * G, G, 16 * K, 1)})
    assert host.memory_bytes() == 21 * G
    assert host.clock() == (64, 8, 0)
    assert [mac({}, flags).is_forked() for flags in (0x4010, 0x10, None)] == [False, True, True]


def windows(allowed=0xFFFF, job=None):
    """Four P-cores of two threads and then six E-cores in the thread's group, and a core in another group."""

    def record(relationship, head, mask, group=0):
        return struct.pack("<II", relationship, 8 + len(head) + 16) + head + struct.pack("<QH6x", mask, group)

    def core(rank, *place):
        return record(0, struct.pack("<BB20xH", 0, rank, 1), *place)

    def cache(level, size, kind, *place):
        return record(2, struct.pack("<BBHII18xH", level, 8, 64, size, kind, 1), *place)

    fast, slow = [3 << 2 * i for i in range(4)], [1 << i for i in range(8, 14)]
    records = {0: [*(core(1, it) for it in fast), *(core(0, it) for it in slow), core(1, 1, 1)], 2: []}
    for masks, l1, l2 in ((fast, 48 * K, 1280 * K), (slow, 32 * K, 2 * M)):
        records[2] += [cache(*it, mask) for mask in masks for it in ((1, l1, 2), (1, 64 * K, 1), (2, l2, 0))]
    records[2] += [cache(3, 18 * M, 0, 0x3FFF), cache(3, M, 0, 0x3FFF, 1)]

    def filled(buffer, data):
        return bool(buffer is not None and data and ctypes.memmove(buffer, data, len(data)))

    def information(relationship, buffer, length):
        length._obj.value = len(data := b"".join(records[relationship]))
        return filled(buffer, data)

    host = Windows()
    host.kernel32 = SimpleNamespace(
        GetLogicalProcessorInformationEx=information,
        GetThreadGroupAffinity=lambda _, buffer: filled(buffer, struct.pack("<QH6x", allowed, 0)),
        QueryInformationJobObject=lambda _, kind, buffer, *rest: kind == 15 and filled(buffer, job),
    )
    return host


@pytest.mark.parametrize(
    ("options", "cores", "l1"),
    [
        ({}, 4, 48),
        ({"allowed": 0b1111}, 2, 48),
        ({"allowed": 0x0700}, 3, 32),
        ({"job": struct.pack("<II", 0x5, 2200)}, 3, 48),
        ({"job": struct.pack("<IHH", 0x11, 100, 1500)}, 2, 48),
        ({"job": struct.pack("<II", 0x3, 5)}, 4, 48),  # a weight, which is no limit
    ],
    ids=["hybrid", "two_cores", "e_cores", "hard_cap", "highest_rate", "weight"],
)
def test_cores_and_caches_on_windows(options, cores, l1, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 14)
    monkeypatch.setattr(system, "host", windows(**options))
    assert usable_cores() == cores
    assert system.host.caches() == (l1 * K, 1280 * K if l1 == 48 else 2 * M, 18 * M)
