"""quantize on whole modules."""

import copy
import io
import pickle
import pickletools
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence

import rnnl
from rnnl.frontends.torch import Int8Cell, Int8Recurrent, convert, quantize

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 8), nn.BatchNorm1d(12)
        self.lstm = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.3, bidirectional=True, proj_size=6)
        self.cell = nn.GRUCell(12, 9)

    def forward(self, words, scale=1.0):
        self.lstm.flatten_parameters()
        y, state = self.lstm(self.embedding(words))[0], None
        for step in y.unbind(1):
            state = self.cell(self.norm(step), state)
        return {"tags": y * scale, "rest": (state, y.argmax(2))}


def floats(model, samples):
    with torch.no_grad():
        results = [model(*sample) for sample in samples]
    return torch.cat([it.flatten() for result in results for it in (result["tags"], result["rest"][0])])


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    model, samples = Tagger(), [(torch.randint(20, (3, 9)), 2.0), (torch.randint(20, (2, 5)),)]
    return model, samples, quantize(model, samples)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_report_has_the_error_of_the_whole_model(tagger):
    model, samples, small = tagger
    assert model.training and type(model.lstm) is nn.LSTM and not model.norm.num_batches_tracked
    assert (type(small), type(small.lstm), type(small.cell), small.training) == (Tagger, Int8Recurrent, Int8Cell, False)
    assert small.embedding.weight.data_ptr() != model.embedding.weight.data_ptr()
    wanted = floats(copy.deepcopy(model).eval(), samples)
    error = float((floats(small, samples) - wanted).norm() / wanted.norm())
    assert 0 < small.report.error == pytest.approx(error, rel=1e-3) and error < 0.05
    assert (small.report.int8_share, len(small.report.layers)) == (1, 3)


def test_a_tighter_bound_leaves_products_in_float_and_its_state_loads(tagger):
    model, samples, small = tagger
    mixed = quantize(convert(copy.deepcopy(model)), samples, max_error=0.9 * small.report.error)
    assert 0 < mixed.report.int8_share < 1 and mixed.report.error <= 0.9 * small.report.error
    with pytest.warns(UserWarning, match="no product can be int8"):
        same = quantize(model, samples, max_error=0)
    assert (same.report.error, type(same.lstm)) == (0, nn.LSTM)
    if type(mixed.lstm) is Int8Recurrent:
        for source, target in ((mixed, small), (small, mixed)):
            other = copy.deepcopy(target)
            other.lstm.load_state_dict(source.lstm.state_dict())
            assert torch.equal(other(*samples[1])["tags"], source(*samples[1])["tags"])


def test_it_pickles_by_public_names_and_saves(tagger):
    _, samples, small = tagger
    expected, data = floats(small, samples), pickle.dumps(small)
    words = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {word for word in words if word.startswith("rnnl")} == {"rnnl", "rnnl.frontends.torch"}
    assert {word for word in words if word[:1] == "_"} <= {
        *vars(nn.Module()),
        "_rebuild_tensor_v2",
        "_rebuild_parameter",
        "_load_from_bytes",
    }
    torch.save(small, whole := io.BytesIO()), torch.save(small.state_dict(), weights := io.BytesIO())
    other = quantize(Tagger(), samples)
    floats(other, samples)
    other.load_state_dict(torch.load(io.BytesIO(weights.getvalue())))
    for each in (pickle.loads(data), torch.load(io.BytesIO(whole.getvalue()), weights_only=False), other):
        assert torch.equal(floats(each, samples), expected)
    assert pickle.loads(data).report == small.report


@pytest.mark.parametrize("module", [nn.GRU(5, 7, 2), nn.RNN(5, 7, nonlinearity="relu", bias=False, bidirectional=True)])
def test_every_form_of_call_gives_what_an_int8_model_gives(module):
    x, resets, h = torch.randn(200, 3, 5), torch.rand(200, 3) < 0.1, torch.randn(2, 3, 7)
    small, model = quantize(module, [x]), rnnl.quantize(rnnl.from_torch(module), [x.numpy()])
    np.testing.assert_allclose(small(x, h, resets=resets)[0], model(x.numpy(), h.numpy(), resets=resets)[0], atol=1e-6)
    y, last = model(x.numpy(), lengths=[2, 200, 9])
    packed = pack_sequence([x[:2, 0], x[:, 1], x[:9, 2]], enforce_sorted=False)
    np.testing.assert_allclose(small(packed)[1], last, atol=1e-6)
    np.testing.assert_allclose(small(x[:, 1])[0], y[:, 1], atol=1e-6)
    assert small(x[:, :0], resets=resets[:, :0])[1].shape == (2, 0, 7)
    np.testing.assert_allclose(small.half()(x.half())[0][:, 1], y[:, 1], atol=0.03)
    with pytest.raises(rnnl.Unimplemented, match="int8 module has no gradient"):
        small(x.requires_grad_())[0].sum().backward()


class Looping(nn.Module):
    """A decoder, whose batch shrinks."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state = None
        for time, step in enumerate(x):
            state = self.cell(step) if state is None else self.cell(step[: 3 - time // 150], state[: 3 - time // 150])
        return state


def test_samples_too_short_to_show_drift_get_a_warning():
    gru, cell, x = nn.GRU(8, 32, batch_first=True), nn.GRUCell(8, 32), torch.randn(200, 3, 8)
    for model, samples, words in [
        (gru, [x[:, :1]], "^samples of about 1 step are too short"),
        (gru, [(x[:, :2], torch.randn(1, 200, 32))], "2 steps"),
        (gru, [(pack_sequence(list(x)),)], "3 steps"),
        (cell, [(step, torch.randn(3, 32)) for step in x[:9]], "1 step"),
        (Looping(cell), [x[:2], x[2:4]], "^in 'cell', samples of about 2 steps"),
    ]:
        with pytest.warns(UserWarning, match=words):
            quantize(model, samples)
    with warnings.catch_warnings(action="error"):
        for model, sample in [(gru, x.transpose(0, 1)), (gru, x[:, 0]), (gru, x[:20, 0]), (Looping(cell), x)]:
            quantize(model, [sample])


def test_a_state_that_drifts_after_longer_samples_gets_the_warning_of_a_model():
    torch.manual_seed(2)
    gru, samples = nn.GRU(8, 32).requires_grad_(False), [torch.randn(5, 16, 8) * 0.3 for _ in range(4)]
    gru.weight_hh_l0 *= 5
    with pytest.warns(UserWarning, match="about 5 steps are too short") as caught:
        quantize(gru, samples)
        rnnl.quantize(rnnl.from_torch(gru), [x.numpy() for x in samples])
    ours, theirs = (str(warning.message) for warning in caught)
    assert ours == theirs


def doubled(module, arguments, results):
    return 2 * results[0], results[1]


def test_pruning_and_hooks_carry_over():
    module, x = prune.l1_unstructured(nn.LSTM(5, 7), "weight_hh_l0", 0.5), torch.randn(9, 3, 5)
    module.register_forward_hook(doubled)
    module.weight_hh_l0_orig.data.mul_(3)
    small = pickle.loads(pickle.dumps(quantize(module, [x])))
    assert small.report.int8_share == 1
    torch.testing.assert_close(small(x), module(x), atol=0.03, rtol=0)


def test_it_names_what_it_leaves_in_float():
    class Own(nn.GRU):
        pass

    class Three(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x)[0])

    with pytest.warns(UserWarning, match="'0', as Own is a subclass.*'2', as no sample reaches it"):
        small = quantize(Three([Own(5, 5), nn.GRU(5, 5), nn.GRU(5, 5)]), [torch.randn(4, 3, 5)])
    assert [type(each) for each in small] == [Own, Int8Recurrent, nn.GRU]


def test_bad_arguments(tagger):
    module, x = nn.GRU(5, 7), torch.ones(4, 3, 5)
    for message, model, samples in [
        ("goes in a list", module, x),
        ("at least one", module, []),
        ("samples\\[0\\]", module, [x.numpy()]),
        ("NaN", module, [x * torch.nan]),
        ("no RNN", nn.Linear(5, 5), [x]),
        ("int8 already", tagger[2], [x]),
        ("torch.nn.Module", module.state_dict(), [x]),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            quantize(model, samples)
