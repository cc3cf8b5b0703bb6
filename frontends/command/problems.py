"""From a problem string back to a primitive descriptor, and to a call on random data."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.cells.builtin import CELLS
from rnnl.cells.kinds import CellKind
from rnnl.cells.options import CellOptions
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.enums import DataType, Direction, PropKind, RnnFlags
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc, is_output
from rnnl.descriptors.tensors import MATRICES, OPTIONAL, REQUIRED, VALIDITY, Sizes
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.memory.memory import Memory
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder

TYPES = ("f32", "bf16", "f16", "u8", "s8", "int8")
EXAMPLE = "lstm:forward_inference:left2right:f32:l1t50mb8_slc80_sic256_dhc256_dic256"
DEFAULT_STEPS, DEFAULT_BATCH = 100, 1

_STEPS_BETWEEN_RESETS = 20  # on average
_SIZES = r"l(#)t(#|\*)mb(#|\*)_slc(#)_sic(#)_dhc(#)_dic(#)".replace("#", r"\d{1,18}")
_PROBLEM = re.compile(rf"(?:.*,)?(\w+):(\w+):(\w+):(\w+):{_SIZES}((?::[^:,]+)*)(?:,.*)?")
_EXTRAS = ("weights_peephole", "weights_projection", "bias_iter", *VALIDITY)
_DATA = ("src_layer", "src_iter", "dst_layer", "dst_iter")


class Problem(NamedTuple):
    cell: CellKind
    prop_kind: PropKind
    direction: Direction
    data_type: DataType
    sizes: Sizes
    words: tuple[str, ...]  # the optional tensors, options and flags

    def describe(self, engine: Engine, hint: PrimitiveDesc | None = None, plain: bool = False) -> PrimitiveDesc:
        """The problem's primitive descriptor, with a bias and all states. ``plain`` weights are not packed."""
        traits = CELLS[self.cell]
        names = [*REQUIRED, *traits.required, *(name for name in OPTIONAL + traits.optional if name not in _EXTRAS)]
        names += [name for name in _EXTRAS if name in self.words]
        names += [f"diff_{name}" for name in names if self.prop_kind == "backward" and name not in VALIDITY]
        tags = {"weights_layer": "ldigo", "weights_iter": "ldigo", "weights_projection": "ldio"} if plain else {}
        keywords: dict[str, Any] = {
            name: MemoryDesc(self.sizes.dims(name), self._type_of(name), tags.get(name, "any")) for name in names
        }
        for name, _, value in (word.partition("=") for word in self.words if "=" in word):
            keywords[name] = value if name.endswith("activation") else _number(name, value)
        flags = [word for word in self.words if word in RnnFlags.__members__]
        desc = RnnDesc(self.cell, self.prop_kind, self.direction, keywords, flags)
        return PrimitiveDesc(desc, engine, self._attr(desc), hint=hint)

    def bound(self, engine: Engine) -> tuple[PrimitiveDesc, Callable[[], object]]:
        """The primitive descriptor, and a call that runs it and waits. A forward pass fills a backward workspace."""
        stream = Stream(engine)
        args: dict[str, Memory] = {}
        hint = None
        passes = [PropKind.forward_training, self.prop_kind] if self.prop_kind == "backward" else [self.prop_kind]
        for prop_kind in passes:
            pd = hint = self._replace(prop_kind=prop_kind).describe(engine, hint)
            for name in pd.args:
                if name not in args or args[name].desc != pd.arg_desc(name):
                    args[name] = self._filled(pd, name)
            run = Primitive(pd).bind(stream, args)
            run()

        def call() -> None:
            run()
            stream.wait()

        return pd, call

    def _type_of(self, name: str) -> str:
        integer = self.data_type in ("u8", "s8")
        if name in MATRICES:
            return "s8" if integer or f"s8_{name}" in self.words else self.data_type
        if name in _DATA or (name == "attention" and not integer):
            return self.data_type
        return VALIDITY.get(name, "f32")

    def _attr(self, desc: RnnDesc) -> PrimitiveAttr:
        attr = PrimitiveAttr()
        scale = 127 * self.sizes.hidden**0.5
        integers = {
            name: tensor.dims for name, tensor in desc.tensors.items() if name in MATRICES and tensor.data_type == "s8"
        }
        if self.data_type in ("u8", "s8"):
            attr.set_rnn_data_qparams(127, 128 if self.data_type == "u8" else 0)
            attr.set_rnn_weights_qparams(0, [scale])
            if "weights_projection" in integers:
                attr.set_rnn_weights_projection_qparams(0, [scale])
        elif "weights_iter" in integers:
            attr.set_rnn_dynamic_qparams(
                **{name: np.full(dims[:2] + dims[3:], scale) for name, dims in integers.items()}
            )
        return attr

    def _filled(self, pd: PrimitiveDesc, name: str) -> Memory:
        """An argument with values of a usual size. Every step is valid, and resets are few."""
        memory = Memory(pd.arg_desc(name), pd.engine)
        if name == "workspace" or is_output(pd.desc, name):
            return memory
        dims = memory.desc.dims
        if name == "resets":
            return reorder(np.random.default_rng(0).random(dims) < 1 / _STEPS_BETWEEN_RESETS, memory)
        if name in VALIDITY:
            return reorder(np.full(dims, self.sizes.steps if name == "seq_lengths" else 1), memory)
        values = np.random.default_rng(0).random(dims, np.float32)
        if name != "attention":
            values = (2 * values - 1) * (self.sizes.hidden**-0.5 if name in MATRICES else 1)
        return reorder(values, memory, attr=pd.attr if memory.desc.data_type in ("u8", "s8") else None, arg=name)


def looks_like_problem(text: str) -> bool:
    return re.search(r"\w:\w+:\w", text) is not None


def parse(text: str, steps: int | None = None, batch: int | None = None) -> Problem:
    """The problem in a problem string, or in a verbose line. ``steps`` and ``batch`` replace its own."""
    match = _PROBLEM.fullmatch(text.strip())
    if not match:
        raise mismatch("problem", f"one such as {EXAMPLE}", repr(text))
    cell, prop_kind, direction, data_type, layers, own_steps, own_batch, *widths, rest = match.groups()
    words = tuple(rest.split(":")[1:])
    if data_type == "int8":
        present = [name for name in MATRICES if name != "weights_projection" or name in words]
        data_type = "f32"
        words = (*words, *(f"s8_{name}" for name in present))
    known = (*_EXTRAS, *RnnFlags, *(f"s8_{name}" for name in MATRICES), *(f"{name}=" for name in CellOptions._fields))
    for word in words:
        if "".join(word.partition("=")[:2]) not in known:
            raise mismatch("problem", "words from " + ", ".join(known), repr(word))
    traits = CELLS[CellKind(cell)]
    order = Direction(direction)
    channels, initial, hidden, state = map(int, widths)
    sizes = Sizes(
        steps=steps or (DEFAULT_STEPS if own_steps == "*" else int(own_steps)),
        batch=batch or (DEFAULT_BATCH if own_batch == "*" else int(own_batch)),
        layers=int(layers),
        directions=2 if order.startswith("bidirectional") else 1,
        gates=traits.gates,
        bias_rows=traits.gates if "bias_iter" in words else traits.bias_rows,
        input=channels,
        initial=initial,
        hidden=hidden,
        state=state,
        output=2 * state if order == "bidirectional_concat" else state,
    )
    return Problem(CellKind(cell), PropKind(prop_kind), order, DataType(data_type), sizes, words)


def _number(name: str, text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    try:
        return float(text)
    except ValueError:
        raise mismatch(name, "a number", repr(text)) from None
