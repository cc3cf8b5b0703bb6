"""Denormals, saturation, infinity and NaN."""

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import assert_close, assert_identical, check, host_isas, infer, train, without_weight_gradients
from helpers.problems import SMOOTH, VARIANTS, make


def floating_point_behaviour():
    """Bits that change if this thread flushes denormal results, ignores denormal operands, or rounds another way."""
    operands = np.array([0x00800000, 0x00000100, 0x3F800001, 0xBF800001], np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        return (operands * np.array([0.5, 2.0**30, 1.25, 1.25], np.float32)).view(np.uint32).tolist()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("run", [infer, train])
def test_the_callers_floating_point_flags_are_unchanged(isa, run, threads):
    run(make("lstm", steps=20, batch=16, hidden=128), isa, threads=threads)
    assert floating_point_behaviour() == [0x00400000, 0x08000000, 0x3FA00001, 0xBFA00001]


def test_numpys_error_state_does_not_matter(isa):
    problem = make("lstm")
    data = problem.data(src_layer=np.full((5, 3, 7), 1e4))
    expected = train(problem, isa, data)
    with np.errstate(all="raise"):
        assert_identical(train(problem, isa, data), expected)


@pytest.mark.parametrize("variant", ["logistic", "lstm", "gru", "lbr_gru"])
def test_states_that_fade_into_denormals(isa, variant):
    """Sums near -100 put the logistic function among the denormals."""
    problem = make(variant, steps=4, batch=1, input=1024, hidden=1024, bias=False, src_iter=False)
    data = {name: np.broadcast_to(np.float32(-0.1), dims) for name, dims in problem.dims().items()}
    for level in (0.1, -0.1, 0.9):
        data["src_layer"] = np.full((4, 1, 1024), level, np.float32)
        results, expected = infer(problem, isa, data), oracle.forward(problem, data)
        for name, value in results.items():  # 1,024 equal terms round the same way each time
            np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("variant", ["tanh", "lstm", "gru"])
def test_gradients_that_vanish_over_two_thousand_steps(isa, variant):
    problem = make(variant, steps=2000, batch=1, hidden=8)
    results = check(problem, isa, problem.data(diff_dst_layer=np.zeros((2000, 1, 8))))
    assert np.abs(results["diff_src_layer"][-1]).max() > 1e-3
    assert np.abs(results["diff_src_iter"]).max() < 1e-30


def loud_data(problem, level):
    """One loud channel in each row, since two infinite terms could cancel to NaN."""
    data = problem.data()
    data["src_layer"][1::2, :, 2] = [level, -level, level]
    return data


@pytest.mark.parametrize("level", [1e4, 1e30, np.inf])
@pytest.mark.parametrize("variant", SMOOTH)
def test_gates_saturate(isa, variant, level):
    problem = make(variant, "bidirectional_concat")
    data = loud_data(problem, level)
    expected = oracle.train(problem, data)
    assert_close(infer(problem, isa, data), expected)
    results = train(problem, isa, data)
    assert_close(without_weight_gradients(results), expected)
    assert level == np.inf or all(np.isfinite(value).all() for value in results.values())


def test_the_logistic_function_has_the_same_bits_on_every_set_with_fma():
    ties = (np.arange(-20, 20) + 0.5) / np.log2(np.e)  # halfway between two powers of 2
    x = np.concatenate([ties, np.linspace(-100, 100, 999)]).astype(np.float32)
    problem = make("logistic", steps=1, batch=len(x), input=1, hidden=1, bias=False, src_iter=False)
    data = problem.data(src_layer=x, weights_layer=1, weights_iter=0)
    results = {name: infer(problem, name, data)["dst_layer"].ravel() for name in host_isas()}
    for name, y in results.items():
        np.testing.assert_allclose(y, 1 / (1 + np.exp(-x.astype(float))), rtol=0, atol=2e-7)
        np.testing.assert_array_equal(y, results["avx2" if name.startswith("avx") else "generic"])


def test_relu_of_infinity(isa):
    problem = make("relu", alpha=0.0, steps=1, batch=1, input=1)
    data = problem.data(src_layer=[np.inf])
    expected = np.where(data["weights_layer"].ravel() > 0, np.inf, 0)
    np.testing.assert_array_equal(infer(problem, isa, data)["dst_layer"].ravel(), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_nan_stays_in_its_row_and_is_not_hidden(isa, variant):
    problem = make(variant, batch=9, layers=2, alpha=0.0)
    data = problem.data()
    clean = train(problem, isa, data)
    data["src_layer"][2, 4, 1] = np.nan
    for results in (infer(problem, isa, data), train(problem, isa, data)):
        assert np.isnan(results["dst_layer"][2:, 4]).all()
        assert np.isnan(results["dst_iter"][:, :, 4]).all()
        assert_close({"dst_layer": results["dst_layer"][:2]}, {"dst_layer": clean["dst_layer"][:2]})
        others = {name: np.delete(value, 4, axis=-2) for name, value in without_weight_gradients(results).items()}
        assert_close(others, {name: np.delete(clean[name], 4, axis=-2) for name in others})
    assert np.isnan(results["diff_weights_layer"]).any()


@pytest.mark.parametrize("variant", ["tanh", "logistic"])
def test_activations_are_accurate_over_their_whole_range(isa, variant):
    z = np.concatenate([np.linspace(-20, 20, 4001), np.geomspace(1e-30, 3e38, 500), -np.geomspace(1e-30, 3e38, 500)])
    problem = make(variant, steps=1, batch=len(z), input=1, hidden=1, bias=False, src_iter=False)
    data = problem.data(src_layer=z, weights_layer=[1])
    expected = oracle.forward(problem, data)["dst_layer"]
    np.testing.assert_allclose(infer(problem, isa, data)["dst_layer"], expected, rtol=0, atol=1e-6)
