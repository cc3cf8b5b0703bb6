"""The mathematics of every cell, forward and backward, written once.

A cell is one or two stages. Each stage follows one recurrent product and is element-wise, so the same function
runs on NumPy arrays and on LLVM vectors. It returns its results together with their pullback, which a forward
pass never calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rnnl.descriptors.enums import Activation
from rnnl.descriptors.rnn_desc import RnnDesc

Value = Any  # anything with + - * among its own kind and with floats


class Math(Protocol):
    def logistic(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def where_positive(self, x: Value, then: Value, otherwise: Value) -> Value: ...


class Inputs(NamedTuple):
    z: Sequence[Value]  # one for each of the stage's sums
    h: Value = None  # the previous step's h
    c: Value = None  # the LSTM's c, or the update gate on its way between the stages of a plain GRU
    peephole: Sequence[Value] = ()
    attention: Value = None
    alpha: Value = None


class Result(NamedTuple):
    out: Value  # the next stage's operand; that of the last stage is the new h
    c: Value
    pullback: Callable[[Value, Value], Inputs]  # from the gradients of out and c to those of the inputs


def _vanilla(m: Math, stage: Stage, x: Inputs) -> Result:
    (z,) = x.z
    if stage.activation == "relu":
        # Not alpha * z: with a slope of 0, that would turn -inf into NaN.
        h = m.where_positive(0 - z, m.where_positive(x.alpha * x.alpha, x.alpha * z, 0), z)
        return Result(h, None, lambda dh, _: Inputs([m.where_positive(z, dh, x.alpha * dh)]))
    if stage.activation == "tanh":
        h = m.tanh(z)
        return Result(h, None, lambda dh, _: Inputs([dh * (1 - h * h)]))
    h = m.logistic(z)
    return Result(h, None, lambda dh, _: Inputs([dh * h * (1 - h)]))


def _lstm(m: Math, stage: Stage, x: Inputs) -> Result:
    def peep(term: Value, gate: int, seen: Value) -> Value:
        return term + x.peephole[gate] * seen if stage.peephole else term

    i, f = m.logistic(peep(x.z[0], 0, x.c)), m.logistic(peep(x.z[1], 1, x.c))
    candidate = m.tanh(x.z[2])
    c = f * x.c + i * candidate
    o, squashed = m.logistic(peep(x.z[3], 2, c)), m.tanh(c)

    def pullback(dh: Value, dc: Value) -> Inputs:
        do = dh * squashed * o * (1 - o)
        dc = peep(dc + dh * o * (1 - squashed * squashed), 2, do)
        di, df = dc * candidate * i * (1 - i), dc * x.c * f * (1 - f)
        return Inputs(
            [di, df, dc * i * (1 - candidate * candidate), do],
            c=peep(peep(dc * f, 0, di), 1, df),
            peephole=[di * x.c, df * x.c, do * c] if stage.peephole else (),
        )

    return Result(o * squashed, c, pullback)


def _projection(m: Math, stage: Stage, x: Inputs) -> Result:
    return Result(x.z[0], None, lambda dh, _: Inputs([dh]))


def _gru_gates(m: Math, stage: Stage, x: Inputs) -> Result:
    """The update gate, and the reset gate applied to ``x.h``."""
    u, r = m.logistic(x.z[0]), m.logistic(x.z[1])
    return Result(r * x.h, u, lambda d, du: Inputs([du * u * (1 - u), d * x.h * r * (1 - r)], h=d * r))


def _gru_blend(m: Math, stage: Stage, x: Inputs) -> Result:
    """The candidate, blended with the old state by the update gate ``x.c``."""
    n = m.tanh(x.z[0])
    u = (1 - x.attention) * x.c if stage.attention else x.c

    def pullback(dh: Value, _: Value) -> Inputs:
        du = dh * (x.h - n)
        gradients = Inputs([dh * (1 - u) * (1 - n * n)], h=dh * u, c=du)
        return gradients._replace(c=du * (1 - x.attention), attention=0 - du * x.c) if stage.attention else gradients

    return Result(u * x.h + (1 - u) * n, None, pullback)


def _lbr_gru(m: Math, stage: Stage, x: Inputs) -> Result:
    """Both stages of a GRU at once: the reset gate acts on the recurrent product instead of on h."""
    gates = _gru_gates(m, stage, Inputs(x.z[:2], h=x.z[3]))
    blend = _gru_blend(m, stage, x._replace(z=[x.z[2] + gates.out], c=gates.c))

    def pullback(dh: Value, _: Value) -> Inputs:
        late = blend.pullback(dh, None)
        early = gates.pullback(late.z[0], late.c)
        return late._replace(z=[*early.z, late.z[0], early.h], c=None)

    return Result(blend.out, None, pullback)


class Sum(NamedTuple):
    """One argument of a stage: x·W for a gate, plus operand·U for a gate, plus a row of the bias, each optional."""

    input_gate: int | None
    recurrent_gate: int | None
    bias_row: int | None


@dataclass(frozen=True)
class Stage:
    """A product with ``matrix``, then ``function``. The first stage's operand is h, the second's the first's output."""

    function: Callable[[Math, Stage, Inputs], Result]
    sums: tuple[Sum, ...]
    matrix: str = "weights_iter"
    reads_h: bool = False
    reads_c: bool = False
    writes_c: bool = False
    linear: bool = False  # its pullback needs nothing from the forward pass
    peephole: bool = False
    attention: bool = False
    activation: Activation | None = None

    @property
    def input_gates(self) -> tuple[int, ...]:
        return tuple(term.input_gate for term in self.sums if term.input_gate is not None)

    @property
    def recurrent_gates(self) -> tuple[int, ...]:
        return tuple(term.recurrent_gate for term in self.sums if term.recurrent_gate is not None)

    @property
    def input_gates_differ(self) -> bool:
        """Whether some recurrent product has a gradient that no input product shares."""
        return any(term.input_gate != term.recurrent_gate for term in self.sums)

    @property
    def taped_planes(self) -> int:
        """How many values of each unit the pullback needs kept: the sums, then c."""
        return 0 if self.linear else len(self.sums) + self.reads_c

    def __repr__(self) -> str:
        """The same in every process, as it names compiled code."""
        return repr(vars(self) | {"function": self.function.__name__})

    def __call__(self, math: Math, inputs: Inputs) -> Result:
        return self.function(math, self, inputs)


def stages_of(desc: RnnDesc) -> tuple[Stage, ...]:
    def gates(*numbers: int) -> tuple[Sum, ...]:
        return tuple(Sum(gate, gate, gate) for gate in numbers)

    tensors = desc.tensors
    attention = "attention" in tensors
    if desc.cell_kind == "vanilla_rnn":
        return (Stage(_vanilla, gates(0), activation=desc.activation),)
    if desc.cell_kind == "lstm":
        lstm = Stage(_lstm, gates(0, 1, 2, 3), reads_c=True, writes_c=True, peephole="weights_peephole" in tensors)
        projection = Stage(_projection, (Sum(None, 0, None),), "weights_projection", linear=True)
        return (lstm, projection) if "weights_projection" in tensors else (lstm,)
    if desc.cell_kind in ("gru", "augru"):
        return (
            Stage(_gru_gates, gates(0, 1), reads_h=True, writes_c=True),
            Stage(_gru_blend, gates(2), reads_h=True, reads_c=True, attention=attention),
        )
    return (Stage(_lbr_gru, (*gates(0, 1), Sum(2, None, 2), Sum(None, 2, 3)), reads_h=True, attention=attention),)
