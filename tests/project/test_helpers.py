"""The judges are judged: the oracle by finite differences, the harness by faults made on purpose."""

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import REFERENCE, assert_close, assert_identical, inference_call
from helpers.problems import VARIANTS, make, random_problem


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("variant", VARIANTS)
def test_oracle_gradients_match_finite_differences(variant, seed):
    validity = (None, "seq_lengths", "mask")[seed]
    number = 3 * list(VARIANTS).index(variant) + seed
    problem = random_problem(number, variant, steps=4, hidden=5, bias=True, validity=validity)
    data, rng = problem.data(), np.random.default_rng(seed)
    results = oracle.train(problem, data)
    for name in problem.gradients():
        direction = rng.standard_normal(results[name].shape)
        slope = oracle.slope(problem, data, name.removeprefix("diff_"), direction)
        assert np.sum(results[name] * direction) == pytest.approx(slope, rel=1e-5, abs=1e-6), name


@pytest.mark.parametrize(("name", "element"), [("dst_layer", -1), ("dst_layer", 19), ("src_layer", 0)])
def test_harness_sees_a_stray_write(name, element):
    call = inference_call(make("gru"), REFERENCE, layout="padded")
    buffer = call.buffers[name]
    room = buffer.bytes.base

    def stray():
        room[buffer.bytes.ctypes.data - room.ctypes.data + 4 * element] ^= 1

    with pytest.raises(AssertionError, match=name):
        call.run(stray)


def test_harness_sees_an_output_left_unwritten():
    problem = make("gru")
    results = inference_call(problem, REFERENCE).run(lambda: None)
    with pytest.raises(AssertionError, match="dst_layer"):
        assert_close(results, oracle.forward(problem, problem.data()))


def test_comparisons_see_small_differences():
    ones = np.ones(3, np.float32)
    with pytest.raises(AssertionError):
        assert_close({"dst_layer": ones + 3e-5}, {"dst_layer": ones})
    with pytest.raises(AssertionError):
        assert_identical({"dst_layer": np.nextafter(ones, 2)}, {"dst_layer": ones})
