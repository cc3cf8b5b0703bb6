"""What needs a later PyTorch says so, and the rest runs. A later one passes for 2.5 here, and scripts/check-oldest has
the real thing."""

import copy

import pytest
import torch
from helpers.pytorch.twins import passes
from torch import nn

import rnnl
from rnnl.frontends.torch import Scan, convert
from rnnl.frontends.torch.modules import calls
from rnnl.frontends.torch.scan import module as scan_module
from rnnl.frontends.torch.support import versions

X, STATE = torch.linspace(-1, 1, 60).reshape(5, 3, 4), torch.zeros(3, 6)
MODELS = {
    "layer": lambda x: (convert(copy.deepcopy(it := nn.GRU(4, 6))), (x,), it(x)[0]),
    "cell": lambda x: (convert(copy.deepcopy(it := nn.GRUCell(4, 6))), (step := x[0],), it(step)[0]),
    "scan": lambda x: (Scan(it := nn.GRUCell(4, 6)), (step := x[:1], STATE), it(step[0])[None]),
}


@pytest.fixture(autouse=True)
def early(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    if versions.JOINS_GRAPHS:
        monkeypatch.setattr(calls, "JOINS_GRAPHS", False)
        monkeypatch.setattr(scan_module, "JOINS_GRAPHS", False)
    monkeypatch.setattr(versions, "torch", Release(torch, "2.5.1"))


class Release:
    def __init__(self, package, version):
        self._package, self.__version__ = package, version

    def __getattr__(self, name):
        return getattr(self._package, name)


@pytest.mark.parametrize("kind", MODELS)
def test_compile_runs_the_kernels_between_graphs(kind):
    model, arguments, expected = MODELS[kind](X.clone().requires_grad_())
    with passes() as seen:
        torch.testing.assert_close(
            y := torch.compile(lambda: 2 * model(*arguments)[0], backend="eager")(), 2 * expected
        )
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), arguments[0]) for it in (y, 2 * expected)))
    assert seen or kind == "scan"  # which has no runner


@pytest.mark.parametrize("kind", MODELS)
def test_one_graph_is_refused_by_name(kind):
    model, arguments, _ = MODELS[kind](X)
    with torch._dynamo.config.patch(allow_rnn=True), pytest.raises(Exception, match=r"fullgraph.* needs torch 2\.13"):
        torch.compile(model, fullgraph=True, backend="eager")(*arguments)
    with pytest.raises(Exception, match=r"needs torch 2\.13 or later, and this is 2\.5\.1"):
        torch.export.export(model, arguments, strict=True)


def test_a_checkpoint_is_not_read_by_pytorchs_loader(tmp_path, monkeypatch):
    torch.save((theirs := nn.GRU(4, 6)).state_dict(), path := tmp_path / "gru.pt")
    monkeypatch.delattr(torch, "load")  # before 2.10, a crafted file could run code in it
    y, _ = rnnl.from_torch(path)(X.numpy())
    torch.testing.assert_close(torch.from_numpy(y), theirs(X)[0])
