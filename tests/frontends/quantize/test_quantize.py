"""quantize, on models whose weak products are planted."""

import re
import warnings

import numpy as np
import pytest
from helpers.models.stacks import assert_same_bits, distance, like, module, noise

import rnnl
from rnnl.frontends.model.layer import Layer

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


def test_a_sample_carries_a_state_which_each_layer_of_the_report_gets():
    layers = [*rnnl.from_torch(module("LSTM", 16, 8, 2, bidirectional=True)).layers]
    model = rnnl.Model([*layers, *rnnl.from_torch(module("GRU", 16, 24)).layers])
    x, state = SAMPLES[0], like(model(SAMPLES[0])[1])
    small = rnnl.quantize(model, [(x, state)])
    assert small.report == rnnl.quantize(model, [{"x": x, "state": state}]).report != rnnl.quantize(model, [x]).report
    assert small.report.error == pytest.approx(distance(small(x, state)[0], model(x, state)[0]), rel=1e-4)
    assert small.report.layers[-1].error == pytest.approx(small.report.error, rel=1e-2)
    assert rnnl.quantize(model, [tuple(x)]).report == rnnl.quantize(model, [(x, None)]).report


@pytest.mark.parametrize("like_keras", [False, True])
def test_padding_does_not_count_in_either_order_of_axes(like_keras):
    model = rnnl.from_torch(module("GRU", 16, 24))
    if like_keras:  # go_backwards, whose masked steps repeat an output
        layer = Layer("lbr_gru", "right2left", ({"flags": "masked_output_repeat"},), model.layers[0].weights)
        model = rnnl.Model([layer], finish="reverse")
    x, lengths = SAMPLES[0].copy(), np.array([12, 0, 5, 9])
    mask = np.arange(12)[:, None] < lengths
    x[~mask] = np.nan
    wanted = rnnl.quantize(model, [x[:n, row : row + 1] for row, n in enumerate(lengths)]).report
    holes = np.random.default_rng(0).permutation(24) < 12
    spread, spread_mask = np.full((24, 4, 16), 1e30, np.float32), np.zeros((24, 4), int)
    spread[holes], spread_mask[holes] = x, mask
    for sample, batch_first in [
        ({"x": x, "lengths": lengths}, False),
        ({"x": spread, "mask": spread_mask}, False),
        ({"x": x.swapaxes(0, 1), "lengths": lengths}, True),
        ({"x": x.swapaxes(0, 1), "mask": mask.T}, True),
    ]:
        report = rnnl.quantize(model, [sample], batch_first=batch_first).report
        assert (report.error, report.layers[0].error) == pytest.approx((wanted.error,) * 2, rel=1e-3)


def test_a_sample_with_resets_counts_as_its_episodes():
    model, x = rnnl.from_torch(module("LSTM", 16, 24, 2, bidirectional=True)), SAMPLES[0]
    resets = np.tile(np.arange(12)[:, None] == 5, 4)
    wanted = rnnl.quantize(model, [x[:5], x[5:]]).report
    for sample, batch_first in [
        ({"x": x, "resets": resets}, False),
        ({"x": x.swapaxes(0, 1), "resets": resets.T}, True),
    ]:
        report = rnnl.quantize(model, [sample], batch_first=batch_first).report
        assert (report.error, report.layers[0].error) == pytest.approx((wanted.error, wanted.layers[0].error), rel=1e-3)


def test_samples_too_short_to_show_drift_get_a_warning():
    easy, slow, stream = rnnl.from_torch(module("LSTM", 16, 24)), module("LSTM", 16, 24), noise(200, 1, 16)
    state = easy(stream)[1]
    for samples, options in [
        (list(stream[:, None]), {}),
        ([(frame, state) for frame in stream[:20, None]], {}),
        ([stream], {"batch_first": True}),
        ([{"x": stream, "resets": np.arange(200)[:, None] % 2}], {}),
        ([{"x": SAMPLES[0], "lengths": [2, 1, 2, 2]}], {}),
    ]:
        with pytest.warns(UserWarning, match="about (1 step|2 steps) are too short"):
            rnnl.quantize(easy, samples, **options)

    slow.weight_hh_l0.data *= 40  # chaotic, so its errors grow with time
    with pytest.warns(UserWarning, match="about 5 steps") as caught:
        small = rnnl.quantize(rnnl.from_torch(slow), np.split(stream, 40), max_error=0.2)
    assert caught[0].filename == __file__
    assert error_of(small, rnnl.from_torch(slow), [stream]) > 2 * small.report.error

    with warnings.catch_warnings(action="error"):
        for samples in ([stream], SAMPLES, [stream, *stream[:50, None]]):
            rnnl.quantize(easy, samples)


def test_bad_arguments():
    model = rnnl.from_torch(module("GRU", 16, 24, bias=False))
    for arguments, max_error, message in [
        ((model, []), 0.05, "at least one step"),
        ((model, None), 0.05, "an iterable"),
        ((model, SAMPLES[0]), 0.05, r"samples\[0\]: .* in a list"),
        ((model, [SAMPLES[0], SAMPLES[1] * np.nan]), 0.05, r"samples\[1\]: expected finite"),
        ((model, [0 * SAMPLES[0]]), 0.05, "all zero"),
        ((model, {"x": SAMPLES[0]}), 0.05, "in a list"),
        ((model, [{"x": SAMPLES[0], "length": [1] * 4}]), 0.05, "the key x.*'length'"),
        ((model, [(SAMPLES[0], None, [1] * 4)]), 0.05, "a dict to give lengths"),
        ((model, [(SAMPLES[0], noise(1, 2, 24))]), 0.05, r"samples\[0\]: state: expected shape"),
        ((model, [(SAMPLES[0], noise(1, 4, 24) * np.inf)]), 0.05, "finite"),
        ((model, [{"x": SAMPLES[0], "lengths": [13] * 4}]), 0.05, r"samples\[0\]: lengths"),
        ((model, [{"x": SAMPLES[0], "lengths": [0] * 4}]), 0.05, "at least one step"),
        ((model, SAMPLES), -1, "max_error"),
        ((model, SAMPLES), np.nan, "max_error"),
        ((module(), SAMPLES), 0.05, "rnnl.Model"),
        ((rnnl.quantize(model, SAMPLES), SAMPLES), 0.05, "int8 already"),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.quantize(*arguments, max_error=max_error)
