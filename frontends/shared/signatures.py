"""Signature: the nests, shapes and types of the arguments of a scan, which are checked once for all calls alike."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.base.nests import Form, Nest
from rnnl.cells.tracing.trace import Example, Leaf
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.shared.arguments import real_array

_KEPT_SIGNATURES = 256
# Each argument's name in a primitive, its name for the user, and how many of (T, N) it has.
_ROLES = (("src_layer", "x", 2), ("src_iter", "state", 1), ("weights", "weights", 0), ("constants", "constants", 1))


class Signature(NamedTuple):
    forms: tuple[Form | str | None, ...]
    shapes: dict[str, tuple[int, ...]]  # of all the leaves by name, without T and N
    extent: tuple[int, int]  # T and N
    weights: tuple[str, ...]  # their names
    layouts: Hashable  # the types of the leaves, and whether they are transposed
    example: Example


_signatures: dict[Hashable, Signature] = {}


def signature_of(x: Nest, state: Nest, weights: Nest, constants: Nest) -> tuple[Signature, list[Array]]:
    """The signature of these arguments, and their leaves as arrays."""
    given = (x, state, weights) if constants is None else (x, state, weights, constants)
    leaves: list[Any] = []
    try:
        outline = nests.outline(given, leaves)
    except InvalidArguments:
        return _checked(given)  # which names the argument
    facts = [(leaf.shape, leaf.strides, leaf.dtype) for leaf in leaves if type(leaf) is np.ndarray]
    if len(facts) < len(leaves):  # some have to be converted
        return _checked(given)
    key = outline, *facts
    if not (signature := _signatures.get(key)):
        if len(_signatures) >= _KEPT_SIGNATURES:
            _signatures.clear()
        signature = _signatures[key] = _checked(given)[0]
    return signature, leaves


def _checked(given: tuple[Nest, ...]) -> tuple[Signature, list[Array]]:
    forms, arrays, shapes = [], list[Array](), dict[str, tuple[int, ...]]()
    for nest, (role, spoken, skipped) in zip(given, _ROLES):
        form, leaves = nests.flattened(role, nest)
        forms.append(form)
        if role == "src_layer" and not leaves:
            raise mismatch("x", "at least one array, which gives T and N", "none")
        for name, leaf in leaves.items():
            array = real_array(spoken + name[len(role) :], leaf)
            arrays.append(array)
            extent = arrays[0].shape[:2]
            shapes[name] = array.shape[skipped:]
            if len(extent) < 2 or array.shape[:skipped] != extent[2 - skipped :] or 0 in shapes[name]:
                axes = ("at least one element", "shape (N, width)", "shape (T, N, width)")[skipped]
                known = f" with (T, N) = {extent}" if skipped and len(arrays) > 1 else ""
                raise mismatch(spoken + name[len(role) :], axes + known, f"shape {array.shape}")
    seen = tuple([Leaf(name, shape, _seen_type(array)) for (name, shape), array in zip(shapes.items(), arrays)])
    weights = tuple([name for name in shapes if name.startswith("weights")])
    layouts = tuple([(array.dtype, array.flags.fnc) for array in arrays])
    return Signature(
        tuple(forms), shapes, (extent[0], extent[1]), weights, layouts, Example(tuple(forms), seen)
    ), arrays


def _seen_type(array: Array) -> np.dtype[Any]:
    """The step sees float64 as the f32 that it is rounded to."""
    return np.dtype(np.float32) if array.dtype.char in "dg" else array.dtype
