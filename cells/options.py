"""The activations and the clips of a cell."""

from collections.abc import Mapping
from typing import NamedTuple

from rnnl.base.errors import InvalidArguments, finite, mismatch
from rnnl.cells.kinds import Activation, CellKind


class CellOptions(NamedTuple):
    activation: Activation = Activation.tanh  # of the candidate, or of the vanilla cell
    gate_activation: Activation = Activation.logistic
    output_activation: Activation = Activation.tanh  # of the LSTM's c
    alpha: float = 0.0  # the slope of relu below 0
    beta: float = 0.0  # nothing reads it
    clip: float | None = None  # of the argument of each gate and of the candidate
    cell_clip: float | None = None
    proj_clip: float | None = None
    input_forget: bool = False  # the LSTM's f is 1 - i, as in ONNX
    reset_gate_first: bool = False  # a GRU's gates are ordered r, u, n, as in PyTorch and cuDNN

    def changed(self) -> dict[str, Activation | float | None]:
        """The keywords that give these options."""
        defaults = CellOptions(output_activation=self.activation)
        return {name: value for name, value, default in zip(self._fields, self, defaults) if value != default}


def options_among(names: tuple[str, ...], cell: CellKind, projects: bool, given: Mapping[str, object]) -> CellOptions:
    """The given options, checked. ``names`` are the options that the cell has, and None stands for a default."""
    values = {name: _checked(names, cell, name, value) for name, value in given.items() if value is not None}
    if "proj_clip" in values and not projects:
        raise mismatch("proj_clip", "None, as there is no weights_projection", values["proj_clip"])
    values.setdefault("output_activation", values.get("activation", Activation.tanh))
    return CellOptions._make((CellOptions._field_defaults | values).values())


def _checked(names: tuple[str, ...], cell: CellKind, name: str, value: object) -> Activation | float:
    if name not in names:
        raise InvalidArguments(f"{name}: not an option of {cell}; expected one of {', '.join(names)}")
    if CellOptions.__annotations__[name] is bool:
        if not isinstance(value, bool):
            raise mismatch(name, "True or False", repr(value))
        return value
    if name.endswith("activation"):
        if not isinstance(value, str) or value not in Activation.__members__:
            raise mismatch(name, "one of " + ", ".join(Activation), repr(value))
        return Activation(value)
    number = finite(name, value)
    if name.endswith("clip") and number <= 0:
        raise mismatch(name, "a positive number, or None for no clipping", value)
    return number
