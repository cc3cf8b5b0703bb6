"""Calls that are chained by their state sum their parameters' gradients in place, and run on PyTorch's threads."""

import copy
import os

import pytest
import torch
from helpers import processes
from helpers.pytorch.twins import assert_close
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from rnnl.frontends import torch as ours


def loss_of(cell, xs, state=None):
    total = 0
    for x in xs:
        state = cell(x, state)
        total = total + state.sin().sum()
    return total


def twice_on_one_graph(cell, xs):
    loss = loss_of(cell, xs)
    loss.backward(retain_graph=True)
    (3 * loss).backward()


def the_input_first(cell, xs):
    loss = loss_of(cell, xs.requires_grad_())
    torch.autograd.grad(loss, xs, retain_graph=True)
    loss.backward(inputs=[cell.weight_hh, cell.bias_ih])


def with_other_uses(cell, xs):
    middle = cell(xs[1], cell(xs[0])) @ cell.weight_hh.t()[:, :7]
    (loss_of(cell, xs, middle) + cell.weight_ih.square().sum()).backward()


def one_of_two_graphs(cell, xs):
    first, second = loss_of(cell, xs), loss_of(cell, -xs)
    second.backward()
    assert first.requires_grad


def thawed_between_calls(cell, xs):
    cell.weight_hh.requires_grad_(False)
    first = loss_of(cell, xs)
    cell.weight_hh.requires_grad_(True)
    (first + loss_of(cell, -xs)).backward()


def replaced_between_calls(cell, xs):
    first = loss_of(cell, xs)
    cell.weight_hh = nn.Parameter(cell.weight_hh.detach())
    (first + loss_of(cell, -xs)).backward()


def after_a_failure(cell, xs):
    state, failures = cell(xs[1], cell(xs[0])), [ZeroDivisionError]

    def fail_once(_):
        if failures:
            raise failures.pop()

    state.register_hook(fail_once)
    loss = loss_of(cell, xs, state)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(cell, xs):
    state = cell(xs[1], cell(xs[0]))
    parts = [checkpoint(loss_of, cell, xs, state, use_reentrant=reentrant) for reentrant in (True, False)]
    (sum(parts) + loss_of(cell, xs, state)).backward()


def hooked(cell, xs):
    cell.weight_ih.register_hook(torch.tanh)
    loss_of(cell, xs).backward()


def second_order(cell, xs):
    torch.autograd.grad(loss_of(cell, xs), cell.weight_hh, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        twice_on_one_graph,
        the_input_first,
        with_other_uses,
        one_of_two_graphs,
        thawed_between_calls,
        replaced_between_calls,
        after_a_failure,
        checkpointed,
        hooked,
        second_order,
    ],
)
def test_the_gradients_are_those_of_torch_nn(program):
    torch.manual_seed(0)
    oracle, xs = nn.GRUCell(5, 7), torch.randn(4, 3, 5)
    cell = ours.convert(copy.deepcopy(oracle))
    program(oracle.double(), xs.double())
    program(cell, xs)
    assert [it.grad is None for it in cell.parameters()] == [it.grad is None for it in oracle.parameters()]
    assert_close(*([it.grad for it in each.parameters() if it.grad is not None] for each in (cell, oracle)))


@pytest.mark.parametrize("earlier", ["done", "pending"])
def test_the_sum_arrives_before_the_nodes_that_lead_to_the_loop_run(earlier):
    """FSDP collects a module's gradients at such a node. An earlier iteration's graph is still alive."""
    cell, xs, arrived = ours.GRUCell(5, 7), torch.randn(4, 3, 5), []
    first = loss_of(cell, xs)
    if earlier == "done":
        first.backward()
        cell.zero_grad()
    start = torch.ones(3, 7, requires_grad=True).tanh()
    start.register_hook(lambda _: arrived.extend(parameter.grad is not None for parameter in cell.parameters()))
    loss_of(cell, xs, start).backward()
    assert arrived == [True] * 4


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


def gradients_of(module, loss):
    module.zero_grad()
    loss(module).backward()
    return [parameter.grad for parameter in module.parameters()]


def with_a_broken_output_gate():
    cell = nn.LSTMCell(5, 7)
    cell.bias_ih.data[-1] = torch.nan
    return cell


X = torch.linspace(-1, 1, 30).view(2, 3, 5)
IGNORING = {
    "the last projection": (lambda: nn.LSTM(5, 7, 2, proj_size=3, bidirectional=True), lambda m: m(X[:1])[1][1].sum()),
    "no projection": (lambda: nn.LSTM(5, 7, proj_size=3), lambda m: m(X)[1][1].sum()),
    "a NaN in h": (with_a_broken_output_gate, lambda m: m(X[0])[1].sum()),
    "all of a layer": (lambda: nn.GRU(5, 7), lambda m: Stop.apply(m(X)[0]).sum()),
    "all of a pack": (lambda: nn.GRU(5, 7), lambda m: Stop.apply(m(pack_sequence(list(X)))[0].data).sum()),
    "all of a loop": (lambda: nn.GRUCell(5, 7), lambda m: Stop.apply(m(X[1], m(X[0]))).sum()),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", IGNORING)
def test_what_the_loss_ignores_gets_what_it_gets_in_torch_nn(case):
    make, loss = IGNORING[case]
    oracle = make()
    torch.testing.assert_close(gradients_of(ours.convert(copy.deepcopy(oracle)), loss), gradients_of(oracle, loss))


def _borrow_and_fork():
    torch.set_num_threads(2)
    oracle, x = nn.LSTM(128, 128), torch.randn(40, 8, 128)
    module = ours.convert(copy.deepcopy(oracle))
    with torch.no_grad():
        expected, threads = oracle(x)[0].numpy(), processes.thread_count()

        def check():
            assert abs(module(x)[0].numpy() - expected).max() < 1e-5

        check()
        assert processes.thread_count() == threads
        processes.assert_children_succeed([processes.fork(check)])
        check()


@processes.needs_proc
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_module_starts_no_threads_of_its_own_until_it_is_forked():
    processes.assert_passes_alone(_borrow_and_fork, OMP_WAIT_POLICY=None)
