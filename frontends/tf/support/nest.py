"""Nests as ``tf.nest`` has them, with sorted keys, and the checks of nests of arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest, is_nested
from rnnl.frontends.tf.support.arrays import tensor


def children(nest: Nest) -> list[Nest]:
    return nests.children(nest, sort_keys=True)


def flatten(nest: Nest) -> list[Any]:
    return [nest] if type(nest) is np.ndarray else nests.leaves(nest, True)


def pack(like: Nest, leaves: Iterable[Any]) -> Nest:
    if type(like) is np.ndarray:
        return next(iter(leaves))
    return nests.with_leaves(like, leaves, True)


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    return nests.map(function, nest, *others, sort_keys=True)


def arrays(name: str, nest: Nest) -> Nest:
    return pack(nest, [tensor(name, leaf) for leaf in flatten(nest)])


def shaped_like(name: str, like: Nest, given: Nest) -> Nest:
    """The arrays of ``given`` in the structure of ``like``, whose shapes they must have."""
    wanted = flatten(like)
    leaves = flatten(given)
    if len(leaves) != len(wanted):
        raise mismatch(name, f"{len(wanted)} arrays", len(leaves))
    return pack(like, [tensor(name, leaf, shape=want.shape) for leaf, want in zip(leaves, wanted)])


def gradient_of(name: str, value: Nest, given: Nest, zeros: Callable[[Any], Any] = np.zeros_like) -> Nest:
    """``given`` with the structure, shapes and types of ``value``. None stands for zeros, at any depth."""
    if given is None:
        return map_leaves(zeros, value)
    if not is_nested(value):
        return tensor(name, given, shape=value.shape).astype(value.dtype, copy=False)
    keys = [set(nest) if isinstance(nest, Mapping) else None for nest in (value, given)]
    if not is_nested(given) or len(given) != len(value) or keys[0] != keys[1]:
        raise mismatch(name, f"the structure {map_leaves(np.shape, value)}", map_leaves(np.shape, given))
    parts = [gradient_of(name, own, part, zeros) for own, part in zip(children(value), children(given))]
    return nests.with_children(value, parts, sort_keys=True)
