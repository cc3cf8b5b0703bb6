"""A Model as a program for C, and the files of any export."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rnnl.base.errors import mismatch
from rnnl.cells.tracing.trace import Example, Leaf, traced
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract.plan import Link
from rnnl.engines.memory.buffers import dtype_of
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.model import files
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.model.state import StateLayout
from rnnl.frontends.shared import scanner
from rnnl.hosts.c.header import header_of
from rnnl.hosts.c.library import object_of
from rnnl.hosts.c.programs import BATCH, STEPS, Program, Tensor


def paths_of(stem: str | os.PathLike[str], *suffixes: str) -> list[Path]:
    """The files of an export, checked before the work begins."""
    text = os.fspath(stem) if isinstance(stem, str | os.PathLike) else None
    if not isinstance(text, str) or os.path.basename(text) in ("", ".", ".."):
        raise mismatch("stem", "a path without a suffix, such as 'build/voice'", repr(stem))
    return [files.regular_file("stem", text + suffix, must_exist=False) for suffix in suffixes]


def write(stem: str | os.PathLike[str], program: Callable[[], Program], targets: Iterable[str] | None) -> None:
    header, library = paths_of(stem, ".h", ".o")
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name := header.name.removesuffix(".h")):
        raise mismatch("stem", "a path whose last part can begin the C names: letters, digits and _", repr(name))
    made = program()
    files.write_atomically(library, object_of(name, made, targets))
    files.write_atomically(header, header_of(name, made).encode())


class Stacked(NamedTuple):
    """What an export needs of a Model."""

    levels: Levels
    state: StateLayout
    data_type: DataType
    widths: tuple[int, int, int]  # of x, of the last layer's output, and of y
    merge: Callable[[Any], Any] | None  # makes y of that output
    reverses: bool
    batch_first: bool


def program_of(model: Stacked, summary: Sequence[str], needs_lengths: bool) -> Program:
    leading = (BATCH, STEPS) if model.batch_first else (STEPS, BATCH)
    x, y = Tensor("x", (*leading, model.widths[0]), False), Tensor("y", (*leading, model.widths[2]), True)
    fields = model.state.fields()
    states = [Tensor(name, (rows, BATCH, width), True) for name, rows, width, _ in fields]
    program = Program([x, y, *states], summary)
    program.needs_lengths = needs_lengths
    program.initial = {states[number].name: array for number, array in model.state.stored().items()}

    source, result = program.inside(x, model.data_type), program.inside(y, model.data_type, model.reverses)
    carried = [
        program.inside(state, model.data_type if is_h else DataType.f32) for state, (*_, is_h) in zip(states, fields)
    ]
    if model.merge:
        merged, result = result, program.room_for(y._replace(shape=(*leading, model.widths[1])), model.data_type)
        program.after.insert(0, (_merging(model), [result, merged]))

    tag = "ntc" if model.batch_first else "tnc"
    whole, ragged = model.levels.runner(tag), model.levels.runner(tag, "seq_lengths")
    between = program.spare(whole.spare_size)  # type: ignore[arg-type]
    tensors = [source, result, *carried, *carried, *map(program.weight, model.levels.arrays())]
    program.whole = program.route(whole.inference_links(), [*tensors, between])
    program.ragged = program.route(ragged.inference_links(), [*tensors, program.lengths, between])
    return program


def _merging(model: Stacked) -> Link:
    """The link that joins the two directions. It takes each step of each row alone, so their order does not matter."""
    merge, kind = model.merge, model.data_type
    assert merge
    example = Example(("src_layer", None, None), (Leaf("src_layer", (model.widths[1],), dtype_of(kind)),))
    trace = traced(lambda y, *_: (merge(y), None), example)
    shapes = {"src_layer": (model.widths[1],), "dst_layer": (model.widths[2],)}
    tensors = {name: scanner.Tensor(shape, kind) for name, shape in shapes.items()}
    options = scanner.Options(Engine("cpu", threads=1), False, ())
    return Link(scanner.Scanner("merge", trace, kind, tensors).forward(options, False).plan)
