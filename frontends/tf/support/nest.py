"""Nested tuples, lists and mappings, with anything else as a leaf.

Unlike ``cells.nests``, these follow ``tf.nest``: keys are sorted, None is a leaf, and nests pair up by position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest as Nest
from rnnl.base.nests import is_nested as is_nested
from rnnl.frontends.tf.support.arrays import tensor


def flatten(nest: Nest) -> list[Any]:
    return [leaf for child in children(nest) for leaf in flatten(child)] if is_nested(nest) else [nest]


def pack(like: Nest, leaves: Iterable[Any]) -> Nest:
    return _pack(like, iter(leaves))


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    return pack(nest, map(function, flatten(nest), *map(flatten, others)))


def arrays(name: str, nest: Nest) -> Nest:
    return map_leaves(lambda leaf: tensor(name, leaf), nest)


def shaped_like(name: str, like: Nest, given: Nest) -> Nest:
    """The arrays of ``given`` in the structure of ``like``, whose shapes they must have."""
    wanted, leaves = flatten(like), flatten(given)
    if len(leaves) != len(wanted):
        raise mismatch(name, f"{len(wanted)} arrays", len(leaves))
    return pack(like, [tensor(name, leaf, shape=want.shape) for leaf, want in zip(leaves, wanted)])


def gradient_of(name: str, value: Nest, given: Nest) -> Nest:
    """``given`` with the structure, shapes and types of ``value``. None stands for zeros, at any depth."""
    if given is None:
        return map_leaves(np.zeros_like, value)
    if not is_nested(value):
        return tensor(name, given, shape=value.shape).astype(value.dtype, copy=False)
    keys = [set(nest) if isinstance(nest, Mapping) else None for nest in (value, given)]
    if not is_nested(given) or len(given) != len(value) or keys[0] != keys[1]:
        raise mismatch(name, f"the structure {map_leaves(np.shape, value)}", map_leaves(np.shape, given))
    return _rebuild(value, [gradient_of(name, *pair) for pair in zip(children(value), children(given))])


def children(nest: Nest) -> list[Nest]:
    return [nest[key] for key in sorted(nest)] if isinstance(nest, Mapping) else list(nest)


def _rebuild(like: Nest, parts: list[Nest]) -> Nest:
    if isinstance(like, Mapping):
        by_key = dict(zip(sorted(like), parts))
        return {key: by_key[key] for key in like}
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def _pack(like: Nest, leaves: Iterator[Any]) -> Nest:
    return _rebuild(like, [_pack(child, leaves) for child in children(like)]) if is_nested(like) else next(leaves)
