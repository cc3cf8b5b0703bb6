"""Seeded problems against the oracle, in all three passes, with sizes on both sides of every vector and tile edge."""

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import REFERENCE, assert_close, check, infer, random_options, train
from helpers.problems import KINDS, SMOOTH, VARIANTS, make, random_problem

EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129)
BATCHES = (*range(1, 14), 31, 32, 33, 63, 64, 65, 130, 300)


@pytest.mark.parametrize("validity", [None, "seq_lengths", "mask"])
@pytest.mark.parametrize(("variant", "direction"), KINDS)
def test_every_cell_and_direction(isa, variant, direction, validity):
    check(make(variant, direction, layers=2, batch=7, validity=validity), isa)


@pytest.mark.parametrize("seed", range(150))
def test_random_problems(isa, seed):
    check(random_problem(seed), isa, **random_options(seed))


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_random_problems_on_the_reference(seed):
    check(random_problem(seed), REFERENCE, **random_options(seed))


@pytest.mark.parametrize("variant", VARIANTS)
def test_channel_edges(isa, variant):
    """Every edge is once the input's width, once the cell's and once the projection's."""
    for i, hidden in enumerate(EDGES):
        others = {"input": EDGES[(i + 9) % len(EDGES)], "projection": EDGES[(i + 16) % len(EDGES)]}
        problem = make(variant, steps=2, batch=1 + i % 7, hidden=hidden, seed=i, **others)
        check(problem, isa, layout=("any", "plain")[i % 2], threads=1 + i % 3)


@pytest.mark.parametrize(("channels", "hidden", "projection"), [(530, 257, 70), (259, 515, 270), (1030, 40, 520)])
@pytest.mark.parametrize("variant", ["tanh", "lstm", "peephole_projection", "gru", "lbr_augru"])
def test_wide_layers(isa, variant, channels, hidden, projection):
    check(make(variant, steps=2, batch=7, input=channels, hidden=hidden, projection=projection), isa)


@pytest.mark.parametrize("variant", SMOOTH)
def test_batch_edges(isa, variant):
    for batch in BATCHES:
        validity = (None, "seq_lengths", "mask")[(batch + SMOOTH.index(variant)) % 3]
        check(make(variant, steps=3, batch=batch, hidden=35, validity=validity, seed=batch), isa)


@pytest.mark.parametrize(
    ("steps", "batch"), [(97, 1), (129, 1), (257, 1), (530, 1), (130, 2), (86, 3), (65, 8), (41, 13), (9, 64), (5, 130)]
)
@pytest.mark.parametrize("validity", [None, "seq_lengths", "mask"])
def test_sequences_of_several_chunks(isa, steps, batch, validity):
    seed = steps + len(validity or "")
    problem = random_problem(seed, SMOOTH[seed % len(SMOOTH)], steps=steps, batch=batch, layers=1, validity=validity)
    check(problem, isa, **random_options(seed))


@pytest.mark.parametrize(("variant", "direction"), [kind for kind in KINDS if kind[0] in SMOOTH][::3])
def test_deep_stacks_over_several_chunks(isa, variant, direction):
    check(make(variant, direction, steps=30, batch=21, layers=3, validity="mask", repeat=True), isa, threads=3)


@pytest.mark.parametrize("initial", [3, 40])
@pytest.mark.parametrize("variant", ["tanh", "lstm", "peephole_projection"])
def test_one_step_from_a_state_of_another_width(isa, variant, initial):
    check(make(variant, "bidirectional_concat", steps=1, layers=2, initial=initial), isa)


@pytest.mark.parametrize("alpha", [0.0, 0.25, -0.5, 1.5])
def test_relu_slopes(isa, alpha):
    check(make("relu", alpha=alpha), isa)


def test_slope_of_relu_at_zero_is_alpha(isa):
    problem = make("relu", steps=1, batch=1, bias=False, src_iter=False, dst_iter=False)
    data = problem.data(src_layer=np.zeros(problem.input))
    expected = problem.alpha * data["diff_dst_layer"] @ data["weights_layer"][0, 0, :, 0].T
    np.testing.assert_allclose(train(problem, isa, data)["diff_src_layer"], expected, atol=1e-6)


@pytest.mark.parametrize("cell", ["gru", "lbr_gru"])
def test_zero_attention_gives_the_plain_cell(isa, cell):
    data = make(cell).data()
    results = infer(make(cell.replace("gru", "augru")), isa, data | {"attention": np.zeros((5, 3, 1))})
    assert_close(results, oracle.forward(make(cell), data))


@pytest.mark.parametrize("variant", SMOOTH)
def test_backward_is_the_derivative_of_forward(isa, variant):
    """By finite differences of the primitive itself, with no oracle."""
    problem = make(variant, "bidirectional_sum", layers=2, hidden=9, validity="mask", repeat=True)
    data, rng, step = problem.data(), np.random.default_rng(0), 1e-2
    gradients = train(problem, isa, data)

    def loss(name, change):
        outputs = infer(problem, isa, data | {name: data[name] + change})
        return sum(np.sum(value.astype(np.float64) * data[f"diff_{output}"]) for output, value in outputs.items())

    for gradient in problem.gradients():
        name, direction = gradient.removeprefix("diff_"), rng.standard_normal(gradients[gradient].shape)
        direction /= np.linalg.norm(direction)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        assert np.sum(gradients[gradient] * direction) == pytest.approx(slope, rel=1e-2, abs=1e-3), name
