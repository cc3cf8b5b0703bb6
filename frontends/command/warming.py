"""``rnnl warm``: compiling kernels into the cache ahead of time."""

from __future__ import annotations

import importlib.util
import itertools
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rnnl.base.errors import Error, InvalidArguments
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, dense
from rnnl.descriptors.tensors import VALIDITY
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system.cache_files import cache_folder, draft_in
from rnnl.frontends.command import problems
from rnnl.frontends.command.kernels import ANY_SIZES, cache_summary, is_problem
from rnnl.frontends.command.models import engine_of, format_of, open_model, with_runtime
from rnnl.frontends.importers.onnx import importer as onnx_import
from rnnl.frontends.importers.onnx.graph import Graph
from rnnl.frontends.model.model import Model
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import Reorder

_INTEGERS = ("u8", "s8", "int8")


def warm(options: Namespace) -> None:
    """Compile kernels into the cache ahead of time, as when building a container."""
    from tqdm import tqdm

    _check_writable(cache_folder())
    subjects = list(options.subjects)
    if not subjects or options.cells or options.passes or options.dtypes:
        subjects += _table_of_problems(options)
    jobs = [job for text in subjects for job in _jobs(text, options)]
    for job in tqdm(jobs, desc="warm", unit="problem", leave=False, disable=None):
        job()
    print(f"cache: {cache_summary()}")


def _jobs(subject: str, options: Namespace) -> list[Callable[[], object]]:
    """The calls that compile all that a subject needs."""
    if is_problem(subject):
        return [partial(_warm_problem, problems.parse(subject), engine_of(options))]
    choosers = options.node, options.prefix, options.nonlinearity
    if format_of(subject) == "ONNX" and all(chooser is None for chooser in choosers):
        return [partial(_warm_onnx, subject, options)]
    return [partial(_warm_model, open_model(subject, options))]


def _warm_onnx(path: str, options: Namespace) -> None:
    """Compile for a session, and for each Model that the file holds. It is an error only if neither can be had."""
    graph = Graph(path)
    failures: list[Error] = []
    is_warm = False
    for chain in onnx_import.chains(graph):
        try:
            _warm_model(Model(onnx_import.imported(graph, chain)[0], engine_of(options)))
            is_warm = True
        except Error as error:
            failures.append(error)
    if options.engine == "cpu" and importlib.util.find_spec("onnxruntime"):
        try:
            is_warm |= bool(with_runtime("sessions", "a session").opened(path, options.threads).replaced)
        except Error as error:
            if is_warm:
                warnings.warn(f"a session may still have kernels to compile, as {error}", stacklevel=1)
    if not is_warm:
        raise failures[0]


def _warm_model(model: Model) -> None:
    for tag, valid, resets in itertools.product(("tnc", "ntc"), ((), ("seq_lengths",), ("mask",)), ((), ("resets",))):
        model._levels.prepare(tag, *valid, *resets)


def _warm_problem(problem: problems.Problem, engine: Engine) -> None:
    for plain in (False, True):
        pd = problem.describe(engine, plain=plain)
        Primitive(pd)
        _compile_reorders(pd)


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
            strings.append(f"{cell}:{prop_kind}:left2right:{data_type}:{ANY_SIZES}")
            if data_type == "int8":  # quantize may leave the input product in f32
                strings.append(f"{cell}:{prop_kind}:left2right:f32:{ANY_SIZES}:s8_weights_iter")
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
