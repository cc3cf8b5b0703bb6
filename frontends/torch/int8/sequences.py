"""Records what one recurrent module is given while ``quantize`` runs a whole model, as a Model's samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rnnl.engines.memory.buffers import Array
from rnnl.frontends.quantize.samples import Sample


class InputRecorder:
    """Records the inputs of a module by replacing its ``forward``, so the module must be a copy.

    Within one sample, a call that is given a state continues the rows of the call before it, as a cell's steps do.
    """

    def __init__(self, module: nn.RNNBase | nn.RNNCellBase) -> None:
        self.module = module
        self._forward = module.forward
        self._streams: list[list[Sample]] = []
        self._is_open = False  # whether the next call may continue the last stream
        module.forward = self._recording

    @property
    def was_called(self) -> bool:
        return bool(self._streams)

    def begin_sample(self) -> None:
        self._is_open = False

    def samples(self) -> list[Sample]:
        """A sample for each stream of calls that continue each other. Every sample starts from a state of zeros."""
        return [_joined(calls) for calls in self._streams]

    def _recording(self, input: Any, hx: Any = None, **keywords: Any) -> Any:
        results = self._forward(input, hx, **keywords)  # first, as it checks the arguments
        call = self._sample(input, keywords.get("resets"))
        if not (self._is_open and hx is not None and call.x.shape[1] <= self._streams[-1][-1].x.shape[1]):
            self._streams.append([])
        self._streams[-1].append(call)
        self._is_open = True
        return results

    def _sample(self, input: Tensor | PackedSequence, resets: Any) -> Sample:
        if resets is not None:
            resets = torch.as_tensor(resets).cpu().numpy() != 0
        if isinstance(input, PackedSequence):
            padded, lengths = pad_packed_sequence(input)
            return Sample(_array(padded), None, np.arange(len(padded))[:, None] < lengths.numpy(), resets)
        x = _array(input)
        if isinstance(self.module, nn.RNNCellBase):
            x = np.atleast_2d(x)[None]
        elif x.ndim == 2:
            x = x[:, None]
            resets = None if resets is None else resets[:, None]
        elif self.module.batch_first:
            x = x.swapaxes(0, 1)
            resets = None if resets is None else resets.T
        return Sample(x, None, None, resets)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _joined(calls: list[Sample]) -> Sample:
    """The calls as one sample. Later calls may have fewer rows, as a decoder's do when its shorter sequences end."""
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
