"""The primitives that run a stack of layers on one shape of input, and where their arguments lie in its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rnnl.cells.builtin import CELLS
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import MATRICES
from rnnl.engines.runtime.engine import Engine
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.torch import tensors
from rnnl.frontends.torch.tensors import DATA_TYPES, Slot
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc

CELL_KINDS = {
    "RNN_TANH": CellKind.vanilla_rnn,
    "RNN_RELU": CellKind.vanilla_rnn,
    "LSTM": CellKind.lstm,
    "GRU": CellKind.lbr_gru,
}
_CELL_OPTIONS: dict[str, dict[str, object]] = {"RNN_RELU": {"activation": "relu"}, "GRU": {"reset_gate_first": True}}

_KEPT = 256  # of plans, and of primitives. Neither owns a scratchpad or a tensor.


class Stack(NamedTuple):
    """A module's layers."""

    mode: str
    input: int
    hidden: int
    projection: int
    layers: int
    directions: int
    bias: bool

    @property
    def state(self) -> int:
        return self.projection or self.hidden

    def input_of(self, layer: int) -> int:
        return self.directions * self.state if layer else self.input


class Problem(NamedTuple):
    stack: Stack
    dtype: torch.dtype
    device: torch.device
    threads: int
    steps: int
    batch: int
    strides: tuple[int, ...]  # of the input
    has_state: bool
    has_lengths: bool


class Part(NamedTuple):
    """The layers and directions that one primitive runs."""

    layer: int
    layers: int
    direction: int
    directions: int


class Pass:
    """A part's primitive, forward or backward."""

    def __init__(self, problem: Problem, part: Part, primitive: Primitive) -> None:
        stack, pd = problem.stack, primitive.pd
        self.part, self.primitive = part, primitive
        self.row = part.layer * stack.directions + part.direction  # of the states, and among the parameters
        self.packed = {name: pd.arg_desc(name) for name in MATRICES if pd.arg_desc(name).format_kind == "rnn_packed"}
        offsets = {"dst_layer": part.direction * stack.state}
        for side in ("src", "dst"):
            offsets[f"{side}_iter"] = self.row * problem.batch * stack.state
            offsets[f"{side}_iter_c"] = self.row * problem.batch * stack.hidden
        descs = {name: pd.arg_desc(name) for name in pd.args if name not in self.packed}
        offsets |= {f"diff_{name}": offset for name, offset in offsets.items()}
        if "diff_dst_layer" in descs:
            offsets["diff_dst_layer"] *= (descs["diff_dst_layer"].strides or (1,))[-1]
        self._slots = [Slot(name, desc, pd.engine, offsets.get(name, 0)) for name, desc in descs.items()]
        self.scratchpad_size = descs["scratchpad"].size
        self.workspace_size = descs["workspace"].size if "workspace" in descs else 0

    def args(self, given: Mapping[str, Tensor], packed: dict[str, Memory]) -> dict[str, Memory]:
        return {slot.name: slot.memory(given[slot.name]) for slot in self._slots} | packed


class Plan:
    def __init__(self, problem: Problem, engine: Engine, passes: list[Pass]) -> None:
        self.engine, self.passes, stack = engine, passes, problem.stack
        widest = max(stack.input, stack.directions * stack.hidden)
        self.largest_tensor = max(problem.steps, stack.layers) * problem.batch * widest  # a bound, in elements
        self.scratchpad_size = max(each.scratchpad_size for each in passes)
        self.packing = repr([(engine.kind, engine.index, each.packed) for each in passes])


@lru_cache(maxsize=_KEPT)
def forward_plan(problem: Problem, prop_kind: str, frozen: bool) -> Plan:
    engine, passes = tensors.engine_for(problem.device, problem.threads), []
    for part in _parts(problem.stack, frozen):
        desc = _describe(problem, part, prop_kind, _layouts(problem, part, frozen))
        passes.append(Pass(problem, part, _primitive(desc, engine, None)))
    return Plan(problem, engine, passes)


@lru_cache(maxsize=_KEPT)
def backward_plan(problem: Problem, strides: tuple[int, ...], has_final: bool) -> Plan:
    """``strides`` are those of the output's gradient, and ``has_final`` tells whether the final states have one."""
    forward, passes = forward_plan(problem, "forward_training", False), []
    for each in forward.passes:
        layouts = _layouts(problem, each.part, False)
        if not has_final:
            layouts = {name: desc for name, desc in layouts.items() if not name.startswith("dst_iter")}
        layouts |= {f"diff_{name}": desc for name, desc in layouts.items() if name != "seq_lengths"}
        x, y = layouts["src_layer"], layouts["dst_layer"]
        layouts["diff_src_layer"] = MemoryDesc(x.dims, x.data_type, "tnc")
        if each.part.layer == problem.stack.layers - 1:
            layouts["diff_dst_layer"] = MemoryDesc(y.dims, y.data_type, strides=strides)
        desc = _describe(problem, each.part, "backward", layouts)
        passes.append(Pass(problem, each.part, _primitive(desc, forward.engine, each.primitive.pd)))
    return Plan(problem, forward.engine, passes[::-1])


@lru_cache(maxsize=_KEPT)
def _primitive(desc: RnnDesc, engine: Engine, hint: PrimitiveDesc | None) -> Primitive:
    attr = PrimitiveAttr()
    attr.set_scratchpad_mode("user")
    return Primitive(PrimitiveDesc(desc, engine, attr, hint=hint))


def _parts(stack: Stack, frozen: bool) -> list[Part]:
    """Live parameters are separate tensors, so each needs a primitive to be read in place. Packed ones can share."""
    layers, directions = range(stack.layers), range(stack.directions)
    if not frozen:
        return [Part(layer, 1, direction, 1) for layer in layers for direction in directions]
    if stack.directions == 2 or stack.layers == 1:
        return [Part(layer, 1, 0, stack.directions) for layer in layers]
    if stack.input == stack.state:
        return [Part(0, stack.layers, 0, 1)]
    return [Part(0, 1, 0, 1), Part(1, stack.layers - 1, 0, 1)]


def _layouts(problem: Problem, part: Part, frozen: bool) -> dict[str, MemoryDesc]:
    stack, steps, batch, data_type = problem.stack, problem.steps, problem.batch, DATA_TYPES[problem.dtype]
    cell, outer = CELLS[CELL_KINDS[stack.mode]], (part.layers, part.directions)
    inputs, width = stack.input_of(part.layer), stack.directions * stack.state
    input_strides = (batch * inputs, inputs, 1) if part.layer else problem.strides
    output_dims = steps, batch, part.directions * stack.state
    layouts = {
        "src_layer": MemoryDesc((steps, batch, inputs), data_type, strides=input_strides),
        "dst_layer": MemoryDesc(output_dims, data_type, strides=(batch * width, width, 1)),
    }
    for name, rows in (("weights_layer", inputs), ("weights_iter", stack.state)):
        layouts[name] = MemoryDesc((*outer, rows, cell.gates, stack.hidden), data_type, "any" if frozen else "ldgoi")
    if stack.projection:
        dims = *outer, stack.hidden, stack.projection
        layouts["weights_projection"] = MemoryDesc(dims, data_type, "any" if frozen else "ldoi")
    if stack.bias:
        layouts["bias"] = MemoryDesc((*outer, cell.bias_rows, stack.hidden), "f32", "ldgo")
    for side in ("src", "dst") if problem.has_state else ("dst",):
        layouts[f"{side}_iter"] = MemoryDesc((*outer, batch, stack.state), data_type, "ldnc")
        if stack.mode == "LSTM":
            layouts[f"{side}_iter_c"] = MemoryDesc((*outer, batch, stack.hidden), data_type, "ldnc")
    if problem.has_lengths:
        layouts["seq_lengths"] = MemoryDesc((batch,), "s32", "x")
    return layouts


def _describe(problem: Problem, part: Part, prop_kind: str, layouts: Mapping[str, MemoryDesc]) -> RnnDesc:
    mode = problem.stack.mode
    direction = "bidirectional_concat" if part.directions == 2 else ("left2right", "right2left")[part.direction]
    keywords = {**layouts, **_CELL_OPTIONS.get(mode, {})}
    flags = "diff_weights_overwrite" if prop_kind == "backward" else None
    return RnnDesc(CELL_KINDS[mode], prop_kind, direction, keywords, flags)
