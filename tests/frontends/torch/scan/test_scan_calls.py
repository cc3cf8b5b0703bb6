"""What a Scan takes: any callable, constants, and the batch first."""

import copy
import functools
import pickle

import pytest
import torch
from helpers.pytorch.loops import H, N, T, check, check_in_float64, loop
from torch import nn
from torch.utils._pytree import tree_map

import rnnl
from rnnl.frontends.torch import Scan, ShapeError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scan = nn.Linear(H, H), Scan(self.step)

    def step(self, x, h, gain=1):
        return torch.tanh(x + gain * self.linear(h))


@pytest.mark.parametrize("kind", ["method", "function", "partial"])
def test_any_callable_passes_gradients_to_what_it_reaches(kind):
    model, gain = Model(), torch.randn(H, requires_grad=True)
    cells = {"function": lambda x, h: model.step(x, h, gain), "partial": functools.partial(model.step, gain=gain)}
    scan = Scan(cells[kind]) if kind in cells else model.scan
    for _ in range(3):
        check(scan, others=[gain, *model.parameters()])
        model.linear = nn.Linear(H, H)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_scans_its_own_method(duplicate):
    model = duplicate(Model().eval())
    assert model.scan.cell.__self__ is model and list(model.state_dict()) == ["linear.weight", "linear.bias"]
    check(model.scan, others=[*model.parameters()])


@pytest.mark.parametrize("cell", [None, 3, nn.GRUCell])
def test_what_is_no_cell(cell):
    with pytest.raises(rnnl.InvalidArguments, match="cell"):
        Scan(cell)


def read(w, x, h, constants):
    memory, gain = constants["memory"], constants["gain"]
    return torch.tanh(x + h @ w + gain[:, None] * (memory * h[:, None]).mean(1))


def constants_of(length):
    return {"memory": torch.randn(N, length, H), "gain": torch.randn(N)}


def compiled(cell):
    torch.compiler.reset()  # or an earlier test's graphs could answer
    return torch.compile(Scan(cell), backend="aot_eager", fullgraph=torch.__version__ >= "2.13")  # refused before


def with_batch_first(make):
    def made(cell):
        def run(x, state, constants, **flags):
            flags = tree_map(lambda it: it.T, flags)
            y, state = make(cell)(x.transpose(0, 1), state, constants=constants, batch_first=True, **flags)
            return y.transpose(0, 1), state

        return run

    return made


@pytest.mark.parametrize("run", [Scan, compiled, with_batch_first(Scan), with_batch_first(compiled)])
def test_constants_and_batch_first(run):
    flags = {"mask": torch.rand(T, N) < 0.7, "resets": torch.rand(T, N) < 0.3}
    check_in_float64(
        read, torch.randn(T, N, H), torch.randn(N, H), torch.randn(H, H), constants_of(4), run=run, **flags
    )


def test_batch_first_takes_lists():
    scan, x, h = Scan(nn.GRUCell(H, H)), torch.randn(T, N, H), torch.randn(N, H)
    resets = torch.rand(T, N) < 0.3
    y, _ = scan(x.transpose(0, 1), h, lengths=[5, 1, 3], resets=resets.T.tolist(), batch_first=True)
    torch.testing.assert_close(y.transpose(0, 1), loop(scan.cell, x, h, lengths=[5, 1, 3], resets=resets)[0])
    with pytest.raises(ShapeError, match=r"mask.*\(N, T\)"):
        scan(x.transpose(0, 1), h, mask=resets, batch_first=True)


def test_a_third_length_of_memory_compiles_nothing(monkeypatch):
    scan, x, h = Scan(functools.partial(read, torch.randn(H, H))), torch.randn(T, N, H), torch.randn(N, H)
    for length in (1, 9, 20, 13, H, 9, 9, 9, 20):
        constants = constants_of(length)
        torch.testing.assert_close(scan(x, h, constants=constants), loop(scan.cell, x, h, constants=constants))
        if length == 20:
            monkeypatch.setattr("llvmlite.binding.parse_assembly", lambda *_, **__: pytest.fail("it compiled"))


@pytest.mark.parametrize("constants", [torch.ones(N + 1, H), torch.ones(()), [torch.ones(N, 0)], 3])
def test_constants_that_do_not_fit(constants):
    scan, x, h = Scan(lambda x, h, c: h + c), torch.ones(T, N, H), torch.ones(N, H)
    scan(x, h, constants=h)
    with pytest.raises(rnnl.InvalidArguments, match="constants"):
        scan(x, h, constants=constants)


def test_a_write_into_a_constant_is_refused():
    with pytest.raises(rnnl.Unimplemented, match="a write"):
        Scan(lambda x, h, c: h + c.add_(x))(torch.ones(T, N, H), torch.ones(N, H), constants=torch.ones(N, H))
