"""Loops whose steps only look alike. However much of one is rolled, it must give what eager PyTorch gives."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.compiled import H, N, T, compared
from torch.nn import functional


def looped(step):
    """A model that stacks the states of ``step(m, t, x, h)``, in which every step runs the same lines."""

    def model(m, x, h):
        outputs = []
        for t in range(len(x)):
            h = step(m, t, x, h)
            outputs.append(h)
        return torch.stack(outputs)

    return model


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.05, 0.05)


def in_mode(is_enabled, function):
    with torch.set_grad_enabled(is_enabled and torch.is_grad_enabled()):
        return function()


STEPS = {
    "one number": lambda m, t, x, h: m.step(x[t], h) * (0.5 if t == 6 else 0.9),
    "one bound": lambda m, t, x, h: m.step(x[t], h).clamp(max=0.1 if t == 6 else 0.9),
    "a bound for each step": lambda m, t, x, h: m.step(x[t], h).clamp(max=t / 10),
    "the sign of zero": lambda m, t, x, h: (
        m.step(x[t], h) + (1 / (h.detach().abs() * (-0.0 if t == 6 else 0.0))).sign()
    ),
    "one keyword": lambda m, t, x, h: torch.add(m.step(x[t], h), h, alpha=-1 if t == 6 else 0.5),
    "one weight": lambda m, t, x, h: torch.tanh(x[t] + (m.v if t == 6 else m.u)(h)),
    "alternate weights": lambda m, t, x, h: torch.tanh(x[t] + (m.v, m.u)[t % 2](h)),
    "a weight for each step": lambda m, t, x, h: torch.tanh(x[t] + h @ m.many[t]),
    "one index": lambda m, t, x, h: m.step(x[2 if t == 6 else t], h),
    "an index that wraps": lambda m, t, x, h: m.step(x[t - 4], h),
    "one source": lambda m, t, x, h: m.step((x, -x)[t == 6][t], h),
    "two indices": lambda m, t, x, h: m.step(x[t, t % N].expand(N, H), h),
    "one order": lambda m, t, x, h: m.step(*[x[t], h][:: -1 if t == 6 else 1]),
    "one piece": lambda m, t, x, h: torch.cat([h, m.step(x[t], h)], 1).chunk(2, 1)[t != 6] * 0.9,
    "a unit of the state": lambda m, t, x, h: m.step(x[t], h) * h[:, t % H, None].cos(),
    "one detach": lambda m, t, x, h: m.step(x[t], h.detach() if t == 6 else h),
    "one mode": lambda m, t, x, h: 0.5 * h + in_mode(t != 6, lambda: m.step(x[t], h)),
    "a slice without gradients": lambda m, t, x, h: m.step(in_mode(False, lambda: x[t] * 1), h),
    "weights without gradients": lambda m, t, x, h: m.step(x[t], h) * in_mode(False, lambda: m.gain * 1),
    "one backward": lambda m, t, x, h: Scaled.apply(m.step(x[t], h), -3.0 if t == 6 else 0.5),
    "a backward for each step": lambda m, t, x, h: Scaled.apply(m.step(x[t], h), t / 10),
    "a backward that clips": lambda m, t, x, h: Clipped.apply(m.step(x[t], h)),
    "a backward that clips a weight": lambda m, t, x, h: m.step(x[t], h) * Clipped.apply(m.gain),
    "one constant": lambda m, t, x, h: m.step(x[t], h) + torch.full((N, H), 1.0 if t == 6 else 0.1),
    "one literal tensor": lambda m, t, x, h: m.step(x[t], h) + torch.tensor([1.0 if t == 6 else 0.1] * H),
    "one type": lambda m, t, x, h: (4 * m.step(x[t], h)).to(torch.int32 if t == 6 else torch.float32).float(),
    "a mean of rows": lambda m, t, x, h: m.step(x[t], h - h.mean(0)),
    "a roll of rows": lambda m, t, x, h: m.step(x[t], h.roll(1, 0)),
    "a flip of rows": lambda m, t, x, h: m.step(x[t], h.flip(0)),
    "a first row": lambda m, t, x, h: m.step(x[t], h + h[0]),
    "a view that mixes rows": lambda m, t, x, h: m.step(x[t], h.view(H, N).t()),
    "a softmax of rows": lambda m, t, x, h: m.step(x[t], h.softmax(0)),
    "a sum along rows": lambda m, t, x, h: m.step(x[t], h.cumsum(0)),
    "the batch size": lambda m, t, x, h: m.step(x[t], h) / len(h),
    "batch normalization": lambda m, t, x, h: m.norm(m.step(x[t], h)),
    "dropout of weights": lambda m, t, x, h: torch.tanh(x[t] + h @ functional.dropout(m.u.weight)),
    "noise for all rows": lambda m, t, x, h: m.step(x[t], h) + torch.randn(H),
    "a chance for each step": lambda m, t, x, h: m.step(functional.dropout(x[t], (t + 1) / 20), h),
    "a buffer that counts": lambda m, t, x, h: m.step(x[t], h) * m.norm.running_var.mul_(0.9).clone(),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_differ(name):
    compared(looped(STEPS[name]), fullgraph=True)


@pytest.mark.parametrize("name", ["a mean of rows", "a view that mixes rows", "a softmax of rows", "a first row"])
@pytest.mark.parametrize("batch", [1, H])
def test_a_batch_size_that_other_axes_have_too(name, batch):
    step = (lambda m, t, x, h: m.step(x[t], h.view(H, batch).t())) if "view" in name else STEPS[name]
    compared(looped(step), torch.randn(T, batch, H), torch.randn(batch, H))


@needs_release("torch", (2, 13))
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("a bound for each step", "clamp is not the same at every step"),
        ("a mean of rows", "mean mixes rows"),
        ("batch normalization", "writes into an input, a parameter or a buffer"),
        ("a backward that clips", "whose backward is no element-wise product"),
    ],
)
def test_usage_says_why_and_where(name, reason):
    ((what, why),) = compared(looped(STEPS[name]))
    assert what == f"loop of {T} steps"
    assert reason in why
    assert why.startswith(__file__) or "Function" in why


def test_an_empty_batch():
    compared(looped(lambda m, t, x, h: m.step(x[t].view(len(h), H), h)), torch.randn(T, 0, H), torch.randn(0, H))


@needs_release("torch", (2, 13))
def test_an_operator_that_vmap_lacks_is_not_traced_for_each_row():
    def step(m, t, x, h):
        return m.step(x[t], (h - h.mean(0)).clamp_(-0.5, 0.5))

    ((_, why),) = compared(looped(step), torch.randn(T, 1, H), torch.randn(1, H))
    assert "clamp_ cannot be given an axis" in why
