"""A PackedSequence as a few padded batches with lengths, which together hold at most about twice its steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from rnnl.base.errors import mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.torch.support import tools

Run = Callable[[Tensor, Sequence[Tensor], Tensor | None, Tensor | None], Sequence[Tensor]]  # states, lengths, resets

_FREE_PADDING = 256  # so many steps of it cost less than another call


class _RowGroup(NamedTuple):
    steps: int
    rows: Tensor  # the caller's numbers of them, ascending
    lengths: Tensor


class Padding:
    def __init__(self, sequence: PackedSequence) -> None:
        sizes, order = _checked(sequence)
        self.steps, self.batch = len(sizes), len(order)
        self._groups: list[_RowGroup] = []  # none if the data is a padded batch as it lies
        if sizes[-1] == self.batch and sequence.sorted_indices is None:
            return
        lengths = np.searchsorted(-sizes, -np.arange(self.batch))  # by rank, the longest first

        def tensor(array: Array) -> Tensor:
            return torch.from_numpy(array).to(sequence.data.device)

        starts = np.cumsum(sizes) - sizes  # of each step in the packed data
        sources, valid = [], []
        for first, last in _spans(lengths):
            ranks = first + np.argsort(order[first:last])
            times = np.arange(lengths[first])[:, None]
            valid.append((times < lengths[ranks]).ravel())
            sources.append((starts[times] + ranks).ravel() * valid[-1])  # padding repeats the first step of all
            self._groups.append(_RowGroup(len(times), tensor(order[ranks]), tensor(lengths[ranks].astype(np.int32))))
        source = np.concatenate(sources)
        used = np.flatnonzero(np.concatenate(valid))
        places = np.empty_like(used)
        places[source[used]] = used
        self._sources, self._places = tensor(source), tensor(places)

    def around(self, run: Run, data: Tensor, initial: Sequence[Tensor], resets: Tensor | None) -> Sequence[Tensor]:
        """The packed output and the final states, from ``run`` on each group."""
        if not self._groups:
            y, *final = run(data.unflatten(0, (self.steps, self.batch)), initial, None, resets)  # type: ignore[no-untyped-call]
            return y.flatten(0, 1), *final
        padded = _gathered(data, self._sources, self._places)
        if len(self._groups) == 1:
            y, *final = run(padded.view(self.steps, self.batch, -1), initial, self._groups[0].lengths, resets)
            return _gathered(y.flatten(0, 1), self._places, self._sources), *final
        results = []
        inputs = padded.split([group.steps * len(group.rows) for group in self._groups])  # type: ignore[no-untyped-call]
        for (steps, rows, lengths), x in zip(self._groups, inputs):
            states = [state.index_select(1, rows) for state in initial]
            own_resets = None if resets is None else resets[:steps, rows]
            results.append(run(x.view(steps, len(rows), -1), states, lengths, own_resets))
        outputs, *finals = zip(*results)
        back = torch.cat([group.rows for group in self._groups]).argsort()
        y = _gathered(torch.cat([output.flatten(0, 1) for output in outputs]), self._places, self._sources)
        return y, *[torch.cat(parts, 1).index_select(1, back) for parts in finals]


def _checked(sequence: PackedSequence) -> tuple[Array, Array]:
    """The rows of each step, and the caller's number of the row of each rank."""
    steps = len(sequence.data)
    sizes = np.array(sequence.batch_sizes.tolist(), np.int64)
    if sizes.ndim != 1 or not len(sizes) or sizes.sum() != steps or sizes.min() < 1 or (sizes[1:] > sizes[:-1]).any():
        raise mismatch("batch_sizes", f"positive sizes that never grow and sum to {steps}", sizes.tolist())
    ranks = np.arange(sizes[0])
    order = ranks if sequence.sorted_indices is None else np.array(sequence.sorted_indices.tolist(), np.int64)
    if not np.array_equal(np.sort(order, None), ranks) or order.ndim != 1:
        raise mismatch("sorted_indices", f"a permutation of {len(ranks)} sequences", order.tolist())
    return sizes, order


def _spans(lengths: Array) -> list[tuple[int, int]]:
    """The ranks at which each group starts and stops. Each is less than half as long as the one before."""
    bounds = [0]
    while len(rest := lengths[bounds[-1] :]):
        fits = rest[0] * np.arange(1, len(rest) + 1) <= 2 * np.cumsum(rest) + _FREE_PADDING
        bounds.append(bounds[-1] + int(fits.sum()))
    return list(itertools.pairwise(bounds))


def _gathered(matrix: Tensor, rows: Tensor, back: Tensor) -> Tensor:
    if matrix.requires_grad and not tools.active_tool():
        return _Gather.apply(matrix, rows, back)  # type: ignore[no-any-return, no-untyped-call]
    return matrix.index_select(0, rows)


class _Gather(torch.autograd.Function):
    """As nothing reads the padding, padding and unpadding are each other's gradient, and neither needs a sum."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rows: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return matrix.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else gradient.index_select(0, ctx.back), None, None
