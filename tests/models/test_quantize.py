"""quantize, on models whose weak products are planted."""

import re

import numpy as np
import pytest
from stacks import assert_same_bits, distance, module, noise

import rnnl

SAMPLES = [noise(12, 4, 16, seed=1), noise(5, 2, 16, seed=2)]


def error_of(small, model, samples=SAMPLES):
    return distance([small(x)[0] for x in samples], [model(x)[0] for x in samples])


def precisions(model):
    return [list(layer.precision.values()) for layer in model.report.layers]


@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {}), ("GRU", {"bidirectional": True}), ("LSTM", {}), ("LSTM", {"proj_size": 9})]
)
def test_an_easy_model_is_all_int8_and_the_report_is_true(kind, options):
    model = rnnl.from_torch(module(kind, 16, 24, 3, **options))
    small = rnnl.quantize(model, iter(SAMPLES))
    assert model.report is None
    assert precisions(small) == [["int8"] * (2 + ("proj_size" in options))] * 3
    assert small.report.int8_share == 1
    assert 1e-4 < small.report.error < 0.02
    assert small.report.error == pytest.approx(error_of(small, model), rel=1e-4)
    assert small.report.layers[-1].error == pytest.approx(small.report.error, rel=1e-2)
    assert small(SAMPLES[0])[0].dtype == np.float32
    assert error_of(small.astype("f32"), model) < 0.02
    assert re.search(r"^2 +int8 +int8 .*\d%$", str(small.report), re.MULTILINE)


def test_only_the_product_that_needs_it_stays_f32():
    rnn = module("LSTM", 16, 24, 3)
    rnn.weight_ih_l0.data[:, 0] /= 1000  # one loud channel, which rounds all the others to zero
    samples = [x * np.float32([1000] + [1] * 15) for x in SAMPLES]
    model = rnnl.from_torch(rnn)
    small = rnnl.quantize(model, samples, max_error=0.01)
    assert precisions(small) == [["f32", "int8"], ["int8", "int8"], ["int8", "int8"]]
    assert small.report.int8_share == pytest.approx(1 - 16 / (16 + 5 * 24))
    assert error_of(small, model, samples) <= 0.01


def test_a_tighter_bound_keeps_more_in_f32_until_nothing_is_left():
    model = rnnl.from_torch(module("GRU", 16, 24, 3))
    with pytest.raises(rnnl.Error, match="no product can be int8") as raised:
        rnnl.quantize(model, SAMPLES, max_error=1e-7)
    least, most = float(str(raised.value).split()[-1]), rnnl.quantize(model, SAMPLES).report.error
    shares = []
    for bound in (1.01 * least, (least + most) / 2, most):
        small = rnnl.quantize(model, SAMPLES, max_error=bound)
        assert error_of(small, model) <= bound * 1.0001
        shares.append(small.report.int8_share)
    assert 0 < shares[0] < shares[1] < shares[2] == 1


def test_a_row_does_not_depend_on_a_louder_neighbour():
    small, x = rnnl.quantize(rnnl.from_torch(module("LSTM", 16, 24, 2)), SAMPLES), noise(9, 1, 16)
    assert_same_bits(small(np.hstack([x, 20 * x]))[0][:, :1], small(x)[0])


def test_dead_channels_and_a_generator_that_reuses_its_buffer():
    rnn = module("GRU", 16, 24)
    rnn.weight_hh_l0.data[:5] = 0
    model, samples = rnnl.from_torch(rnn), [noise(6, 2, 16, seed=seed) for seed in range(3)]

    def reused():
        buffer = np.empty_like(samples[0])
        for buffer[...] in samples:
            yield buffer

    small = rnnl.quantize(model, reused())
    assert small.report.error == pytest.approx(error_of(small, model, samples), rel=1e-4)


def test_bad_arguments():
    model = rnnl.from_torch(module("GRU", 16, 24, bias=False))
    for arguments, max_error, message in [
        ((model, []), 0.05, "at least one step"),
        ((model, None), 0.05, "an iterable"),
        ((model, SAMPLES[0]), 0.05, r"samples\[0\]: .* in a list"),
        ((model, [SAMPLES[0], SAMPLES[1] * np.nan]), 0.05, r"samples\[1\]: expected finite"),
        ((model, [0 * SAMPLES[0]]), 0.05, "all zero"),
        ((model, SAMPLES), -1, "max_error"),
        ((model, SAMPLES), np.nan, "max_error"),
        ((module(), SAMPLES), 0.05, "rnnl.Model"),
        ((rnnl.quantize(model, SAMPLES), SAMPLES), 0.05, "int8 already"),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.quantize(*arguments, max_error=max_error)
