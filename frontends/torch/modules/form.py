"""Form: the sizes of a module's layers, and what follows from them for its tensors and its primitives."""

from __future__ import annotations

from typing import Any, NamedTuple

from rnnl.base.errors import integer, mismatch
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.frontends.shared.stacks import Layouts, Part
from rnnl.frontends.torch.support.tensors import ShapeError

Shape = tuple[int, ...]

_CELLS = {  # by PyTorch's mode: the cell, its gates and its options
    "RNN_TANH": ("vanilla_rnn", 1, ()),
    "RNN_RELU": ("vanilla_rnn", 1, (("activation", "relu"),)),
    "LSTM": ("lstm", 4, ()),
    "GRU": ("lbr_gru", 3, (("reset_gate_first", True),)),
}


class Form(NamedTuple):
    mode: str
    input: int
    hidden: int
    bias: int
    projection: int = 0
    layers: int = 1
    directions: int = 1
    is_cell: int = 0  # its tensors have no axis for time or layers, and its only results are the states
    rounds_operands: int = 0  # under autocast: its tensors are float32, but its products may be bfloat16

    @property
    def cell(self) -> str:
        return _CELLS[self.mode][0]

    @property
    def gates(self) -> int:
        return _CELLS[self.mode][1]

    @property
    def state_widths(self) -> Shape:
        return (self.projection or self.hidden, self.hidden) if self.mode == "LSTM" else (self.hidden,)

    @property
    def output(self) -> int:
        return self.directions * (self.projection or self.hidden)

    @property
    def names(self) -> tuple[str, ...]:
        """What the primitives call the parameters of one layer and direction, in PyTorch's order."""
        biases = ("bias", "bias_iter") if self.bias else ()
        projection = ("weights_projection",) if self.projection else ()
        return "weights_layer", "weights_iter", *biases, *projection

    def layer(self, number: int) -> Form:
        return Form(self.mode, self.output if number else self.input, *self[2:5], 1, *self[6:])

    def parameter_shapes(self) -> list[Shape]:
        rows = self.gates * self.hidden
        rest: list[Shape] = [(rows,), (rows,)] if self.bias else []
        if self.projection:
            rest.append((self.projection, self.hidden))
        layers = [[(rows, self.layer(n).input), (rows, self.state_widths[0]), *rest] for n in range(self.layers)]
        return [shape for shapes in layers for shape in shapes * self.directions]

    def state_shapes(self, batch: Shape) -> list[Shape]:
        rows = () if self.is_cell else (self.layers * self.directions,)
        return [(*rows, *batch, width) for width in self.state_widths]

    def state_shapes_for(self, x: Shape) -> list[Shape]:
        return self.state_shapes(x[:-1] if self.is_cell else x[1:2])

    def result_shapes(self, x: Shape) -> list[Shape]:
        """The shapes of the output, unless this is a cell, and of the final states, for an input of shape ``x``."""
        states = self.state_shapes_for(x)
        return states if self.is_cell else [(*x[:2], self.output), *states]


def form_of_layers(module: Any, is_cell: bool = False) -> Form:
    """The form of a module, from the attributes that ``torch.nn.RNNBase`` has."""
    if module.mode not in _CELLS:
        raise mismatch("mode", f"one of {', '.join(_CELLS)}", repr(module.mode))
    return Form(
        module.mode,
        integer("input_size", module.input_size),
        integer("hidden_size", module.hidden_size),
        1 if module.bias else 0,
        integer("proj_size", module.proj_size) if module.mode == "LSTM" else 0,
        1 if is_cell else integer("num_layers", module.num_layers, 1),
        2 if module.bidirectional and not is_cell else 1,
        int(is_cell),
    )


def mode_of(nonlinearity: object) -> str:
    """PyTorch's mode for an RNNCell with this nonlinearity."""
    if nonlinearity not in ("tanh", "relu"):
        raise ShapeError(f"nonlinearity: expected 'tanh' or 'relu', got {nonlinearity!r}")
    return "RNN_TANH" if nonlinearity == "tanh" else "RNN_RELU"


def live_levels(form: Form, data_type: DataType, attr: Attributes) -> tuple[tuple[Part, ...], ...]:
    """A part for each layer and direction, which reads its parameters where they lie: they are separate tensors."""
    return tuple(
        tuple(_part(form, data_type, attr, layer, 1, ("left2right", "right2left")[d]) for d in range(form.directions))
        for layer in range(form.layers)
    )


def packed_levels(form: Form, data_type: DataType, attr: Attributes) -> tuple[tuple[Part, ...], ...]:
    """As few parts as can run the layers. Their matrices have format ``any``."""
    if form.directions == 2:
        spans = [(layer, 1) for layer in range(form.layers)]
    else:
        spans = [(0, form.layers)] if form.layers == 1 or form.input == form.output else [(0, 1), (1, form.layers - 1)]
    direction = "bidirectional_concat" if form.directions == 2 else "left2right"
    parts = [_part(form, data_type, attr, *span, direction) for span in spans]
    return tuple((part._replace(weights=_unresolved(part.weights)),) for part in parts)


def plain_layout(name: str, dims: Shape, data_type: DataType) -> MemoryDesc:
    """The layout of a parameter as PyTorch holds it."""
    tag = "ldgo" if name.startswith("bias") else "ldoi" if name == "weights_projection" else "ldgoi"
    return MemoryDesc(dims, data_type, tag)


def _part(form: Form, data_type: DataType, attr: Attributes, first: int, layers: int, direction: str) -> Part:
    cell, gates, options = _CELLS[form.mode]
    outer = layers, 2 if direction == "bidirectional_concat" else 1
    units = (gates, form.hidden)
    dims: dict[str, Shape] = {
        "weights_layer": (form.layer(first).input, *units),
        "weights_iter": (form.state_widths[0], *units),
    }
    dims |= {"weights_projection": (form.hidden, form.projection), "bias": units, "bias_iter": units}
    weights = [(name, plain_layout(name, (*outer, *dims[name]), data_type)) for name in dims if name in form.names]
    row = first * form.directions + (1 if direction == "right2left" else 0)
    return Part(cell, direction, tuple(weights), options, attr, row=row)


def _unresolved(weights: Layouts) -> Layouts:
    """The layouts, with format ``any`` for the matrices."""
    return tuple(
        (name, layout if name.startswith("bias") else MemoryDesc(layout.dims, layout.data_type))
        for name, layout in weights
    )
