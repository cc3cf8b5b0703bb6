"""The rnnl command on whole ONNX models and on int8 files."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers.models.graphs import graph, recurrent, runtime
from helpers.models.stacks import assert_close, distance, noise
from helpers.processes import assert_passes_alone, needs_replaced_nodes
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

import rnnl
from rnnl.__main__ import main
from rnnl.frontends.onnx import InferenceSession

C, H = 12, 40
X = noise(130, 2, C)
BENCH = "bench model.onnx --input x=x.npy --threads 1 --seconds 0"


def layer(op="LSTM", name="", **options):
    node, weights = recurrent(op, name, channels=C, hidden=H, **options)
    return node, {key: array / 3 for key, array in weights.items() if key in node.input}


def save(nodes, weights, outputs=("y",), inputs=None, path="model.onnx"):
    onnx.save(graph(nodes, inputs or {"x": X}, outputs, weights), path)


def save_lstm(path="model.onnx"):
    node, weights = layer()
    save([node], weights, path=path)


def save_our_int8():
    save_lstm("float.onnx")
    InferenceSession("float.onnx").quantize([{"x": X}]).save("model.onnx")


def save_their_int8():
    save_lstm("float.onnx")
    quantize_dynamic("float.onnx", "model.onnx", reduce_range=True)


def save_two_branches():
    (first, weights), (second, more) = layer("GRU", "a"), layer("LSTM", "b", clip=2.0)
    save([first, second], weights | more, ("ay", "by"))


def save_what_only_a_session_takes():
    node, weights = layer("GRU", extra=["lengths"])
    save([node], weights | {"lengths": np.int32([3, 2])})


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs in a folder that holds an LSTM as model.onnx, and its input as x.npy and a.npz."""
    monkeypatch.chdir(tmp_path)
    save_lstm()
    np.save("x.npy", X)
    np.savez("a.npz", x=X)

    def run(line, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["rnnl", *line.split()])
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        out, err = capfd.readouterr()
        assert (code, len(err.splitlines())) == (status, bool(status)), err
        return err if status else out

    return run


@needs_replaced_nodes
def test_quantize_a_whole_model(command):
    other = noise(50, 3, C, seed=1)
    with open("B.NPZ", "wb") as file:
        np.savez_compressed(file, x=np.asfortranarray(other))
    said = command("quantize model.onnx OUT.ONNX --feeds a.npz B.NPZ --max-error 0.03")
    assert "(at most 3.00%), 100.0% of multiplications in int8" in said
    small = InferenceSession("OUT.ONNX")
    assert said == f"{small.report}\n"
    assert small.report == InferenceSession("model.onnx").quantize([{"x": X}, {"x": other}], max_error=0.03).report
    assert 1e-4 < distance(small.run(None, {"x": X}), runtime(onnx.load("model.onnx"), {"x": X})) < 0.03


@needs_replaced_nodes
def test_quantize_bounds_only_the_outputs_that_are_named(command):
    node, weights = layer()
    nodes = [node, helper.make_node("Mul", ["y", "rate"], ["phase"]), helper.make_node("Sin", ["phase"], ["wave"])]
    save(nodes, weights | {"rate": np.float32(1e4)}, ("y", "y_h", "wave"))
    assert "no product can be int8" in command("quantize model.onnx out.onnx --feeds a.npz", status=1)
    assert not os.path.exists("out.onnx")
    assert "100.0% of" in command("quantize model.onnx out.onnx --feeds a.npz --output y --output y_h")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "--samples --feeds is required"),
        ("--feeds a.npz --samples x.npy", 2, "not allowed with"),
        ("--samples x.npy --output y", 1, "--output is for a whole ONNX model"),
        ("--feeds a.npz --output z", 1, "'z'"),
        ("--feeds a.npz --time-major", 1, "--time-major is for recurrent layers alone"),
        ("--feeds a.npz --node y", 1, "--node is for recurrent layers alone"),
        ("--feeds a.npz absent.npz", 1, "absent.npz: No such file"),
        ("--feeds .", 1, "a regular file"),
        ("--feeds x.npy", 1, "x.npy is not a .npz archive of arrays, but a NumPy .npy array"),
        ("--feeds cut.npz", 1, "cut.npz is not a .npz archive of arrays, but a truncated"),
        ("--feeds unnamed.npz", 1, "unnamed.npz has 'arr_0', but the model's inputs are ['x']"),
        ("--feeds double.npz", 1, "'x' in double.npz: expected float32, as the model takes, got float64"),
        ("--feeds swapped.npz", 1, "got >f4"),
        ("--feeds pickled.npz", 1, "pickled objects"),
        ("--feeds text.npz", 1, "'x' in text.npz is not an array"),
        ("--feeds a.npz narrow.npz", 1, "does not run on narrow.npz"),
        ("--feeds nan.npz", 1, "NaN"),
    ],
)
@needs_replaced_nodes
def test_bad_feeds_are_named_and_nothing_is_written(command, arguments, status, message):
    arrays = {"double": np.float64(X), "swapped": X.astype(">f4"), "pickled": X.astype(object)}
    for name, array in (arrays | {"narrow": X[..., 1:], "nan": X * np.nan}).items():
        np.savez(name, x=array)
    np.savez("unnamed", X)
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:500])
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("x.npy", "1 2 3")
    before = sorted(os.listdir())
    assert message in command(f"quantize model.onnx out.onnx {arguments}", status=status)
    assert sorted(os.listdir()) == before


def test_quantize_refuses_other_models_and_its_inputs_as_the_output(command):
    assert "would replace the input a.npz" in command("quantize model.onnx a.npz --feeds a.npz", status=1)
    assert "would replace" in command("quantize model.onnx model.onnx --feeds a.npz", status=1)
    command("convert model.onnx layers")
    assert "--feeds is for ONNX files" in command("quantize layers out.onnx --feeds a.npz", status=1)
    node, weights = layer("GRU", extra=["", "h"])
    save([node], weights, inputs={"x": X, "h": X})
    assert "a.npz lacks the input 'h'" in command("quantize model.onnx out.onnx --feeds a.npz", status=1)
    save([node, helper.make_node("Nonsense", ["y"], ["z"])], weights, inputs={"x": X, "h": X})
    assert "ONNX Runtime cannot open" in command("quantize model.onnx out.onnx --feeds a.npz", status=1)


@pytest.mark.parametrize("write", [save_our_int8, save_their_int8])
@needs_replaced_nodes
def test_every_command_reads_an_int8_file_as_int8(command, write):
    write()
    wanted = InferenceSession("model.onnx").run(None, {"x": X})[0][:, 0]
    for line in ("inspect model.onnx", "convert model.onnx small", "bench model.onnx --steps 2 --seconds 0"):
        assert "lstm 12 -> 40, left2right, peepholes, int8" in command(line)
    for name in ("model.onnx", "small"):
        command(f"run {name} x.npy y.npy")
        assert_close(np.load("y.npy"), wanted)
    for data in ("--samples x.npy", "--feeds a.npz"):
        assert "int8 already" in command(f"quantize model.onnx out {data}", status=1)
    assert re.search("on rnnl: y\n.*outputs: agree", command(BENCH), re.DOTALL)


def serve():
    """Every way to run model.onnx that needs no other file."""
    for threads in (1, 2):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = InferenceSession("model.onnx", options)
        assert session.replaced
        session.run(None, {"x": X})
    for node in session.replaced:
        try:
            model = rnnl.from_onnx("model.onnx", node=node)
        except rnnl.Unimplemented:
            continue
        for steps, batch in ((1, 1), (200, 1), (200, 64)):
            x, flags = noise(steps, batch, C), np.ones((steps, batch))
            for options in ({}, {"lengths": [steps] * batch}, {"mask": flags, "resets": flags}):
                model(x, model(x, **options)[1], batch_first=False)
            model(x, batch_first=True)


@pytest.mark.parametrize("write", [save_our_int8, save_their_int8, save_two_branches, save_what_only_a_session_takes])
@needs_replaced_nodes
def test_warm_leaves_a_session_and_a_model_nothing_to_compile(command, write):
    write()
    cache = Path("cache").resolve()
    variables = os.environ | {"RNNL_CACHE_DIR": str(cache)}
    subprocess.run([sys.executable, "-m", "rnnl", "warm", "model.onnx", "--threads", "1"], env=variables, check=True)
    before = set(cache.iterdir())
    assert_passes_alone(serve, RNNL_CACHE_DIR=cache, RNNL_NUM_THREADS=2)
    assert set(cache.iterdir()) == before


@needs_replaced_nodes
def test_warm_fails_if_nothing_in_the_file_runs_on_rnnl(command):
    node, weights = layer("GRU", activations=["Sigmoid", "Softsign"])
    save([node], weights)
    assert "Softsign" in command("warm model.onnx", status=1)


@pytest.mark.parametrize("form", ["floats", "tokens", "external data", "our int8", "their int8"])
@needs_replaced_nodes
def test_bench_does_not_blame_rnnl_for_a_model_that_magnifies_rounding(command, form):
    """As the phase of a vocoder does."""
    node, weights = layer(x="embedded" if form == "tokens" else "x")
    nodes = [node, helper.make_node("Mul", ["y", "rate"], ["phase"]), helper.make_node("Sin", ["phase"], ["wave"])]
    weights["rate"] = np.float32(3e6)
    if form == "tokens":
        np.save("x.npy", tokens := np.arange(60).reshape(30, 2))
        lookup = helper.make_node("Gather", ["table", "x"], ["embedded"])
        save([lookup, *nodes], weights | {"table": noise(60, C)}, ("y", "wave"), {"x": tokens})
    else:
        save(nodes, weights, ("y", "wave"))
    if form == "external data":
        onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True)
    if form == "our int8":
        InferenceSession("model.onnx").quantize([{"x": X}], outputs=["y"]).save("model.onnx")
    if form == "their int8":
        quantize_dynamic("model.onnx", "model.onnx", reduce_range=True)
    assert re.search("outputs: cannot be compared.*rounding: .*speed: ", command(BENCH), re.DOTALL)


@needs_replaced_nodes
def test_bench_allows_as_much_as_rounding_explains(command):
    node, weights = layer()
    nodes = [node, helper.make_node("Mul", ["y", "rate"], ["phase"]), helper.make_node("Sin", ["phase"], ["wave"])]
    save(nodes, weights | {"rate": np.float32(1e5)}, ["wave"])
    assert re.search("outputs: agree.*rounding: ", command(BENCH), re.DOTALL)


@pytest.mark.parametrize("write", [save_lstm, save_their_int8])
@needs_replaced_nodes
def test_bench_still_fails_on_wrong_outputs(command, monkeypatch, write):
    write()
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *arguments: [y * 1.1 for y in run(*arguments)])
    assert "the outputs differ by 0.1" in command(BENCH, status=1)


def test_bench_gives_no_speed_up_if_no_node_is_on_rnnl(command):
    node, weights = layer("GRU", activations=["Sigmoid", "Softsign"])
    for nodes in ([node], [helper.make_node("Relu", ["x"], ["y"])]):
        save(nodes, weights)
        said = command(BENCH)
        assert "on rnnl: no node" in said
        assert re.search(r"\nonnxruntime: \S+ ms\n\Z", said)
