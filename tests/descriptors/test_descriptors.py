"""Enumerations, errors, MemoryDesc and PrimitiveAttr."""

import copy
import enum
import pickle

import numpy as np
import pytest

import rnnl
from rnnl import RUNTIME_DIM, InvalidArguments, MemoryDesc

ENUMS = [kind for kind in vars(rnnl).values() if isinstance(kind, enum.EnumType)]
SAMPLES = [
    MemoryDesc(),
    MemoryDesc((2, 3, 4), "f32"),
    MemoryDesc((2, 3, 4), "f32", "tnc"),
    MemoryDesc((2, 3, 4), "f32", "ntc"),
    MemoryDesc((2, 3, 4), "u8", "tnc"),
    MemoryDesc((2, 3, 5), "f32", "tnc"),
    MemoryDesc((2, 3, 4), "f32", strides=(20, 5, 1)),
    MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, 4), "f32", "tnc"),
    MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, 4), "f32", "ntc"),
]


def test_the_errors_are_also_pythons_own():
    assert {rnnl.Error, ValueError} < set(InvalidArguments.__mro__)
    assert {rnnl.Error, NotImplementedError} < set(rnnl.Unimplemented.__mro__)


@pytest.mark.parametrize("kind", ENUMS)
def test_enumerations_are_strings_and_list_the_right_ones(kind):
    assert issubclass(kind, enum.StrEnum)
    assert all(member == member.name and kind(member.name) is member for member in kind)
    with pytest.raises(InvalidArguments, match="nonsense") as error:
        kind("nonsense")
    assert all(name in str(error.value) for name in kind.__members__)


@pytest.mark.parametrize(
    ("tag", "dims", "strides"),
    [
        ("x", (5,), (1,)),
        ("tn", (2, 3), (3, 1)),
        ("nt", (2, 3), (1, 2)),
        ("tnc", (2, 3, 4), (12, 4, 1)),
        ("ntc", (2, 3, 4), (4, 8, 1)),
        ("ldnc", (2, 3, 4, 5), (60, 20, 5, 1)),
        ("ldgo", (2, 3, 4, 5), (60, 20, 5, 1)),
        ("ldio", (2, 3, 4, 5), (60, 20, 5, 1)),
        ("ldoi", (2, 3, 4, 5), (60, 20, 1, 4)),
        ("ldigo", (2, 3, 4, 5, 6), (360, 120, 30, 6, 1)),
        ("ldgoi", (2, 3, 4, 5, 6), (360, 120, 1, 24, 4)),
    ],
)
def test_a_tag_orders_memory_and_not_the_dims(tag, dims, strides):
    desc = MemoryDesc(dims, "f32", tag)
    assert (desc.dims, desc.data_type, desc.format_kind, desc.strides) == (dims, "f32", "blocked", strides)
    assert desc.size == 4 * np.prod(dims)
    spelled_out = MemoryDesc(list(np.array(dims)), rnnl.DataType.f32, strides=strides)
    assert desc == spelled_out
    assert hash(desc) == hash(spelled_out)


def test_sizes_are_in_bytes():
    sizes = {kind: MemoryDesc((3,), kind, "x").size for kind in ("f32", "bf16", "f16", "s32", "s8", "u8")}
    assert sizes == {"f32": 12, "bf16": 6, "f16": 6, "s32": 12, "s8": 3, "u8": 3}
    assert MemoryDesc((2, 3), "f32", strides=(10, 2)).size == 4 * 15
    assert MemoryDesc((0, 3, 4), "f32", "tnc").size == 0


def test_the_zero_descriptor():
    zero = MemoryDesc()
    assert (bool(zero), zero.size, zero.dims, zero.format_kind) == (False, 0, (), "undef")
    assert MemoryDesc((0, 3), "f32", "tn")
    assert MemoryDesc((2, 3), "f32").format_kind == "any"


def test_different_descriptors_are_unequal():
    assert len(set(SAMPLES)) == len(SAMPLES)
    assert all((a == b) == (a is b) for a in SAMPLES for b in SAMPLES)
    assert SAMPLES[2] != (2, 3, 4)


def test_strides_of_size_one_axes_do_not_count():
    same = [MemoryDesc((5, 1, 4), "f32", tag) for tag in ("tnc", "ntc")]
    assert len({*same, MemoryDesc((5, 1, 4), "f32", strides=(4, 999, 1))}) == 1


@pytest.mark.parametrize("desc", SAMPLES, ids=repr)
def test_descriptors_are_frozen_picklable_and_readable(desc):
    for twin in (pickle.loads(pickle.dumps(desc)), copy.deepcopy(desc), eval(repr(desc), vars(rnnl).copy())):
        assert (twin, hash(twin), repr(twin)) == (desc, hash(desc), repr(desc))
    with pytest.raises(AttributeError):
        desc.dims = (1,)


@pytest.mark.parametrize(
    ("arguments", "strides", "pattern"),
    [
        (((2, -1), "f32"), None, r"dims\[1\].*-1"),
        (((2, 1.5), "f32"), None, r"dims\[1\].*1.5"),
        ((5, "f32"), None, "dims"),
        (("23", "f32"), None, "dims"),
        (((2, 3), "f64"), None, "data_type.*f32.*f64"),
        (((2, 3),), None, "data_type"),
        (((2, 3), "f32", "nchw"), None, "format_tag.*tnc.*nchw"),
        (((2, 3), "f32", "tnc"), None, "dims.*3.*tnc"),
        (((2, 3), "f32", "tn"), (3, 1), "strides"),
        (((2, 3), "f32"), (1,), "strides"),
        (((2, 3), "f32"), (-3, 1), "strides"),
        (((RUNTIME_DIM, 3), "f32"), (3, 1), "strides.*RUNTIME_DIM"),
        (((2**40, 2**40), "f32", "tn"), None, "dims.*overflow"),
        (((2**40, 2**40), "f32"), None, "dims.*overflow"),
        (((2**61,), "f32", "x"), None, "dims.*overflow"),
        (((2**64,), "u8", "x"), None, "dims"),
        (((3, 3), "f32"), (2**62, 1), "overflow"),
    ],
)
def test_bad_memory_descriptors_are_refused(arguments, strides, pattern):
    with pytest.raises(InvalidArguments, match=pattern):
        MemoryDesc(*arguments, strides=strides)


def test_runtime_dims_have_no_size():
    with pytest.raises(InvalidArguments, match="RUNTIME_DIM"):
        _ = MemoryDesc((RUNTIME_DIM, 3, 4), "f32", "tnc").size


def test_attributes_give_back_what_was_set():
    attr = rnnl.PrimitiveAttr()
    assert (attr.get_scratchpad_mode(), attr.get_checkpoint_interval()) == ("library", 0)
    attr.set_rnn_data_qparams(64, 128.5)
    attr.set_rnn_weights_qparams(24, np.array([1, 2, 4], np.float32))
    attr.set_rnn_weights_projection_qparams(0, [0.5])
    attr.set_scratchpad_mode("user")
    attr.set_checkpoint_interval(7)
    assert attr.get_rnn_data_qparams() == (64, 128.5)
    assert attr.get_rnn_weights_qparams() == (24, (1, 2, 4))
    assert attr.get_rnn_weights_projection_qparams() == (0, (0.5,))
    assert (attr.get_scratchpad_mode(), attr.get_checkpoint_interval()) == ("user", 7)
    assert pickle.loads(pickle.dumps(attr)) == attr != rnnl.PrimitiveAttr()
    assert "user" in repr(attr)


def test_attributes_copy_their_scales():
    attr, scales = rnnl.PrimitiveAttr(), np.ones(2)
    attr.set_rnn_weights_qparams(24, scales)
    scales[0] = 5
    assert attr.get_rnn_weights_qparams() == (24, (1, 1))


@pytest.mark.parametrize(
    ("setter", "arguments", "pattern"),
    [
        ("rnn_data_qparams", (0, 0), "scale"),
        ("rnn_data_qparams", (np.nan, 0), "scale"),
        ("rnn_data_qparams", (1, np.inf), "shift"),
        ("rnn_weights_qparams", (-1, [1]), "mask"),
        ("rnn_weights_qparams", (0, []), "scales"),
        ("rnn_weights_qparams", (0, ["a"]), "scales"),
        ("rnn_weights_projection_qparams", (8, [1, -1]), "scales"),
        ("scratchpad_mode", ("mine",), "library, user"),
        ("checkpoint_interval", (-1,), "steps"),
        ("checkpoint_interval", (2.5,), "steps"),
    ],
)
def test_bad_attributes_are_refused_and_change_nothing(setter, arguments, pattern):
    attr = rnnl.PrimitiveAttr()
    with pytest.raises(InvalidArguments, match=pattern):
        getattr(attr, f"set_{setter}")(*arguments)
    assert attr == rnnl.PrimitiveAttr()
