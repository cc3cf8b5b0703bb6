"""The functions that make an RnnDesc: a forward and a backward one for each cell."""

from typing import Any, Protocol

from rnnl.base.errors import mismatch
from rnnl.cells.builtin import CELLS
from rnnl.cells.kinds import Activation, CellKind
from rnnl.descriptors.enums import Direction, PropKind
from rnnl.descriptors.rnn_desc import Flags, RnnDesc
from rnnl.descriptors.rules import tensor_names


class _Constructor(Protocol):
    def __call__(
        self,
        prop_kind: PropKind | str,
        direction: Direction | str,
        *,
        flags: Flags = None,
        **keywords: Any,
    ) -> RnnDesc: ...


class _VanillaConstructor(Protocol):
    def __call__(
        self,
        prop_kind: PropKind | str,
        activation: Activation | str,
        direction: Direction | str,
        *,
        flags: Flags = None,
        **keywords: Any,
    ) -> RnnDesc: ...


def checked_prop(prop_kind: PropKind | str, side: str) -> PropKind:
    prop = PropKind(prop_kind)
    if not prop.startswith(side):
        raise mismatch("prop_kind", " or ".join(kind for kind in PropKind if kind.startswith(side)), prop)
    return prop


def _document(function: object, cell: CellKind, side: str) -> None:
    """Give a constructor its public name and its docstring."""
    name = f"{cell}_{side}_desc"
    tensors, options = ", ".join(tensor_names(cell, side == "backward")), ", ".join(CELLS[cell].options)
    manual = f"Describe the {side} pass of {cell}.\n\nTensors, each a MemoryDesc: {tensors}.\n\nOptions: {options}."
    for attribute, value in (("__name__", name), ("__qualname__", name), ("__doc__", manual)):
        setattr(function, attribute, value)


def _constructor(cell: CellKind, side: str) -> _Constructor:
    def describe(
        prop_kind: PropKind | str, direction: Direction | str, *, flags: Flags = None, **keywords: Any
    ) -> RnnDesc:
        return RnnDesc(cell, checked_prop(prop_kind, side), direction, keywords, flags)

    _document(describe, cell, side)
    return describe


def _vanilla_constructor(side: str) -> _VanillaConstructor:
    def describe(
        prop_kind: PropKind | str,
        activation: Activation | str,
        direction: Direction | str,
        *,
        flags: Flags = None,
        **keywords: Any,
    ) -> RnnDesc:
        prop = checked_prop(prop_kind, side)
        return RnnDesc(CellKind.vanilla_rnn, prop, direction, keywords | {"activation": Activation(activation)}, flags)

    _document(describe, CellKind.vanilla_rnn, side)
    return describe


vanilla_rnn_forward_desc = _vanilla_constructor("forward")
lstm_forward_desc = _constructor(CellKind.lstm, "forward")
gru_forward_desc = _constructor(CellKind.gru, "forward")
lbr_gru_forward_desc = _constructor(CellKind.lbr_gru, "forward")
augru_forward_desc = _constructor(CellKind.augru, "forward")
lbr_augru_forward_desc = _constructor(CellKind.lbr_augru, "forward")

vanilla_rnn_backward_desc = _vanilla_constructor("backward")
lstm_backward_desc = _constructor(CellKind.lstm, "backward")
gru_backward_desc = _constructor(CellKind.gru, "backward")
lbr_gru_backward_desc = _constructor(CellKind.lbr_gru, "backward")
augru_backward_desc = _constructor(CellKind.augru, "backward")
lbr_augru_backward_desc = _constructor(CellKind.lbr_augru, "backward")
