"""The roles that a tensor can have, with their axes, and the one place where a tensor's name is read.

A name is ``[diff_]role[.path]``. Only a user's cell has paths, as it may have many tensors of one role.
"""

import functools
from enum import StrEnum, auto
from typing import NamedTuple

from rnnl.cells.tracing.tracer import CAPTURED, DERIVED

_GRADIENT = "diff_"


class Role(StrEnum):
    """What a tensor is for. The first ones are oneDNN's tensors, and the last four are those of users' cells alone."""

    src_layer = auto()
    src_iter = auto()
    src_iter_c = auto()
    attention = auto()
    seq_lengths = auto()
    mask = auto()
    resets = auto()
    weights_layer = auto()
    weights_iter = auto()
    weights_peephole = auto()
    weights_projection = auto()
    bias = auto()
    bias_iter = auto()
    dst_layer = auto()
    dst_iter = auto()
    dst_iter_c = auto()
    constants = auto()
    weights = auto()
    captured = CAPTURED  # an array that the step reads from its closure
    derived = DERIVED  # what a prelude computes from weights


class TensorKind(NamedTuple):
    """The axes of a role's tensors, and the layout that format ``any`` gives them unless they are packed."""

    axes: tuple[str | int, ...]  # fields of Sizes, or fixed numbers
    plain_tag: str

    @property
    def is_sequence(self) -> bool:
        return "steps" in self.axes

    @property
    def is_weight(self) -> bool:
        return "batch" not in self.axes


TENSORS = {  # of the built-in cells, in the order of the arguments
    "src_layer": TensorKind(("steps", "batch", "input"), "tnc"),
    "src_iter": TensorKind(("layers", "directions", "batch", "initial"), "ldnc"),
    "src_iter_c": TensorKind(("layers", "directions", "batch", "hidden"), "ldnc"),
    "attention": TensorKind(("steps", "batch", 1), "tnc"),
    "seq_lengths": TensorKind(("batch",), "x"),
    "mask": TensorKind(("steps", "batch"), "tn"),
    "resets": TensorKind(("steps", "batch"), "tn"),
    "weights_layer": TensorKind(("layers", "directions", "input", "gates", "hidden"), "ldigo"),
    "weights_iter": TensorKind(("layers", "directions", "initial", "gates", "hidden"), "ldigo"),
    "weights_peephole": TensorKind(("layers", "directions", 3, "hidden"), "ldgo"),
    "weights_projection": TensorKind(("layers", "directions", "hidden", "state"), "ldio"),
    "bias": TensorKind(("layers", "directions", "bias_rows", "hidden"), "ldgo"),
    "bias_iter": TensorKind(("layers", "directions", "gates", "hidden"), "ldgo"),
    "dst_layer": TensorKind(("steps", "batch", "output"), "tnc"),
    "dst_iter": TensorKind(("layers", "directions", "batch", "state"), "ldnc"),
    "dst_iter_c": TensorKind(("layers", "directions", "batch", "hidden"), "ldnc"),
}
KINDS = TENSORS | {  # by role. The states of a user's cell have no axes of layers and directions.
    Role.constants: TensorKind(("batch", "hidden"), "nc"),
    Role.weights: TensorKind((), "io"),
    Role.captured: TensorKind((), "io"),
    Role.derived: TensorKind((), "io"),
}
MATRICES = ("weights_layer", "weights_iter", "weights_projection")
PARAMETERS = (*MATRICES, "weights_peephole", "bias")
VALIDITY = {"seq_lengths": "s32", "mask": "u8", "resets": "u8"}  # with their only types; they have no gradient


def gradient_name(name: str) -> str:
    return _GRADIENT + name


def with_gradients(names: list[str]) -> list[str]:
    """These names, and then those of their gradients."""
    return names + [gradient_name(name) for name in names if name not in VALIDITY]


@functools.lru_cache(maxsize=1024)
def parse_name(name: str) -> tuple[Role, bool]:
    """A tensor's role, and whether it is a gradient. Raises ValueError if the name has no role."""
    return Role(name.removeprefix(_GRADIENT).partition(".")[0]), name.startswith(_GRADIENT)


def is_public_name(name: object) -> bool:
    """Whether a user can have a tensor of this name."""
    try:
        return isinstance(name, str) and parse_name(name)[0] not in (Role.captured, Role.derived)
    except ValueError:
        return False


# For front ends, which name their tensors before there is a descriptor. Whoever has one asks its Problem.


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> TensorKind:
    return KINDS[parse_name(name)[0]]


def is_sequence(name: str) -> bool:
    return "steps" in kind_of(name).axes


def is_weight(name: str) -> bool:
    return "batch" not in kind_of(name).axes


REQUIRED = ("src_layer", "weights_layer", "weights_iter")  # by every built-in cell
OPTIONAL = ("src_iter", "bias", "bias_iter", "dst_layer", "dst_iter", *VALIDITY)


class Extent(NamedTuple):
    """How often a cell's step runs."""

    steps: int
    batch: int
    layers: int = 1
    directions: int = 1


class Sizes(NamedTuple):
    """Every dimension of a built-in cell's tensors; ``SYMBOLS`` has oneDNN's names for them."""

    steps: int
    batch: int
    layers: int
    directions: int
    gates: int
    bias_rows: int
    input: int
    initial: int  # channels of the initial h
    hidden: int  # channels of a gate, and of c
    state: int  # channels of the h that a step makes
    output: int

    def dims(self, name: str) -> tuple[int, ...]:
        """The dims that the tensor of this name must have."""
        return tuple([getattr(self, axis) if isinstance(axis, str) else axis for axis in kind_of(name).axes])


SYMBOLS = dict(zip(Sizes._fields, ("T", "N", "L", "D", "G", "bias rows", "SLC", "SIC", "DHC", "DIC", "DLC")))
