"""oneDNN's tensors, and their axes."""

import functools
from typing import NamedTuple

from rnnl.cells.tracing.tracer import CAPTURED, DERIVED


class TensorKind(NamedTuple):
    axes: tuple[str | int, ...]  # fields of Sizes, or fixed numbers
    plain_tag: str


TENSORS = {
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
MATRICES = ("weights_layer", "weights_iter", "weights_projection")
PARAMETERS = (*MATRICES, "weights_peephole", "bias")
VALIDITY = {"seq_lengths": "s32", "mask": "u8", "resets": "u8"}  # with their only types; they have no gradient


# A user's cell has these too, and may have many of each, named by their paths. Its states have no layer or direction.
_OWN = {
    "constants": TensorKind(("batch", "hidden"), "nc"),
    **dict.fromkeys(("weights", CAPTURED, DERIVED), TensorKind((), "io")),
}


def role_of(name: str) -> str:
    return name.removeprefix("diff_").partition(".")[0]


def is_a_name(name: object) -> bool:
    return isinstance(name, str) and role_of(name) in (*TENSORS, "constants", "weights")


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> TensorKind:
    return TENSORS.get(role_of(name)) or _OWN[role_of(name)]


def is_sequence(name: str) -> bool:
    return "steps" in kind_of(name).axes


def is_weight(name: str) -> bool:
    return "batch" not in kind_of(name).axes


REQUIRED = ("src_layer", "weights_layer", "weights_iter", "dst_layer")  # by every built-in cell
OPTIONAL = ("src_iter", "bias", "bias_iter", "dst_iter", *VALIDITY)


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
        return tuple([getattr(self, axis) if isinstance(axis, str) else axis for axis in kind_of(name).axes])


SYMBOLS = dict(zip(Sizes._fields, ("T", "N", "L", "D", "G", "bias rows", "SLC", "SIC", "DHC", "DIC", "DLC")))
