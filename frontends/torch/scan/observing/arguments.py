"""Arguments: those of one call of a PyTorch function, taken apart. ``Operation.arguments`` puts them together again."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnl.frontends.torch.scan.records import NUMBER, TENSOR
from rnnl.frontends.torch.scan.symbols import Batch

UNKNOWN = object()  # the token of an argument whose type a record cannot hold

PLAIN = frozenset(
    (type(None), type(...), type(torch.FloatTensor), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
)


class Arguments:
    """The tensors and the numbers, whose values may change from call to call, and tokens for all that may not."""

    __slots__ = ("has_batch", "numbers", "tensors", "tokens")

    def __init__(
        self, args: Any, keywords: dict[str, Any], integers_are_numbers: bool, size_of: Callable[[Any], Any]
    ) -> None:
        """``size_of`` gives a Batch or a Python number for a symbolic size."""
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.has_batch = False
        self._add((args, tuple(keywords), tuple(keywords.values())), integers_are_numbers, size_of)

    def _add(self, values: Iterable[Any], integers_are_numbers: bool, size_of: Callable[[Any], Any]) -> None:
        tokens = self.tokens
        for value in values:
            kind = type(value)
            if kind is tuple or kind is list or kind is torch.Size:
                tokens.append((list if kind is list else tuple, len(value)))
                if value:
                    self._add(value, integers_are_numbers, size_of)
            elif isinstance(value, Tensor):
                tokens.append(TENSOR)
                self.tensors.append(value)
            elif kind in PLAIN or (kind is int and not integers_are_numbers):
                tokens.append(value)
            elif kind is float or kind is int:
                tokens.append(NUMBER)
                self.numbers.append(value)
            elif kind is bool:  # which would equal 0 or 1
                tokens.append((bool, value))
            elif kind is slice:
                tokens.append((slice, 3))
                self._add((value.start, value.stop, value.step), False, size_of)
            else:
                plain = _plain(value, size_of)
                if isinstance(plain, Batch) or plain is UNKNOWN:
                    tokens.append(plain)
                    self.has_batch |= plain is not UNKNOWN
                else:
                    self._add((plain,), integers_are_numbers, size_of)


def _plain(value: Any, size_of: Callable[[Any], Any]) -> Any:
    """A value of one of Python's own types that means the same, a Batch, or UNKNOWN."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size_of(value)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    bases: list[Any] = [kind for kind in (int, float, str, tuple, list) if isinstance(value, kind)]
    return bases[0](value) if bases else UNKNOWN


def with_lists(index: Any, rows: Container[int]) -> Any:
    """An index, with lists in place of arrays of integers, as the units that they pick are compiled in.

    ``rows`` has the ids of the tensors that are row values, which stay as they are.
    """
    if isinstance(index, tuple):
        return tuple(with_lists(part, rows) for part in index)
    if isinstance(index, Tensor) and id(index) not in rows and index.dtype in (torch.int32, torch.int64):
        return index.tolist() if index.dim() <= 1 else index
    if isinstance(index, np.ndarray) and index.dtype.kind in "iu" and index.ndim <= 1:
        return index.tolist()
    return list(index) if isinstance(index, range) else index
