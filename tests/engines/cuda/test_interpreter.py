"""The PTX interpreter against NumPy and Python's integers, and against planted faults."""

import itertools
import math
import re

import ml_dtypes
import numpy as np
import pytest
from helpers.ptx import Device, Fault

BF16 = ml_dtypes.bfloat16
FRAME = """.version 8.0
.target sm_80
.address_size 64
.const .align 4 .b8 table[16] = {1, 0, 0, 0, 2, 1};
.extern .shared .align 16 .b8 dynamic[];
.visible .entry probe(.param .u64 probe_data)
{
.reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<99>, %t, %own; .reg .b64 %rd<9>, %data, %mine;
.shared .align 16 .b8 tile[1024];
ld.param.u64 %data, [probe_data]; mov.u32 %t, %tid.x;
mad.wide.u32 %mine, %t, ROW, %data; mad.lo.u32 %own, %t, 4, tile;
BODY
ret;
}"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def upload(device, array):
    address = device.allocate(array.nbytes)
    device.write(address, array)
    return address


def run(body, rows=None, blocks=1, shared_bytes=0):
    """Thread %t has its row at %mine, and a word of `tile` at %own. Returns the rows afterwards."""
    rows = np.zeros((64, 1), "u4") if rows is None else rows
    device = Device()
    device.step_limit = 100_000
    kernel = device.load(FRAME.replace("BODY", body).replace("ROW", str(rows[0].nbytes)))
    address = upload(device, rows)
    device.launch(kernel, (blocks, 1, 1), (len(rows), 1, 1), shared_bytes, [address])
    return device.read(address, rows.nbytes).view(rows.dtype).reshape(rows.shape)


def evaluate(body, *columns):
    """Column i of 32-bit values is in %r<i> for the body; returns the first four of those registers afterwards."""
    rows = np.zeros((len(columns[0]), 12), "u4")
    rows[:, : len(columns)] = np.stack([column.view("u4") for column in columns], 1)
    loads = "".join(f"ld.global.u32 %r{i}, [%mine+{4 * i}];" for i in range(12))
    return run(f"{loads}\n{body};\nst.global.v4.u32 [%mine], {{%r0, %r1, %r2, %r3}};", rows).T[:4].copy()


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def byte(x, i):
    return x >> 8 * i & 255


def permuted(a, b, c):
    picks = [(byte(b << 32 | a, c >> 4 * i & 7), c >> 4 * i & 8) for i in range(4)]
    return sum((255 * (x > 127) if sign else x) << 8 * i for i, (x, sign) in enumerate(picks))


INTEGER = {
    "mad.lo.s32 D, A, B, C": lambda a, b, c: a * b + c,
    "mul.hi.s32 D, A, B": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mul.wide.u32 %rd0, A, B; mul.hi.u64 %rd0, %rd0, -3; mov.b64 {_, D}, %rd0": lambda a, b, c: (
        a * b * (2**64 - 3) >> 96
    ),
    "cvt.s64.s32 %rd0, A; shr.u64 %rd0, %rd0, 20; cvt.u32.u64 D, %rd0": lambda a, b, c: signed(a) >> 20,
    "div.s32 D, A, B": lambda a, b, c: int(signed(a) / signed(b)) if b else -1,
    "rem.s32 D, A, B": lambda a, b, c: int(math.fmod(signed(a), signed(b))) if b else -1,
    "div.u32 D, A, B": lambda a, b, c: a // b if b else -1,
    "shl.b32 D, A, B": lambda a, b, c: a << min(b, 32),
    "shr.s32 D, A, B": lambda a, b, c: signed(a) >> b,
    "shr.u32 D, A, B": lambda a, b, c: a >> b,
    "min.s32 D, A, B; max.u32 D, D, C": lambda a, b, c: max(min(a, b, key=signed), c),
    "abs.s32 D, A; neg.s32 D, D": lambda a, b, c: -abs(signed(a)),
    "popc.b32 D, A": lambda a, b, c: a.bit_count(),
    "clz.b32 D, A": lambda a, b, c: 32 - a.bit_length(),
    "bfind.u32 D, A": lambda a, b, c: a.bit_length() - 1,
    "bfe.u32 D, A, B, C": lambda a, b, c: (a >> b % 256) % 2 ** (c % 256),
    "bfe.s32 D, A, B, C": lambda a, b, c: signed(signed(a) >> b % 256, c % 256) if c % 256 else 0,
    "bfi.b32 D, A, B, C, 5": lambda a, b, c: b & ~(31 << c % 256) | a % 32 << c % 256,
    "prmt.b32 D, A, B, C": permuted,
    "shf.l.wrap.b32 D, A, B, C": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 D, A, B, C": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "lop3.b32 D, A, B, C, 0xCA": lambda a, b, c: a & b | ~a & c,
    "dp4a.u32.s32 D, A, B, C": lambda a, b, c: c + sum(byte(a, i) * signed(byte(b, i), 8) for i in range(4)),
    "cvt.s32.s8 D, A": lambda a, b, c: signed(a, 8),
    "cvt.sat.u8.s32 D, A": lambda a, b, c: min(max(signed(a), 0), 255),
    "ld.global.s8 D, [%mine+1]": lambda a, b, c: signed(byte(a, 1), 8),
    "mov.b32 {%h0, %h1}, A; shr.s16 %h1, %h1, 3; mov.b32 D, {%h1, %h0}": lambda a, b, c: (
        a << 16 | (signed(a) >> 19) % 65536
    ),
    "setp.lo.u32 %p0, A, B; setp.ge.and.s32 %p1, A, C, !%p0; selp.b32 D, 7, -1, %p1": (
        lambda a, b, c: 7 if a >= b and signed(a) >= signed(c) else -1
    ),
    "{ .reg .pred p; setp.eq.u32 p, B, 1; @!p mov.u32 D, 9; }  not.b32 D, D": lambda a, b, c: ~(a if b == 1 else 9),
}


def with_registers(text):
    return re.sub(r"\b[ABCD]\b", lambda name: f"%r{'ABC'.index(name[0].replace('D', 'A'))}", text)


@pytest.mark.parametrize("text", INTEGER)
def test_integer_instructions(text, rng):
    edges = list(itertools.product([0, 1, 7, 31, 32, 2**31, 2**32 - 1, 0x89ABCDEF], repeat=3))
    cases = np.concatenate([edges, rng.integers(2**32, size=(100, 3))]).astype("u4")
    expected = [INTEGER[text](*case) % 2**32 for case in cases.tolist()]
    assert evaluate(with_registers(text), *cases.T.copy())[0].tolist() == expected


def rounded_down(exact):
    nearest = exact.astype("f4")
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


FLOAT = {  # what to expect of float64 arguments, and the relative tolerance
    "fma.rn.f32 D, A, B, C": (lambda a, b, c: a * b + c, 0),
    "fma.rm.f32 D, A, B, C": (lambda a, b, c: rounded_down(a * b + c), 0),
    "mul.rp.f32 D, A, B": (lambda a, b, c: -rounded_down(-a * b), 0),
    "div.rn.f32 D, A, B": (lambda a, b, c: a / b, 0),
    "rcp.rn.f32 D, A; neg.f32 D, D": (lambda a, b, c: -1 / a, 0),
    "add.sat.f32 D, A, 0f3F000000": (lambda a, b, c: np.nan_to_num(np.clip(a + 0.5, 0, 1)), 0),
    "abs.ftz.f32 D, A": (lambda a, b, c: np.where(abs(a) < 2.0**-126, 0, abs(a)), 0),
    "min.f32 D, A, B": (lambda a, b, c: np.fmin(a, b), 0),
    "max.NaN.f32 D, A, B": (lambda a, b, c: np.maximum(a, b), 0),
    "copysign.f32 D, A, B": (lambda a, b, c: np.copysign(b, a), 0),
    "ex2.approx.f32 D, A": (lambda a, b, c: np.exp2(a), 2e-7),
    "lg2.approx.f32 D, A": (lambda a, b, c: np.log2(a), 2e-7),
    "tanh.approx.ftz.f32 D, A": (lambda a, b, c: np.where(abs(a) < 2.0**-126, 0, np.tanh(a)), 2**-11),
    "setp.ltu.f32 %p0, A, B; selp.f32 D, 1.0, 0.0, %p0": (lambda a, b, c: ~(a >= b), 0),
    "setp.ne.f32 %p0, A, B; selp.f32 D, 1.0, 0.0, %p0": (lambda a, b, c: (a < b) | (a > b), 0),
    "testp.finite.f32 %p0, A; selp.f32 D, 1.0, 0.0, %p0": (lambda a, b, c: np.isfinite(a), 0),
    "cvt.rmi.f32.f32 D, A": (lambda a, b, c: np.floor(a), 0),
    "cvt.rni.sat.s8.f32 D, A; cvt.rn.f32.s32 D, D": (lambda a, b, c: np.clip(np.nan_to_num(a), -128, 127).round(), 0),
    "cvt.rn.f16.f32 %h0, A; cvt.f32.f16 D, %h0": (lambda a, b, c: a.astype("f2"), 0),
    "cvt.rn.bf16.f32 %h0, A; mov.b32 D, {0, %h0}": (lambda a, b, c: a.astype(BF16), 0),
    "cvt.rn.bf16x2.f32 D, A, B; shl.b32 D, D, 16": (lambda a, b, c: b.astype(BF16), 0),
    "cvt.rz.bf16.f32 %h0, A; cvt.f32.bf16 D, %h0": (
        lambda a, b, c: (a.astype("f4").view("u4") >> 16 << 16).view("f4"),
        0,
    ),
    "cvt.rna.tf32.f32 D, A": (lambda a, b, c: (a.astype("f4").view("u4") + 4096 >> 13 << 13).view("f4"), 0),
}


@pytest.mark.parametrize("text", FLOAT)
def test_float_instructions(text, rng):
    edges = list(itertools.product([0, -2.5, 1 + 2**-8, 1 + 2**-11, 1e-40, 81920, -np.inf, np.nan], repeat=3))
    cases = np.concatenate([edges, rng.normal(size=(200, 3)) * 3]).astype("f4").T.copy()
    function, tolerance = FLOAT[text]
    with np.errstate(all="ignore"):
        expected = function(*cases.astype("f8")).astype("f4")
    np.testing.assert_allclose(evaluate(with_registers(text), *cases)[0].view("f4"), expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", lambda t: t ^ 5),
        ("shfl.sync.down.b32 %r0|%p0, %t, 3, 31, -1; @!%p0 mov.u32 %r0, 99", lambda t: t + 3 if t % 32 < 29 else 99),
        ("shfl.sync.up.b32 %r0, %t, 2, 0x1800, -1", lambda t: t - 2 if t % 8 >= 2 else t),
        ("redux.sync.add.s32 %r0, %t, -1", lambda t: sum(range(t & 32, (t & 32) + 32))),
        ("shfl.sync.idx.b32 %r0, %t, 3, 0x101f, -1", lambda t: t // 16 * 16 + 3),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1", lambda t: 2**32 - 1 if t < 32 else 7),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1", lambda t: t < 32),
        (  # the lanes leave the loop at different times, and some come to the shuffle by a later block
            "L: add.u32 %r0, %r0, 2; setp.lt.u32 %p0, %r0, %t; @%p0 bra L; setp.gt.u32 %p0, %t, 40; @%p0 bra FAR;"
            "JOIN: shfl.sync.bfly.b32 %r0, %r0, 8, 31, -1; bra END; FAR: mov.u32 %r0, 1; bra JOIN; END: mov.u32 %r1, 0",
            lambda t: 1 if t ^ 8 > 40 else max(2, (t ^ 8) + t % 2),
        ),
        (
            "and.b32 %r1, %t, 1; T: .branchtargets X, Y; brx.idx %r1, T;X: add.u32 %r0, %r0, 1; Y: add.u32 %r0, %r0, 2",
            lambda t: 3 - t % 2,
        ),
        (
            "and.b32 %r1, %t, 3; mad.wide.u32 %rd0, %r1, 4, table; ld.const.u32 %r0, [%rd0]",
            lambda t: [1, 258, 0, 0][t % 4],
        ),
        (
            "st.shared.u32 [%own], %t; bar.warp.sync -1; xor.b32 %r1, %t, 1; cvta.shared.u64 %rd0, tile;"
            "mad.wide.u32 %rd0, %r1, 4, %rd0; ld.u32 %r0, [%rd0]",
            lambda t: t ^ 1,
        ),
        (
            "setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [tile], 0; bar.sync 0; atom.shared.add.u32 %r1, [tile], %t;"
            "bar.sync 0; red.shared.max.s32 [tile], -1; bar.sync 0; ld.volatile.shared.u32 %r0, [tile]",
            lambda t: sum(range(64)),
        ),
    ],
)
def test_cooperation_and_control_flow(text, expected):
    assert evaluate(text, np.zeros(64, "u4"))[0].tolist() == [expected(t) for t in range(64)]


def fragments(matrix, shape, strides):
    """[register, lane], by a CuTe layout: lane, then value, to the index in the column-major matrix."""
    index = np.tensordot(strides, np.indices(shape), 1).reshape(32, -1, order="F")
    return np.ascontiguousarray(matrix.ravel("F")[index]).view("u4").T.copy()


MMA_LAYOUTS = {  # of A as M x K and of B as N x K, as CUTLASS states them in mma_traits_sm80.hpp
    8: (((4, 8, 2, 2), (16, 1, 8, 64)), ((4, 8, 2), (8, 1, 32))),
    16: (((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64))),
    32: (((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)), ((4, 8, 4, 2), (32, 1, 8, 128))),
}
ACCUMULATOR = (4, 8, 2, 2), (32, 1, 16, 8)
DTYPES = {"bf16": BF16, "f16": "f2", "tf32": "f4", "s8": "i1", "u8": "u1", "f32": "f4", "s32": "i4"}


@pytest.mark.parametrize("kinds", ["bf16.bf16", "f16.f16", "tf32.tf32", "s8.s8", "s8.u8", "u8.s8", "u8.u8"])
def test_mma(kinds, rng):
    a_type, b_type = (np.dtype(DTYPES[kind]) for kind in kinds.split("."))
    k, total = 32 // a_type.itemsize, "s32" if a_type.itemsize == 1 else "f32"
    a, b, c = (rng.integers(-128, 128, shape) for shape in ((16, k), (8, k), (16, 8)))
    a, b, c = a.astype(a_type), b.astype(b_type), c.astype(DTYPES[total])
    text = f"mma.sync.aligned.m16n8k{k}.row.col.{total}.{kinds}.{total} D, {{%r4,%r5,%r6,%r7}}, {{%r8,%r9}}, D"
    inputs = [x for pair in zip((c, a, b), (ACCUMULATOR, *MMA_LAYOUTS[k])) for x in fragments(pair[0], *pair[1])]
    expected = (a.astype("f8") @ b.astype("f8").T + c).astype(c.dtype)
    assert (evaluate(text.replace("D", "{%r0,%r1,%r2,%r3}"), *inputs) == fragments(expected, *ACCUMULATOR)).all()


COPY = "mad.lo.u32 %r1, %t, 16, tile; cp.async.cg.shared.global [%r1], [%mine], 16"


@pytest.mark.parametrize("transposed", [False, True])
def test_cp_async_and_ldmatrix(transposed, rng):
    rows = rng.integers(1, 65536, (32, 8)).astype("u2")
    text = f"""{COPY}, 12; cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 {{%r4,%r5,%r6,%r7}}, [%r1];
        st.global.v4.b32 [%mine], {{%r4,%r5,%r6,%r7}};"""
    matrices = (rows * (np.arange(8) < 6)).reshape(4, 8, 8)
    matrices = matrices.transpose(0, 2, 1) if transposed else matrices
    assert (run(text, rows) == matrices.reshape(4, 32, 2).transpose(1, 0, 2).reshape(32, 8)).all()


FILL, FIRST = "st.shared.u32 [%own], 1;", "setp.eq.u32 %p0, %t, 0;"
ONCE = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p1, %r1, 1;"


@pytest.mark.parametrize(
    ("message", "text", "blocks"),
    [
        (r"global access.*line 12.*block \(0, 0, 0\), thread \(63, 0, 0\)", "ld.global.u32 %r0, [%mine+16];", 1),
        ("global access", "st.global.u8 [%data+-1], 0;", 1),
        ("global access", "mov.u64 %rd0, 0; ld.u32 %r0, [%rd0];", 1),
        ("shared access", "st.shared.u32 [%own+772], 0;", 1),
        ("shared access", "st.shared.u32 [%own+-4], 0;", 1),
        ("shared access", FIRST + "@%p0 st.shared.u32 [dynamic+64], 0;", 1),
        ("misaligned", "ld.global.v2.u32 {%r0, %r1}, [%mine+4];", 1),
        ("unwritten", "st.shared.u16 [%own], 1; ld.shared.u32 %r0, [%own];", 1),
        (r"unwritten.*block \(1,", ONCE + "@!%p1 " + FILL + "bar.sync 0; ld.shared.u32 %r0, [%own];", 2),
        ("race with thread", "st.shared.u32 [tile], %t;", 1),
        ("race with thread", FILL + "ld.shared.u8 %r0, [tile+1];", 1),
        ("race with thread", FILL + "bar.warp.sync -1; ld.shared.u32 %r0, [tile];", 1),
        ("race with several", FILL + "bar.sync 0; ld.shared.u32 %r0, [tile+252];" + FILL, 1),
        ("race with several", "atom.global.add.u32 %r0, [%data], 1;" + FIRST + "@%p0 ld.global.u32 %r0, [%data];", 1),
        ("race with another block", "st.global.u32 [%mine], 1;", 2),
        ("race with another block", ONCE + "@!%p1 st.global.u8 [%mine], 1; @%p1 ld.global.u32 %r0, [%mine];", 2),
        ("race with another block", ONCE + "ld.global.u32 %r0, [%mine]; bar.sync 0; @%p1 st.global.u32 [%mine], 1;", 2),
        ("both writes", "st.global.u32 [%mine], 1; bar.sync 0; ld.global.nc.u32 %r0, [%mine];", 1),
        ("both writes", "ld.global.nc.u32 %r0, [%mine]; bar.sync 0; ld.u32 %r0, [%mine]; st.u32 [%mine], 1;", 1),
        ("both writes", "ld.global.nc.u8 %r0, [%mine+1]; red.global.add.u32 [%mine], 1;", 1),
        ("not waited", COPY + "; cp.async.commit_group; cp.async.wait_group 1; ld.shared.u32 %r0, [%r1];", 1),
        ("race with thread", COPY + "; bar.sync 0; cp.async.wait_all; ld.shared.u32 %r0, [tile];", 1),
        ("divergent barrier", FIRST + "@%p0 ret; bar.sync 0;", 1),
        ("divergent barrier", "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;", 1),
        ("partial warp", FIRST + "@!%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;", 1),
        ("partial warp", FIRST + "@%p0 ret; bar.warp.sync -1;", 1),
        ("unknown instruction.*line 12", "frob.u32 %r0, %t;", 1),
        ("unknown instruction", "add.cc.u32 %r0, %t, %t;", 1),
        ("runaway loop", "L: bar.sync 0; bra L;", 1),
    ],
)
def test_planted_faults(message, text, blocks):
    with pytest.raises(Fault, match=message):
        run(text, np.zeros((64, 4), "u4"), blocks, shared_bytes=64)


def test_neighbouring_bytes_do_not_race():
    assert run("st.global.u8 [%mine], %t;", np.zeros((64, 1), "u1")).ravel().tolist() == list(range(64))


def test_a_word_is_constant_only_for_one_launch_and_its_neighbour_not_at_all():
    device = Device()
    address = upload(device, np.array([5, 0], "u4"))
    for source, target in ((0, 4), (4, 0)):
        body = f"ld.global.nc.u32 %r0, [%data+{source}]; add.u32 %r0, %r0, 1; st.global.u32 [%data+{target}], %r0;"
        kernel = device.load(FRAME.replace("BODY", body).replace("ROW", "4"))
        device.launch(kernel, (1, 1, 1), (1, 1, 1), 0, [address])
    assert device.read(address, 8).view("u4").tolist() == [7, 6]


def test_launch_limits_and_freed_memory():
    device, one = Device(), (1, 1, 1)
    kernel = device.load(FRAME.replace("BODY", "ld.global.u32 %r0, [%mine];").replace("ROW", "4"))
    address = device.allocate(8)
    assert address % 256 == 0 and np.isnan(device.read(address, 8).view("f4")).all()
    for grid, block, shared in (
        ((0, 1, 1), one, 0),
        ((1, 65536, 1), one, 0),
        (one, (33, 32, 1), 0),
        (one, one, 163 << 10),
    ):
        with pytest.raises(Fault, match="illegal launch"):
            device.launch(kernel, grid, block, shared, [address])
    with pytest.raises(Fault, match="out-of-bounds"):
        device.write(address + 4, bytes(8))
    device.launch(kernel, one, one, 0, [address])
    device.free(address)
    with pytest.raises(Fault, match="freed"):
        device.launch(kernel, one, one, 0, [address])
    with pytest.raises(Fault, match="freed"):
        device.free(address)


@pytest.mark.parametrize("cc", [(8, 0), (9, 0)])
def test_compiled_tiled_product(cc, rng, monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # numba-cuda needs it, and NumPy 2.5 has none
    from numba import cuda, float32, int32, types

    def product(a, b, out, n, scale):
        left, right = cuda.shared.array((16, 16), float32), cuda.shared.array(0, float32)
        x, y, batch = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.z * n * n
        i, j, total = cuda.blockIdx.y * 16 + y, cuda.blockIdx.x * 16 + x, float32(0)
        for k in range(0, n, 16):
            left[y, x] = a[batch + i * n + k + x] if i < n and k + x < n else float32(0)
            right[y * 16 + x] = b[batch + (k + y) * n + j] if j < n and k + y < n else float32(0)
            cuda.syncthreads()
            for p in range(16):
                total += left[y, p] * right[p * 16 + x]
            cuda.syncthreads()
        if i < n and j < n:
            total *= scale
            out[batch + i * n + j] = math.tanh(total) + math.log1p(math.exp(total)) / float32(1 + (i * n + j) % n)

    ptx = cuda.compile_ptx(product, (*[types.CPointer(float32)] * 3, int32, float32), cc=cc)[0]
    device, (a, b) = Device(), rng.normal(size=(2, 2, 37, 37)).astype("f4")
    params = [upload(device, a), upload(device, b), device.allocate(a.nbytes), 37, 0.25]
    device.launch(device.load(ptx), (3, 3, 2), (16, 16, 1), 1024, params)
    total = a.astype("f8") @ b / 4
    expected = np.tanh(total) + np.log1p(np.exp(total)) / np.arange(1, 38)
    np.testing.assert_allclose(device.read(params[2], a.nbytes).view("f4"), expected.ravel(), atol=1e-5)
    with pytest.raises(Fault, match=r"race|unwritten"):
        device.launch(device.load(re.sub(r"bar(rier)?\.sync\s+0;", "", ptx)), (3, 3, 2), (16, 16, 1), 1024, params)
