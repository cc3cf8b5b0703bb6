"""resets in the TensorFlow operations, against each episode run alone."""

import itertools

import numpy as np
import pytest
from helpers.tf.checks import assert_near, leaves, normal

import rnnl
from rnnl.frontends import tf

N, T, C, H = 3, 6, 3, 4
LENGTHS = np.array([6, 4, 5])
RESETS = np.array([[0, 0, 1, 1, 0, 0], [1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0]])  # the last of row 1 is past its end


def episodes():
    for row, length in enumerate(LENGTHS):
        bounds = sorted({0, *np.flatnonzero(RESETS[row, :length]), length})
        yield from ((slice(row, row + 1), start, stop) for start, stop in itertools.pairwise(bounds))


class Hidden(tf.RNNCell):
    def __init__(self, cell):
        self.state_size, self.output_size, self.weights = cell.state_size, cell.output_size, cell.weights
        self.call, self.vjp = cell.call, cell.vjp


@pytest.mark.parametrize("route", ["together", "apart", "loop", "compiled"])
def test_bidirectional_dynamic_rnn(route):
    rng = np.random.default_rng(0)
    shapes = {"gates/kernel": (C + H, 2 * H), "gates/bias": (2 * H,), "candidate/kernel": (C + H, H)}
    weights = [{name: normal(rng, *it) for name, it in (shapes | {"candidate/bias": (H,)}).items()} for _ in range(2)]
    cells = [tf.GRUCell(H, weights=own) for own in weights]
    x, first, last = normal(rng, N, T, C), normal(rng, N, H), normal(rng, N, H)
    (y, dy), (h, dh) = ((np.zeros(shape, np.float32), normal(rng, *shape)) for shape in [(2, N, T, H), (2, N, H)])
    dx, d_initial, d_weights = np.zeros_like(x), np.zeros_like(h), []
    for row, start, stop in episodes():
        begins, ends, steps = start == 0, stop == LENGTHS[row][0], slice(start, stop)
        given = [begins and not RESETS[row, 0][0], ends]
        result, pullback = tf.vjp(
            tf.bidirectional_dynamic_rnn, *cells, x[row, steps], None, first[row] * given[0], last[row] * given[1]
        )
        g = pullback((tuple(dy[:, row, steps]), (dh[0, row] * ends, dh[1, row] * begins)))
        y[:, row, steps], dx[row, steps] = result[0], g["inputs"]
        h[:, row] += [result[1][0] * ends, result[1][1] * begins]
        d_initial[:, row] += [g["initial_state_fw"] * given[0], g["initial_state_bw"] * given[1]]
        d_weights.append(leaves([g["cell_fw"], g["cell_bw"]]))

    wrap = {"together": lambda cell: cell, "apart": lambda cell: tf.DeviceWrapper(cell, "")}.get(route, Hidden)
    options = {"resets": RESETS, "compile": route == "compiled"}
    result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *map(wrap, cells), x, LENGTHS, first, last, **options)
    g = pullback((tuple(dy), tuple(dh)))
    assert_near(result, [*y, *h])
    assert_near([g["inputs"], g["initial_state_fw"], g["initial_state_bw"]], [dx, *d_initial], 1e-4)
    assert_near([g["cell_fw"], g["cell_bw"]], [sum(parts) for parts in zip(*d_weights)], 1e-4)
    options |= {"resets": RESETS.T, "time_major": True}
    assert_near(
        tf.dynamic_rnn(wrap(cells[0]), x.swapaxes(0, 1), LENGTHS, first, **options), [y[0].swapaxes(0, 1), h[0]]
    )


@pytest.mark.parametrize("compiles", [False, True])
def test_rnn_cuts_on_masked_steps_and_lets_no_nan_cross(compiles):
    def running_sum(x, states):
        return x + states[0], [x + states[0]]

    def run(x, **options):
        x = np.array(x, np.float32).reshape(1, -1, 1)
        _, y, (h,) = tf.rnn(running_sum, x, [np.full((1, 1), 100, np.float32)], compile=compiles, **options)
        return [*y.ravel(), h.item()]

    options = {"mask": [[1, 0, 0, 1, 1, 0]], "resets": [[0, 0, 1, 0, 0, 1]]}
    assert run([1, 2, 3, 4, 5, 6], **options) == [101, 101, 0, 4, 9, 0, 0]
    assert run([1, 2, 3, 4, 5, 6], **options, go_backwards=True) == [0, 5, 9, 9, 0, 1, 1]
    assert run([1, 2, 3], resets=[[0, 0, 1]], input_length=[2]) == [101, 103, 103, 103]
    assert run([1, 2, 3], resets=[[1, 0, 1]], input_length=[2], go_backwards=True) == [0, 102, 103, 103]
    assert run([np.nan, 2, 3], resets=[[0, 1, 0]])[1:] == [2, 5, 5]
    with pytest.raises(rnnl.InvalidArguments, match=r"resets: expected shape \(1, 3\)"):
        run([1, 2, 3], resets=[[0], [1], [0]])


def test_cudnn():
    rng, options = np.random.default_rng(0), {"direction": "bidirectional", "time_major": False}
    x, dy, zeros = normal(rng, N, T, C), normal(rng, N, T, 2 * H), np.zeros((N, 4, H), np.float32)
    params = normal(rng, tf.cudnn_rnn_params_size(2, H, C, direction="bidirectional"), scale=0.5)

    def run(row, steps, lengths, backward=None, **resets):
        given = x[row, steps], zeros[row], zeros[row], params, lengths
        outputs = tf.cudnn_rnn_v3(*given, **options, **resets)
        seeds = dy[row, steps], zeros[row], zeros[row]
        g = tf.cudnn_rnn_backprop_v3(*given, *outputs[:3], *seeds, *outputs[3:], **options, **backward or resets)
        return outputs.output, g.input_backprop, g.params_backprop

    y, dx, d_params = np.zeros_like(dy), np.zeros_like(x), 0
    for row, start, stop in episodes():
        y[row, start:stop], dx[row, start:stop], own = run(row, slice(start, stop), [stop - start])
        d_params += own
    assert_near(run(slice(N), slice(T), LENGTHS, resets=RESETS), (y, dx, d_params), 1e-4)
    for other in (None, 1 - RESETS):
        with pytest.raises(rnnl.InvalidArguments, match=r"reserve_space|workspace"):
            run(slice(N), slice(T), LENGTHS, {"resets": other}, resets=RESETS)
