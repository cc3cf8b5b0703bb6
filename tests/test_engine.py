"""Engines, streams, and the default thread count."""

import os

import pytest

import rnnl
from rnnl.engines.runtime.machine import usable_cores


def test_the_cpu_engine():
    engine = rnnl.Engine(rnnl.EngineKind.cpu, threads=3)
    assert (engine.kind, engine.index, engine.threads) == ("cpu", 0, 3)
    assert rnnl.Engine.count("cpu") == 1
    assert rnnl.Stream(engine).engine is engine


@pytest.mark.parametrize(
    ("keywords", "name"),
    [({"kind": "tpu"}, "cpu, gpu"), ({"index": 1}, "index"), ({"index": -1}, "index")]
    + [({"threads": threads}, "threads") for threads in (0, -1, 1.5, "2", True, 10**9)],
    ids=str,
)
def test_bad_engines_are_refused(keywords, name):
    with pytest.raises(rnnl.InvalidArguments, match=name):
        rnnl.Engine(**{"kind": "cpu"} | keywords)


def test_a_stream_needs_an_engine():
    with pytest.raises(rnnl.InvalidArguments, match="engine"):
        rnnl.Stream("cpu")


def test_threads_come_from_the_argument_then_the_environment_then_the_machine(monkeypatch):
    monkeypatch.setenv("RNNL_NUM_THREADS", "5")
    assert rnnl.Engine("cpu", threads=3).threads == 3
    assert rnnl.Engine("cpu").threads == 5
    monkeypatch.delenv("RNNL_NUM_THREADS")
    assert rnnl.Engine("cpu").threads == usable_cores()


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("RNNL_NUM_THREADS", text)
    with pytest.raises(rnnl.InvalidArguments, match=f"RNNL_NUM_THREADS.*{text}"):
        rnnl.Engine("cpu")


def version_1(quota, folder="sys/fs/cgroup/cpu,cpuacct/job", group="cpu,cpuacct:/job"):
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}
    return files | {"proc/self/cgroup": f"5:memory:/other\n4:{group}"}


def mounted(top, point, system="cgroup cgroup rw,cpuacct,cpu"):
    other = "30 25 0:26 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"
    return {"proc/self/mountinfo": f"{other}\n31 25 0:27 {top} {point} rw,nosuid shared:9 - {system}"}


def version_2(own, parent="max 100000", root="max 100000"):
    quotas = {"sys/fs/cgroup/pod/job/cpu.max": own, "sys/fs/cgroup/pod/cpu.max": parent, "sys/fs/cgroup/cpu.max": root}
    return quotas | {"proc/self/cgroup": "0::/pod/job"}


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
        {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}" for i in range(16)},
        8,
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_usable_cores_follow_the_quota(machine, tmp_path, monkeypatch):
    files, cores = MACHINES[machine]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
