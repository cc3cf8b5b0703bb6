"""The dropout primitive and its generator."""

import ml_dtypes
import numpy as np
import pytest
from helpers import masks

import rnnl
from rnnl.engines.codegen.dropout import philox

TYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
SEED, OFFSET = 0xF123456789ABCDEF, 0x8000000100000002
# Random123's known answers for Philox4x32-10: the counter, the key and the words.
KNOWN = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def memory(array, threads=2):
    name = next(name for name, dtype in TYPES.items() if array.dtype == dtype)
    desc = rnnl.MemoryDesc(array.shape, name, strides=[stride // array.itemsize for stride in array.strides])
    return rnnl.Memory(desc, rnnl.Engine("cpu", threads=threads), array)


def expected(x, rate):
    with np.errstate(all="ignore"):
        scaled = x.astype(np.float32) * np.float32(1 / (1 - rate))
        return np.where(masks.keeps(x.shape, rate, SEED, OFFSET), scaled, 0).astype(x.dtype)


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN)
def test_generator_gives_the_known_answers(counter, key, words):
    assert masks.philox(counter, key) == words
    for dtype in (np.uint64, np.int64):
        block, offset, seed = np.array([*counter, *key], "<u4").view(dtype).reshape(3, 1)
        assert tuple(np.concatenate(philox(block, seed, offset))) == words


@pytest.mark.parametrize("data_type", TYPES)
@pytest.mark.parametrize("dims", [(1,), (3,), (1, 1, 17), (7, 5, 33), (2, 3, 1, 700), (40, 1, 1)])
def test_mask_follows_the_logical_index_in_any_layout(isa, data_type, dims):
    x = np.random.default_rng(0).normal(size=dims).astype(TYPES[data_type])
    for source in (x, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2], np.broadcast_to(x[:1], dims)):
        for order in "CF":
            room = np.full([dim + 2 for dim in dims], 7, x.dtype, order)
            inside = room[(slice(1, -1),) * len(dims)]
            rnnl.dropout(memory(source), memory(inside), 0.3, seed=SEED, offset=OFFSET)
            np.testing.assert_array_equal(inside, expected(source, 0.3))
            inside[...] = 7
            assert (room == 7).all()


@pytest.mark.parametrize("data_type", ["bf16", "f16"])
def test_every_short_value_is_scaled_and_rounded_to_even(isa, data_type):
    x = np.arange(2**16, dtype=np.uint16).view(TYPES[data_type])
    got = rnnl.dropout(x, memory(np.empty_like(x)), 0.2, seed=SEED, offset=OFFSET).numpy().astype(np.float32)
    np.testing.assert_allclose(got, expected(x, 0.2).astype(np.float32), 0, 2.0**-125)  # f32's denormals are flushed


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_in_place_on_any_number_of_threads(threads):
    x = np.random.default_rng(1).normal(size=(31, 9, 211)).astype(np.float32)
    both = memory(x.copy(), threads)
    assert rnnl.dropout(both, both, 0.5, seed=SEED, offset=OFFSET, stream=rnnl.Stream(both.engine)) is both
    np.testing.assert_array_equal(both.numpy(), expected(x, 0.5))


@pytest.mark.parametrize("rate", [0, 0.1, 0.75, 1])
def test_rate_is_the_share_of_zeros_and_masks_are_independent(rate):
    ones = np.ones(1_000_000, np.float32)
    first, *others = (
        rnnl.dropout(ones, memory(np.empty_like(ones)), rate, seed=seed, offset=offset).numpy() == 0
        for seed, offset in ((1, 0), (2, 0), (1, 1))
    )
    assert first.mean() == pytest.approx(rate, abs=2e-3 if 0 < rate < 1 else 0)
    for other in others:
        assert (first & other).mean() == pytest.approx(rate**2, abs=2e-3)


def test_empty_tensor(engine):
    empty = rnnl.Memory(rnnl.MemoryDesc((0, 3, 4), "f32", "tnc"), engine)
    assert rnnl.dropout(empty, empty, 0.5, seed=0) is empty


def test_bad_arguments_write_nothing(engine):
    room = np.ones(9, np.float32)
    good = {"src": np.ones(8, np.float32), "dst": memory(room[:8]), "rate": 0.5, "seed": 1}
    for name, value, cause in [
        ("rate", 1.5, "rate"),
        ("rate", float("nan"), "rate"),
        ("seed", -1, "seed"),
        ("offset", 2**64, "offset"),
        ("stream", engine, "stream"),
        ("src", np.ones(8), "src.*f32"),
        ("src", memory(np.ones(8, np.float16)), "src.*type"),
        ("src", memory(np.ones(9, np.float32)), "src.*dims"),
        ("src", room[1:], "overlaps"),
        ("dst", room[:8], "dst.*Memory"),
        ("dst", memory(np.broadcast_to(room[:8], 8)), "read-only"),
        ("dst", rnnl.Memory(rnnl.MemoryDesc((8,), "s8", "x"), engine), "dst.*f32"),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=cause):
            rnnl.dropout(**good | {name: value})
    assert (room == 1).all()
