"""Calls a recurrent module, or one like it, on a probe, and lays its results out as a Model does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from rnnl.frontends.importers.proof.probe import Objection, Probe
from rnnl.frontends.importers.proof.watch import leaves
from rnnl.frontends.importers.torch.observer import watched_call
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.state import StateLayout

_QUANTIZED_LIMIT = 100  # PyTorch gives all rows one scale, so larger values leave it nothing but rounding to show


@dataclass
class Caller:
    """The SourceRunner of a PyTorch module."""

    function: Callable[..., Any]
    like: Model
    dtype: torch.dtype
    is_cell: bool
    batch_first: bool
    is_watching: bool = False
    operation: str = ""
    chunk: int = 0
    is_quantized: bool = False
    _has_run: bool = False

    def __call__(self, probe: Probe) -> tuple[Any, Any] | None:
        """The module's ``(y, state)``, or None if it raises on a probe after it has run on an earlier one."""
        if self.is_quantized and not self.operation and _peak(probe) > _QUANTIZED_LIMIT:
            return None
        try:
            results = self._run(probe)
        except Objection:
            raise
        except Exception:
            if self._has_run:
                return None
            raise
        self._has_run = True
        y, state = _mapped(results, lambda tensor: tensor.to(torch.float32).numpy(force=True).copy())
        return y, state

    def _run(self, probe: Probe) -> tuple[Any, Any]:
        x, state = _mapped((probe.x, probe.state), lambda part: torch.tensor(part, dtype=self.dtype))
        if self.is_cell:
            return self._steps(x, _mapped(state, lambda part: part[0]))
        steps, batch, _ = x.shape
        if probe.lengths is not None:
            x = pack_padded_sequence(x, probe.lengths.tolist(), enforce_sorted=False)
        elif self.batch_first:
            x = x.transpose(0, 1).contiguous()
        result = self._call(x, state, batch)
        y, final = result if _is_pair(result) else (result, None)
        if isinstance(y, PackedSequence):
            return pad_packed_sequence(y, total_length=steps)[0], final
        if not isinstance(y, Tensor):
            raise TypeError(f"it returns {type(y).__name__}, not an output and a state")
        return y.transpose(0, 1) if self.batch_first and y.dim() == 3 else y, final

    def _steps(self, x: Tensor, state: Any) -> tuple[Any, Any]:
        outputs = []
        is_lstm = self.like.layers[0].cell == "lstm"
        for step in x:
            result = self._call(step, state, len(step))
            if _is_pair(result) and (not is_lstm or _is_pair(result[1])):  # an output beside the state
                y, state = result
            else:
                y, state = result[0] if _is_pair(result) else result, result
            outputs.append(y.clone())
        return torch.stack(outputs), _mapped(state, lambda tensor: tensor[None])

    def _call(self, x: Any, state: Any, batch: int) -> Any:
        if state is not None:
            return self._watched(x, state)
        try:
            return self._watched(x)
        except Objection:
            raise
        except Exception as error:  # it may insist on a state
            layout = StateLayout(self.like.layers, np.dtype(np.float32))
            shapes = [array.shape[1:] if self.is_cell else array.shape for array in layout.allocate(batch)]
            zeros: Any = [torch.zeros(shape, dtype=self.dtype) for shape in shapes]
            try:
                return self._watched(x, layout.nested(zeros))
            except Objection:
                raise
            except Exception:
                raise error from None

    def _watched(self, *arguments: Any) -> Any:
        if not self.is_watching or not isinstance(self.function, nn.Module):
            return self.function(*arguments)
        results, watch = watched_call(self.function, arguments)
        operation = watch.verdict(results)
        self.operation = self.operation or operation
        self.chunk = max(self.chunk, watch.chunk)
        return results


def _peak(probe: Probe) -> float:
    return max(float(np.abs(array).max()) for array in leaves((probe.x, probe.state)) if array is not None)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_mapped(part, function) for part in value)
    return function(value) if isinstance(value, Tensor | np.ndarray) else value
