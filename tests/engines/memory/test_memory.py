"""Memory and reorder."""

import array
import gc
import weakref

import numpy as np
import pytest
from helpers.harness import Setup, primitive_desc
from helpers.layouts import LAYOUTS, Guarded, memory_desc
from helpers.problems import VARIANTS, make

import rnnl
from rnnl import InvalidArguments, Memory, MemoryDesc

TNC, NTC = (MemoryDesc((2, 3, 4), "f32", tag) for tag in ("tnc", "ntc"))


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


class OnlyDlpack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_new_memory_is_zeroed_and_indexed_by_the_logical_dims(engine, layout):
    desc = memory_desc("src_layer", (2, 3, 4), "f32", layout)
    memory = Memory(desc, engine)
    view = memory.numpy()
    assert (memory.desc, view.shape, view.strides) == (desc, (2, 3, 4), tuple(4 * stride for stride in desc.strides))
    assert not view.any()


@pytest.mark.parametrize(
    ("data_type", "name"),
    [("f32", "float32"), ("f16", "float16"), ("bf16", "bfloat16"), ("s32", "int32"), ("s8", "int8"), ("u8", "uint8")],
)
def test_each_data_type_has_its_dtype(engine, data_type, name):
    if data_type == "bf16":
        pytest.importorskip("ml_dtypes")
    memory = rnnl.reorder(ramp(5), Memory(MemoryDesc((5,), data_type, "x"), engine))
    assert memory.numpy().dtype.name == name
    assert rnnl.reorder(memory, Memory(MemoryDesc((5,), "f32", "x"), engine)).numpy().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("export", [Memory.numpy, np.asarray, np.from_dlpack])
def test_exports_are_views(engine, export):
    memory = Memory(NTC, engine)
    view = export(memory)
    memory.numpy()[...] = ramp(2, 3, 4)
    np.testing.assert_array_equal(view, ramp(2, 3, 4))


@pytest.mark.parametrize("source", [np.asarray, OnlyDlpack, memoryview])
def test_arrays_are_wrapped_without_a_copy(engine, source):
    x = ramp(3, 2, 4)
    view = Memory(NTC, engine, source(x.transpose(1, 0, 2))).numpy()
    assert np.shares_memory(view, x)
    np.testing.assert_array_equal(view, x.transpose(1, 0, 2))


@pytest.mark.parametrize(
    "flat", [bytearray(96), bytearray(200), array.array("f", [0] * 24), np.zeros(30, np.float32)], ids=len
)
def test_a_flat_buffer_fits_any_descriptor(engine, flat):
    Memory(NTC, engine, flat).numpy()[...] = ramp(2, 3, 4)
    np.testing.assert_array_equal(np.frombuffer(flat, np.float32, 24), ramp(2, 3, 4).transpose(1, 0, 2).ravel())


def test_memory_keeps_its_buffer_alive(engine):
    x = ramp(2, 3, 4).copy()
    memory, alive = Memory(TNC, engine, x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    np.testing.assert_array_equal(memory.numpy(), ramp(2, 3, 4))


@pytest.mark.parametrize(
    ("desc", "data", "pattern"),
    [
        (TNC, ramp(3, 2, 4), r"\(2, 3, 4\).*\(3, 2, 4\)"),
        (NTC, ramp(3, 2, 4), r"\(2, 3, 4\).*\(3, 2, 4\)"),
        (NTC, ramp(2, 3, 4), r"strides \(4, 8, 1\).*\(12, 4, 1\)"),
        (TNC, ramp(2, 3, 4)[::-1], "strides"),
        (TNC, ramp(6, 4), "shape"),
        (TNC, np.zeros((2, 3, 4)), "f32.*float64"),
        (TNC, np.zeros(24), "f32.*float64"),
        (TNC, np.zeros(24, np.int32), "f32.*int32"),
        (TNC, np.zeros((2, 3, 4), np.dtype(np.float32).newbyteorder()), "f32"),
        (TNC, ramp(48)[::2], "shape"),
        (TNC, bytearray(95), "96 bytes.*95"),
        (TNC, np.ma.zeros((2, 3, 4), np.float32), "masked"),
        (TNC, ramp(2, 3, 4).tolist(), "list"),
        (TNC, "text", "str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_and_never_reinterpreted(engine, desc, data, pattern):
    with pytest.raises(InvalidArguments, match=f"data.*{pattern}"):
        Memory(desc, engine, data)


@pytest.mark.parametrize(
    "desc",
    [MemoryDesc((2, 3), "f32"), MemoryDesc((rnnl.RUNTIME_DIM, 3), "f32", "tn"), MemoryDesc((2**55,), "f32", "x"), None],
    ids=repr,
)
def test_what_cannot_be_allocated_is_refused(engine, desc):
    with pytest.raises(InvalidArguments):
        Memory(desc, engine)


@pytest.mark.parametrize("second", LAYOUTS[1:])
@pytest.mark.parametrize("first", LAYOUTS[1:])
def test_reorder_between_layouts(engine, first, second):
    w = ramp(2, 2, 5, 3, 7)
    source, target = (Guarded(memory_desc("weights_layer", w.shape, "f32", each), engine) for each in (first, second))
    rnnl.reorder(w, source.memory)
    target.remember()
    assert rnnl.reorder(source.memory, target.memory, stream=rnnl.Stream(engine)) is target.memory
    np.testing.assert_array_equal(target.read(), w)
    assert target.guards_are_intact()


def test_reorder_takes_float64_and_any_strides(engine):
    for x in (np.linspace(0, 1, 48).reshape(4, 3, 4)[::-2], np.broadcast_to(ramp(4), (2, 3, 4)), ramp(4, 3, 2).T):
        np.testing.assert_array_equal(rnnl.reorder(x, Memory(NTC, engine)).numpy(), x.astype(np.float32))


def test_reorder_within_one_buffer(engine):
    flat = ramp(24)
    result = rnnl.reorder(Memory(TNC, engine, flat), Memory(NTC, engine, flat))
    np.testing.assert_array_equal(result.numpy(), ramp(2, 3, 4))


@pytest.mark.parametrize(
    ("data_type", "values", "expected"),
    [
        ("s8", [0.5, 1.5, -2.5, 300, -np.inf], [0, 2, -2, 127, -128]),
        ("u8", [0.5, 1.5, -2.5, 300, np.inf], [0, 2, 0, 255, 255]),
        ("s32", [2.5, 3e9, -3e9], [2, 2**31 - 1, -(2**31)]),
        ("f16", [1 + 2**-11, 1 + 3 * 2**-11, 1e6], [1, 1 + 2**-9, np.inf]),
        ("bf16", [1 + 2**-8, 1 + 3 * 2**-8], [1, 1 + 2**-6]),
    ],
)
def test_reorder_rounds_to_even_and_saturates(engine, data_type, values, expected):
    if data_type == "bf16":
        pytest.importorskip("ml_dtypes")
    result = rnnl.reorder(np.array(values, np.float32), Memory(MemoryDesc((len(values),), data_type, "x"), engine))
    assert result.numpy().astype(np.float64).tolist() == expected


@pytest.mark.parametrize(("channels", "hidden"), [(1, 1), (16, 32), (35, 17)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_weights_come_back_as_they_went_in(best_isa, engine, variant, channels, hidden):
    problem = make(variant, "bidirectional_sum", input=channels, hidden=hidden)
    data = problem.data()
    passes = [("forward_inference", 0), ("backward", 0), ("backward", 2)]
    pds = [primitive_desc(problem, prop, Setup(best_isa, checkpoint=interval)) for prop, interval in passes]
    for name in data.keys() & {"weights_layer", "weights_iter", "weights_projection"}:
        source = data[name].astype(np.float64)
        for pd in pds:  # each packed layout is filled from the one before
            source = rnnl.reorder(source, Guarded(pd.arg_desc(name), engine, offset=4).memory)
            for layout in ("plain", "other"):
                plain = Memory(memory_desc(name, data[name].shape, "f32", layout), engine)
                np.testing.assert_array_equal(rnnl.reorder(source, plain).numpy(), data[name])


def test_packed_memory_has_no_array(best_isa, engine):
    desc = primitive_desc(make("lstm"), "forward_inference", Setup(best_isa)).arg_desc("weights_iter")
    for export in (Memory.numpy, np.asarray, np.from_dlpack):
        with pytest.raises(rnnl.Error, match="packed"):
            export(Memory(desc, engine))
    with pytest.raises(InvalidArguments, match="reorder"):
        Memory(desc, engine, np.zeros(desc.dims, np.float32))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"src": ramp(3, 2, 4)}, r"src.*\(2, 3, 4\).*\(3, 2, 4\)"),
        ({"src": ramp(4)}, "src"),
        ({"src": np.ones((2, 3, 4), complex)}, "src.*complex"),
        ({"src": None}, "src"),
        ({"dst": ramp(2, 3, 4)}, "dst.*Memory"),
        ({"arg": "weights"}, "arg"),
        ({"attr": 3}, "attr"),
        ({"stream": "cpu"}, "stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_reorders_write_nothing(engine, changes, pattern):
    target = Memory(TNC, engine)
    with pytest.raises(InvalidArguments, match=pattern):
        rnnl.reorder(**{"src": ramp(2, 3, 4), "dst": target} | changes)
    assert not target.numpy().any()


def test_reorder_refuses_a_target_that_cannot_hold_the_values(engine):
    with pytest.raises(InvalidArguments, match=r"dst.*read-only"):
        rnnl.reorder(ramp(2, 3, 4), Memory(TNC, engine, bytes(96)))
    with pytest.raises(InvalidArguments, match=r"dst.*overlap"):
        rnnl.reorder(ramp(2, 3, 4), Memory(MemoryDesc((2, 3, 4), "f32", strides=(4, 4, 1)), engine))
