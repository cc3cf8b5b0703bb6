"""Engines, streams, and the default thread count."""

import pytest

import rnnl
from rnnl.engines.system.machine import usable_cores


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
