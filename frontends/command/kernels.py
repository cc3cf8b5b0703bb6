"""The commands about this machine's kernels: which there are, and how fast they run."""

from __future__ import annotations

import importlib.util
import itertools
import os
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.enums import EngineKind
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system.cache_files import cache_folder
from rnnl.frontends.command import problems
from rnnl.frontends.command.models import engine_of, format_of, open_model, with_runtime
from rnnl.frontends.command.timing import times_of
from rnnl.frontends.model.model import Model
from rnnl.primitives.primitive_desc import PrimitiveDesc

ANY_SIZES = "l1t2mb2_slc16_sic16_dhc16_dic16"  # sizes compile nothing


def info(options: Namespace) -> None:
    """Show the engines, instruction sets, threads and kernel cache."""
    rows: dict[str, object] = {"version": options.version}
    rows["engines"] = ", ".join(f"{Engine.count(kind)} {kind}" for kind in EngineKind)
    rows["threads"] = Engine("cpu").threads
    for kind, data_type in itertools.product(filter(Engine.count, EngineKind), problems.TYPES):
        try:
            pd = problems.parse(f"lstm:forward_inference:left2right:{data_type}:{ANY_SIZES}").describe(Engine(kind))
            rows[f"{kind} {data_type}"] = ", ".join(_implementations(pd))
        except NotImplementedError:
            rows[f"{kind} {data_type}"] = "none"
    rows["cache"] = cache_summary()
    rows |= {name: value for name, value in sorted(os.environ.items()) if name.startswith("RNNL_")}
    print(*(f"{name}: {value}" for name, value in rows.items()), sep="\n")


def _implementations(pd: PrimitiveDesc | None) -> Iterator[str]:
    while pd:
        yield pd.impl_info
        pd = pd.next_impl()


def cache_summary() -> str:
    folder = cache_folder()
    if folder is None:
        return "none; set RNNL_CACHE_DIR"
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    return f"{folder}, {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB"


def is_problem(subject: str) -> bool:
    return problems.looks_like_problem(subject) and not os.path.exists(subject)


def _times_whole_model(options: Namespace) -> bool:
    """Whether ``bench`` times a whole ONNX model, rather than recurrent layers alone."""
    layer_options = options.steps, options.batch, options.node, options.prefix, options.nonlinearity
    is_onnx = not is_problem(options.subject) and format_of(options.subject) == "ONNX"
    could = is_onnx and options.engine == "cpu" and all(option is None for option in layer_options)
    if (options.input or options.dim) and not could:
        raise InvalidArguments(
            "--input and --dim are for a whole ONNX model on the CPU, without --steps, --batch or --node"
        )
    return could and bool(options.input or options.dim or importlib.util.find_spec("onnxruntime"))


def bench(options: Namespace) -> None:
    """Time a whole ONNX model with and without rnnl; or recurrent layers alone, or a problem from a verbose line."""
    if _times_whole_model(options):
        with_runtime("whole_models", "timing a whole ONNX model").bench(options)
        return
    call: Callable[[], object]
    if is_problem(options.subject):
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
