"""The enumerations of descriptors and queries."""

from collections.abc import Iterable
from enum import auto
from numbers import Integral

from rnnl.base.errors import mismatch
from rnnl.cells.kinds import Choice


class DataType(Choice):
    f32 = auto()
    bf16 = auto()
    f16 = auto()
    s32 = auto()
    s8 = auto()
    u8 = auto()

    @property
    def itemsize(self) -> int:
        return _ITEM_SIZES[self]


_ITEM_SIZES = {"f32": 4, "bf16": 2, "f16": 2, "s32": 4, "s8": 1, "u8": 1}


class FormatTag(Choice):
    """The order of the axes in memory, outermost first."""

    any = auto()
    x = auto()
    tn = auto()
    nt = auto()
    nc = auto()
    io = auto()
    tnc = auto()
    ntc = auto()
    ldnc = auto()
    ldigo = auto()
    ldgoi = auto()
    ldgo = auto()
    ldio = auto()
    ldoi = auto()


class FormatKind(Choice):
    undef = auto()
    any = auto()
    blocked = auto()
    rnn_packed = auto()


class PropKind(Choice):
    forward_inference = auto()
    forward_training = auto()
    backward = auto()


class Direction(Choice):
    left2right = auto()
    right2left = auto()
    bidirectional_concat = auto()
    bidirectional_sum = auto()
    unidirectional_left2right = "left2right"
    unidirectional_right2left = "right2left"


class RnnFlags(Choice):
    diff_weights_overwrite = auto()
    masked_output_repeat = auto()


def checked_flags(flags: object) -> frozenset[RnnFlags]:
    """The flags, from one flag or a collection. None means none, and so does 0, as oneDNN's programs write it."""
    if isinstance(flags, Integral) and flags:
        raise mismatch("flags", f"0, or flags by name ({', '.join(RnnFlags)}): they are not bits", repr(flags))
    if flags is None or isinstance(flags, Integral):
        return frozenset()
    given = flags if isinstance(flags, Iterable) and not isinstance(flags, str) else [flags]
    return frozenset(RnnFlags(flag) for flag in given)  # type: ignore[arg-type]


class ScratchpadMode(Choice):
    library = auto()
    user = auto()


class FpmathMode(Choice):
    """The least exact type to which the operands of an f32 product may be rounded."""

    strict = auto()
    bf16 = auto()
    f16 = auto()
    tf32 = auto()
    any = auto()


class EngineKind(Choice):
    cpu = auto()
    gpu = auto()


class Query(Choice):
    src_md = auto()
    weights_md = auto()
    dst_md = auto()
    diff_src_md = auto()
    diff_weights_md = auto()
    diff_dst_md = auto()
    workspace_md = auto()
    scratchpad_md = auto()
    impl_info = auto()
    prop_kind = auto()
    cell_kind = auto()
    direction = auto()
    memory_consumption = auto()
