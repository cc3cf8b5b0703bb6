"""Every cell of the torchrecurrent package, unchanged, against its own Python loop."""

import pytest
import torch
from helpers.pytorch.loops import H, N, check

torchrecurrent = pytest.importorskip("torchrecurrent")

NAMES = [name for name in dir(torchrecurrent) if name.endswith("Cell")]


def test_all_cells_are_here():
    assert len(NAMES) == 41


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients(name):
    torch.manual_seed(0)
    cell = getattr(torchrecurrent, name)(H, H)
    for parameter in cell.parameters():  # biases start at zero, which would hide a mistake
        torch.nn.init.normal_(parameter, std=0.4)
    check(cell, state=(torch.randn(N, H), torch.randn(N, H)) if cell.uses_double_state() else None)
