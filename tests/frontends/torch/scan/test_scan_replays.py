"""A call that repeats the last ones takes a shorter way. It must notice all that the long way would."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, Made, N, Spike, T, check, loop
from torch import nn

import rnnl
from rnnl.frontends.torch import Scan
from rnnl.frontends.torch.scan.observing.observer import Observer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[True, False], ids=["training", "inference"])
def either_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


def settled(cell, x=None, state=None):
    """A Scan that has made the same call several times, with that call's arguments."""
    scan = Scan(cell)
    x, state = torch.randn(T, N, H) if x is None else x, torch.randn(N, H) if state is None else state
    for _ in range(5):
        scan(x, state)
    return scan, x, state


def assert_as_a_loop(scan, x, state):
    ours, theirs = scan(x, state), loop(scan.cell, x, state)
    torch.testing.assert_close(ours, theirs)
    if theirs[0].requires_grad:
        learned = [weight for weight in scan.parameters() if weight.requires_grad]
        gradients = [torch.autograd.grad(y.sum(), learned, allow_unused=True) for y, _ in (ours, theirs)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def varied(self, x, h):
    first, second = (self.lin(h) + x @ self.other.weight.T * self.gain.sigmoid()).chunk(2, dim=-1)
    parts = [first * self.number]
    parts.append(second.clamp(min=self.least))
    z = torch.cat(parts, -1).view(x.shape[0], -1)
    parts.clear()
    return self.last(self, z[:, self.window], h)


def cell_to_vary():
    attributes = {"gain": torch.randn(H), "number": 0.5, "least": 0.0, "window": slice(None)}
    return Made(varied, other=nn.Linear(H, H), last=lambda self, z, h: z.tanh(), **attributes)


def without_gradient(self, z, h):
    with torch.no_grad():
        gate = z.sigmoid()
    return gate * z.tanh()


CHANGES = {
    "values": ("gain", lambda: torch.randn(H)),
    "shape": ("gain", lambda: torch.randn(1)),
    "strides": ("gain", lambda: torch.randn(2 * H)[::2]),
    "learned": ("gain", lambda: nn.Parameter(torch.randn(H))),
    "module": ("other", lambda: nn.Linear(H, H)),
    "number": ("number", lambda: 0.25),
    "keyword": ("least", lambda: -0.1),
    "function": ("last", lambda: lambda self, z, h: z.sin()),
    "operand": ("last", lambda: lambda self, z, h: h.tanh()),
    "fewer calls": ("last", lambda: lambda self, z, h: z),
    "more calls": ("last", lambda: lambda self, z, h: z.tanh() * self.other.bias),
    "result": ("last", lambda: lambda self, z, h: (z, z.tanh())),
    "mode": ("last", lambda: without_gradient),
    "mode alone": ("last", lambda: torch.no_grad()(lambda self, z, h: z.tanh())),
    "Function": ("last", lambda: lambda self, z, h: Spike.apply(z.tanh(), 5.0) + z.sin()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts_after_many_equal_calls(name, either_mode):
    scan, x, h = settled(cell_to_vary())
    attribute, new = CHANGES[name]
    setattr(scan.cell, attribute, new())
    for _ in range(4):
        assert_as_a_loop(scan, x, h)


@needs_release("torch", (2, 13))
def test_equal_calls_need_no_observer(either_mode, monkeypatch):
    scan, _, _ = settled(cell_to_vary())
    monkeypatch.delattr(Observer, "_handle")
    for steps, batch in ((T, N), (1, 1), (1, 1), (1, 1), (3, 7)):
        scan.cell.gain = torch.randn(H)
        assert_as_a_loop(scan, torch.randn(steps, batch, H), torch.randn(batch, H))


def test_a_flag_that_is_set_again_is_refused(either_mode):
    def step(self, x, h):
        was_first, self.is_first = self.is_first, False
        return x.tanh() if was_first else (x + h).tanh()

    scan, x, h = settled(Made(step, is_first=False))
    scan.cell.is_first = True
    with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
        scan(x, h)


@pytest.mark.parametrize("kept", [lambda z: z, torch.autograd.Variable], ids=["itself", "alias"])
def test_a_step_that_begins_to_keep_a_tensor_is_refused(kept, either_mode):
    scan, x, h = settled(cell_to_vary())
    log = []
    scan.cell.last = lambda self, z, h: log.append(kept(z)) or z.tanh()
    with pytest.raises(rnnl.Unimplemented, match="keeps a tensor"):
        scan(x, h)


def test_an_alias_of_a_row_is_no_weight():
    gain = torch.randn(1, H)
    with torch.no_grad():
        scan, x, h = settled(Made(lambda self, x, h: h * self.pick(x), pick=lambda x: gain))
        scan.cell.pick = torch.autograd.Variable
        assert_as_a_loop(scan, x, h)


def test_indices_are_read_at_every_call(either_mode):
    scan, x, h = settled(Made(lambda self, x, h: (h + x)[:, self.order], order=torch.arange(H)))
    scan.cell.order.copy_(torch.arange(H).roll(1))
    assert_as_a_loop(scan, x, h)


def test_arguments_are_checked_after_many_equal_calls(either_mode):
    zeros = torch.zeros(N, H)
    scan, x, state = settled(nn.LSTMCell(H, H), state=(zeros, zeros))
    for bad in ((zeros, zeros[1:]), (zeros, zeros[:, 1:]), (zeros, zeros.double()), (zeros, "c"), None):
        with pytest.raises((rnnl.InvalidArguments, rnnl.Unimplemented)):
            scan(x, bad)
    for other in (torch.randn(N, T, H).transpose(0, 1), torch._neg_view(x), torch.randn(T + 1, N, H)[1:]):
        assert_as_a_loop(scan, other, state)
    x.untyped_storage().resize_(8)
    with pytest.raises(rnnl.InvalidArguments, match="storage"):
        scan(x, state)


def test_a_step_that_fails_leaves_the_scan_usable():
    scan, x, h = settled(cell_to_vary())
    last, scan.cell.last = scan.cell.last, lambda self, z, h: 1 / 0
    with pytest.raises(ZeroDivisionError):
        scan(x, h)
    scan.cell.last = last
    check(scan)
