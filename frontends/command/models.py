"""The commands that work on model files."""

from __future__ import annotations

import io
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnl.base.errors import Error, InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks
from rnnl.frontends.importers.onnx import importer as onnx_import
from rnnl.frontends.importers.onnx import reading as onnx_file
from rnnl.frontends.importers.onnx.graph import Graph
from rnnl.frontends.importers.torch import importer as torch_import
from rnnl.frontends.importers.torch import shards
from rnnl.frontends.importers.torch.weights import layers_of
from rnnl.frontends.model import files, storage
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model, load
from rnnl.frontends.quantize import quantizer
from rnnl.frontends.shared.packages import require

_CHOOSERS = {"node": "ONNX", "prefix": "PyTorch", "nonlinearity": "PyTorch"}
# How a command gives each argument that a model may require.
_FLAGS = {
    "batch_first": "came from a batch-first source: pass --batch-first for (N, T, C), or --time-major for (T, N, C)",
    "state": "came from a graph that computes or draws its initial state: pass --state",
    "lengths": "came from a graph that computes the lengths of its rows: pass --lengths",
}
# Names that promise a format, and so mislead on a file of another.
_SUFFIXES = ".safetensors .onnx .ort .pt .pth .pt2 .ckpt .pkl .pickle .npy .npz .keras .h5 .hdf5 .pb .tflite .gguf"
_SUFFIXES += " .json .csv .txt .mat .wav .zip .tar .gz"


def inspect(options: Namespace) -> None:
    """List the recurrent layers of a file."""
    path = options.model
    kind = format_of(path)
    found: dict[str, Callable[[], tuple[list[Layer], list[str]]]]
    if kind == "rnnl":
        model = load(path)
        print(model)
        if model.report:
            print(model.report)
        return
    if kind == "ONNX":
        graph = Graph(path)
        found = {
            f"--node {chain[-1].name!r}": partial(onnx_import.imported, graph, chain)
            for chain in onnx_import.chains(graph)
        }
    else:
        modules = torch_import.candidates(path).items()
        found = {f"--prefix {name!r}": partial(_torch_layers, name, parameters) for name, parameters in modules}
    for option, read in found.items():
        try:
            layers, required = read()
            lines = [f"{position}: {layer}" for position, layer in enumerate(layers)]
            if required:
                lines.append(f"you must give: {', '.join(required)}")
        except Error as error:
            lines = [f"cannot be imported: {error}"]
        print(option, *lines, sep="\n  ")


def _torch_layers(prefix: str, parameters: dict[str, Any]) -> tuple[list[Layer], list[str]]:
    layers = layers_of(prefix, parameters, None)
    return layers, ["nonlinearity"] if layers[0].cell == "vanilla_rnn" else []


def convert(options: Namespace) -> None:
    """Save a file's recurrent layers in rnnl's format."""
    check_output(options.output, options.model)
    model = open_model(options.model, options)
    model = model.astype(options.dtype) if options.dtype else model
    model.save(options.output)
    _warn_of_name(options, ".safetensors")
    print(model)


def quantize(options: Namespace) -> None:
    """Make an int8 model that stays within an error bound on the samples, or a whole ONNX model on the feeds."""
    if options.feeds:
        _quantize_whole(options)
        return
    if options.outputs:
        raise InvalidArguments("--output is for a whole ONNX model, with --feeds")
    count = len(options.samples)
    states = _for_each_sample("--state", options.state, count)
    lengths = _for_each_sample("--lengths", options.lengths, count)
    state_files = [path for paths in options.state or () for path in paths]
    check_output(options.output, options.model, *options.samples, *state_files, *lengths)
    model = open_model(options.model, options)
    _check_required(model, options, options.lengths)
    samples = (
        {"x": read_array(x), "state": _read_state(model, state), "lengths": rows and read_array(rows)}
        for x, state, rows in zip(options.samples, states, lengths)
    )
    model = quantizer.quantize(model, samples, max_error=options.max_error, batch_first=options.batch_first)
    model.save(options.output)
    _warn_of_name(options, ".safetensors")
    print(model.report)


def _quantize_whole(options: Namespace) -> None:
    if (kind := format_of(options.model)) != "ONNX":
        raise InvalidArguments(f"--feeds is for ONNX files, and {options.model} is one of {kind}: pass --samples")
    flags = {f"--{name}": getattr(options, name) is not None for name in (*_CHOOSERS, "state", "lengths")}
    flags["--batch-first" if options.batch_first else "--time-major"] = options.batch_first is not None
    flags[f"--engine {options.engine}"] = options.engine != "cpu"
    if given := [flag for flag, is_given in flags.items() if is_given]:
        raise InvalidArguments(f"{given[0]} is for recurrent layers alone, with --samples, and not with --feeds")
    check_output(options.output, options.model, *options.feeds)
    session = with_runtime("sessions", "quantizing a whole ONNX model").quantized(options)
    session.save(options.output)
    _warn_of_name(options, ".onnx")
    print(session.report)


def with_runtime(module: str, purpose: str) -> Any:
    """A module of this package that needs ONNX Runtime."""
    for package in ("onnx", "onnxruntime"):
        require(package, purpose)
    return forks.imported(f"rnnl.frontends.command.{module}")


def run(options: Namespace) -> None:
    """Run a model on a .npy file."""
    paths = options.input, options.lengths, options.mask, options.resets
    check_output(options.output, options.model, *paths, *(options.state or ()))
    x, lengths, mask, resets = (path and read_array(path) for path in paths)
    model = open_model(options.model, options)
    _check_required(model, options, options.lengths or options.mask)
    state = _read_state(model, options.state)
    y, _ = model(x, state, lengths=lengths, mask=mask, resets=resets, batch_first=options.batch_first)
    data = io.BytesIO()
    np.save(data, y.astype(np.float32, copy=False))
    files.write_atomically(options.output, data.getvalue())
    _warn_of_name(options, ".npy")


def _for_each_sample(flag: str, values: list[Any] | None, count: int) -> list[Any]:
    if values is None:
        return [None] * count
    if len(values) not in (1, count):
        raise mismatch(flag, f"one for all samples, or one for each of the {count}", len(values))
    return values if len(values) == count else values * count


def _check_required(model: Model, options: Namespace, lengths: object) -> None:
    """Refuse a call that lacks a required argument, by its flag. The model would name Python's argument."""
    given = {"batch_first": options.batch_first, "state": options.state, "lengths": lengths}
    for name in model.required:
        if given[name] is None:
            raise InvalidArguments(f"{options.model} {_FLAGS[name]}")


def _read_state(model: Model, paths: Sequence[str] | None) -> Any:
    if paths is None:
        return None
    count = len(model._state.allocate(0))
    if len(paths) != count:
        raise mismatch("--state", f"as many files as the state has arrays, {count}", len(paths))
    return model._state.nested(list(map(read_array, paths)))


def engine_of(options: Namespace) -> Engine:
    return Engine(options.engine, threads=options.threads)


def open_model(path: str, options: Namespace) -> Model:
    kind = format_of(path)
    engine = engine_of(options)
    for name, owner in _CHOOSERS.items():
        if getattr(options, name) is not None and kind != owner:
            raise InvalidArguments(f"--{name} is for {owner} files, and {path} is one of {kind}")
    if kind == "ONNX":
        return onnx_import.from_onnx(path, node=options.node, engine=engine)
    if kind == "PyTorch":
        return torch_import.from_torch(path, prefix=options.prefix, nonlinearity=options.nonlinearity, engine=engine)
    return load(path, engine=engine)


def format_of(path: str) -> str:
    """The format of a model file, "rnnl", "ONNX" or "PyTorch", by its contents and not its name."""
    file = shards.locate("model", path)
    if isinstance(file, shards.Index):
        return "PyTorch"
    found = files.expect_format(file, files.ONNX, files.CHECKPOINT, files.SAFETENSORS, files.UNKNOWN)
    if found is files.SAFETENSORS:
        return "rnnl" if storage.KEY in (files.safetensors_metadata(file) or ()) else "PyTorch"
    return "PyTorch" if found is files.CHECKPOINT else "ONNX"


def check_output(output: str, model: str, *others: str | None) -> None:
    target = os.path.realpath(output)  # what the write replaces, which exists() may miss, as in "absent/../name"
    if not os.path.exists(target):
        return
    inputs = {path: f"the input {path}" for path in (model, *others) if path}
    found = shards.locate("model", model)
    parts = [found.path, *found.shards] if isinstance(found, shards.Index) else [found]
    inputs = {str(part): f"{part}, a file of {model}" for part in parts} | inputs
    if format_of(model) == "ONNX":
        inputs |= {str(file): f"{file}, the external data of {model}" for file in onnx_file.external_data(Path(model))}
    for path, role in inputs.items():
        real = os.path.realpath(path)
        if os.path.exists(real) and os.path.samefile(target, real):
            raise InvalidArguments(f"the output would replace {role}")


def _warn_of_name(options: Namespace, written: str) -> None:
    suffix = Path(options.output).suffix.lower()
    if suffix != written and suffix in _SUFFIXES.split():
        warning = f"{options.output} is a {written} file, although its name says {suffix}"
        print(f"rnnl {options.command}: warning: {warning}", file=sys.stderr)


def read_array(path: str) -> Array:
    file = files.regular_file("input", path)
    found = files.identify(file)
    if found is not files.NPY:
        raise InvalidArguments(f"{path} is not a whole .npy file, but {found.what}: save one array with numpy.save")
    try:
        with file.open("rb") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # NumPy parses the header as Python, and passes on what that raises
        raise InvalidArguments(f"{path} is not a whole .npy file of numbers: {error}") from None
