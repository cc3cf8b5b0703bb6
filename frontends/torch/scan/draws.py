"""Random draws in a step. Each becomes one more input, which a call draws for all the steps and rows at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnl.frontends.torch.scan.symbols import Batch, with_batch

# The methods that fill a tensor with independent draws, whose distribution only plain numbers decide.
FILLS = ("bernoulli_", "uniform_", "normal_", "exponential_", "random_", "log_normal_", "cauchy_", "geometric_")


class Draw(NamedTuple):
    name: str  # of the input
    width: int
    dtype: torch.dtype
    method: str  # one of FILLS
    parameters: tuple[Any, ...]
    shape: tuple[Any, ...]  # in the step, with a Batch on one axis

    def made(self, x: Tensor) -> Tensor:
        """Its values for a call on ``x``, from PyTorch's generator."""
        values = x.new_empty((x.shape[0], x.shape[1], self.width), dtype=self.dtype)
        return getattr(values, self.method)(*self.parameters)  # type: ignore[no-any-return]

    def fill(self, rows: Tensor) -> None:
        """Draws one step's (N, width), in the order in which PyTorch fills a contiguous tensor of the step's shape."""
        if isinstance(self.shape[0], Batch):
            getattr(rows, self.method)(*self.parameters)
            return
        values = rows.new_empty([with_batch(size, len(rows)) for size in self.shape])
        axis = next(axis for axis, size in enumerate(self.shape) if isinstance(size, Batch))
        rows.copy_(getattr(values, self.method)(*self.parameters).movedim(axis, 0).reshape(rows.shape))


def drawn_in_turn(draws: Sequence[Draw], x: Tensor) -> list[Tensor]:
    """What ``made`` gives for each, but drawn step by step, so that a seed gives the values that it gives a loop."""
    values = [x.new_empty((x.shape[0], x.shape[1], draw.width), dtype=draw.dtype) for draw in draws]
    for step in zip(*(tensor.unbind() for tensor in values)):
        for draw, tensor in zip(draws, step):
            draw.fill(tensor)
    return values


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 1:  # nothing is drawn
        kept = torch.ones_like(x) if train is False else torch.zeros_like(x)
        return x * kept, kept.bool()
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * (kept / (1 - p)), kept.bool()


def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    chance = x if p is None else p
    if not isinstance(chance, Tensor):
        return torch.empty_like(x).bernoulli_(chance)
    return (torch.rand_like(x, dtype=torch.float32) < chance).to(x.dtype)


def _integers(*args: Any, dtype: torch.dtype = torch.int64, **options: Any) -> Tensor:
    *bounds, size = args
    return torch.empty(size, dtype=dtype, **options).random_(*bounds)


# The other draws, in terms of those.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "rand": lambda size, **options: torch.empty(size, **options).uniform_(),
    "randn": lambda size, **options: torch.empty(size, **options).normal_(),
    "randint": _integers,
    "rand_like": lambda x, **options: torch.empty_like(x, **options).uniform_(),
    "randn_like": lambda x, **options: torch.empty_like(x, **options).normal_(),
    "randint_like": lambda x, *bounds, **options: torch.empty_like(x, **options).random_(*bounds),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p: x.copy_(_bernoulli(x, p)),
    "native_dropout": _dropout,
}
