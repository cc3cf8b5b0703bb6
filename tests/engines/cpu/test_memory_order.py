"""The barriers of the pool on Arm. No run on x86 or under an emulator would show that one is missing."""

import ast
import collections
import re
from pathlib import Path

import pytest
from helpers.processes import assert_passes_alone
from llvmlite import binding

from rnnl.engines.cpu.target import isa, jit

THREADS = Path(jit.__file__).parents[1] / "loops/threads.py"
TRIPLES = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"
ATOMIC = r"^\t(ld(?:a|ap|ax|x)r|st(?:l|lx|x)r)\b"


def write_assembly(folder):
    """In a process that takes itself for Arm, as the loops are lowered on import."""
    isa.X86 = False
    from rnnl.engines.cpu.loops import lowering, threads
    from rnnl.engines.cpu.loops.intrinsics import compare_and_swap, increment, observe, publish

    @lowering.native
    def operations(word: int) -> int:
        publish(word, observe(word))
        increment(word)
        return compare_and_swap(word, 1, 2)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for name, function in (("operations", operations), ("pool", threads.enter)):
        for triple in TRIPLES:
            Path(folder, f"{name} {triple}").write_text(jit.assembly(lowering.export(function), (), triple))
            Path(folder, f"{name} {triple} lse").write_text(jit.assembly(lowering.export(function), ("lse",), triple))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert_passes_alone(write_assembly, str(folder := tmp_path_factory.mktemp("assembly")))
    return folder


def calls(*names):
    nodes = [node for node in ast.walk(ast.parse(THREADS.read_text())) if isinstance(node, ast.Call)]
    return [ast.unparse(node) for node in nodes if ast.unparse(node.func) in names]


@pytest.mark.parametrize("triple", TRIPLES)
def test_each_operation_has_its_barrier(folder, triple):
    found = re.findall(ATOMIC, (folder / f"operations {triple}").read_text(), re.M)
    assert found == ["ldar", "stlr", "ldxr", "stlxr", "ldaxr", "stlxr"]


@pytest.mark.parametrize("triple", TRIPLES)
def test_the_pool_keeps_all_its_barriers(folder, triple):
    found = collections.Counter(re.findall(ATOMIC, (folder / f"pool {triple}").read_text(), re.M))
    assert found["ldar"] >= len(calls("observe")) and found["stlr"] >= len(calls("publish"))
    assert found["ldaxr"] >= len(calls("compare_and_swap")) and found["ldxr"] >= len(calls("increment"))
    assert found["stlxr"] == found["ldaxr"] + found["ldxr"] and not found["stxr"]


@pytest.mark.parametrize("triple", TRIPLES)
def test_with_lse_each_atomic_is_one_instruction_with_the_same_barriers(folder, triple):
    found = {
        name: re.findall(r"^\t((?:ld|st)(?:a|l|ax|lx|x)r|(?:cas|ldadd|stadd)\w*)\b", path.read_text(), re.M)
        for name in ("operations", "pool")
        for path in [folder / f"{name} {triple} lse"]
    }
    assert found["operations"] == ["ldar", "stlr", "ldaddl", "casal"]
    assert set(found["pool"]) == set(found["operations"])
    assert found["pool"].count("casal") >= len(calls("compare_and_swap"))


@pytest.mark.parametrize("triple", TRIPLES)
def test_a_thread_fetches_its_code_anew_as_it_joins_a_launch(folder, triple):
    assert re.search(r"\tisb\n(\t.*\n){0,6}\tmrs\tx\d+, FPCR", (folder / f"pool {triple}").read_text())


@pytest.mark.parametrize("triple", TRIPLES)
def test_a_task_runs_between_an_acquire_and_a_release(folder, triple):
    """Along every way from a task's call, the next access to a shared word releases it."""
    lines = [line.split(";")[0].strip() for line in (folder / f"pool {triple}").read_text().splitlines()]
    calls_at = [n for n, line in enumerate(lines) if line.startswith("blr")]
    tasks = [n for n in calls_at if any(re.match(r"\w+\t[xw]5,", line) for line in lines[n - 12 : n])]  # six arguments
    assert tasks
    for task in tasks:
        ways, seen, ends = [task + 1], set(), set()
        while ways:
            if (n := ways.pop()) in seen:
                continue
            seen.add(n)
            name = lines[n].partition("\t")[0]
            if name in ("ldar", "ldaxr", "stlr", "stlxr", "stxr", "blr", "ret"):
                ends.add(name)
                continue
            ways += [lines.index(f"{label}:") for label in re.findall(r"\s(\.?LBB\w+)$", lines[n])]
            ways += [n + 1] * (name != "b")
        assert ends == {"stlr", "stlxr"}


def test_no_shared_word_is_touched_plainly():
    """The clock's words are on the stack, and a mailbox's lock is set before its worker starts."""
    plain = calls("read", "write", "read_byte", "write_byte")
    assert set(plain) == {"read(time)", "read(time + 8)", "read(mailbox + 8)"}
    assert not re.search(r"pool\.(workers|last_call|hired)\b", THREADS.read_text())
