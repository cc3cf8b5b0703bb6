"""The commands about this machine's kernels: which there are, how fast they run, and compiling them ahead of time."""

from __future__ import annotations

import importlib.util
import itertools
import os
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from rnnl.base.errors import Error, InvalidArguments
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.enums import DataType, EngineKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, dense
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.descriptors.tensors import VALIDITY
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks
from rnnl.engines.system.cache_files import cache_folder, draft_in
from rnnl.frontends.command import problems
from rnnl.frontends.command.models import engine_of, format_of, open_model
from rnnl.frontends.command.timing import times_of
from rnnl.frontends.model.model import Model
from rnnl.frontends.shared.packages import require
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import Reorder

_INTEGERS = ("u8", "s8", "int8")
_ANY_SIZES = "l1t2mb2_slc16_sic16_dhc16_dic16"  # sizes compile nothing


def info(options: Namespace) -> None:
    """Show the engines, instruction sets, threads and kernel cache."""
    rows: dict[str, object] = {"version": options.version}
    rows["engines"] = ", ".join(f"{Engine.count(kind)} {kind}" for kind in EngineKind)
    rows["threads"] = Engine("cpu").threads
    for kind, data_type in itertools.product(filter(Engine.count, EngineKind), problems.TYPES):
        try:
            pd = problems.parse(f"lstm:forward_inference:left2right:{data_type}:{_ANY_SIZES}").describe(Engine(kind))
            rows[f"{kind} {data_type}"] = ", ".join(_implementations(pd))
        except NotImplementedError:
            rows[f"{kind} {data_type}"] = "none"
    rows["cache"] = _cache_summary()
    rows |= {name: value for name, value in sorted(os.environ.items()) if name.startswith("RNNL_")}
    print(*(f"{name}: {value}" for name, value in rows.items()), sep="\n")


def _implementations(pd: PrimitiveDesc | None) -> Iterator[str]:
    while pd:
        yield pd.impl_info
        pd = pd.next_impl()


def _cache_summary() -> str:
    folder = cache_folder()
    if folder is None:
        return "none; set RNNL_CACHE_DIR"
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    return f"{folder}, {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB"


def _is_problem(subject: str) -> bool:
    return problems.looks_like_problem(subject) and not os.path.exists(subject)


def _times_whole_model(options: Namespace) -> bool:
    """Whether ``bench`` times a whole ONNX model, rather than recurrent layers alone."""
    layer_options = options.steps, options.batch, options.node, options.prefix, options.nonlinearity
    is_onnx = not _is_problem(options.subject) and format_of(options.subject) == "ONNX"
    could = is_onnx and options.engine == "cpu" and all(option is None for option in layer_options)
    if (options.input or options.dim) and not could:
        raise InvalidArguments(
            "--input and --dim are for a whole ONNX model on the CPU, without --steps, --batch or --node"
        )
    return could and bool(options.input or options.dim or importlib.util.find_spec("onnxruntime"))


def bench(options: Namespace) -> None:
    """Time a whole ONNX model with and without rnnl; or recurrent layers alone, or a problem from a verbose line."""
    if _times_whole_model(options):
        for package in ("onnx", "onnxruntime"):
            require(package, "timing a whole ONNX model")
        forks.imported("rnnl.frontends.command.whole_models").bench(options)
        return
    call: Callable[[], object]
    if _is_problem(options.subject):
        pd, call = problems.parse(options.subject, options.steps, options.batch).bound(engine_of(options))
        print(f"problem: {problem_string(pd.desc)}\nimpl_info: {pd.impl_info}")
    else:
        model = open_model(options.subject, options)
        shape = options.steps or problems.DEFAULT_STEPS, options.batch or problems.DEFAULT_BATCH, model.input_size
        if np.prod(shape, dtype=float) > 2**48:
            raise InvalidArguments(f"an input of shape {shape} is too large")
        call = _call_on_noise(model, *shape[:2])
        print(f"{model}\ninput: {shape}\nimpl_info: {', '.join(model.impl_info)}")
    for _ in range(2):  # to warm up
        call()
    times = times_of(call, options.seconds)
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    print(f"time: {median:.4f} ms, the median of {len(times)} calls; best {best:.4f} ms")


def _call_on_noise(model: Model, steps: int, batch: int) -> Callable[[], object]:
    """A call of the model on noise. Values do not matter to a timing, so the required arguments are made up."""
    x = np.random.default_rng(0).standard_normal((steps, batch, model.input_size), np.float32)
    zeros = model._state.nested([np.zeros_like(array) for array in model._state.allocate(batch)])
    state = zeros if "state" in model.required else None
    lengths = np.full(batch, steps) if "lengths" in model.required else None
    return partial(model, x, state, lengths=lengths, batch_first=False)


def warm(options: Namespace) -> None:
    """Compile kernels into the cache ahead of time, as when building a container."""
    from tqdm import tqdm

    _check_writable(cache_folder())
    engine = engine_of(options)
    subjects = list(options.subjects)
    if not subjects or options.cells or options.passes or options.dtypes:
        subjects += _table_of_problems(options)
    chosen = [problems.parse(text) if _is_problem(text) else open_model(text, options) for text in subjects]
    for subject in tqdm(chosen, desc="warm", unit="problem", leave=False, disable=None):
        if isinstance(subject, Model):
            for valid, resets in itertools.product(((), ("seq_lengths",), ("mask",)), ((), ("resets",))):
                subject._levels.prepare("tnc", *valid, *resets)
        else:
            for plain in (False, True):
                pd = subject.describe(engine, plain=plain)
                Primitive(pd)
                _compile_reorders(pd)
    print(f"cache: {_cache_summary()}")


def _compile_reorders(pd: PrimitiveDesc) -> None:
    """Compile the reorders by which a program that has f32 tensors fills and reads those of a primitive."""
    for name, layout in pd.desc.tensors.items():
        layout = pd.arg_desc(name, steps=1, batch=1) if RUNTIME_DIM in layout.dims else pd.arg_desc(name)
        floats = dense(layout.dims, DataType.f32)
        is_quantized = layout.data_type in ("u8", "s8") and name not in VALIDITY
        attr = pd.attr if is_quantized else None
        Reorder(floats, layout, pd.engine, attr, arg=name)
        Reorder(layout, floats, pd.engine, attr, arg=name)


def _table_of_problems(options: Namespace) -> list[str]:
    """A problem string for each combination of ``--cells``, ``--passes`` and ``--dtypes``."""
    table = options.cells or CellKind, options.passes or ["forward_inference"], options.dtypes or ["f32"]
    strings = []
    for cell, prop_kind, data_type in itertools.product(*table):
        if prop_kind == "forward_inference" or data_type not in _INTEGERS:
            strings.append(f"{cell}:{prop_kind}:left2right:{data_type}:{_ANY_SIZES}")
            if data_type == "int8":  # quantize may leave the input product in f32
                strings.append(f"{cell}:{prop_kind}:left2right:f32:{_ANY_SIZES}:s8_weights_iter")
    if not strings:
        raise InvalidArguments("nothing to compile, as int8 is for inference only")
    return strings


def _check_writable(folder: Path | None) -> None:
    """Refuse a cache that cannot be written. The library would silently run without one."""
    if folder is None:
        raise Error("there is no folder for the cache: set RNNL_CACHE_DIR")
    try:
        with draft_in(folder):
            pass
    except OSError as error:
        raise Error(f"cannot write to the cache {folder} ({error.strerror}): set RNNL_CACHE_DIR") from None
