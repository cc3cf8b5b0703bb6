"""DistributedDataParallel, on two gloo processes over loopback."""

import datetime
import sys

import torch
from helpers.processes import assert_succeeds, started
from torch import distributed, nn
from twins import assert_close

from rnnl.frontends.torch import convert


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
    store, loopback = str(tmp_path / "store"), {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with started(train_as, 0, store, **loopback) as first, started(train_as, 1, store, **loopback) as second:
        assert_succeeds(first)
        assert_succeeds(second)
