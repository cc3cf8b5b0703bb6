"""Calling a Model: shapes, states, lengths, masks, types, threads and bad input."""

import copy
import gc
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import processes
from helpers.models.stacks import assert_close, assert_same_bits, distance, leaves, like, module, noise, torch_results

import rnnl
from rnnl.frontends.model import model as model_module
from rnnl.frontends.shared import staging


@pytest.fixture(params=[False, True], ids=["one way", "two ways"])
def rnn(request):
    return module("LSTM", 5, 7, 3, bidirectional=request.param)


@pytest.fixture(params=["in place", "staged"])
def memory(request, monkeypatch):
    """The second goes through Memory, reorder and numpy(), as a GPU engine does."""
    if request.param == "staged":
        for user in (model_module, staging):
            monkeypatch.setattr(user, "device_of", lambda engine: SimpleNamespace(is_host=False))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (6, 3), (3, 3), (12, 500)])
def test_every_call_of_a_shape_is_right_and_keeps_its_results(rnn, memory, steps, batch, batch_first):
    model, kept = rnnl.from_torch(rnn), []
    for seed in range(4):
        x = noise(steps, batch, 5, seed=seed)
        state = like(kept[0][0][1], seed) if seed % 2 else None
        given = copy.deepcopy((x, state or ()))
        y, last = model(x.swapaxes(0, 1) if batch_first else x, state, batch_first=batch_first)
        assert y.flags.c_contiguous
        assert_same_bits((x, state or ()), given)
        kept.append(((y.swapaxes(0, 1) if batch_first else y, last), torch_results(rnn, x, state)))
    for got, want in kept:
        assert_close(got, want)


@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_and_masks_change_from_call_to_call(rnn, memory, batch_first):
    model, x = rnnl.from_torch(rnn), noise(5, 3, 5)
    turn = (lambda array: array.swapaxes(0, 1)) if batch_first else (lambda array: array)
    for lengths in ([2, 5, 3], [5, 1, 1], [4, 4, 2]):
        mask = np.arange(5)[:, None] < lengths
        padded = turn(np.where(mask[..., None], x, np.nan))
        for validity in ({"lengths": lengths}, {"mask": turn(mask)}, {"mask": turn(mask * 256.0)}):
            y, last = model(padded, batch_first=batch_first, **validity)
            assert_close((turn(y), last), torch_results(rnn, x, lengths=lengths))


def test_a_mask_with_holes_skips_steps(rnn):
    x, mask = noise(5, 1, 5), np.array([1, 0, 1, 0, 1], bool)
    y, last = rnnl.from_torch(rnn)(x, mask=mask[:, None])
    assert_close((y[mask], last), torch_results(rnn, x[mask]))
    assert not y[~mask].any()


@pytest.mark.parametrize(("steps", "batch", "lengths"), [(0, 2, None), (3, 0, None), (3, 0, []), (3, 2, [0, 0])])
def test_no_steps_hand_the_state_on(rnn, steps, batch, lengths):
    model, x = rnnl.from_torch(rnn), noise(steps, batch, 5)
    state = like(model(x)[1])
    for _ in range(3):
        y, last = model(x, state, lengths=lengths)
        assert y.shape == (steps, batch, model.output_size)
        assert not y.any()
        assert_same_bits(last, state)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_single_steps_equal_one_long_call(kind):
    model, x = rnnl.from_torch(module(kind, 5, 20, 2)), noise(50, 2, 5)
    state, outputs = None, []
    for step in x:
        y, state = model(step[None], state)
        outputs.append(y)
    assert_close((np.concatenate(outputs), state), model(x), 1e-6)


def test_float64_strided_and_read_only_input(rnn):
    model, x = rnnl.from_torch(rnn), noise(4, 3, 5)
    state = like(model(x)[1])
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (np.float64(x), np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), unaligned, x.tolist()):
        odd_state = [np.asfortranarray(part, np.float64) for part in state]
        assert_same_bits(rnnl.from_torch(rnn)(given, odd_state), model(x, state))
        assert_same_bits(model(given, odd_state), model(x, state))


def test_equal_layers_share_a_primitive_and_nothing_is_packed_twice(monkeypatch, capsys):
    model = rnnl.from_torch(module("LSTM", 5, 7, 4))
    assert len(model.impl_info) == 2
    assert not any("ref" in name for name in model.impl_info)
    model(noise(2, 2, 5))
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    model(noise(3, 4, 5))
    model(noise(4, 3, 5), lengths=[1, 2, 3, 3], batch_first=True)
    lines = capsys.readouterr().err
    assert lines.count(",exec,") == 4
    assert "reorder" not in lines


def test_a_large_input_is_not_copied():
    model, x = rnnl.from_torch(module("GRU", 256, 4)), noise(500, 16, 256)
    for batch_first in (False, True):
        model(x, batch_first=batch_first)
        tracemalloc.start()
        model(x, batch_first=batch_first)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < x.nbytes / 4


def test_a_new_shape_leaves_nothing_behind():
    model = rnnl.from_torch(module("GRU"))

    def objects_after(lengths):
        for steps in lengths:
            model(noise(steps, 1 + steps % 7, 5))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(1, 40))
    assert objects_after(range(40, 240)) < before + 100


@pytest.mark.parametrize(("data_type", "name", "tolerance"), [("bf16", "bfloat16", 2e-2), ("f16", "float16", 3e-3)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_cast_model(kind, memory, data_type, name, tolerance):
    rnn, x = module(kind, 5, 7, 2), noise(6, 3, 5)
    model = rnnl.from_torch(rnn).astype(data_type)
    y, state = model(x)
    assert [leaf.dtype.name for leaf in leaves((y, state))] == [name, name, "float32"][: 2 + (kind == "LSTM")]
    assert 1e-5 < distance((y, state), torch_results(rnn, x)) < tolerance
    first, middle = model(x[:3])
    assert_same_bits(np.concatenate([first, model(x[3:], middle)[0]]), y)
    assert model.astype("f32").data_type == "f32"


def test_a_cast_that_would_lose_the_weights_is_refused():
    rnn = module()
    rnn.weight_ih_l0.data[0, 0] = 1e6
    with pytest.raises(rnnl.InvalidArguments, match="too large for f16"):
        rnnl.from_torch(rnn).astype("f16")
    with pytest.raises(rnnl.InvalidArguments, match="quantize"):
        rnnl.from_torch(rnn).astype("s8")


def test_pickling_and_moving_keep_the_bits(rnn):
    model, x = rnnl.from_torch(rnn, engine=rnnl.Engine("cpu", threads=1)), noise(4, 3, 5)
    for each in (model, model.astype("bf16"), rnnl.quantize(model, [x])):
        want = [each(x) for _ in range(2)][1]
        for other in (pickle.loads(pickle.dumps(each)), copy.deepcopy(each), each.to("cpu")):
            assert_same_bits(other(x), want)
            assert other.report == each.report
    assert pickle.loads(pickle.dumps(model)).engine.threads == 1


def test_threads_share_a_new_model(rnn):
    model = rnnl.from_torch(rnn)
    inputs = [noise(1 + seed % 20 * (seed % 3 == 0), 2, 5, seed=seed) for seed in range(600)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(model, inputs))
    finally:
        sys.setswitchinterval(interval)
    assert_same_bits(results, list(map(rnnl.from_torch(rnn), inputs)))


def use_and_drop_models():
    weights = {"weight_ih": noise(256, 64), "weight_hh": noise(256, 64)}
    model, x = rnnl.from_torch(weights), noise(2, 2, 64)
    want = [model(x) for _ in range(2)][1]
    processes.assert_children_succeed([processes.fork(lambda: assert_same_bits(model(x), want)) for _ in range(2)])
    levels = []
    for count in range(1000):
        model = rnnl.from_torch(weights, engine=rnnl.Engine("cpu"))
        model(x), model(x)
        if count in (200, 999):
            levels.append((processes.resident_bytes(), processes.thread_count()))
    assert levels[1][0] - levels[0][0] < 20 << 20
    assert levels[1][1] == levels[0][1]


@processes.needs_proc
def test_forked_children_agree_and_a_thousand_models_level_off():
    processes.assert_passes_alone(use_and_drop_models)


H = np.zeros((1, 3, 7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": noise(4, 5)}, r"x: expected shape \(T, N, 5\), got \(4, 5\)"),
        ({"x": noise(4, 3, 6)}, r"x: expected shape \(T, N, 5\)"),
        ({"x": noise(4, 3, 5) * 1j}, "x: expected an array of real numbers, got complex"),
        ({"x": None}, "x: .* got NoneType"),
        ({"x": [[1], [1, 2]]}, "x: expected an array"),
        ({"x": np.ma.zeros((4, 3, 5))}, "masked array"),
        ({"state": H}, r"state: expected the pair \(h, c\), got ndarray"),
        ({"state": (H, H, H)}, "got 3 entries"),
        ({"state": (H, H[:, :1])}, r"state's c: expected shape .* \(1, 3, 7\), got \(1, 1, 7\)"),
        ({"state": (H, None)}, "state's c"),
        ({"lengths": [1, 2]}, r"lengths: expected integers of shape \(N,\) = \(3,\)"),
        ({"lengths": [1.0, 2.5, 3.0]}, "lengths: expected integers"),
        ({"lengths": [1, 5, 2]}, "from 0 to T = 4, got 5 in row 1"),
        ({"lengths": [1, 1, -1]}, "got -1 in row 2"),
        ({"lengths": [2**32 + 1, 1, 1]}, "got 4294967297 in row 0"),
        ({"mask": np.ones((3, 4))}, r"mask: expected shape \(T, N\) = \(4, 3\)"),
        ({"mask": np.ones((4, 3)), "lengths": [1, 1, 1]}, "at most one"),
    ],
)
def test_bad_input_is_named_and_the_next_call_is_right(arguments, message):
    model, x = rnnl.from_torch(module()), noise(4, 3, 5)
    for _ in range(3):
        with pytest.raises(rnnl.InvalidArguments, match=message):
            model(**{"x": x} | arguments)
        assert_close(model(x), torch_results(module(), x))


def test_importing_rnnl_loads_no_framework():
    heavy = {"torch", "onnx", "keras", "tensorflow", "safetensors", "tqdm", "numba"}
    subprocess.run([sys.executable, "-c", f"import rnnl, sys; assert not {heavy} & sys.modules.keys()"], check=True)


def test_a_missing_package_is_named_with_its_install_command(monkeypatch, tmp_path):
    (tmp_path / "model").write_bytes(b"PK" + bytes(range(40)))
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(rnnl.Error, match="not installed: pip install onnx"):
        rnnl.from_onnx(tmp_path / "model")
