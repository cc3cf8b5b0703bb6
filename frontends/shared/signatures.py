"""Signature: the nests, shapes and types of the arguments of a scan, which are checked once for all calls alike."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.base.nests import Nest
from rnnl.cells.tracing.trace import Example, Leaf
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.shared.arguments import real_array

_KEPT_SIGNATURES = 1024
_NO_STEPS = -1  # T, where x has no array
# Each argument's name in a primitive, its name for the user, and how many of (T, N) it has.
_ROLES = (("src_layer", "x", 2), ("src_iter", "state", 1), ("weights", "weights", 0), ("constants", "constants", 1))


class Storage(NamedTuple):
    """How an array lies in memory."""

    dtype: np.dtype[Any]
    is_dense: bool  # row by row
    is_transposed: bool  # dense only column by column


@dataclass(frozen=True, eq=False)
class Signature:
    """It serves every T and N. Calls alike share one, so that its identity is a key that is quick to look up."""

    example: Example
    storages: tuple[Storage, ...]  # of the example's leaves


_shared_signature = functools.lru_cache(maxsize=_KEPT_SIGNATURES)(Signature)
_known: dict[Hashable, tuple[Signature, tuple[int, int]]] = {}


def signature_of(
    x: Nest, state: Nest, weights: Nest, constants: Nest, *, steps: int | None = None
) -> tuple[Signature, tuple[int, int], list[Array]]:
    """The signature of these arguments, their T and N, and their leaves as arrays. With ``steps``, x may be None."""
    found = _looked_up((x, state, weights) if constants is None else (x, state, weights, constants))
    signature, (length, batch), arrays = found
    if length != _NO_STEPS:
        if steps not in (None, length):
            raise mismatch("steps", f"None, or {length} as x has", steps)
        return found
    if steps is None:
        raise mismatch("x", "at least one array, which gives T and N; generate takes steps= in its place", "none")
    return signature, (steps, batch), arrays


def _looked_up(given: tuple[Nest, ...]) -> tuple[Signature, tuple[int, int], list[Array]]:
    leaves: list[Any] = []
    try:
        facts = [nests.outline(given, leaves)]
    except InvalidArguments:
        return _checked(given)  # which names the argument
    for leaf in leaves:
        if type(leaf) is not ndarray:  # it has to be converted
            return _checked(given)
        facts += leaf.shape, leaf.strides, leaf.dtype
    key = tuple(facts)
    if not (found := _known.get(key)):
        if len(_known) >= _KEPT_SIGNATURES:
            _known.clear()
        found = _known[key] = _checked(given)[:2]
    return found[0], found[1], leaves


def _checked(given: tuple[Nest, ...]) -> tuple[Signature, tuple[int, int], list[Array]]:
    forms, arrays, shapes = [], list[Array](), dict[str, tuple[int, ...]]()
    extent: tuple[int, ...] = ()
    for nest, (role, spoken, skipped) in zip(given, _ROLES):
        form, leaves = nests.flattened(role, nest)
        forms.append(form)
        for name, leaf in leaves.items():
            array = real_array(spoken + name[len(role) :], leaf)
            arrays.append(array)
            shapes[name] = array.shape[skipped:]
            known = extent if skipped else ()
            if skipped and not extent and array.ndim >= skipped:
                extent = (_NO_STEPS, *array.shape[:skipped])[-2:]
            if array.ndim < skipped or array.shape[:skipped] != extent[2 - skipped :] or 0 in shapes[name]:
                axes = ("at least one element", "shape (N, width)", "shape (T, N, width)")[skipped]
                sizes = f" with N = {known[1]}" if _NO_STEPS in known else f" with (T, N) = {known}" if known else ""
                raise mismatch(spoken + name[len(role) :], axes + sizes, f"shape {array.shape}")
    if not extent:
        raise mismatch("x", "at least one array there, in the state or in the constants, which gives N", "none")
    seen = tuple([Leaf(name, shape, _seen_type(array)) for (name, shape), array in zip(shapes.items(), arrays)])
    storages = tuple([Storage(array.dtype, array.flags.c_contiguous, array.flags.fnc) for array in arrays])
    return _shared_signature(Example(tuple(forms), seen), storages), (extent[0], extent[1]), arrays


def _seen_type(array: Array) -> np.dtype[Any]:
    """The step sees float64 as the f32 that it is rounded to."""
    return np.dtype(np.float32) if array.dtype.char in "dg" else array.dtype
