"""Lets another process time a program's training."""

import sys
from collections.abc import Callable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def serve(train: Callable[[], object], path: str) -> None:
    """Trains once, and saves the gradients of the first step. Then trains again for each line on standard input."""

    def save(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not saved:
            saved.extend(p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
            torch.save(saved, path)

    saved: list[torch.Tensor] = []
    with register_optimizer_step_pre_hook(save):
        train()
    print("trained", flush=True)
    for _ in sys.stdin:
        train()
        print("trained", flush=True)
