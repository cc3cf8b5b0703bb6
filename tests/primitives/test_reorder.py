"""Reorder as a primitive. Its kernels must give the bits of NumPy's path, which a source of negative strides takes."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import rnnl
from rnnl import RUNTIME_DIM, InvalidArguments, Memory, MemoryDesc, Reorder
from rnnl.engines.cpu.target import isa

CPU = rnnl.Engine("cpu", threads=2)
STREAM = rnnl.Stream(CPU)
DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16, "u8": np.uint8, "s8": np.int8}
FLOATS = ("f32", "bf16", "f16")
SETS = list(dict.fromkeys(each.vectors.name for each in isa.on_host()))
TNC = MemoryDesc((2, 3, 4), "f32", "tnc")


def awkward(desc):
    """A Memory with random bits, so NaN and denormals, among ordinary numbers, ties and infinities."""
    rng = np.random.default_rng(0)
    memory = Memory(desc, CPU, rng.integers(0, 256, desc.size, np.uint8))
    if desc.data_type in FLOATS:
        values = memory.numpy()
        special = rng.choice([np.inf, -np.inf, np.nan, -np.nan, -0.0, 1e-39, -1e-38, 65520, 3e-8], desc.dims)
        for numbers in (rng.normal(size=desc.dims), rng.integers(-600, 600, desc.dims) / 2, special):
            chosen = rng.random(desc.dims) < 0.2
            with np.errstate(all="ignore"):
                values[chosen] = numbers[chosen]
    return memory


def data_attr(scale=63.3, shift=64.5):
    attr = rnnl.PrimitiveAttr()
    attr.set_rnn_data_qparams(scale, shift)
    return attr


def check(src_desc, dst_desc, attr=None, arg=None):
    """Compares every byte of the destination, gaps included."""
    src = awkward(src_desc)
    got, want = (np.full(dst_desc.size, 7, np.uint8) for _ in range(2))
    Reorder(src_desc, dst_desc, CPU, attr, arg=arg).execute(STREAM, {"src": src, "dst": Memory(dst_desc, CPU, got)})
    backwards = np.flip(np.flip(src.numpy()).copy())
    rnnl.reorder(backwards, Memory(dst_desc, CPU, want), attr=attr, arg=arg)
    np.testing.assert_array_equal(got, want, f"{src_desc} to {dst_desc}")


def packed(data_type, inputs, units, attr=None):
    data = "u8" if data_type == "s8" else data_type
    desc = rnnl.lstm_forward_desc(
        "forward_inference",
        "bidirectional_concat",
        src_layer=MemoryDesc((2, 2, inputs), data, "tnc"),
        weights_layer=MemoryDesc((1, 2, inputs, 4, units), data_type, "any"),
        weights_iter=MemoryDesc((1, 2, units, 4, units), data_type, "any"),
        dst_layer=MemoryDesc((2, 2, 2 * units), data, "tnc"),
    )
    return rnnl.PrimitiveDesc(desc, CPU, attr).arg_desc("weights_layer")


@pytest.mark.parametrize(("src", "dst"), list(itertools.product(DTYPES, repeat=2)))
def test_every_pair_of_types_in_many_layouts(src, dst):
    dims = (9, 19, 37)
    layouts = [{"format_tag": "tnc"}, {"format_tag": "ntc"}, {"strides": (900, 41, 1)}, {"strides": (800, 1, 21)}]
    for first, second in itertools.product(layouts, repeat=2):
        check(MemoryDesc(dims, src, **first), MemoryDesc(dims, dst, **second), data_attr())
    for dims in ((1, 1, 2), (3, 1, 5), (40, 50, 301)):  # the last takes two threads
        check(MemoryDesc(dims, src, "tnc"), MemoryDesc(dims, dst, "tnc"))


@pytest.mark.parametrize("name", SETS[1:])
def test_lesser_instruction_sets(name, monkeypatch):
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", name)
    dims = (5, 33, 100 + SETS.index(name))  # a plan of its own
    for src, dst in (("f32", "f16"), ("f16", "f32"), ("f32", "bf16"), ("f32", "u8")):
        check(MemoryDesc(dims, src, "tnc"), MemoryDesc(dims, dst, "ntc"), data_attr())


@pytest.mark.parametrize(("src", "dst"), [("f32", "s8"), ("s8", "f32"), ("u8", "bf16")])
def test_denormals_count_under_a_huge_scale(src, dst):
    check(MemoryDesc((4, 9, 70), src, "tnc"), MemoryDesc((4, 9, 70), dst, "tnc"), data_attr(8e37, 0.4))


@pytest.mark.parametrize("dst", [*FLOATS, "s8"])
@pytest.mark.parametrize("src", [*FLOATS, "s8"])
def test_weights(src, dst):
    for (inputs, units), tag in itertools.product([(32, 16), (37, 41), (1, 3)], ("ldigo", "ldgoi")):
        attr = None
        if "s8" in (src, dst):
            attr = data_attr()
            attr.set_rnn_weights_qparams(24, np.random.default_rng(1).uniform(1, 99, 4 * units))
        layout = packed(dst, inputs, units, attr if dst == "s8" else None)
        for into in (layout, MemoryDesc(layout.dims, dst, "ldigo"), MemoryDesc(layout.dims, dst, "ldgoi")):
            check(MemoryDesc(layout.dims, src, tag), into, attr, "weights_layer")


@pytest.mark.parametrize("src", FLOATS)
def test_f32_weights_that_are_stored_as_bf16(src):
    attr = rnnl.PrimitiveAttr()
    attr.set_fpmath_mode("bf16")
    layout = packed("f32", 37, 41, attr)
    for tag in ("ldigo", "ldgoi"):
        check(MemoryDesc(layout.dims, src, tag), layout)


def test_bytes_that_overlap_are_read_before_they_are_written():
    flat = np.arange(24, dtype=np.float32)
    ntc = MemoryDesc(TNC.dims, "f32", "ntc")
    args = {"src": Memory(TNC, CPU, flat), "dst": Memory(ntc, CPU, flat)}
    primitive = Reorder(TNC, ntc, CPU)
    for run in (primitive.bind(STREAM, args), lambda: primitive.execute(STREAM, args)):
        before = args["src"].numpy().copy()
        run()
        np.testing.assert_array_equal(args["dst"].numpy(), before)


def test_a_bound_reorder_follows_new_handles_and_keeps_its_scales():
    attr = data_attr(2, 1)
    src, dst = Memory(TNC, CPU), Memory(MemoryDesc(TNC.dims, "u8", "tnc"), CPU)
    run = Reorder(src.desc, dst.desc, CPU, attr).bind(STREAM, {"src": src, "dst": dst})
    attr.set_rnn_data_qparams(9, 9)
    src.set_data_handle(np.full(TNC.dims, 3, np.float32))
    run()
    assert (dst.numpy() == 7).all()
    dst.set_data_handle(bytes(24))
    with pytest.raises(InvalidArguments, match="dst: expected a writable"):
        run()


def test_windows_of_one_parent():
    parent = np.arange(24, dtype=np.float32).reshape(TNC.dims)
    left, right = (TNC.submemory_desc((2, 3, 2), (0, 0, first)) for first in (0, 2))
    want = np.concatenate([parent[..., 2:]] * 2, -1)
    Reorder(right, left, CPU).execute(STREAM, {"src": Memory(right, CPU, parent), "dst": parent})
    np.testing.assert_array_equal(parent, want)
    whole = Memory(TNC, CPU)
    run = Reorder(right, left, CPU).bind(STREAM, {"src": whole, "dst": whole})
    whole.set_data_handle(other := np.arange(24, dtype=np.float32).reshape(TNC.dims))
    run()
    np.testing.assert_array_equal(other, want)


def test_runtime_dims_and_arrays():
    src, dst = (MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, 4), data_type, "tnc") for data_type in ("f32", "f16"))
    primitive = Reorder(src, dst, CPU)
    for steps in (3, 0, 5):
        x, y = np.arange(steps * 8, dtype=np.float32).reshape(steps, 2, 4), np.zeros((steps, 2, 4), np.float16)
        primitive.execute(STREAM, {"src": x, "dst": y})
        np.testing.assert_array_equal(y, x)
    with pytest.raises(InvalidArguments, match="logical dims of dst"):
        primitive.execute(STREAM, {"src": x, "dst": y[:2]})


def test_bad_arguments_are_refused():
    primitive, x, y = Reorder(TNC, TNC, CPU), np.ones(TNC.dims, np.float32), np.zeros(TNC.dims, np.float32)
    primitive.execute(STREAM, {"src": y.copy(), "dst": y})
    for message, args in {
        "exactly src and dst": {"src": x},
        "mapping": [x, y],
        "src: expected data type f32": {"src": x.astype(np.float16), "dst": y},
        "src: expected MemoryDesc": {"src": Memory(MemoryDesc(TNC.dims, "f32", "ntc"), CPU), "dst": y},
        "dst: expected a writable": {"src": x, "dst": bytes(96)},
    }.items():
        for method in (primitive.execute, primitive.bind):
            with pytest.raises(InvalidArguments, match=message):
                method(STREAM, args)
    assert not y.any()
    for other in (MemoryDesc(TNC.dims, "f32", "any"), MemoryDesc((2, 3, 5), "f32", "tnc"), None):
        with pytest.raises(InvalidArguments, match="src_desc"):
            Reorder(other, TNC, CPU)


def test_the_function_compiles_only_once_it_is_repeated(monkeypatch):
    from rnnl.engines.cpu import reorder as kernels

    made, entry = [], kernels.entry
    monkeypatch.setattr(kernels, "entry", lambda *arguments: made.append(1) or entry(*arguments))
    dst = Memory(MemoryDesc((7, 11, 13), "u8", "tnc"), CPU)
    for call in range(12):
        rnnl.reorder(np.full(dst.desc.dims, call, np.float32), dst, attr=data_attr(2, 1))
        assert (dst.numpy() == 2 * call + 1).all()
        assert len(made) == (call >= 8)


@pytest.mark.parametrize("data_type", ["bf16", "u8"])
def test_on_a_gpu(gpu_engine, data_type):
    stream, values = rnnl.Stream(gpu_engine), np.arange(24, dtype=np.float32).reshape(TNC.dims)
    src, dst = Memory(TNC, gpu_engine), Memory(MemoryDesc(TNC.dims, data_type, "ntc"), gpu_engine)
    run = Reorder(TNC, dst.desc, gpu_engine).bind(stream, {"src": src, "dst": dst})
    Reorder(TNC, TNC, gpu_engine).execute(stream, {"src": Memory(TNC, CPU, values), "dst": src})
    run()
    stream.wait()
    np.testing.assert_array_equal(dst.numpy().astype(np.float32), values)
    with pytest.raises(InvalidArguments, match="stream"):
        Reorder(TNC, TNC, gpu_engine).execute(STREAM, {"src": src, "dst": src})
