"""The fake tensors and symbols that Dynamo leaves on its nodes. They have the shapes and share memory as real ones."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def part_of(result: Any, path: tuple[int, ...]) -> Any:
    for index in path:
        result = result[index]
    return result


def parts_of(example: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """The tensors in a result, each with its path."""
    if isinstance(example, Tensor):
        yield path, example
    elif isinstance(example, tuple | list):
        for index, part in enumerate(example):
            yield from parts_of(part, (*path, index))


def tensors_in(example: Any) -> list[Tensor]:
    return [tensor for _, tensor in parts_of(example)]


def kind_of(example: Any) -> Hashable:
    """All of a result but its values and its layout."""
    return tuple((tuple(map(str, tensor.shape)), tensor.dtype, tensor.device) for tensor in tensors_in(example))


def hint_of(number: Any) -> Any:
    """The value that a symbol had when Dynamo traced, or None. Asking so adds no guard."""
    return number.node.hint if isinstance(number, SYMBOLS) else number


def size_of(tensor: Tensor) -> int:
    """Its elements, at the sizes that Dynamo met."""
    return math.prod(hint_of(size) or 1 for size in tensor.shape)


def order_of(example: Tensor) -> list[int] | None:
    """Its axes as they lie in memory, the outermost first. None if that is their own order."""
    strides, sizes = [*map(hint_of, example.stride())], [*map(hint_of, example.shape)]
    order = sorted(range(example.dim()), key=lambda axis: -strides[axis])
    longer = [axis for axis in order if sizes[axis] != 1]
    return None if longer == sorted(longer) else order
