"""Model.export, called as C calls it, against the model in Python."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.exports import IS_X86, Exported, heard, listener, needs_a_linker, speaker
from helpers.models.stacks import leaves, like, module, noise

import rnnl
from rnnl.engines.cpu.target.isa import on_host

pytestmark = needs_a_linker
ONE = rnnl.Engine("cpu", threads=1)


def lstm(**options):
    return rnnl.from_torch(module("LSTM", 5, 20, **options), engine=ONE)


def remade(model, finish=None, required=(), **changes):
    return rnnl.Model([dataclasses.replace(it, **changes) for it in model.layers], ONE, finish, required=required)


def of_unlike_widths():
    layers = [*lstm().layers, *rnnl.from_torch(module("GRU", 20, 7)).layers]
    return rnnl.Model(layers, ONE)


MODELS = {
    "lstm": lambda: lstm(num_layers=3),
    "both ways, projected": lambda: lstm(num_layers=3, bidirectional=True, proj_size=9),
    "gru in int8": lambda: rnnl.quantize(rnnl.from_torch(module("GRU", 5, 40, 2), engine=ONE), [noise(9, 3, 5)]),
    "bf16": lambda: lstm(num_layers=2).astype("bf16"),
    "f16, reversed": lambda: remade(lstm(), "reverse", direction="right2left").astype("f16"),
    "summed": lambda: remade(lstm(bidirectional=True), direction="bidirectional_sum"),
    "multiplied": lambda: remade(lstm(bidirectional=True), "mul"),
    "averaged in bf16": lambda: remade(lstm(bidirectional=True), "ave").astype("bf16"),
    "unlike widths": of_unlike_widths,
}


def exported(model, folder, **options):
    model.export(folder / "voice", **{"targets": [on_host()[0].name]} | options)
    return Exported(folder / "voice")


def assert_agrees(model, library, steps, batch, lengths=None, context=None, batch_first=False):
    x = noise(*(batch, steps) if batch_first else (steps, batch), model.input_size)
    state = like(model(x, batch_first=batch_first)[1])
    y, final = model(x, state, lengths=lengths, batch_first=batch_first)
    names = library.fields[2:-1]
    given = dict(zip(names, leaves(state), strict=True))
    got = library(steps, batch, context, x=x, y=np.full(y.shape, np.nan), lengths=lengths, **given)
    for name, wanted in zip(["y", *names], [y, *leaves(final)]):
        np.testing.assert_array_equal(got[name], wanted.astype("f4"), name)


@pytest.mark.parametrize("name", MODELS)
def test_an_export_gives_the_same_bits(name, tmp_path):
    model = MODELS[name]()
    batch_first = "reversed" in name or "multiplied" in name
    library = exported(model, tmp_path, batch_first=batch_first)
    context = library.context(300, 5)
    for steps, batch, lengths in [(300, 5, None), (1, 1, None), (7, 4, [7, 0, 3, 1]), (0, 2, None), (3, 0, None)]:
        assert_agrees(model, library, steps, batch, lengths, context, batch_first)


def test_directions_that_differ_are_not_summed():
    with pytest.raises(rnnl.InvalidArguments, match="same options"):  # their two outputs would run past the end of y
        remade(lstm(bidirectional=True), direction="bidirectional_sum", options=({"clip": 1.0}, {}))


def test_the_fields_are_those_of_the_state(tmp_path):
    assert exported(of_unlike_widths(), tmp_path).fields == ["x", "y", "h_0", "c_0", "h_1", "lengths"]
    (tmp_path / "gru").mkdir()
    gru = rnnl.from_torch(module("GRU", 5, 7))
    assert exported(gru, tmp_path / "gru").fields == ["x", "y", "h", "lengths"]


def test_a_context_serves_every_smaller_call(tmp_path):
    model, random = MODELS["summed"](), np.random.default_rng(0)
    library = exported(remade(lstm(num_layers=2, bidirectional=True)), tmp_path)
    (tmp_path / "sum").mkdir()
    for library in (library, exported(model, tmp_path / "sum")):  # noqa: B020
        x, y, h, c = (np.zeros(60_000 * 40, "f4") for _ in range(4))
        for _ in range(60):
            steps = int(np.exp(random.uniform(0, np.log(3000))))
            batch = int(np.exp(random.uniform(0, np.log(min(1500, 20_000 / steps)))))
            context = library.context(steps, batch)
            for extent in ((steps, batch), random.integers((steps, batch), endpoint=True).tolist()):
                lengths = np.full(batch, extent[0], "i4")
                assert library.status(context, *extent, x=x, y=y, h=h, c=c, lengths=lengths) == "OK"
    assert library.context_size(1, 1) < 100_000


def test_bad_arguments_give_a_status_and_write_nothing(tmp_path):
    library = exported(MODELS["bf16"](), tmp_path)
    context = library.context(4, 2)
    good = {name: np.full(400, 7, "f4") for name in "xyhc"}
    odd = np.zeros(2000, np.uint8)[1:]
    cases = [
        ("BAD_SIZE", (5, 2), {}),
        ("BAD_SIZE", (4, 3), {}),
        ("BAD_SIZE", (-1, 2), {}),
        ("BAD_LENGTH", (3, 2), {"lengths": np.array([1, 4], "i4")}),
        ("BAD_LENGTH", (3, 2), {"lengths": np.array([-1, 0], "i4")}),
        ("BAD_POINTER", (3, 2), {"c": None}),
        ("BAD_POINTER", (3, 2), {"x": odd}),
        ("OVERLAP", (3, 2), {"x": good["y"][8:]}),
        ("OVERLAP", (3, 2), {"c": good["h"]}),
        ("OVERLAP", (3, 2), {"y": context[1:]}),
    ]
    for status, extent, changes in cases:
        arrays = {name: array for name, array in (good | changes).items() if array is not None}
        assert library.status(context, *extent, **arrays) == status, changes
    moved = context.base.copy()[3:-3]
    assert library.status(moved, 3, 2, **good) == "NO_CONTEXT" and library.isa(moved.ctypes.data) is None
    assert all((array == 7).all() for array in good.values())

    blank, size = np.zeros(context.size, np.uint8), context.size
    statuses = [
        library.init(blank.ctypes.data, *given) for given in ((size - 1, 4, 2), (size, -1, 2), (size, 2**62, 8))
    ]
    statuses += [library.init(0, size, 4, 2), library.run(context.ctypes.data, 1, 1, 0)]
    names = [library.statuses[status] for status in statuses]
    assert names == ["SMALL_CONTEXT", "BAD_SIZE", "BAD_SIZE", "BAD_POINTER", "BAD_POINTER"] and not blank.any()
    assert library.context_size(2**31 - 1, 2**31 - 1) == library.context_size(1, -1) == 0
    messages = [library.error(status) for status in (*range(len(library.statuses)), -1)]
    assert messages[0] == b"success" and len({*messages}) == len(messages) and library.error(99) == messages[-1]


def test_what_a_source_leaves_no_default_for_is_not_guessed(tmp_path):
    stored = noise(1, 1, 20)
    model = remade(lstm(), required=["lengths"], initial={"src_iter_c": stored})
    library = exported(model, tmp_path)
    assert library.status(library.context(1, 1), 1, 1, **{name: np.zeros(20, "f4") for name in "xyhc"}) == "NO_LENGTHS"
    assert "extern const float voice_initial_c[20];" in library.header
    start = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 20).in_dll(library.library, "voice_initial_c"))
    np.testing.assert_array_equal(start, stored.ravel())


def test_contexts_run_at_once(tmp_path):
    model = MODELS["lstm"]()
    library = exported(model, tmp_path)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: assert_agrees(model, library, 50 + number, 3), range(40)))


@pytest.mark.parametrize("is_int8", [False, True])
def test_the_example_hears_what_python_does(is_int8, tmp_path):
    model, x = speaker(is_int8)
    model.save(tmp_path / "model.safetensors")
    subprocess.run([sys.executable, "-m", "rnnl", "export", "model.safetensors", "speaker"], cwd=tmp_path, check=True)
    for compiler, *flags in (("cc", "-std=c99"), ("cc", "-static"), ("c++", "-std=c++11")):
        state, said = heard([listener(tmp_path, compiler, *flags)], x)
        np.testing.assert_allclose(state, model(x)[1][0][-1, 0], atol=1e-5)
        assert said.removeprefix("ran on ") in [name.removeprefix("cpu:") for name in model.impl_info]

    symbols = subprocess.check_output(["nm", "-g", tmp_path / "speaker.o"], text=True)
    kinds = dict(reversed(line.split()[-2:]) for line in symbols.splitlines())
    assert {name for name in kinds if kinds[name] == "U"} <= {"clock_gettime", "sched_yield", "syscall", "getauxval"}
    assert all(name.startswith("speaker_") for name in kinds if kinds[name] != "U")


def test_bad_requests_are_refused_and_write_nothing(tmp_path):
    model = lstm()
    for targets in (["avx2", "neon"], ["avx1024"], [], [3], 3):
        with pytest.raises(rnnl.InvalidArguments, match="targets"):
            model.export(tmp_path / "voice", targets=targets)
    for stem in ("my-model", "3d", "voice.o", "a*/b\n", "é"):
        with pytest.raises(rnnl.InvalidArguments, match="stem"):
            model.export(tmp_path / stem)
    for stem in (f"{tmp_path}/", None, b"voice"):
        with pytest.raises(rnnl.InvalidArguments, match="stem"):
            model.export(stem)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not IS_X86, reason="needs x86-64")
def test_each_set_of_the_host_can_be_asked_for(isa, tmp_path):
    model = rnnl.quantize(lstm(), [noise(9, 3, 5)])
    library = exported(model, tmp_path, targets=[isa])
    context = library.context(9, 3)
    assert library.isa(context.ctypes.data).decode() == isa
    assert_agrees(model, library, 9, 3, context=context)
