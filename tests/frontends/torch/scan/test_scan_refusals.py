"""What Scan cannot run as a Python loop would is refused by name, and the cell is left as it was."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from helpers.pytorch.loops import H, Made, N, T, check
from torch import nn
from torch.nn import functional as F

import rnnl
from rnnl.frontends.torch import Scan, ShapeError

X, STATE = torch.ones(T, N, H), torch.ones(N, H)


def changed_behind_detach(self, x, h):
    return (z := h + x).detach() + (cut := z.detach(), z.add_(1), cut)[2]


STEPS = [
    ("branching", lambda self, x, h: h if x.sum(-1)[:, None].max() > 0 else x),
    ("item: branching", lambda self, x, h: h * x.sum(-1).max().item()),
    ("tolist: branching", lambda self, x, h: h * x.tolist()[0][0]),
    ("numpy: branching", lambda self, x, h: h * float(x.detach().numpy()[0, 0])),
    ("mean: a reduction .* mixes rows", lambda self, x, h: h - h.mean(0)),
    ("BatchNorm1d: .* mixes rows", lambda self, x, h: self.norm(h)),
    ("dropout: a random draw", lambda self, x, h: h @ F.dropout(self.lin.weight, 0.5)),
    ("Linear: a write", lambda self, x, h: self.spectral(h)),
    ("repeat: .* too large", lambda self, x, h: (x.repeat(1, 10**7), h)),
    ("repeat: .* too large", lambda self, x, h: (x.repeat(1, 10**6), h)),
    ("repeat: .* too large", lambda self, x, h: h + self.lin.weight.repeat(10**5, 10**5).sum()),
    ("ones: .* too large", lambda self, x, h: h + torch.ones(10**12).sum()),
    ("TorchScript", lambda self, x, h: self.scripted(h)),
    ("gt: a comparison of torch.uint8 with -1", lambda self, x, h: h + ((x > 0).byte() > -1)),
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
    ("multinomial: a random draw", lambda self, x, h: h + h.softmax(1).multinomial(1)),
    ("uniform_: a write", lambda self, x, h: h.uniform_()),
    ("conv2d: a convolution", lambda self, x, h: F.conv2d(h[:, None, None], torch.ones(1, 1, 1, 1))[:, 0, 0]),
    ("randn", lambda self, x, h: h + torch.randn(H)),
    ("cumsum: .*rows", lambda self, x, h: h.cumsum(0)),
    ("sort", lambda self, x, h: h.sort(-1).values),
    ("float64", lambda self, x, h: (h.double() + x).float()),
    ("add_: a write", lambda self, x, h: h.add_(x)),
    ("mul_: a write", lambda self, x, h: h + self.lin.bias.data.mul_(2)),
    ("data", lambda self, x, h: setattr(self.lin.bias, "data", torch.ones(H)) or h),
    ("register_hook", lambda self, x, h: h.register_hook(torch.neg) and h),
    ("changed in place", changed_behind_detach),
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("words", "step"), STEPS, ids=[words for words, _ in STEPS])
def test_refusals_name_the_operation_and_the_line(words, step):
    line = step.__code__.co_firstlineno + (step.__name__ != "<lambda>")
    members = {"norm": nn.BatchNorm1d(H), "scripted": torch.jit.script(nn.Tanh())}
    cell = Made(step, spectral=nn.utils.spectral_norm(nn.Linear(H, H)), **members)
    before = copy.deepcopy(cell.state_dict())
    with pytest.raises(rnnl.Unimplemented, match=rf"test_scan_refusals.py:{line}: .*{words}.*; \w"):
        Scan(cell)(X, STATE)
    torch.testing.assert_close(cell.state_dict(), before, rtol=0, atol=0)


def keeps_an_attribute(self, x, h):
    self.mask = torch.ones_like(h) if self.mask is None else self.mask
    return h * self.mask + x


def test_a_forward_that_keeps_a_tensor():
    cell, kept = Made(keeps_an_attribute, mask=None), []
    with pytest.raises(rnnl.Unimplemented, match="keeps a tensor"):
        Scan(cell)(X, STATE)
    assert type(cell.mask) is torch.Tensor and torch.equal(cell(X[0], STATE), STATE + X[0])

    scan = check(Made(lambda self, x, h: self.lin(h + x)))
    scan.cell.lin.register_forward_hook(lambda module, args, result: kept.append(torch.autograd.Variable(result)))
    with pytest.raises(rnnl.Unimplemented, match="keeps a tensor"):
        scan(X, STATE)


def first_step(self, x, h):
    h, self.is_first = x if self.is_first else h + x, False
    return h


def clockwork(self, x, h):
    self.time += 1
    return h + x if self.time % 4 == 0 else h - x


def counts_in_a_tensor(self, x, h):
    self.clock = self.clock + 1
    return h + x / self.clock


def counts_in_a_buffer(self, x, h):
    self.ticks = self.ticks + 1
    return h + x * (self.ticks > 3)


def counts_in_a_container(self, x, h):
    self.counts["outer"][0] += 1
    return h + x * (self.counts["outer"][0] > 3)


def counts_in_a_log(self, x, h):
    self.log.append(0)
    return h + x * (len(self.log) > 3)


def nested_draw(self, x, h):
    return h if self.part.generator.random() < 1e-9 else h + x


@pytest.mark.parametrize(
    "step",
    [
        first_step,
        clockwork,
        counts_in_a_tensor,
        counts_in_a_buffer,
        counts_in_a_container,
        counts_in_a_log,
        lambda self, x, h: h + x * (next(self.counter) > 3),
        nested_draw,
        lambda self, x, h: h + x * next(self.counter),
        lambda self, x, h: h + x * torch.tensor(next(self.counter)),
        lambda self, x, h: h if random.random() < 1e-9 else h + x,
        lambda self, x, h: h if np.random.rand() < 1e-9 else h + x,
    ],
)
def test_a_forward_that_differs_from_step_to_step(step):
    cell = Made(step, is_first=True, time=0, clock=torch.zeros(()), counter=itertools.count(), part=nn.Identity())
    cell.register_buffer("ticks", torch.tensor(0))
    cell.counts, cell.log = {"outer": [0]}, []
    cell.part.generator = np.random.default_rng(0)
    with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
        Scan(cell)(X, STATE)


def test_a_counter_in_a_module_that_a_function_reaches():
    cell = Made(clockwork, time=0)

    def helper(x, h):
        return cell(x, h)

    for step in (cell.forward, lambda x, h: helper(x, h)):
        cell.time = 0
        with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
            Scan(step)(X, STATE)


def test_a_flag_that_is_set_again_after_an_honest_call():
    scan = check(Made(first_step, is_first=False))
    scan.cell.is_first = True
    with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
        scan(X, STATE)


def test_a_counter_that_acts_only_in_a_later_call():
    def step(self, x, h):
        self.time[0] += 1
        return h + x * bool(self.time[0] > T + 2)

    scan = Scan(Made(step, time=np.zeros(1)))
    assert torch.equal(scan(X, STATE)[1], STATE)
    with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
        scan(X, STATE)


@pytest.mark.parametrize("state", [STATE, STATE.bool()], ids=["made of truths", "made wider"])
def test_a_sum_of_a_state_that_is_bool_at_some_steps(state):
    scan = Scan(Made(lambda self, x, h: ((h + h).float(), x > 0 if state is STATE else x)))
    with pytest.raises(rnnl.Unimplemented, match="add: a sum of truth values"):
        scan(X, state)


def test_a_weight_with_operations_of_its_own():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return torch.Tensor(result) * 2 if func is torch.Tensor.add else result

    with pytest.raises(rnnl.Unimplemented, match="a weight of type Doubling"):
        Scan(Made(lambda self, x, h: h + self.shift, shift=torch.ones(H).as_subclass(Doubling)))(X, STATE)


@pytest.mark.parametrize(
    "pull_back",
    [
        lambda g: g.clamp(-1, 1),
        lambda g: g * g,
        lambda g: g + 1,
        lambda g: g - g.mean(-1, keepdim=True),
        lambda g: (g * 4).int().float() / 4,
        lambda g: g.bfloat16().float(),
        lambda g: g.bool().float(),
        lambda g: g // 0.25,
    ],
)
@pytest.mark.parametrize("of_weights", [False, True])
def test_a_function_whose_backward_is_no_slope(pull_back, of_weights):
    """A loop runs it at every step, so it matters on weights too."""

    class Odd(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: pull_back(gradient))

    with pytest.raises(rnnl.Unimplemented, match=r"autograd\.Function Odd"):
        Scan(Made(lambda self, x, h: h + Odd.apply(self.lin.bias * 2 if of_weights else x)))(X, STATE)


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
