"""Both int8 schemes against the tests' own equations."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import formats, harness, oracle
from helpers.harness import REFERENCE, assert_identical, check_int8, infer, random_options
from helpers.problems import VARIANTS, make, random_problem

import rnnl

SCHEMES = (*formats.STATIC, *formats.DYNAMIC)


def seeded(seed, variant, data_type, **fixed):
    rng = np.random.default_rng([4, seed])
    real = tuple(name for name in formats.STATES[1:] if rng.random() < 0.4)
    return random_problem(seed, variant, data_type=data_type, other_type=real, **{"steps": 1 + seed % 4} | fixed)


@pytest.mark.parametrize("validity", [None, "seq_lengths", "mask"])
@pytest.mark.parametrize("data_type", SCHEMES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_cell_matches_the_equations(variant, data_type, validity, int8_isa):
    seed = sum(map(ord, f"{variant}{data_type}{validity}"))
    check_int8(seeded(seed, variant, data_type, validity=validity), int8_isa, **random_options(seed))


@pytest.mark.parametrize("data_type", SCHEMES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_matches_the_equations(variant, data_type):
    seed = sum(map(ord, f"{variant}{data_type}"))
    check_int8(seeded(seed, variant, data_type), REFERENCE, **random_options(seed))


@pytest.mark.parametrize("data_type", ["u8", "rows"])
@pytest.mark.parametrize(("batch", "width"), [(1, 257), (4, 63), (16, 64), (17, 65), (33, 130), (50, 100), (300, 20)])
def test_instruction_sets_and_threads_agree(batch, width, data_type, int8_isa):
    problem = make("lstm", steps=2, batch=batch, input=width + 3, hidden=width, data_type=data_type)
    assert_identical(check_int8(problem, int8_isa, threads=3), infer(problem, int8_isa, threads=1))


@pytest.mark.parametrize(("value", "weight"), [(255, 127), (255, -128), (0, -128)])
def test_sums_at_the_ends_of_the_range_are_exact(value, weight, int8_isa):
    """A multiply-add that saturates at 16 bits, or an f32 sum, would lose the one product that differs."""
    depth = 4096
    qparams = formats.Qparams(1.0, 0.0, dict.fromkeys(("weights_layer", "weights_iter"), np.float32(1)))
    problem = make("tanh", steps=1, batch=5, input=depth, hidden=16, src_iter=False, data_type="u8", qparams=qparams)
    problem = replace(problem, activation="identity")
    x, w = np.full((1, 5, depth), value), np.full((1, 1, depth, 1, 16), weight)
    w[:, :, depth // 2 :] = 127 if weight < 0 else -127
    x[..., -1], w[:, :, -1] = 7, 3
    total = int(x[0, 0] @ w[0, 0, :, 0, 0])
    data = problem.data(src_layer=x, weights_layer=w, bias=np.full(16, 100 - total))
    assert (infer(problem, int8_isa, data)["dst_layer"] == 100).all()


@pytest.mark.parametrize(("data_type", "shift"), [("u8", -20.5), ("u8", 0), ("u8", 280), ("s8", -150.25), ("s8", 127)])
def test_shifts_at_and_beyond_the_ends_of_the_range(data_type, shift, int8_isa):
    problem = make("gru", batch=9, validity="seq_lengths", src_iter=False, data_type=data_type)
    problem = replace(problem, qparams=formats.qparams(problem)._replace(scale=100.0, shift=shift))
    check_int8(problem, int8_isa)


@pytest.mark.parametrize("data_type", SCHEMES)
def test_a_row_does_not_hear_a_loud_neighbour(data_type, int8_isa):
    pair = make("gru", batch=2, data_type=data_type)
    data = pair.data()
    data["src_layer"][:, 1] *= 20
    alone = {name: value[..., :1, :] if name in formats.STATES else value for name, value in data.items()}
    first_row = {name: value[..., :1, :] for name, value in infer(pair, int8_isa, data).items()}
    assert_identical(infer(replace(pair, batch=1), int8_isa, alone), first_row)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_dynamic_rows_of_zeros_and_of_nan(poison, int8_isa):
    problem = make("lstm", batch=3, src_iter=False, data_type="rows")
    data = problem.data()
    data["src_layer"][:, 0], data["src_layer"][0, 1, 2] = 0, poison
    with np.errstate(invalid="ignore"):
        expected = oracle.forward(problem, data)["dst_layer"]
    y = infer(problem, int8_isa, data)["dst_layer"]
    assert np.isnan(y[:, 1]).all()
    np.testing.assert_allclose(y[:, ::2], expected[:, ::2], atol=1e-2, equal_nan=False)


@pytest.mark.parametrize("types", list(itertools.product(["u8", "s8", "f32"], repeat=3)), ids="-".join)
def test_a_mix_of_types_runs_or_is_refused(types, engine):
    source, state, output = types
    problem = make("lstm", data_type="s8" if source == "s8" else "u8")
    chosen = {"src_layer": source, "src_iter": state, "dst_iter": state, "dst_layer": output}
    changes = {name: rnnl.MemoryDesc(problem.dims()[name], chosen[name]) for name in chosen}
    desc = harness.describe(problem, **changes)
    if source != "f32" and {state, output} <= {source, "f32"}:
        real = tuple(name for name in chosen if chosen[name] == "f32")
        check_int8(replace(problem, other_type=real), harness.host_isas("u8")[0])
    else:
        with pytest.raises(rnnl.Unimplemented, match=r"(src|dst)_(layer|iter) is"):
            rnnl.PrimitiveDesc(desc, engine, formats.attributes(problem))


@pytest.mark.parametrize("scale", [0, -1.0, np.inf, np.nan, 1e-50, "one"])
def test_a_bad_scale_is_refused(scale):
    attr = rnnl.PrimitiveAttr()
    for setter in (
        lambda: attr.set_rnn_data_qparams(scale, 0),
        lambda: attr.set_rnn_weights_qparams(24, [1, scale]),
        lambda: attr.set_rnn_weights_projection_qparams(0, [scale]),
        lambda: attr.set_rnn_dynamic_qparams(weights_iter=[[[[scale]]]]),
    ):
        with pytest.raises(rnnl.InvalidArguments):
            setter()
    assert attr == rnnl.PrimitiveAttr()


@pytest.mark.parametrize(
    ("mask", "count", "error"),
    [
        (0, 1, None),
        (24, 20, None),
        (3, 20, None),
        (0, 20, rnnl.InvalidArguments),
        (24, 1, rnnl.InvalidArguments),
        (3, 7, rnnl.InvalidArguments),
        (3, 2, rnnl.Unimplemented),
        (8, 4, rnnl.Unimplemented),
        (16, 5, rnnl.Unimplemented),
    ],
)
def test_masks_and_counts(mask, count, error, engine):
    problem = make("lstm", hidden=5, layers=2, data_type="u8")
    attr = formats.attributes(problem)
    attr.set_rnn_weights_qparams(mask, np.arange(1, count + 1))
    if error:
        with pytest.raises(error, match="mask"):
            rnnl.PrimitiveDesc(harness.describe(problem), engine, attr)
    else:
        assert REFERENCE not in rnnl.PrimitiveDesc(harness.describe(problem), engine, attr).impl_info


def test_what_int8_does_not_do_is_refused(engine):
    problem, rows = make("lstm", data_type="u8"), make("lstm", data_type="rows")
    with pytest.raises(rnnl.Unimplemented, match="inference only"):
        rnnl.PrimitiveDesc(harness.describe(problem, "forward_training"), engine, formats.attributes(problem))
    with pytest.raises(rnnl.Unimplemented, match="src_layer is f32"):
        rnnl.PrimitiveDesc(harness.describe(make("lstm")), engine, formats.attributes(problem))
    with pytest.raises(rnnl.Unimplemented, match="weights_layer is s8"):
        rnnl.PrimitiveDesc(harness.describe(rows), engine)
    with pytest.raises(rnnl.InvalidArguments, match=r"weights_layer: expected shape \(1, 1, 4, 19\)"):
        rnnl.PrimitiveDesc(harness.describe(rows), engine, formats.attributes(replace(rows, hidden=20)))
    with pytest.raises(rnnl.Unimplemented, match="overflow"):
        rnnl.PrimitiveDesc(harness.describe(replace(problem, input=70_000)), engine, formats.attributes(problem))


@pytest.mark.parametrize("layout", ["plain", "other", "padded"])
@pytest.mark.parametrize("data_type", ["u8", "rows"])
def test_plain_weights_give_the_bits_of_packed_ones(data_type, layout, int8_isa):
    for problem in (
        make("gru", "bidirectional_concat", layers=2, hidden=35, data_type=data_type),
        make("projection", input=67, hidden=32, data_type=data_type),
    ):
        assert_identical(infer(problem, int8_isa, layout=layout), infer(problem, int8_isa))
