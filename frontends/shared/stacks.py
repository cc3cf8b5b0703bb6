"""What a runner is told of a stack of layers, and the primitive descriptors that it makes of that."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from rnnl.cells.builtin import CELLS
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.attr import Attributes, thawed
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, spaced
from rnnl.descriptors.rnn_desc import RnnDesc, without
from rnnl.descriptors.tensors import VALIDITY, kind_of
from rnnl.engines.memory.engine import Engine
from rnnl.primitives.primitive_desc import PrimitiveDesc

Layouts = tuple[tuple[str, MemoryDesc], ...]  # in the order of a primitive's arguments


class Part(NamedTuple):
    """The layers and directions that one primitive runs. Their sizes are those of its weights."""

    cell: str
    direction: str
    weights: Layouts
    options: tuple[tuple[str, Any], ...] = ()  # keywords of the descriptor, its flags among them
    attr: Attributes = Attributes()
    state: int = 0  # which of the call's states is its h; its c is the next
    row: int = 0  # its first among their (L·D, N, ·)
    gradients: Layouts = ()  # of the weights, by the same names, if they are laid out differently

    @property
    def dims(self) -> tuple[int, ...]:
        """L, D, the channels of the input, and those of h and of a gate."""
        (_, inputs), (_, recurrent), *_ = self.weights
        return *inputs.dims[:3], recurrent.dims[2], recurrent.dims[4]

    @property
    def state_widths(self) -> tuple[int, ...]:
        return self.dims[3 : 4 + ("src_iter_c" in CELLS[CellKind(self.cell)].optional)]

    @property
    def output_width(self) -> int:
        return self.dims[3] * (2 if self.direction == "bidirectional_concat" else 1)


class Stack(NamedTuple):
    """All that stays the same from call to call. Sequences are dense in the order of ``tag``, and so are states."""

    levels: tuple[tuple[Part, ...], ...]  # the parts of one read the same input, and their outputs are concatenated
    engine: Engine
    state_types: tuple[DataType, DataType]  # of h, which is that of the sequences too, and of c
    tag: str = "tnc"
    validity: tuple[str, ...] = ()  # of seq_lengths, mask and resets, in that order; the last two are (T, N)
    has_initial: bool = True
    on_reference: bool = False
    writes_final_h: bool = True  # a single step may leave it out, as it is y


class Gradients(NamedTuple):
    """Which gradients a backward pass is given, and which it computes. No work is done for the others."""

    y: bool = True
    final: tuple[bool, bool] = (True, True)  # of h and of c
    x: bool = True
    initial: tuple[bool, bool] = (True, True)
    frozen: frozenset[int] = frozenset()  # the weights that need none, counted through all the parts
    adds: bool = False  # to those of the weights, in place of overwriting them
    y_tag: str | None = None  # the order of y's gradient, if it is not the stack's


def width_of(level: tuple[Part, ...]) -> int:
    return sum(part.output_width for part in level)


def sequence(stack: Stack, width: int) -> MemoryDesc:
    return MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, width), stack.state_types[0], stack.tag)


def described(
    stack: Stack,
    part: Part,
    pitch: int,
    prop_kind: str,
    hint: PrimitiveDesc | None = None,
    absent: Collection[str] = (),
    adds: bool = False,
    incoming_tag: str | None = None,
) -> PrimitiveDesc:
    """The primitive descriptor of one pass of a part, without the tensors that are named in ``absent``.

    ``pitch`` is the width of the output of the part's level. With ``adds``, the weights' gradients accumulate.
    ``incoming_tag`` is the order of the output's gradient, if it is not the stack's.
    """
    layers, directions, inputs, *_ = part.dims
    tensors = {"src_layer": sequence(stack, inputs), "dst_layer": spaced(sequence(stack, part.output_width), pitch)}
    for side in ("src", "dst") if stack.has_initial else ("dst",):
        for suffix, width, data_type in zip(("", "_c"), part.state_widths, stack.state_types):
            tensors[f"{side}_iter{suffix}"] = MemoryDesc((layers, directions, RUNTIME_DIM, width), data_type, "ldnc")
    options = dict(part.options)
    given_flags = options.pop("flags", None) or ()
    flags = [given_flags] if isinstance(given_flags, str) else list(given_flags)
    if prop_kind == "backward":
        tensors |= {f"diff_{name}": layout for name, layout in (*tensors.items(), *(part.gradients or part.weights))}
        if incoming_tag:
            tensors["diff_dst_layer"] = spaced(sequence(stack._replace(tag=incoming_tag), part.output_width), pitch)
        if not adds:
            flags.append("diff_weights_overwrite")
    for name in stack.validity:
        axes, tag = kind_of(name)
        tensors[name] = MemoryDesc([RUNTIME_DIM] * len(axes), VALIDITY[name], tag)
    desc = RnnDesc(part.cell, prop_kind, part.direction, tensors | dict(part.weights) | options, flags)
    if not stack.writes_final_h:
        absent = [*absent, "dst_iter"]
    pd = PrimitiveDesc(without(desc, absent), stack.engine, thawed(part.attr), hint=hint)
    while stack.on_reference and (following := pd.next_impl()):
        pd = following
    return pd
