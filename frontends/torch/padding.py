"""A PackedSequence as the padded tensor and the lengths that a primitive takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnl.cells.errors import mismatch
from rnnl.frontends.torch import tensors


class Padding:
    """Sequences go back to the caller's order, so that the states need no permuting."""

    def __init__(self, sequence: PackedSequence) -> None:
        data, sizes = sequence.data, np.array(sequence.batch_sizes.tolist(), np.int64)
        if sizes.ndim != 1 or sizes.sum() != len(data) or sizes.min() < 1 or (sizes[1:] > sizes[:-1]).any():
            raise mismatch("batch_sizes", f"positive sizes that never grow and sum to {len(data)}", sizes.tolist())
        self.steps, self.batch = len(sizes), int(sizes[0])
        order = places = np.arange(self.batch)
        if sequence.sorted_indices is not None:
            order = np.array(sequence.sorted_indices.tolist(), np.int64)
            if not np.array_equal(np.sort(order), places):
                raise mismatch("sorted_indices", f"a permutation of {self.batch} sequences", order.tolist())
        valid = places < sizes[:, None]
        lengths = np.empty(self.batch, np.int32)
        lengths[order] = valid.sum(0)
        rows = np.add.outer(np.arange(self.steps) * self.batch, order)[valid]
        self.lengths, self._rows = torch.from_numpy(lengths).to(data.device), torch.from_numpy(rows).to(data.device)

    def pad(self, data: Tensor) -> Tensor:
        """Steps past a sequence's end hold anything: the primitive does not read them."""
        return self._move(data, True).view(self.steps, self.batch, -1)

    def unpad(self, padded: Tensor) -> Tensor:
        return self._move(padded.view(self.steps * self.batch, -1), False)

    def _move(self, matrix: Tensor, pads: bool) -> Tensor:
        moved: Tensor = _Move.apply(matrix, self._rows, self.steps * self.batch, pads)  # type: ignore[no-untyped-call]
        return moved


class _Move(torch.autograd.Function):
    """Padding and unpadding, each of which is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rows: Tensor, count: int, pads: bool) -> Tensor:
        ctx.reverse = rows, count, not pads
        matrix = tensors.dense(matrix)
        return tensors.scatter_rows(matrix, rows, count) if pads else tensors.gather_rows(matrix, rows)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Move.apply(gradient, *ctx.reverse), None, None, None  # type: ignore[no-untyped-call]
