"""The cuDNN operations, against PyTorch's modules and autograd in float64."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import masks
from helpers.tf.checks import assert_near, normal

from rnnl.frontends import tf
from rnnl.frontends.shared.runner import runner_of
from rnnl.frontends.tf.cudnn import operations

MODES = ("rnn_relu", "rnn_tanh", "lstm", "projection", "gru")
DIRECTIONS = ("unidirectional", "bidirectional")
GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """Its idle threads would spin beside the kernels."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Case:
    """Seeded arguments, with NaN in the padding. ``layers`` holds a PyTorch module for each layer."""

    def __init__(self, mode, direction="bidirectional", depth=2, lengths=(6, 1, 3, 6, 2), sizes=(7, 19), **options):
        (channels, hidden), rng = sizes, np.random.default_rng(0)
        self.dtype, self.d = options.pop("dtype", np.float32), 1 + (direction == "bidirectional")
        self.mode, projection = ("lstm", 5) if mode == "projection" else (mode, 0)
        self.attributes = {"rnn_mode": self.mode, "direction": direction, "num_proj": projection} | options
        self.sizes, state, rows = (depth, hidden, channels), projection or hidden, len(lengths)
        self.skips = options.get("input_mode", "linear_input") != "linear_input" and channels == hidden
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(self.mode, torch.nn.RNN)
        extra = {"lstm": {"proj_size": projection}, "gru": {}}.get(self.mode, {"nonlinearity": mode[4:]})
        self.layers = [
            kind(self.d * state if layer else channels, hidden, bidirectional=self.d == 2, **extra).double()
            for layer in range(depth)
        ]
        for number, layer in enumerate(self.layers):
            for name, weight in layer.named_parameters():
                values = normal(rng, *weight.shape, scale=0.7 / weight.shape[-1] ** 0.5, dtype=self.dtype)
                if self.skipped(number, name):
                    values = np.tile(np.eye(hidden), (GATES[self.mode], 1))
                weight.data = torch.tensor(values.astype(float))
        self.lengths = np.array(lengths, np.int32)
        shapes = [(6, rows, channels), (depth * self.d, rows, state), (depth * self.d, rows, hidden)]
        self.inputs = [normal(rng, *shape, dtype=self.dtype) for shape in shapes]
        self.seeds = [normal(rng, *shape, dtype=self.dtype) for shape in [(6, rows, self.d * state), *shapes[1:]]]
        self.padding = np.arange(6)[:, None] >= self.lengths
        self.inputs[0][self.padding] = self.seeds[0][self.padding] = np.nan
        self.params = self.flat(lambda weight: weight.detach()).astype(self.dtype)

    def skipped(self, layer, name):
        return self.skips and layer == 0 and name.startswith("weight_ih")

    def flat(self, part):
        """PyTorch lists its parameters in cuDNN's order, but for the biases, which go last."""
        named = [(n, w) for i, m in enumerate(self.layers) for n, w in m.named_parameters() if not self.skipped(i, n)]
        return np.concatenate([part(w).numpy().ravel() for _, w in sorted(named, key=lambda p: "bias" in p[0])])

    def turned(self, arrays):
        if self.attributes.get("time_major", True):
            return list(arrays)
        return [np.ascontiguousarray(a.swapaxes(0, 1)) if a.ndim == 3 else a for a in arrays]

    def arguments(self):
        return dict(zip(("input", "input_h", "input_c"), self.turned(self.inputs))) | {
            "params": self.params,
            "sequence_lengths": self.lengths,
            **self.attributes,
        }

    def forward(self, **changes):
        return tf.cudnn_rnn_v3(**self.arguments() | changes)

    def backward(self, outputs, **changes):
        seeds = dict(zip(("output_backprop", "output_h_backprop", "output_c_backprop"), self.turned(self.seeds)))
        return tf.cudnn_rnn_backprop_v3(**self.arguments() | outputs._asdict() | seeds | changes)

    def expected(self, factors=None):
        """The outputs and the gradients. ``factors`` multiply the output of each layer but the last."""
        rnn, lstm = torch.nn.utils.rnn, self.mode == "lstm"
        x, h, c = (torch.tensor(array.astype(float), requires_grad=True) for array in self.inputs)
        y, finals = x, []
        for number, layer in enumerate(self.layers):
            layer.zero_grad()
            y = y * torch.tensor(factors[number - 1]) if factors and number else y
            own = slice(number * self.d, (number + 1) * self.d)
            packed = rnn.pack_padded_sequence(y, self.lengths.tolist(), enforce_sorted=False)
            packed, final = layer(packed, (h[own], c[own]) if lstm else h[own])
            y = rnn.pad_packed_sequence(packed, total_length=6)[0]
            finals.append(final if lstm else [final])
        outputs = [y, *map(torch.cat, zip(*finals))]
        torch.autograd.backward(outputs, [torch.tensor(seed.astype(float)) for seed in self.seeds[: len(outputs)]])
        placeholder = [] if lstm else [np.zeros(())]
        gradients = [leaf.grad.numpy() for leaf in (x, h, c)[: len(outputs)]] + placeholder
        return (
            self.turned([output.detach().numpy() for output in outputs] + placeholder),
            self.turned([*gradients, self.flat(lambda weight: weight.grad)]),
        )

    def check(self, factors=None, **changes):
        outputs, (want, gradients) = self.forward(**changes), self.expected(factors)
        assert_near(outputs[:3], want)
        assert_near(self.backward(outputs), gradients, 1e-4)
        if not factors:
            assert_near(self.forward(is_training=False)[:3], want)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_depth_and_direction(mode, direction, depth):
    Case(mode, direction, depth).check()
    Case(mode, direction, depth, lengths=(6, 6), sizes=(20, 32), time_major=False).check()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("input_mode", "channels"), [("skip_input", 9), ("auto_select", 9), ("auto_select", 4)])
def test_input_modes(mode, direction, input_mode, channels):
    Case(mode, direction, sizes=(channels, 9), input_mode=input_mode).check()


def test_wide_layers_in_both_directions():
    """The gradients of their matrices are interleaved views of one buffer."""
    Case("lstm", sizes=(301, 257)).check()


def test_kernels_are_tuned_and_serve_every_batch(monkeypatch, capfd):
    runner_of.cache_clear()
    operations._forms.clear()
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    for lengths in ((6, 2), (1, 2, 3)):
        case = Case("gru", depth=1, lengths=lengths)
        case.backward(case.forward())
    lines = [line.split(",") for line in capfd.readouterr().err.splitlines()]
    assert [line[1] for line in lines].count("create:kernels") == 2
    assert [line[2] for line in lines if line[1] == "exec" and "ref" not in line[2]] == [lines[0][2]] * 4


@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_dropout_matches_given_the_same_masks(mode, time_major):
    case = Case(mode, depth=3, dropout=0.4, seed=3, seed2=5, time_major=time_major)
    factors = [masks.keeps(case.seeds[0].shape, 0.4, 3 << 32 | 5, 7 * 3 + layer) / 0.6 for layer in range(2)]
    case.check(factors, offset=7)
    assert_near(case.forward(is_training=False)[:3], case.expected()[0])


def test_calls_are_counted_for_each_seed():
    case = Case("lstm", dropout=0.5, seed=-271828, seed2=1)
    first = case.forward()
    case.forward(is_training=False), case.forward(seed2=2), case.forward(offset=9)
    second = case.forward()
    assert not np.array_equal(first.output, second.output)
    for offset, outputs in enumerate((first, second)):
        again = case.forward(offset=offset)
        assert_near(outputs[:3], again[:3], 0)
        assert_near(case.backward(outputs), case.backward(again), 0)


def test_zero_seeds_take_entropy_that_backward_finds():
    case = Case("rnn_relu", dropout=0.5)
    first, second = case.forward(), case.forward()
    assert not np.array_equal(first.output, second.output)
    # Without biases a relu network is homogeneous in its input and initial state.
    case.params[-2 * 2 * 2 * 19 :] = 0
    outputs = case.forward()
    loss = sum(np.nansum(y * dy) for y, dy in zip(outputs[:2], case.seeds))
    assert sum(np.nansum(x * dx) for x, dx in zip(case.inputs, case.backward(outputs)[:2])) == pytest.approx(loss, 1e-4)


def test_one_layer_has_no_dropout():
    Case("gru", depth=1, dropout=0.9, seed=1).check()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 0.01), (ml_dtypes.bfloat16, 0.06), (np.float64, 1e-5)])
@pytest.mark.parametrize("mode", ["projection", "gru"])
def test_other_types(mode, dtype, tolerance):
    case = Case(mode, dtype=dtype, dropout=0.25, seed=1)
    outputs = case.forward(offset=0)
    want = case.expected([masks.keeps(case.seeds[0].shape, 0.25, 1 << 32, 0) / 0.75])
    for ours, theirs in zip([*outputs[:3], *case.backward(outputs)], want[0] + want[1], strict=True):
        assert ours.dtype == dtype
        assert np.abs(ours.astype(float) - theirs).max() <= tolerance * np.abs(theirs).max()


def test_length_zero_hands_states_and_their_gradients_on():
    case = Case("lstm", lengths=(0, 4, 0))
    outputs = case.forward()
    gradients = case.backward(outputs)
    assert not outputs.output[case.padding].any()
    assert not gradients.input_backprop[case.padding].any()
    assert_near(
        [a[:, ::2] for a in (*outputs[1:3], *gradients[1:3])], [a[:, ::2] for a in case.inputs[1:] + case.seeds[1:]]
    )


def test_empty_batch():
    case = Case("lstm", lengths=(), dropout=0.5)
    outputs = case.forward()
    assert outputs.output.shape == (6, 0, 38)
    assert_near(case.backward(outputs).params_backprop, np.zeros_like(case.params), 0)


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_params_are_read_afresh_and_nothing_is_changed(mode):
    case = Case(mode)
    case.forward()
    case.params *= 0.5
    for layer in case.layers:
        for weight in layer.parameters():
            weight.data *= 0.5
    for array in (case.params, case.lengths, *case.inputs, *case.seeds):
        array.flags.writeable = False
    case.check()


def test_any_strides_lists_and_a_copied_reserve():
    case = Case("gru")
    outputs = case.forward()
    strided = {n: np.repeat(a[..., ::-1], 2, -1)[..., ::-2] for n, a in case.arguments().items() if hasattr(a, "ndim")}
    assert_near(case.forward(**strided)[:3], outputs[:3], 0)
    assert_near(case.forward(input_h=case.inputs[1].tolist(), input_c=None, rnn_mode=b"gru")[:3], outputs[:3], 0)
    reserve = np.frombuffer(b"\0" + outputs.reserve_space.tobytes(), np.uint8, offset=1)
    assert_near(case.backward(outputs, reserve_space=reserve, **strided), case.backward(outputs), 0)


def test_threads_share_the_primitives():
    cases = [Case("lstm", lengths=range(1, rows)) for rows in range(2, 8)] * 3
    with ThreadPoolExecutor(4) as pool:
        for case, gradients in zip(cases, pool.map(lambda case: case.backward(case.forward()), cases)):
            assert_near(gradients, case.backward(case.forward()), 0)


@pytest.mark.parametrize("mode", ["projection", "gru"])
def test_on_the_gpu_engine(gpu_engine, mode):
    case = Case(mode, sizes=(9, 9), input_mode="skip_input", time_major=False, dropout=0.5, seed2=4, engine=gpu_engine)
    case.check([masks.keeps(case.seeds[0].shape, 0.5, 4, 0) * 2.0], offset=0)


@pytest.mark.parametrize("input_mode", ["linear_input", "skip_input"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("mode", MODES)
def test_canonical_form(mode, direction, input_mode):
    case = Case(mode, direction, 3, sizes=(9, 9), input_mode=input_mode)
    want = {"weight": [], "bias": []}
    for number, layer in enumerate(case.layers):
        for name, weight in layer.named_parameters():
            values = weight.detach().numpy()[..., : 0 if case.skipped(number, name) else None]
            want[name.split("_")[0]] += np.split(values, 1 if "_hr_" in name else GATES[case.mode])
    counts = len(want["weight"]), len(want["bias"])
    weights, biases = tf.cudnn_rnn_params_to_canonical(*case.sizes, case.params, *counts, **case.attributes)
    assert_near((weights, biases), (want["weight"], want["bias"]), 0)
    assert not np.shares_memory(weights[-1], case.params)
    assert_near(tf.cudnn_rnn_canonical_to_params(*case.sizes, weights, biases, **case.attributes), case.params, 0)
    assert tf.cudnn_rnn_params_size(*case.sizes, **case.attributes) == case.params.size
    assert tf.cudnn_rnn_params_size(*case.sizes, np.float32, np.int32, **case.attributes).dtype == np.int32


def test_a_projection_as_wide_as_the_cell_is_none():
    case = Case("lstm")
    assert tf.cudnn_rnn_params_size(*case.sizes, direction="bidirectional", num_proj=19) == case.params.size
    assert_near(case.forward(num_proj=19)[:3], case.forward()[:3], 0)


def test_bad_conversions():
    case = Case("lstm", "unidirectional", 1)
    weights, biases = tf.cudnn_rnn_params_to_canonical(*case.sizes, case.params)
    for function, arguments, cause in [
        (tf.cudnn_rnn_params_size, (0, 4, 4), "num_layers"),
        (tf.cudnn_rnn_params_size, (1, 2**20, 4, None, np.int32), "S"),
        (tf.cudnn_rnn_params_size, (1, 4, 4, np.int8), "T"),
        (tf.cudnn_rnn_params_to_canonical, (*case.sizes, case.params[1:]), "params"),
        (tf.cudnn_rnn_params_to_canonical, (*case.sizes, case.params, 9), "num_params_weights"),
        (tf.cudnn_rnn_canonical_to_params, (*case.sizes, weights, biases[1:]), "biases"),
        (tf.cudnn_rnn_canonical_to_params, (*case.sizes, [w.T for w in weights], biases), r"weights\[0\]"),
        (tf.cudnn_rnn_canonical_to_params, (1, 2**30, 7, weights, biases), "weights and biases"),
    ]:
        with pytest.raises(tf.InvalidArgumentError, match=f"^{cause}: "):
            function(*arguments)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("rnn_mode", "elman", "rnn_mode: .*rnn_relu"),
        ("input_mode", "skip_input", "input_size: .*skip_input"),
        ("direction", "up", "direction: "),
        ("direction", None, "params: .* unidirectional layers"),
        ("dropout", 1.5, "dropout"),
        ("seed", 0.5, "seed"),
        ("offset", -1, "offset"),
        ("num_proj", 20, "num_proj"),
        ("num_proj", 5, "input_h"),
        ("engine", 3, "engine"),
        ("input", lambda x: x[0], "input: .*3 axes"),
        ("input", lambda x: x[:0], "T = 0"),
        ("input", lambda x: x[..., 1:], "params"),
        ("input", "text", "input"),
        ("input_h", lambda h: h[1:], "input_h"),
        ("input_h", lambda h: h.astype(float), "input_h: .*float32"),
        ("input_c", lambda c: c[:, 1:], "input_c"),
        ("params", lambda p: p[1:], "params: .*cudnn_rnn_params_size"),
        ("sequence_lengths", lambda n: n + 1, "7 in row 0"),
        ("sequence_lengths", lambda n: n - 2, "-1 in row 1"),
        ("sequence_lengths", lambda n: n.astype(np.int64) + 2**32, "row 0"),
        ("sequence_lengths", lambda n: n[1:], "sequence_lengths"),
        ("sequence_lengths", lambda n: n / 1, "sequence_lengths: .*int32"),
    ],
)
def test_bad_forward_arguments(name, change, cause):
    case = Case("lstm")
    with pytest.raises(tf.InvalidArgumentError, match=cause):
        case.forward(**{name: change(case.arguments()[name]) if callable(change) else change})


def test_bad_backward_arguments():
    case = Case("lstm")
    outputs = case.forward()
    for changes, cause in [
        (case.forward(is_training=False)._asdict(), "is_training=True"),
        ({"reserve_space": np.zeros_like(outputs.reserve_space)}, "reserve_space"),
        ({"reserve_space": outputs.reserve_space[:-1]}, "reserve_space"),
        ({"dropout": 0.5}, "same shapes, attributes"),
        ({"sequence_lengths": case.lengths[::-1]}, "other seq_lengths"),
        ({"output_backprop": case.seeds[0][1:]}, "output_backprop"),
        ({"output_c_backprop": None}, "output_c_backprop"),
    ]:
        with pytest.raises(tf.InvalidArgumentError, match=cause):
            case.backward(outputs, **changes)
