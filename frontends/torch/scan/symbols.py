"""Symbols: the batch size as a symbol without a value, and the fake tensors whose shapes have it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rnnl.frontends.torch.support.internals import FakeTensorMode, _check


@dataclass(frozen=True)
class Batch:
    """Stands for the batch size among arguments and in shapes, or for a multiple of it."""

    factor: int

    def __repr__(self) -> str:
        return "N" if self.factor == 1 else f"{self.factor}*N"


BATCH = Batch(1)


def with_batch(size: Any, batch: Any) -> Any:
    """A size, or any other argument, for this batch size."""
    if not isinstance(size, Batch):
        return size
    return batch if size.factor == 1 else batch * size.factor


def has_batch(shape: Iterable[Any]) -> bool:
    return any(isinstance(size, Batch) for size in shape)


class Symbols:
    def __init__(self) -> None:
        self._shapes = ShapeEnv()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self._shapes, static_shapes=True)
        with self._shapes.ignore_fresh_unbacked_symbols():
            self.batch = self._shapes.create_unbacked_symint()
        _check(self.batch >= 1)  # type: ignore[no-untyped-call]
        self._symbol = self.batch.node.expr
        self._asserts = self._shapes.num_deferred_runtime_asserts

    def are_free(self) -> bool:
        """Whether all that has run so far holds for any batch size."""
        return bool(self._shapes.num_deferred_runtime_asserts == self._asserts and not self._shapes.replacements)

    def plain(self, symbol: Any) -> Any:
        """A Batch, a Python number, or None for anything else that is computed from the batch size."""
        if symbol.node.shape_env is not self._shapes:  # a tracer's, which then holds it fixed
            return symbol.node.pytype(symbol)
        expression = symbol.node.expr
        if isinstance(symbol, torch.SymInt):
            factor, rest = expression.as_coeff_Mul()
            if rest == self._symbol and factor.is_Integer and factor > 0:
                return Batch(int(factor))
        return None if expression.free_symbols else symbol.node.pytype(expression)
