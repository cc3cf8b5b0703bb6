"""Sequences: what one recurrent module is given while ``quantize`` runs a whole model, as a Model's samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rnnl.engines.memory.buffers import Array
from rnnl.frontends.quantize.samples import Sample


class Sequences:
    """It wraps the module's ``forward``, so give it a copy.

    Within one sample, a call that is given a state continues the rows of the call before it, as a cell's steps do.
    """

    def __init__(self, module: nn.RNNBase | nn.RNNCellBase) -> None:
        self._module, self._forward = module, module.forward
        self._chains: list[list[Sample]] = []
        self._is_open = False  # whether the next call may continue the last chain
        module.forward = self._recording

    @property
    def was_called(self) -> bool:
        return bool(self._chains)

    def end_sample(self) -> None:
        self._is_open = False

    def samples(self) -> list[Sample]:
        """One for each chain of calls. They start from zeros."""
        return [_joined(chain) for chain in self._chains]

    def _recording(self, input: Any, hx: Any = None, **keywords: Any) -> Any:
        results = self._forward(input, hx, **keywords)  # first, as it checks the arguments
        call = self._sample(input, keywords.get("resets"))
        if not (self._is_open and hx is not None and call.x.shape[1] <= self._chains[-1][-1].x.shape[1]):
            self._chains.append([])
        self._chains[-1].append(call)
        self._is_open = True
        return results

    def _sample(self, input: Tensor | PackedSequence, resets: Any) -> Sample:
        cuts = None if resets is None else torch.as_tensor(resets).cpu().numpy() != 0
        if isinstance(input, PackedSequence):
            padded, lengths = pad_packed_sequence(input)
            return Sample(_array(padded), None, np.arange(len(padded))[:, None] < lengths.numpy(), cuts)
        x = _array(input)
        if isinstance(self._module, nn.RNNCellBase):
            x = np.atleast_2d(x)[None]
        elif x.ndim == 2:
            x, cuts = x[:, None], None if cuts is None else cuts[:, None]
        elif self._module.batch_first:
            x, cuts = x.swapaxes(0, 1), None if cuts is None else cuts.T
        return Sample(x, None, None, cuts)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _joined(calls: list[Sample]) -> Sample:
    """Later calls may have fewer rows, as those of a decoder do when its shorter sequences end."""
    steps = sum(len(call.x) for call in calls)
    x = np.zeros((steps, *calls[0].x.shape[1:]), np.float32)
    mask, resets = np.zeros((2, *x.shape[:2]), bool)
    start = 0
    for call in calls:
        place = np.s_[start : start + len(call.x), : call.x.shape[1]]
        x[place] = call.x
        mask[place] = True if call.mask is None else call.mask
        resets[place] = False if call.resets is None else call.resets
        start += len(call.x)
    return Sample(x, None, mask, resets & mask)
