"""DistributedDataParallel and FSDP, on gloo processes over loopback."""

import copy
import datetime
import sys

import pytest
import torch
from helpers.optional import needs_release
from helpers.processes import assert_succeeds, started
from helpers.pytorch.twins import assert_close
from torch import distributed, nn

from rnnl.frontends.torch import convert

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="its loopback interface has no fixed name")


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.lstm, self.gru = nn.LSTM(5, 6, 2, bidirectional=True), nn.GRU(12, 4)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x in batches:
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()
    return list(model.parameters())


def train_as(rank, store):
    """Each rank takes half of every batch, and must end where one process does that takes them whole."""
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    batches = torch.randn(3, 5, 8, 5, generator=torch.Generator().manual_seed(0))
    model = nn.parallel.DistributedDataParallel(convert(Network(seed=rank)))
    assert_close(trained(model, batches[:, :, rank::2]), trained(Network(seed=0).double(), batches.double()))
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_processes_train_as_one(tmp_path):
    store, loopback = str(tmp_path / "store"), {"GLOO_SOCKET_IFNAME": LOOPBACK}
    with started(train_as, 0, store, **loopback) as first, started(train_as, 1, store, **loopback) as second:
        assert_succeeds(first)
        assert_succeeds(second)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.lstm = nn.Linear(5, 6), nn.LSTM(5, 6)

    def forward(self, x):
        h = self.start(x[:1]).tanh()
        return self.lstm(x, (h, 2 * h))[0].square().sum()


@needs_release("torch", (2, 13))
def test_gradients_arrive_in_time_for_fsdp(monkeypatch):
    """The losses are kept, and with them the graphs of earlier iterations."""
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        plain, losses = Conditioned(), []
        model, mesh = convert(copy.deepcopy(plain)), distributed.init_device_mesh("cpu", (1,))
        for part in (model.lstm, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=False)
        for number, x in enumerate(torch.randn(3, 4, 2, 5)):
            model.set_reshard_after_backward(number == 2)
            losses.append(model(x))
            losses[-1].backward()
            plain(x).backward()
        assert_close([it.grad.full_tensor() for it in model.parameters()], [it.grad for it in plain.parameters()])
    finally:
        distributed.destroy_process_group()
