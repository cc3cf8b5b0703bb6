"""Record: the functions of PyTorch's that one run of a step called, with their wiring, shapes and types.

Tensors are referred to by number. A *row value* depends on the step's arguments, and counts up from 0. A *weight* is
any other tensor that meets one, or a view of such a tensor, and counts down from -1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnl.base.nests import Form
from rnnl.frontends.torch.scan.steps import TensorSpec
from rnnl.frontends.torch.scan.symbols import Batch, with_batch
from rnnl.frontends.torch.support.internals import _disable_current_modes
from rnnl.frontends.torch.support.tensors import has_bytes

# A call's arguments are kept as a flat tuple of tokens: plain values, these two, and (type, length) for a container.
TENSOR, NUMBER = object(), object()


class StepSetting(NamedTuple):
    """What a step is given, and PyTorch's modes when it starts."""

    forms: tuple[Form | str | None, ...]  # of x, the state, and any constants
    given: tuple[TensorSpec, ...]
    device: torch.device
    autocast: torch.dtype | None
    follows_gradients: bool
    default_type: torch.dtype
    allows_tf32: bool  # on a GPU, by the switch that the products of a loop would follow
    stops: bool = False  # its output is a pair: the cell's, and whether each row has ended


@dataclass(frozen=True, eq=False)
class TensorKind:
    """All of a tensor but its values. Equal kinds are one object, so that they compare quickly."""

    shape: tuple[int | Batch, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_weight: bool
    one_row: tuple[int, ...]  # the shape for a batch of one


@dataclass(eq=False)
class Operation:
    """A function, with all of its arguments but the values of the tensors and the numbers, and what it gives."""

    function: Callable[..., Any]
    tokens: tuple[Any, ...]
    follows_gradients: bool
    autocast: torch.dtype | None
    is_view: bool  # of a weight, so that its results are weights too
    results: tuple[TensorKind, ...] = ()
    container: Callable[[list[Tensor]], Any] | None = None  # makes the result of the tensors, unless it is one alone
    answer: Any = None  # the result, if it is no tensor
    writes: bool = False  # into its first tensor
    draws: bool = False

    def arguments(self, tensors: Sequence[Any], numbers: Iterator[Any], batch: Any) -> tuple[Any, dict[str, Any]]:
        """The positional and keyword arguments, with these in the places of the tensors, numbers and batch size."""
        tokens, remaining = iter(self.tokens), iter(tensors)

        def decoded() -> Any:
            token = next(tokens)
            if token is TENSOR or token is NUMBER:
                return next(remaining if token is TENSOR else numbers)
            if not isinstance(token, tuple):
                return with_batch(token, batch)
            container, size = token
            if container is bool:
                return size
            parts = [decoded() for _ in range(size)]
            return slice(*parts) if container is slice else container(parts)

        args, names, values = decoded(), decoded(), decoded()
        return args, dict(zip(names, values))


class Surrogate(NamedTuple):
    """An ``autograd.Function``. It refers to its result, a gradient of ones, its inputs, and their gradients."""

    name: str
    place: str


Entry = tuple[Operation | Surrogate | TensorKind, tuple[int, ...]]  # a TensorKind stands for the next weight


@dataclass
class Record:
    entries: list[Entry] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)  # of all the operations, in order
    tensors: list[Tensor] = field(default_factory=list)  # the weights and their views
    weights: list[Tensor] = field(default_factory=list)  # without the views
    result_form: Form | str | None = None
    result: tuple[int | str, ...] = ()  # for what is no tensor, the name of its type
    places: list[str] = field(default_factory=list)  # of the operations on rows, in a careful run
    is_novel: bool = False  # it did something to weights alone that no run has done before

    def signature(self) -> tuple[object, ...]:
        """A value that is equal for records that differ only in their numbers and their weights' values."""
        return tuple(self.entries), self.result_form, self.result

    def spelled_numbers(self) -> list[str]:
        """The numbers as text, in which NaN equals itself and -0.0 does not equal 0.0."""
        return list(map(repr, self.numbers))

    def agrees_with(self, other: Record) -> bool:
        """Whether both compute the same. One may have found a weight in a cache, where the other computed it."""
        (ours, our_weights), (theirs, their_weights) = self._on_rows(), other._on_rows()
        return ours == theirs and all(map(_are_equal, our_weights, their_weights))

    def _on_rows(self) -> tuple[object, list[Tensor]]:
        entries = [entry for entry in self.entries if not isinstance(entry[0], TensorKind) and not _is_view(entry[0])]
        wiring = [(operation, [max(number, -1) for number in operands]) for operation, operands in entries]
        weights = [self.tensors[~number] for _, operands in entries for number in operands if number < 0]
        return (wiring, self.spelled_numbers(), self.result_form, self.result), weights


def _is_view(operation: object) -> bool:
    return isinstance(operation, Operation) and operation.is_view


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second or not (has_bytes(first) and has_bytes(second)):
        return True
    with _disable_current_modes():
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
