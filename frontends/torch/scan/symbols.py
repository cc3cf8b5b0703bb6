"""Symbols: the batch size as a symbol without a value, and the fake tensors whose shapes have it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rnnl.frontends.torch.scan.steps import BATCH
from rnnl.frontends.torch.support.internals import FakeTensorMode, _check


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
        """BATCH, a Python number, or None for what is computed from the batch size."""
        if symbol.node.shape_env is not self._shapes:  # a tracer's, which then holds it fixed
            return symbol.node.pytype(symbol)
        expression = symbol.node.expr
        if expression == self._symbol and isinstance(symbol, torch.SymInt):
            return BATCH
        return None if expression.free_symbols else symbol.node.pytype(expression)
