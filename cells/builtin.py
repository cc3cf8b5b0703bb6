"""The built-in cells: their forward equations, and the oneDNN tensors that those read and write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rnnl.cells.graph import Builder, Channels, Graph, State, Term
from rnnl.cells.kinds import Activation, CellKind
from rnnl.cells.operations import Op
from rnnl.cells.options import CellOptions, options_among
from rnnl.cells.windows import Window


class StepInputs(NamedTuple):
    """What a cell's equations are given, and the parts that they share. An optional tensor that is absent is None."""

    options: CellOptions
    x: Term
    h: Term
    c: Term
    w: Window  # (inputs, gates, units), as is u
    u: Window
    b: Window
    b_iter: Window | None  # a second bias, which goes with the recurrent product, as in PyTorch and cuDNN
    peephole: Window | None
    projection: Window | None
    attention: Term | None
    x_by_gate: tuple[Term, ...] = ()  # what each gate's product reads in place of x, as under a dropout mask of its own
    h_by_gate: tuple[Term, ...] = ()

    def x_for(self, gate: int) -> Term:
        return self.x_by_gate[gate] if self.x_by_gate else self.x

    def h_for(self, gate: int) -> Term:
        return self.h_by_gate[gate] if self.h_by_gate else self.h

    def bias(self, gate: int) -> Term:
        """The sum of a gate's biases."""
        return self.x.like(self.b[gate]) + (self.b_iter[gate] if self.b_iter else 0)

    def z(self, gate: int) -> Term:
        """The argument of a gate's activation."""
        return self.bias(gate) + self.x_for(gate) @ self.w[:, gate] + self.h_for(gate) @ self.u[:, gate]

    def gate(self, z: Term) -> Term:
        return self.activated(self.options.gate_activation, self.clipped("clip", z))

    def candidate(self, z: Term) -> Term:
        return self.activated(self.options.activation, self.clipped("clip", z))

    def clipped(self, option: str, z: Term) -> Term:
        """``z`` within the limit that this option sets, if it is given."""
        limit = getattr(self.options, option)
        if not limit:
            return z
        return z.apply(Op.clip, -z.number_like(option, limit), z.number_like(option, limit))

    def activated(self, kind: Activation, z: Term) -> Term:
        if kind in ("logistic", "tanh"):
            return z.apply(Op[kind])
        if kind == "identity":
            return z
        if kind == "relu":
            slope = z.number_like("alpha", self.options.alpha)
            below = (slope * slope > 0).where(slope * z, 0)  # a slope of 0 must not turn -inf into NaN
            return (z < 0).where(below, z).with_gradient_of((z > 0).where(z, slope * z))
        line = z * (1 / 5 if kind == "hard_sigmoid" else 1 / 6) + 0.5
        y = line.apply(Op.clip, 0, 1)
        return y.with_gradient_of((y * (1 - y) > 0).where(line, 0))  # none at the corners


def vanilla_rnn(s: StepInputs) -> tuple[Term, ...]:
    return (s.candidate(s.z(0)),)


def lstm(s: StepInputs) -> tuple[Term, ...]:
    def gate(number: int, peephole: int, c: Term) -> Term:
        return s.gate(s.z(number) + s.peephole[peephole] * c if s.peephole else s.z(number))

    i = gate(0, 0, s.c)
    f = 1 - i if s.options.input_forget else gate(1, 1, s.c)
    c = s.clipped("cell_clip", f * s.c + i * s.candidate(s.z(2)))
    h = gate(3, 2, c) * s.activated(s.options.output_activation, c)
    return s.clipped("proj_clip", h @ s.projection) if s.projection else h, c


def gru(s: StepInputs) -> tuple[Term, ...]:
    return _blend(s, lambda reset: s.bias(2) + s.x_for(2) @ s.w[:, 2] + (reset * s.h_for(2)) @ s.u[:, 2])


def lbr_gru(s: StepInputs) -> tuple[Term, ...]:
    """A GRU that is linear before the reset: the gate multiplies the recurrent product, not its operand."""
    recurrent = (s.b_iter[2] if s.b_iter else s.b[3]) + s.h_for(2) @ s.u[:, 2]
    return _blend(s, lambda reset: s.b[2] + s.x_for(2) @ s.w[:, 2] + reset * recurrent)


def _blend(s: StepInputs, candidate_sum: Callable[[Term], Term]) -> tuple[Term, ...]:
    """The new h of either GRU. They differ in how the reset gate enters the argument of the candidate."""
    update, reset = (s.gate(s.z(gate)) for gate in ((1, 0) if s.options.reset_gate_first else (0, 1)))
    if s.attention:
        update = (1 - s.attention) * update
    candidate = s.candidate(candidate_sum(reset))
    return (update * s.h + (1 - update) * candidate,)


class BuiltIn(NamedTuple):
    equations: Callable[[StepInputs], tuple[Term, ...]]  # to the new h, which is also the output, and the new c
    gates: int
    bias_rows: int
    options: tuple[str, ...]
    mixes_h: bool  # h is used outside a product too
    required: tuple[str, ...] = ()  # the tensors that it needs, besides those that every cell has
    optional: tuple[str, ...] = ()  # the further tensors that it may be given


_LSTM_OPTIONS = tuple(name for name in CellOptions._fields if name not in ("beta", "reset_gate_first"))
_LSTM_TENSORS = ("src_iter_c", "dst_iter_c", "weights_peephole", "weights_projection")
_GRU_OPTIONS = ("activation", "alpha", "clip", "gate_activation", "reset_gate_first")

CELLS = {
    CellKind.vanilla_rnn: BuiltIn(vanilla_rnn, 1, 1, ("activation", "alpha", "clip", "beta"), False),
    CellKind.lstm: BuiltIn(lstm, 4, 4, _LSTM_OPTIONS, False, optional=_LSTM_TENSORS),
    CellKind.gru: BuiltIn(gru, 3, 3, _GRU_OPTIONS, True),
    CellKind.lbr_gru: BuiltIn(lbr_gru, 3, 4, _GRU_OPTIONS, True),
    CellKind.augru: BuiltIn(gru, 3, 3, _GRU_OPTIONS, True, ("attention",)),
    CellKind.lbr_augru: BuiltIn(lbr_gru, 3, 4, _GRU_OPTIONS, True, ("attention",)),
}


def checked_options(cell: CellKind, projects: bool, given: Mapping[str, object]) -> CellOptions:
    return options_among(CELLS[cell].options, cell, projects, given)


class Widths(NamedTuple):
    input: int
    initial: int  # of the h that the first step reads
    hidden: int  # of the gates
    state: int  # of the new h, after any projection


@functools.lru_cache(maxsize=256)
def built_in_graph(kind: CellKind, options: CellOptions, widths: Widths, tensors: frozenset[str]) -> Graph:
    """The graph of a built-in cell. ``tensors`` has the names of the optional tensors that are present."""
    cell = CELLS[kind]
    channels, initial, hidden, state = widths
    builder = Builder()
    inputs = {"src_layer": builder.add(Op.input, (), channels, ("src_layer", 0))}
    if "attention" in tensors:
        inputs["attention"] = builder.add(Op.input, (), 1, ("attention", 0))
    h = builder.add(Op.state, (), initial, 0)
    c = builder.add(Op.state, (), hidden, 1)

    def optional(name: str, *dims: int) -> Window | None:
        return Window.whole(name, dims) if name in tensors else None

    step = StepInputs(
        options,
        inputs["src_layer"],
        h,
        c,
        Window.whole("weights_layer", (channels, cell.gates, hidden)),
        Window.whole("weights_iter", (initial, cell.gates, hidden)),
        Window.whole("bias", (cell.gates if "bias_iter" in tensors else cell.bias_rows, hidden)),
        optional("bias_iter", cell.gates, hidden),
        optional("weights_peephole", 3, hidden),
        optional("weights_projection", hidden, state),
        inputs.get("attention"),
    )
    new = cell.equations(step)
    states = [
        State(f"src_iter{suffix}", f"dst_iter{suffix}", 0, old.number, value.number)
        for suffix, old, value in zip(("", "_c"), (h, c), new)
    ]
    if initial != state:  # a single step from an h of another width, which is then a constant
        unread = builder.add(Op.state, (), state, len(states))
        states.append(State("", "dst_iter", 0, unread.number, new[0].number))
        states[0] = State("src_iter", "", 0, h.number, h.number)
    return Graph(
        tuple(builder.nodes),
        tuple(Channels(name, 0, term.number) for name, term in inputs.items()),
        tuple(states),
        (Channels("dst_layer", 0, new[0].number),),
        narrow=("src_layer", "src_iter", "dst_layer", "dst_iter"),
        stacks=True,
    )
