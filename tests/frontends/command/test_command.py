"""The rnnl command."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import optional
from helpers.models.graphs import graph, recurrent
from helpers.models.stacks import assert_close, distance, module, noise, torch_results
from helpers.processes import needs_posix

import rnnl
from rnnl.__main__ import main

X = noise(6, 3, 5)
COMMANDS = ["info", "inspect", "convert", "quantize", "run", "bench", "warm"]
SIZES = "l1t3mb2_slc5_sic4_dhc4_dic4"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds net.pt, with a GRU and an LSTM, and x.npy."""
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.ModuleDict({"a": module("GRU", 5, 7, 2), "b": module("LSTM")}).state_dict(), "net.pt")
    np.save("x.npy", X)

    def run(line, *more, status=0, warns=False):
        monkeypatch.setattr(sys, "argv", ["rnnl", *line.split(), *map(str, more)])
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        assert len(err.splitlines()) == bool(status or warns)
        return err if status or warns else out

    return run


def test_the_installed_script_and_the_module(tmp_path):
    for start in ([Path(sysconfig.get_path("scripts"), "rnnl")], [sys.executable, "-m", "rnnl"]):
        result = subprocess.run([*start, "inspect", "absent"], cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (1, "rnnl inspect: absent: No such file or directory\n")


def test_help_and_version(command):
    assert command("--version") == f"rnnl {rnnl.__version__}\n"
    for name in COMMANDS:
        assert name in command("--help")
        assert command(f"{name} --help").startswith(f"usage: rnnl {name}")


def test_info(command, monkeypatch):
    monkeypatch.setenv("RNNL_NUM_THREADS", "3")
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", "generic")
    rows = dict(line.split(": ", 1) for line in command("info").splitlines())
    assert (rows["threads"], rows["cpu f32"]) == ("3", "cpu:generic, cpu:ref")
    assert rows["engines"].startswith("1 cpu")
    assert rows["cache"].startswith(os.environ["RNNL_CACHE_DIR"])


def test_inspect_convert_quantize_and_run(command):
    assert command("inspect net.pt").splitlines() == [
        "--prefix 'a'",
        "  0: lbr_gru 5 -> 7, left2right",
        "  1: lbr_gru 7 -> 7, left2right",
        "--prefix 'b'",
        "  0: lstm 5 -> 7, left2right",
    ]
    want, _ = torch_results(module("GRU", 5, 7, 2), X, lengths=[6, 2, 3])
    np.save("lengths.npy", [6, 2, 3])
    np.save("mask.npy", np.arange(6) < np.array([[6], [2], [3]]))
    np.save("turned.npy", X.swapaxes(0, 1))
    command("convert net.pt f32.safetensors --prefix a")
    command("run f32.safetensors turned.npy y --mask mask.npy --batch-first")
    assert_close(np.load("y").swapaxes(0, 1), want)
    np.save("twice.npy", np.concatenate([X, X]))
    np.save("resets.npy", np.tile(np.arange(12)[:, None] == 6, 3))
    command("run f32.safetensors twice.npy y --resets resets.npy")
    assert_close(np.load("y")[6:, 0], want[:, 0])
    command("convert f32.safetensors bf16.safetensors --dtype bf16")
    report = command("quantize net.pt int8.safetensors --prefix a --samples x.npy x.npy --max-error 0.03")
    assert "(at most 3.00%), 100.0% of multiplications in int8" in report
    assert report in command("inspect int8.safetensors")
    assert report == command("quantize net.pt int8 --prefix a --samples turned.npy --max-error 0.03 --batch-first")
    for precision in ("bf16", "int8"):
        command(f"run {precision}.safetensors x.npy y.npy --lengths lengths.npy --threads 1")
        assert 1e-4 < distance(np.load("y.npy"), want) < 0.03
    assert "input: (4, 2, 5)" in command("bench int8.safetensors --steps 4 --batch 2 --seconds 0")


def test_the_options_that_inspect_lists_pick_onnx_nodes(command):
    path = optional.package_file("silero-vad", "silero_vad/data/silero_vad.onnx")
    nodes = re.findall(r"--node '(.*)'\n  0: lstm 128 -> 128", command("inspect", path))
    assert len(nodes) == 4
    assert "lstm 128 -> 128" in command("convert", path, "vad.safetensors", "--node", nodes[2])


@pytest.mark.parametrize(
    "problem",
    [
        f"lstm:backward:bidirectional_sum:f32:{SIZES}:weights_peephole:weights_projection:mask:diff_weights_overwrite",
        f"vanilla_rnn:forward_inference:right2left:f32:{SIZES}:seq_lengths:activation=relu:alpha=0.5",
        f"gru:backward:right2left:f32:{SIZES}:seq_lengths:resets",
        f"lbr_augru:forward_training:left2right:bf16:{SIZES}",
        f"lstm:forward_inference:left2right:u8:{SIZES}:weights_projection",
        f"augru:forward_inference:left2right:s8:{SIZES}",
        f"gru:forward_inference:left2right:f32:{SIZES}:s8_weights_iter",
    ],
)
def test_bench_runs_the_very_problem(command, problem):
    out = command("bench --seconds 0", problem)
    assert out.startswith(f"problem: {problem}\n")
    assert float(re.search(r"time: (\S+) ms", out)[1]) > 0


def test_bench_takes_the_verbose_lines_of_a_model(command, monkeypatch, capsys):
    model = rnnl.quantize(rnnl.from_torch(module()), [X])
    with monkeypatch.context() as patch:
        patch.setenv("RNNL_VERBOSE", "1")
        model(X, lengths=[1, 2, 3])
    lines = [line for line in capsys.readouterr().err.splitlines() if "lstm:" in line]
    assert "t*mb*" in lines[0]
    for line in lines:
        assert lines[-1].split(",")[3] in command("bench --seconds 0 --steps 6 --batch 3", line)


def test_after_warm_nothing_is_compiled(command, tmp_path):
    def run(*arguments):
        variables = os.environ | {"RNNL_CACHE_DIR": str(tmp_path / "cache")}
        subprocess.run([sys.executable, "-m", "rnnl", *arguments], env=variables, check=True, capture_output=True)
        return sorted(os.listdir(tmp_path / "cache"))

    command("quantize net.pt int8 --prefix b --samples x.npy")
    warmed = run("warm", "--cells", "lstm", "--dtypes", "f32", "int8")
    assert warmed
    assert run("run", "int8", "x.npy", "y.npy") == warmed
    assert run("bench", f"lstm:forward_inference:bidirectional_sum:f32:{SIZES}:mask", "--seconds", "0") == warmed
    assert "files" in command(f"warm int8 gru:forward_inference:left2right:f32:{SIZES}")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("dance", 2, "invalid choice"),
        ("bench net.pt --steps 0", 2, "a positive integer"),
        ("quantize net.pt out --samples x.npy --max-error nan", 2, "a number from 0 on"),
        ("inspect x.npy", 1, "not an ONNX model"),
        ("inspect .", 1, "a regular file"),
        ("convert net.pt out", 1, "prefix: expected one of 'a', 'b'"),
        ("convert net.pt out --node a", 1, "--node is for ONNX files"),
        ("convert net.pt net.pt --prefix a", 1, "would replace the input"),
        ("convert net.pt absent/../net.pt --prefix a", 1, "would replace the input"),
        ("run net.pt x.npy x.npy/ --prefix a", 1, "would replace the input"),
        ("convert net.pt absent/out --prefix a", 1, "absent/out: No such file"),
        ("run net.pt net.pt out --prefix a", 1, "not a whole .npy file"),
        ("run net.pt x.npy out --prefix a --lengths x.npy", 1, "lengths: expected"),
        ("quantize net.pt out --prefix a --samples x.npy --max-error 0", 1, "no product can be int8"),
        ("bench lstm:forward_inference:left2right", 1, "problem: expected one such as"),
        (f"bench elman:forward_inference:left2right:f32:{SIZES}", 1, "cell_kind"),
        (f"bench gru:forward_inference:left2right:f32:{SIZES}:fast", 1, "got 'fast'"),
        (f"bench gru:forward_inference:left2right:f32:{SIZES}:weights_peephole", 1, "weights_peephole"),
        (f"bench gru:backward:left2right:u8:{SIZES}", 1, "inference only"),
        (f"bench gru:forward_inference:left2right:f32:{SIZES} --steps 2000000000 --batch 2000", 1, "cannot allocate"),
        ("warm --dtypes int8 --passes backward", 1, "inference only"),
    ],
)
def test_errors_take_one_line_and_write_nothing(command, line, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command(line, status=status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("line", ["convert {} {}", "quantize {} {} --samples x.npy", "run {} x.npy {}"])
@needs_posix
def test_no_command_replaces_external_data(command, line):
    """Each tensor has a file: the weights, and two that the import never reads, in a subgraph."""
    node, weights = recurrent("GRU", channels=5)
    constant = onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(X, "attribute"))
    branches = {"then_branch": graph([constant], {}, ["c"], {}), "else_branch": graph([], {}, ["deep"], {"deep": X})}
    choice = onnx.helper.make_node("If", ["flag"], ["z"], **{name: it.graph for name, it in branches.items()})
    source = graph([node, choice], {"x": X, "flag": np.array(True)}, ["y", "z"], weights)
    os.mkdir("folder")
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(source, "folder/m.onnx", save_as_external_data=True, **options)
    command(line.format("folder/m.onnx", "x.npy.old"))
    command(line.format("folder/m.onnx", "x.npy.old"))  # an earlier output may be replaced
    for target, name in (("folder/r", "soft"), ("folder", "door"), ("folder/m.onnx", "alias")):
        os.symlink(target, name)
    os.link("folder/b", "hard")
    before = {path: path.read_bytes() for path in Path("folder").iterdir()}
    for output in (
        "folder/w",
        "folder/deep",
        "folder/attribute",
        "soft",
        "hard",
        "door/w",
        os.path.abspath("folder/w"),
    ):
        for model in ("folder/m.onnx", "alias"):
            assert f"the external data of {model}" in command(line.format(model, output), status=1)
    assert {path: path.read_bytes() for path in Path("folder").iterdir()} == before


@pytest.mark.parametrize("name", ["out.onnx", "out.ONNX", "out.pt", "out.H5", "out.npz"])
def test_a_name_that_promises_another_format_gets_a_warning(command, name):
    assert f"warning: {name} is a .safetensors file" in command(f"convert net.pt {name} --prefix a", warns=True)
    assert "lbr_gru 5 -> 7" in command(f"inspect {name}")
    assert f"warning: {name} is a .npy file" in command(f"run net.pt x.npy {name} --prefix a", warns=True)
    command("convert net.pt fine.SafeTensors --prefix a")


def test_a_warning_of_the_library_takes_one_line(command):
    np.save("step.npy", X[:1])
    line = [sys.executable, "-m", "rnnl", "quantize", "net.pt", "out", "--prefix", "b", "--samples", "step.npy"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"rnnl quantize: warning: samples .*\n", result.stderr)


def test_a_whole_file_of_another_kind_is_named(command):
    np.savez("arrays.npz", x=X)
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("model.KERAS").write_bytes(bytes(range(99)))
    for name, what in (("arrays.npz", ".npz archive"), ("lfs.onnx", "LFS pointer"), ("model.KERAS", "Keras file")):
        for line in ("inspect {}", "convert {} out", "bench {}", "warm {}", "run net.pt {} out --prefix a"):
            message = command(line.format(name), status=1)
            assert what in message
            assert "truncated" not in message


def test_warm_says_when_it_cannot_write(command, monkeypatch):
    monkeypatch.setenv("RNNL_CACHE_DIR", "x.npy/cache")
    assert "cannot write to the cache" in command("warm", status=1)
