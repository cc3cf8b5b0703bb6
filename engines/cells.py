"""The mathematics of every cell, forward and backward, written once.

A cell is one or two stages. Each stage follows one recurrent product and is element-wise, so the same function
runs on NumPy arrays and on LLVM vectors. It returns its results together with their pullback, which a forward
pass never calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from rnnl.cells.kinds import Activation
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Sizes
from rnnl.engines.runtime.precision import RANGES, data_qparams, state_type

Value = Any  # anything with + - * among its own kind and with floats


class Math(Protocol):
    def logistic(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def round_to(self, x: Value, data_type: DataType) -> Value:
        """The nearest bf16 or f16 value, ties to even; for u8 or s8 the nearest whole number, given one in range."""

    def clamp(self, x: Value, low: Value, high: Value) -> Value: ...
    def where_positive(self, x: Value, then: Value, otherwise: Value) -> Value: ...


class Constants(NamedTuple):
    """The numbers among a descriptor's options. Kernels read them at run time, so a new value compiles nothing."""

    alpha: Value = None
    clip: Value = None
    cell_clip: Value = None
    proj_clip: Value = None
    scale: Value = None  # of integer states, as are the next two
    inverse_scale: Value = None
    shift: Value = None


class Inputs(NamedTuple):
    z: Sequence[Value]  # one for each of the stage's sums
    h: Value = None  # the previous step's h
    c: Value = None  # the LSTM's c, or the update gate on its way between the stages of a plain GRU
    peephole: Sequence[Value] = ()
    attention: Value = None
    constants: Constants = Constants()


class Result(NamedTuple):
    out: Value  # the next stage's operand; that of the last stage is the new h
    c: Value
    pullback: Callable[[Value, Value], Inputs]  # from the gradients of out and c to those of the inputs


Pullback = Callable[[Value], Value]


def _clipped(m: Math, z: Value, limit: Value, clips: bool) -> tuple[Value, Pullback]:
    if not clips:
        return z, lambda d: d
    return m.clamp(z, 0 - limit, limit), lambda d: m.where_positive(z - limit, 0, m.where_positive(0 - z - limit, 0, d))


def _activated(m: Math, kind: Activation, z: Value, alpha: Value) -> tuple[Value, Pullback]:
    if kind == "logistic":
        y = m.logistic(z)
        return y, lambda d: d * y * (1 - y)
    if kind == "tanh":
        y = m.tanh(z)
        return y, lambda d: d * (1 - y * y)
    if kind == "relu":
        below = m.where_positive(alpha * alpha, alpha * z, 0)  # a slope of 0 must not turn -inf into NaN
        return m.where_positive(0 - z, below, z), lambda d: m.where_positive(z, d, alpha * d)
    if kind == "identity":
        return z, lambda d: d
    slope = 1 / 5 if kind == "hard_sigmoid" else 1 / 6
    y = m.clamp(z * slope + 0.5, 0, 1)
    return y, lambda d: m.where_positive(y * (1 - y), d * slope, 0)


def _gate(m: Math, stage: Stage, kind: Activation, z: Value, constants: Constants) -> tuple[Value, Pullback]:
    z, unclip = _clipped(m, z, constants.clip, stage.clips_gates)
    y, back = _activated(m, kind, z, constants.alpha)
    return y, lambda d: unclip(back(d))


def _vanilla(m: Math, stage: Stage, x: Inputs) -> Result:
    h, back = _gate(m, stage, stage.activation, x.z[0], x.constants)
    return Result(h, None, lambda dh, _: Inputs([back(dh)]))


def _lstm(m: Math, stage: Stage, x: Inputs) -> Result:
    def peep(term: Value, gate: int, seen: Value) -> Value:
        return term + x.peephole[gate] * seen if stage.peephole else term

    i, back_i = _gate(m, stage, stage.gate_activation, peep(x.z[0], 0, x.c), x.constants)
    f, back_f = _gate(m, stage, stage.gate_activation, peep(x.z[1], 1, x.c), x.constants)
    if stage.input_forget:
        f = 1 - i
    candidate, back_candidate = _gate(m, stage, stage.activation, x.z[2], x.constants)
    c, unclip = _clipped(m, f * x.c + i * candidate, x.constants.cell_clip, stage.clips_state)
    o, back_o = _gate(m, stage, stage.gate_activation, peep(x.z[3], 2, c), x.constants)
    squashed, back_squashed = _activated(m, stage.output_activation, c, x.constants.alpha)

    def pullback(dh: Value, dc: Value) -> Inputs:
        do = back_o(dh * squashed)
        dc = unclip(peep(dc + back_squashed(dh * o), 2, do))
        if stage.input_forget:
            di, df = back_i(dc * (candidate - x.c)), dc * 0
        else:
            di, df = back_i(dc * candidate), back_f(dc * x.c)
        return Inputs(
            [di, df, back_candidate(dc * i), do],
            c=peep(peep(dc * f, 0, di), 1, df),
            peephole=[di * x.c, df * x.c, do * c] if stage.peephole else (),
        )

    return Result(o * squashed, c, pullback)


def _projection(m: Math, stage: Stage, x: Inputs) -> Result:
    h, unclip = _clipped(m, x.z[0], x.constants.proj_clip, stage.clips_state)
    return Result(h, None, lambda dh, _: Inputs([unclip(dh)]))


def _gru_gates(m: Math, stage: Stage, x: Inputs) -> Result:
    """The update gate, and the reset gate applied to ``x.h``."""
    (u, back_u), (r, back_r) = (_gate(m, stage, stage.gate_activation, z, x.constants) for z in x.z)
    return Result(r * x.h, u, lambda d, du: Inputs([back_u(du), back_r(d * x.h)], h=d * r))


def _gru_blend(m: Math, stage: Stage, x: Inputs) -> Result:
    """The candidate, blended with the old state by the update gate ``x.c``."""
    n, back_n = _gate(m, stage, stage.activation, x.z[0], x.constants)
    u = (1 - x.attention) * x.c if stage.attention else x.c

    def pullback(dh: Value, _: Value) -> Inputs:
        du = dh * (x.h - n)
        gradients = Inputs([back_n(dh * (1 - u))], h=dh * u, c=du)
        return gradients._replace(c=du * (1 - x.attention), attention=0 - du * x.c) if stage.attention else gradients

    return Result(u * x.h + (1 - u) * n, None, pullback)


def _lbr_gru(m: Math, stage: Stage, x: Inputs) -> Result:
    """Both stages of a GRU at once: the reset gate acts on the recurrent product instead of on h."""
    gates = _gru_gates(m, stage, x._replace(z=x.z[:2], h=x.z[3]))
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
    peephole: bool = False
    attention: bool = False
    activation: Activation = Activation.tanh
    gate_activation: Activation = Activation.logistic
    output_activation: Activation = Activation.tanh
    state_type: DataType = DataType.f32  # h and the output hold its values: for u8 and s8, the integers themselves
    input_forget: bool = False
    clips_gates: bool = False
    clips_state: bool = False  # the LSTM's c, or the projected h

    def units(self, sizes: Sizes) -> int:
        return sizes.state if self.matrix == "weights_projection" else sizes.hidden

    @property
    def input_gates(self) -> tuple[int, ...]:
        return tuple(sorted(term.input_gate for term in self.sums if term.input_gate is not None))

    @property
    def recurrent_gates(self) -> tuple[int, ...]:
        return tuple(sorted(term.recurrent_gate for term in self.sums if term.recurrent_gate is not None))

    @property
    def input_gates_differ(self) -> bool:
        """Whether some recurrent product has a gradient that no input product shares."""
        return any(term.input_gate != term.recurrent_gate for term in self.sums)

    @property
    def taped_planes(self) -> int:
        """How many values of each unit the pullback needs kept: the sums, then c."""
        linear = self.matrix == "weights_projection" and not self.clips_state
        return 0 if linear else len(self.sums) + self.reads_c

    def __repr__(self) -> str:
        """The same in every process, as it names compiled code."""
        return repr(vars(self) | {"function": self.function.__name__})

    def __call__(self, math: Math, inputs: Inputs) -> Result:
        """The function, within the rounding of its type, through which gradients pass unchanged."""
        constants, limits = inputs.constants, RANGES.get(self.state_type)
        if limits and self.reads_h:
            inputs = inputs._replace(h=(inputs.h - constants.shift) * constants.inverse_scale)
        result = self.function(math, self, inputs)
        out = math.clamp(result.out * constants.scale + constants.shift, *limits) if limits else result.out
        return result if self.state_type == "f32" else result._replace(out=math.round_to(out, self.state_type))


def constants_of(desc: RnnDesc, attr: Attributes) -> Constants:
    options, (scale, shift) = desc.options, data_qparams(attr)
    clips = (limit or 0.0 for limit in (options.clip, options.cell_clip, options.proj_clip))
    return Constants._make((options.alpha, *clips, scale, 1 / scale, shift))


def stages_of(desc: RnnDesc) -> tuple[Stage, ...]:
    def gates(*numbers: int) -> tuple[Sum, ...]:
        return tuple(Sum(gate, gate, gate) for gate in numbers)

    tensors, options = desc.tensors, desc.options
    attention, peephole = "attention" in tensors, "weights_peephole" in tensors
    stage = partial(
        Stage,
        activation=options.activation,
        gate_activation=options.gate_activation,
        output_activation=options.output_activation,
        state_type=state_type(desc),
        input_forget=options.input_forget,
        clips_gates=bool(options.clip),
    )
    if desc.cell_kind == "vanilla_rnn":
        return (stage(_vanilla, gates(0)),)
    if desc.cell_kind == "lstm":
        clips_c, clips_h = bool(options.cell_clip), bool(options.proj_clip)
        lstm = stage(_lstm, gates(0, 1, 2, 3), reads_c=True, writes_c=True, peephole=peephole, clips_state=clips_c)
        projection = stage(_projection, (Sum(None, 0, None),), "weights_projection", clips_state=clips_h)
        return (lstm, projection) if "weights_projection" in tensors else (lstm,)
    update_and_reset = gates(1, 0) if options.reset_gate_first else gates(0, 1)
    if desc.cell_kind in ("gru", "augru"):
        return (
            stage(_gru_gates, update_and_reset, reads_h=True, writes_c=True),
            stage(_gru_blend, gates(2), reads_h=True, reads_c=True, attention=attention),
        )
    sums = (*update_and_reset, Sum(2, None, 2), Sum(None, 2, 3))
    return (stage(_lbr_gru, sums, reads_h=True, attention=attention),)
