"""The inputs of an ONNX model, as the command line gives or describes them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.command.models import read_array
from rnnl.frontends.command.problems import DEFAULT_STEPS

_TYPES = {"float": "float32", "double": "float64"}
_OF_TIME = re.compile(r"(?i)^t$|time|step|frame|seq|len|width")


def feeds_for(session: Any, given: Mapping[str, str], dims: Mapping[str, str]) -> dict[str, Array]:
    """An array for each input. A free dim that nothing sets is DEFAULT_STEPS if its name speaks of time, else 1."""
    required = {value.name: value for value in session.get_inputs()}
    inputs = required | {value.name: value for value in session.get_overridable_initializers()}
    names = sorted({dim for value in required.values() for dim in value.shape if isinstance(dim, str)})
    for option, chosen, known in (("--input", given, list(inputs)), ("--dim", dims, names)):
        if unknown := chosen.keys() - known:
            raise mismatch(option, f"a name among {known}", repr(min(unknown)))
    if not all(size.isdecimal() for size in dims.values()):
        raise mismatch("--dim", "sizes that are whole numbers", dict(dims))
    random = np.random.default_rng(0)
    feeds = {name: _described(inputs[name], text, random) for name, text in given.items()}
    sizes = {name: DEFAULT_STEPS if _OF_TIME.search(name) else 1 for name in names}
    for name, array in feeds.items():
        sizes |= {dim: size for dim, size in zip(inputs[name].shape, array.shape) if dim in sizes}
    sizes |= {name: int(size) for name, size in dims.items()}
    for name, value in required.items():
        if name not in feeds:
            shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in value.shape]
            feeds[name] = _made_up(value, shape, random)
    return feeds


def _described(value: Any, text: str, random: np.random.Generator) -> Array:
    if re.fullmatch(r"\d+(x\d+)+" if not value.shape else r"\d+(x\d+)*", text):
        return _made_up(value, [int(dim) for dim in text.split("x")], random)
    if not value.shape and re.fullmatch(r"-?\d+(\.\d*)?", text):
        try:
            return np.array(float(text) if "." in text else int(text), _type_of(value))
        except OverflowError:
            raise mismatch(f"--input {value.name}", f"a number that fits {value.type}", text) from None
    return read_array(text)


def _made_up(value: Any, shape: list[int], random: np.random.Generator) -> Array:
    """An array for an input: noise for floats, and for integers ones, which suit tokens, masks and lengths."""
    if math.prod(max(dim, 1) for dim in shape) > 2**40 or len(shape) > 32:
        raise InvalidArguments(f"an input of shape {tuple(shape)} is too large")
    kind = _type_of(value)
    return np.asarray(random.standard_normal(shape), kind) if kind.kind == "f" else np.ones(shape, kind)


def _type_of(value: Any) -> np.dtype[Any]:
    found = re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", value.type)
    if not found:
        raise InvalidArguments(f"the input {value.name} is a {value.type}, which cannot be made up")
    return np.dtype(_TYPES.get(found[1], found[1]))
