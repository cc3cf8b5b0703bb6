"""The back end among PyTorch's other modes and tools, and what it leaves alone."""

import subprocess
import sys

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.compiled import H, N, Net, T, compared, met_by
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import rnnl
from rnnl.frontends.torch import convert

ROLLED = [(f"loop of {T} steps", None)]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def plain(m, x, h):
    outputs = []
    for step in x:
        h = m.cell(step.view(len(h), -1), m.step(step, h))
        outputs.append(h)
    return torch.stack(outputs)


def both(function, *arguments, **options):
    """Asserts that the results agree, and returns what the compiled call added to ``usage()``."""
    model = function if isinstance(function, nn.Module) else Net(function)
    got, rows = met_by(lambda: torch.compile(model, backend="rnnl")(*arguments))
    assert_close(got, model(*arguments), **options)
    return rows


def test_it_needs_no_import():
    program = """
import sys, torch
assert "rnnl" in torch.compiler.list_backends() and "rnnl" not in sys.modules
torch.compile(torch.nn.GRU(4, 8), backend="rnnl")(torch.randn(5, 2, 4))
torch.compile(lambda gru, x: gru(x), backend="rnnl", fullgraph=True)(torch.nn.GRU(4, 6), torch.randn(5, 2, 4))
print(sys.modules["rnnl"].usage())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "GRU 4 -> 6" in printed
    assert "GRU 4 -> 8" in printed


def test_other_sizes_and_numbers_in_later_calls():
    def model(m, x, memory, leak):
        h = x.new_zeros(x.shape[1], H)
        for step in x:
            scores = torch.bmm(memory, h.view(x.shape[1], H, 1)).softmax(1)
            h = leak * h + m.step(step, (scores * memory).sum(1))
        return h

    net = Net(model)
    call = torch.compile(net, backend="rnnl", fullgraph=True)
    for steps, batch, length, leak in [(T, 3, 5, 0.5), (T, 4, 6, 0.25), (T, H, H, 0.1), (T, 2, 3, 0.3), (7, 1, 2, 0.3)]:
        arguments = torch.randn(steps, batch, H), torch.randn(batch, length, H), leak
        got, rows = met_by(lambda: call(*arguments))  # noqa: B023
        assert_close(got, net(*arguments))
        assert rows == [(f"loop of {steps} steps", None)]


def test_weights_and_indices_count_as_they_are_at_each_call():
    def model(m, x, h, order):
        for step in x:
            h = m.step(step, h[:, order])
        return h

    net, x, h = Net(model), torch.randn(T, N, H), torch.randn(N, H)
    call = torch.compile(net, backend="rnnl")
    for _ in range(3):
        order = torch.randperm(H)
        net.u.weight.data.normal_(std=0.3)
        net.w.bias = nn.Parameter(torch.randn(H))
        got, rows = met_by(lambda: call(x, h, order))  # noqa: B023
        assert_close(got, net(x, h, order))
        assert rows == ROLLED


def test_inference_mode():
    with torch.inference_mode():
        assert both(plain, torch.randn(T, N, H), torch.randn(N, H)) == ROLLED


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(is_inside):
    def model(m, x, h):
        with torch.autocast("cpu", enabled=is_inside or torch.is_autocast_enabled("cpu")):
            return plain(m, x, h)

    with torch.autocast("cpu", enabled=not is_inside):
        rows = both(model, torch.randn(T, N, H), torch.randn(N, H), atol=0.03, rtol=0)
    assert [reason for what, reason in rows if what.startswith("loop")] == [None]


def test_second_order_gradients():
    net, x, h = Net(plain), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)

    def penalty(call):
        (slope,) = torch.autograd.grad(call(x, h).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), net.u.weight)

    assert_close(penalty(torch.compile(net, backend="rnnl")), penalty(net), rtol=1e-4, atol=1e-4)


@needs_release("torch", (2, 13))
def test_converted_and_enabled_cells_are_rolled_too():
    assert both(convert(Net(plain)), torch.randn(T, N, H), torch.randn(N, H)) == ROLLED
    torch.compiler.reset()
    with rnnl.enable("torch"):
        assert both(plain, torch.randn(T, N, H), torch.randn(N, H)) == ROLLED


def test_recurrent_layers_run_on_rnnl():
    assert compared(lambda m, x, h: (m.lstm(x), m.gru(x), m.cell(x[0], h)), fullgraph=True) == []
    rows = both(lambda m, x: (m.lstm(x), m.gru(x)), torch.randn(T, N, H))
    assert set(rows) == {(f"LSTM {H} -> {H}", None), (f"GRU {H} -> {H}", None)}


@needs_release("torch", (2, 13))
def test_a_packed_sequence_is_in_no_graph_and_so_needs_enable():
    def model(m, x, lengths):
        y, state = m.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(y)[0], state

    arguments = torch.randn(T, N, H), torch.tensor([3, T, 5])
    assert both(model, *arguments) == []
    with rnnl.enable("torch"):
        assert both(model, *arguments) == [(f"LSTM {H} -> {H}", None)]


def test_a_bad_index_raises_pytorchs_error():
    def model(m, tokens, h):
        for token in tokens:
            h = m.cell(m.table(token), h)
        return h

    call, tokens = torch.compile(Net(model), backend="rnnl"), torch.randint(H, (T, N))
    call(tokens, torch.randn(N, H))
    tokens[7, 1] = H
    with pytest.raises(IndexError, match="out of range"):
        call(tokens, torch.randn(N, H))


def test_float64_is_left_exactly_as_it_was():
    net = Net(plain).double()
    rows = both(net, torch.randn(T, N, H).double(), torch.randn(N, H).double(), rtol=0, atol=0)
    assert "it is in float64" in dict(rows)[f"loop of {T} steps"]


def few_steps(m, x, h):
    for step in x[:4]:
        h = 0.5 * h + step
    return h


def convolutional(m, x, h):
    for step in x:
        h = torch.tanh(nn.functional.conv1d(h[..., None], m.u.weight[..., None])[..., 0] + step)
    return h


@needs_release("torch", (2, 13))
@pytest.mark.parametrize("model", [few_steps, convolutional])
def test_what_would_be_no_faster_is_left(model):
    ((_, reason),) = both(model, torch.randn(T, N, H), torch.randn(N, H), rtol=0, atol=0)
    assert "faster" in reason


def test_what_is_no_recurrence_is_not_listed():
    def model(m, x):
        return torch.stack([m.w(step).tanh() for step in x]), m.u(m.v(m.w(x)))

    assert both(model, torch.randn(T, N, H), rtol=0, atol=0) == []


def test_a_graph_break_inside_hides_the_loop():
    def model(m, x, h):
        for step in x:
            h = m.step(step, h)
            if h.sum() > 100:
                break
        return h

    assert both(model, torch.randn(T, N, H), torch.randn(N, H), rtol=0, atol=0) == []
