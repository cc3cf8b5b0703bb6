"""bf16 and f16, and f32 with faster products."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from helpers import formats, harness, oracle
from helpers.harness import REFERENCE, assert_close, check, infer, random_options, train
from helpers.problems import SMOOTH, VARIANTS, make, random_problem

import rnnl

OPTIONAL = (("bias", "weights_peephole"), ("src_iter_c", "dst_iter_c"), ("diff_src_layer", "diff_dst_layer"))
OPTIONAL += (("diff_weights_layer", "diff_weights_iter", "diff_bias", "diff_src_iter"),)


def check_seeded(variant, data_type, validity, isa):
    seed = sum(map(ord, f"{variant}{data_type}{validity}"))
    narrow = sum((names for bit, names in enumerate(OPTIONAL) if seed >> bit & 1), ())
    problem = random_problem(seed, variant, data_type=data_type, validity=validity, other_type=narrow)
    if variant in SMOOTH:
        check(problem, isa, **random_options(seed))
    else:  # a sum near 0 may take the other side of relu's corner, which matters only to gradients
        assert_close(infer(problem, isa), oracle.forward(problem, problem.data()), problem, data_type)


each_kind = pytest.mark.parametrize(
    ("variant", "validity"), [(variant, validity) for variant in VARIANTS for validity in (None, "seq_lengths", "mask")]
)


@each_kind
def test_bf16_matches_the_equations(variant, validity, bf16_isa):
    check_seeded(variant, "bf16", validity, bf16_isa)


@each_kind
def test_f16_matches_the_equations(variant, validity, isa):
    check_seeded(variant, "f16", validity, isa)


@pytest.mark.parametrize("data_type", formats.HALF)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_reference_matches_the_equations(variant, data_type):
    check_seeded(variant, data_type, "mask", REFERENCE)


@pytest.mark.parametrize(("batch", "width"), [(1, 257), (4, 63), (16, 64), (17, 65), (33, 130), (3, 2100)])
def test_bf16_around_the_edges_of_tiles(batch, width, bf16_isa):
    problem = make("gru", steps=3, batch=batch, input=width + 2, hidden=min(width, 260), data_type="bf16")
    check(problem, bf16_isa, layout="mixed", threads=3)


def test_the_rounded_h_is_what_recurs(bf16_isa):
    problem = make("lstm", steps=3, batch=40, data_type="bf16")
    y, expected = infer(problem, bf16_isa)["dst_layer"], oracle.forward(problem, problem.data())["dst_layer"]
    assert np.mean(y.astype(np.float64) == expected) > 0.98


@pytest.mark.parametrize("data_type", formats.HALF)
def test_conversions_round_as_numpy_does(data_type, isa):
    """With no weights and no activation, the output is the f32 bias in the narrow type."""
    dtype = formats.HALF[data_type]
    if data_type == "bf16" and isa not in harness.host_isas("bf16"):
        isa = harness.host_isas("bf16")[0]
    with np.errstate(all="ignore"):
        exact = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)[::37]
        ties = exact + np.spacing(exact) * (1 << (15 if data_type == "bf16" else 12))
        values = np.concatenate([exact, ties, np.nextafter(ties, np.float32(0)), np.float32([np.inf, 7e4, 3e-8])])
        values = values[~(np.abs(values) < 2e-38)]  # kernels flush f32's denormals
        expected = values.astype(dtype)
    problem = replace(make("tanh", steps=1, batch=1, input=1, initial=1, hidden=len(values)), activation="identity")
    problem = replace(problem, data_type=data_type, src_iter=False)
    y = infer(problem, isa, problem.data(src_layer=[0], bias=values))["dst_layer"]
    np.testing.assert_array_equal(y.ravel().astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("layout", ["any", "plain", "other"])
def test_fpmath_bf16_is_close_but_not_exact(layout, bf16_isa, best_isa):
    problem = make("projection", hidden=40, input=33, batch=6)
    results, strict = train(problem, bf16_isa, fpmath="bf16", layout=layout), train(problem, best_isa)
    assert_close(results, oracle.train(problem, problem.data()), problem, "bf16")
    assert np.abs(results["dst_layer"] - strict["dst_layer"]).max() > 1e-5


@pytest.mark.parametrize("mode", ["strict", "f16", "tf32"])
def test_modes_that_allow_no_bf16_stay_exact(mode, best_isa):
    assert rnnl.PrimitiveAttr().get_fpmath_mode() == "strict"
    check(make("lstm"), best_isa, fpmath=mode)


@pytest.mark.parametrize("name", ["weights_iter", "src_iter", "dst_layer"])
@pytest.mark.parametrize("data_type", ["f32", "f16"])
def test_other_mixes_are_refused(name, data_type, engine):
    problem = make("lstm", data_type="bf16")
    desc = harness.describe(problem, **{name: rnnl.MemoryDesc(problem.dims()[name], data_type)})
    with pytest.raises(rnnl.Unimplemented, match=f"{name} is {data_type}"):
        rnnl.PrimitiveDesc(desc, engine)


def test_bf16_goes_through_dlpack_without_a_copy(engine):
    import torch

    tensor = torch.arange(24.0).reshape(3, 2, 4).bfloat16().transpose(0, 1)
    memory = rnnl.Memory(rnnl.MemoryDesc((2, 3, 4), "bf16", "ntc"), engine, tensor)
    assert memory.numpy().dtype == ml_dtypes.bfloat16
    memory.numpy()[1, 2, 3] = -5
    assert tensor[1, 2, 3] == -5
    back = torch.from_dlpack(memory)
    assert (back.data_ptr(), back.dtype, back.stride()) == (tensor.data_ptr(), torch.bfloat16, tensor.stride())
    with pytest.raises(rnnl.InvalidArguments, match="bfloat16"):
        rnnl.Memory(rnnl.MemoryDesc((2, 3, 4), "f16", "ntc"), engine, tensor)
