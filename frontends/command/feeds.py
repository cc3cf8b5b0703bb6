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
from rnnl.frontends.model import files

_TYPES = {"float": "float32", "double": "float64"}
_NUMBERS = re.compile(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)")
_OF_TIME = re.compile(r"(?i)^t$|time|step|frame|seq|len|width")


def feeds_for(session: Any, given: Mapping[str, str], dims: Mapping[str, str]) -> dict[str, Array]:
    """An array for each input. A free dim that nothing sets is DEFAULT_STEPS if its name speaks of time, else 1."""
    required, inputs = _inputs_of(session)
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


def read_feed(session: Any, path: str) -> dict[str, Array]:
    """The inputs of one run, from a .npz file that has an array of the right type under the name of each."""
    advice = "save the inputs under their names with numpy.savez(file, **feed)"
    file = files.regular_file("--feeds", path)
    if (found := files.identify(file)) is not files.NPZ:
        raise InvalidArguments(f"{path} is not a .npz archive of arrays, but {found.what}: {advice}")
    required, inputs = _inputs_of(session)
    with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        if unknown := [name for name in archive if name not in inputs]:
            raise InvalidArguments(f"{path} has {unknown[0]!r}, but the model's inputs are {list(required)}: {advice}")
        if missing := [name for name in required if name not in archive.files]:
            raise InvalidArguments(f"{path} lacks the input {missing[0]!r}")
        return {name: _member(archive, inputs[name], f"{name!r} in {path}") for name in archive}


def _inputs_of(session: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs that a run must feed, and all that it may, by their names."""
    required = {value.name: value for value in session.get_inputs()}
    return required, required | {value.name: value for value in session.get_overridable_initializers()}


def _member(archive: Any, value: Any, role: str) -> Array:
    try:
        array = archive[value.name]
    except Exception as error:  # of the archive, its compression, or the header that NumPy parses as Python
        cause = "it holds pickled objects, which are not loaded" if "allow_pickle" in str(error) else error
        raise InvalidArguments(f"{role} is not a whole array of numbers: {cause}") from None
    if not isinstance(array, np.ndarray):
        raise InvalidArguments(f"{role} is not an array in NumPy's format")
    if _NUMBERS.fullmatch(value.type) and array.dtype != _type_of(value):
        raise mismatch(role, f"{_type_of(value)}, as the model takes", array.dtype)
    return array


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
    found = _NUMBERS.fullmatch(value.type)
    if not found:
        raise InvalidArguments(f"the input {value.name} is a {value.type}, which cannot be made up")
    return np.dtype(_TYPES.get(found[1], found[1]))
