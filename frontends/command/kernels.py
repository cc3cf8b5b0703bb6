"""The commands about this machine's kernels: which there are, how fast they run, and compiling them ahead of time."""

from __future__ import annotations

import importlib.util
import itertools
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from rnnl.base.errors import Error, InvalidArguments
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.enums import EngineKind
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks
from rnnl.engines.system.cache_files import cache_folder, draft_in
from rnnl.frontends.command import problems
from rnnl.frontends.command.models import engine_of, format_of, open_model
from rnnl.frontends.model.model import Model
from rnnl.frontends.shared.packages import require
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc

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
    if (folder := cache_folder()) is None:
        return "none; set RNNL_CACHE_DIR"
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    return f"{folder}, {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB"


def _is_problem(subject: str) -> bool:
    return problems.looks_like_problem(subject) and not os.path.exists(subject)


def _times_whole_model(options: Namespace) -> bool:
    of_layers = options.steps, options.batch, options.node, options.prefix, options.nonlinearity
    could = not _is_problem(options.subject) and format_of(options.subject) == "ONNX"
    could &= options.engine == "cpu" and all(it is None for it in of_layers)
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
    for _ in range(2):  # a Model binds a shape when it comes again
        call()
    times: list[float] = []
    end = time.perf_counter() + options.seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    print(f"time: {median:.4f} ms, the median of {len(times)} calls; best {best:.4f} ms")


def _call_on_noise(model: Model, steps: int, batch: int) -> Callable[[], object]:
    """The values do not matter to a timing, so an argument that the model requires may be any."""
    x = np.random.default_rng(0).standard_normal((steps, batch, model.input_size), np.float32)
    zeros = model._state.nested([np.zeros_like(array) for array in model._state.allocate(batch)])
    state = zeros if "state" in model.required else None
    lengths = np.full(batch, steps) if "lengths" in model.required else None
    return partial(model, x, state, lengths=lengths, batch_first=False)


def warm(options: Namespace) -> None:
    """Compile kernels into the cache ahead of time, as when building a container."""
    from tqdm import tqdm

    _check_writable(cache_folder())
    subjects, engine = list(options.subjects), engine_of(options)
    if not subjects or options.cells or options.passes or options.dtypes:
        table = options.cells or CellKind, options.passes or ["forward_inference"], options.dtypes or ["f32"]
        wanted = [it for it in itertools.product(*table) if it[1] == "forward_inference" or it[2] not in _INTEGERS]
        if not wanted:
            raise InvalidArguments("nothing to compile, as int8 is for inference only")
        for cell, prop_kind, data_type in wanted:
            problem = f"{cell}:{prop_kind}:left2right:{data_type}:{_ANY_SIZES}"
            subjects += [problem, *[problem.replace(":int8", ":f32") + ":s8_weights_iter"] * (data_type == "int8")]
    chosen = [problems.parse(it) if _is_problem(it) else open_model(it, options) for it in subjects]
    for subject in tqdm(chosen, desc="warm", unit="problem", leave=False, disable=None):
        if isinstance(subject, Model):
            for valid, resets in itertools.product(((), ("seq_lengths",), ("mask",)), ((), ("resets",))):
                subject._levels.prepare("tnc", *valid, *resets)
        else:
            for plain in (False, True):
                Primitive(subject.describe(engine, plain=plain))
    print(f"cache: {_cache_summary()}")


def _check_writable(folder: Path | None) -> None:
    """The library runs uncached without a word, which here would defeat the purpose."""
    if folder is None:
        raise Error("there is no folder for the cache: set RNNL_CACHE_DIR")
    try:
        with draft_in(folder):
            pass
    except OSError as error:
        raise Error(f"cannot write to the cache {folder} ({error.strerror}): set RNNL_CACHE_DIR") from None
