"""What Scan cannot run as a Python loop would is refused by name, and the cell is left as it was."""

import random

import pytest
import torch
from loops import H, Made, N, T, check
from torch import nn
from torch.nn import functional as F

import rnnl
from rnnl.frontends.torch import Scan, ShapeError

X, STATE = torch.ones(T, N, H), torch.ones(N, H)


def changed_behind_detach(self, x, h):
    return (z := h + x).detach() + (cut := z.detach(), z.add_(1), cut)[2]


STEPS = [
    ("branching", lambda self, x, h: h if x.sum(-1)[:, None].max() > 0 else x),
    ("branching", lambda self, x, h: h * self.lin.bias[0].item()),
    ("branching", lambda self, x, h: h * self.lin.bias.tolist()[0]),
    ("branching", lambda self, x, h: h * float(self.lin.bias.detach().numpy()[0])),
    ("mixes rows", lambda self, x, h: h - h.mean(0)),
    ("rows", lambda self, x, h: h + x[0]),
    ("rows", lambda self, x, h: h.softmax(0)),
    ("rows", lambda self, x, h: (h + x).squeeze()),
    ("mixes rows", lambda self, x, h: F.batch_norm(h, None, None, training=True)),
    ("batch size", lambda self, x, h: h / x.shape[0]),
    ("batch size", lambda self, x, h: h if x.shape[0] == 1 else x),
    ("batch size", lambda self, x, h: h if x.size(0) < 100 else x),
    ("batch size", lambda self, x, h: h * len(x)),
    ("batch size", lambda self, x, h: h + torch.arange(x.shape[0])[:, None]),
    ("batch size", lambda self, x, h: h + torch.ones(N, H)),
    ("dropout", lambda self, x, h: F.dropout(h, 0.5)),
    ("randn", lambda self, x, h: h + torch.randn(H)),
    ("cumsum", lambda self, x, h: h.cumsum(-1)),
    ("sort", lambda self, x, h: h.sort(-1).values),
    ("float64", lambda self, x, h: (h.double() + x).float()),
    ("add_ into", lambda self, x, h: h.add_(x)),
    ("mul_ into", lambda self, x, h: h + self.lin.bias.data.mul_(2)),
    ("data", lambda self, x, h: setattr(self.lin.bias, "data", torch.ones(H)) or h),
    ("register_hook", lambda self, x, h: h.register_hook(torch.neg) and h),
    ("changed in place", changed_behind_detach),
]


@pytest.mark.parametrize(("words", "step"), STEPS, ids=[words for words, _ in STEPS])
def test_refusals_name_the_operation_and_the_line(words, step):
    line = step.__code__.co_firstlineno + (step.__name__ != "<lambda>")
    cell = Made(step)
    bias = cell.lin.bias.clone()
    with pytest.raises(rnnl.Unimplemented, match=rf"test_scan_refusals.py:{line}: .*{words}.*; \w"):
        Scan(cell)(X, STATE)
    assert torch.equal(cell.lin.bias, bias)


def test_a_forward_that_changes_the_cell_or_keeps_a_tensor():
    def counting(self, x, h):
        self.count += 1
        return h + x

    cell, kept = Made(counting, count=0), []
    with pytest.raises(rnnl.Unimplemented, match=f":{counting.__code__.co_firstlineno + 1}: .*changes 'count'"):
        Scan(cell)(X, STATE)
    with pytest.raises(rnnl.Unimplemented, match="changes"):
        Scan(Made(lambda self, x, h: kept.append(h) or h + x))(X, STATE)
    assert cell.count == 0 and not kept


def test_a_rare_random_branch():
    with pytest.raises(rnnl.Unimplemented, match="random draw"):
        Scan(Made(lambda self, x, h: h if random.random() < 1e-9 else h + x))(X, STATE)


def test_dropout_runs_in_eval_mode_only():
    scan = check(Made(lambda self, x, h: self.drop(h + x), drop=nn.Dropout()).eval())
    with pytest.raises(rnnl.Unimplemented, match="dropout"):
        scan.train()(X, STATE)


@pytest.mark.parametrize(
    "pull_back", [lambda g: g.clamp(-1, 1), lambda g: g * g, lambda g: g + 1, lambda g: g - g.mean(-1, keepdim=True)]
)
def test_a_function_whose_backward_is_no_slope(pull_back):
    class Odd(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: pull_back(gradient))

    with pytest.raises(rnnl.Unimplemented, match=r"autograd\.Function Odd"):
        Scan(Made(lambda self, x, h: Odd.apply(h + x)))(X, STATE)


def test_a_backward_hook():
    scan = Scan(Made(lambda self, x, h: self.lin(h + x)))
    scan(X, STATE)
    scan.cell.lin.register_full_backward_hook(lambda *_: None)
    with pytest.raises(rnnl.Unimplemented, match="backward hook on Linear"):
        scan(X, STATE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_cell():
    with pytest.raises(rnnl.Unimplemented, match="TorchScript"):
        Scan(torch.jit.script(nn.GRUCell(H, H)))(X, STATE)


def test_a_lazy_module_stays_lazy():
    cell = Made(lambda self, x, h: self.lazy(h + x), lazy=nn.LazyLinear(H))
    with pytest.raises(rnnl.Unimplemented, match="lazy"):
        Scan(cell)(X, STATE)
    assert cell(X[0], STATE).isfinite().all()
    check(cell)


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (rnnl.InvalidArguments, "state", {"state": None}),
        (rnnl.InvalidArguments, "x: expected a dense tensor", {"x": X.numpy()}),
        (ShapeError, "state: expected shape", {"state": STATE[:2]}),
        (ShapeError, "the cell fails", {"x": X[..., :2]}),
        (ShapeError, "the cell fails", {"x": X.half()}),
        (rnnl.Unimplemented, "float64", {"x": X.double()}),
        (rnnl.InvalidArguments, "lengths", {"lengths": torch.tensor([1, 2, 2**32])}),
        (rnnl.InvalidArguments, "lengths", {"lengths": [1.5, 2, 2]}),
        (rnnl.InvalidArguments, "at most one", {"lengths": [1, 2, 2], "mask": X[..., 0]}),
        (ShapeError, "resets", {"resets": X[..., 0].T}),
    ],
)
def test_bad_arguments(error, words, arguments):
    with pytest.raises(error, match=words):
        Scan(nn.GRUCell(H, H))(**{"x": X, "state": STATE} | arguments)


@pytest.mark.parametrize("step", [lambda self, x, h: (h, h, h), lambda self, x, h: h[:, :2], lambda self, x, h: None])
def test_a_result_that_is_no_state(step):
    with pytest.raises(rnnl.InvalidArguments, match="the cell's"):
        Scan(Made(step))(X, STATE)
