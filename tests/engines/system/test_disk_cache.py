"""The folder of compiled kernels. Whatever state it is in, the results are right."""

import contextlib
import itertools
import os
import shutil

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import Setup, assert_close, infer, primitive_desc
from helpers.problems import make
from helpers.processes import assert_passes_alone, assert_succeeds, started

import rnnl

BOTH = ("tanh", "logistic")  # kernels with the same arguments, so only the results tell them apart


def compute(isa, *variants):
    for problem in map(make, variants):
        assert_close(infer(problem, isa), oracle.forward(problem, problem.data()))


def drop():
    """It needs only a few small kernels."""
    ones = np.ones((1, 1, 999), np.float32)
    assert set(
        rnnl.dropout(ones, rnnl.Memory(rnnl.MemoryDesc(ones.shape, "f32", "tnc"), rnnl.Engine("cpu")), 0.5, seed=1)
        .numpy()
        .flat
    ) == {0, 2}


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def identities(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


@pytest.fixture(scope="module")
def filled(tmp_path_factory, best_isa):
    folder = tmp_path_factory.mktemp("cache") / "not" / "there" / "yet"
    assert_passes_alone(compute, best_isa, *BOTH, RNNL_CACHE_DIR=folder)
    assert len(contents(folder)) >= len(BOTH)
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_a_second_process_reuses_the_files(cache, best_isa):
    before = contents(cache), identities(cache)
    assert_passes_alone(compute, best_isa, *BOTH, RNNL_CACHE_DIR=cache)
    assert (contents(cache), identities(cache)) == before


def test_four_processes_fill_an_empty_cache(tmp_path):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(drop, RNNL_CACHE_DIR=tmp_path)) for _ in range(4)]
        for process in processes:
            assert_succeeds(process)
    before = identities(tmp_path)
    assert before
    assert all(name.startswith("rnnl_") for name in before)  # no draft is left
    assert_passes_alone(drop, RNNL_CACHE_DIR=tmp_path)
    assert identities(tmp_path) == before


def flip_the_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes(byte ^ 0xFF for byte in content[middle : middle + 8]) + content[middle + 8 :]


def spoil(files):
    """Each file in another way, as every run of this test has to compile everything."""
    ways = (flip_the_middle, lambda content: np.random.default_rng(0).bytes(len(content)), lambda _: b"")
    return [way(content) for way, content in zip(itertools.cycle(ways), files)]


DAMAGE = {
    "truncated": lambda files: [content[: len(content) // 2] for content in files],
    "garbage": spoil,
    "swapped": lambda files: files[1:] + files[:1],  # as good as files from another CPU or other sources
}


def test_damaged_files_are_compiled_again(cache, best_isa):
    sound = contents(cache)
    versions = [damage(list(sound.values())) for damage in DAMAGE.values()]
    damaged = {name: versions[n // 2 % len(versions)][n] for n, name in enumerate(sound)}
    for name, content in damaged.items():
        (cache / name).write_bytes(content)
    assert_passes_alone(compute, best_isa, *BOTH, RNNL_CACHE_DIR=cache)
    repaired = contents(cache)
    assert repaired.keys() == sound.keys()
    assert all(repaired[name] != damaged[name] for name in sound)


def test_a_cache_from_another_instruction_set_is_not_used(cache, best_isa):
    if best_isa == "generic":
        pytest.skip("the host has one instruction set")
    before = contents(cache)
    assert_passes_alone(compute, "generic", "tanh", RNNL_CACHE_DIR=cache)
    assert contents(cache).items() > before.items()


@pytest.mark.parametrize("variable", ["RNNL_CACHE_DIR", "LOCALAPPDATA" if os.name == "nt" else "HOME"])
def test_nowhere_to_write_works_uncached(tmp_path, variable):
    blocker = tmp_path / "a_file"  # not even root can make a folder under it
    blocker.write_text("")
    environment = {"RNNL_CACHE_DIR": None, "XDG_CACHE_HOME": None} | {variable: blocker / "folder"}
    assert_passes_alone(drop, **environment)
    assert contents(tmp_path) == {"a_file": b""}


def only_describe(isa):
    for prop in ("forward_inference", "forward_training", "backward"):
        assert primitive_desc(make("lstm"), prop, Setup(isa)).arg_desc("weights_iter").size


def test_a_primitive_descriptor_compiles_nothing(tmp_path, best_isa):
    assert_passes_alone(only_describe, best_isa, RNNL_CACHE_DIR=tmp_path)
    assert not contents(tmp_path)
