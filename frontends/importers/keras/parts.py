"""What a recurrent Keras layer is made of, in Keras 2 and 3 alike. Keras itself is never imported."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnl.engines.memory.buffers import Array

_PACKAGES = ("keras", "tf_keras", "tensorflow")
_GLOBAL_SEEDS = "global_seed_generator"


class Keras:
    """The version and the back end that made a layer."""

    def __init__(self, layer: Any) -> None:
        self._package = sys.modules[_package(next(filter(is_keras, type(layer).__mro__)))]
        self._is_3 = not self._package.__version__.startswith("2.")
        self.backend: str = self._package.backend.backend() if self._is_3 else "tensorflow"
        self._globals = sys.modules.get("keras.src.backend.common.global_state") if self._is_3 else None

    def is_eager(self) -> bool:
        return self.backend != "tensorflow" or sys.modules["tensorflow"].executing_eagerly()

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Inside, a function under ``tf.function`` or ``jax.jit`` runs its Python, and not an earlier trace."""
        with contextlib.ExitStack() as stack:
            if self.backend == "jax":
                stack.enter_context(sys.modules["jax"].disable_jit())
            elif self.backend == "tensorflow":
                config = sys.modules["tensorflow"].config
                stack.callback(config.run_functions_eagerly, config.functions_run_eagerly())
                config.run_functions_eagerly(True)
            yield

    def unconverted(self, layer: Any) -> Any:
        """A function that calls the layer, and keeps TensorFlow's AutoGraph from rewriting its code."""
        if self.backend != "tensorflow":
            return layer
        return sys.modules["tensorflow"].autograph.experimental.do_not_convert(layer.__call__)

    def is_variable(self, value: Any) -> bool:
        return any(name.endswith("Variable") for name in lineage(value))

    def is_tensor(self, value: Any) -> bool:
        """Whether a value is a tensor or a variable."""
        check = self._package.ops.is_tensor if self._is_3 else sys.modules["tensorflow"].is_tensor
        return self.is_variable(value) or bool(check(value))

    def is_accelerated(self, variable: Any) -> bool:
        device = getattr(variable.value if self._is_3 else variable, "device", "")
        return bool(re.search("gpu|cuda|tpu|mps|xpu|rocm", str(device), re.IGNORECASE))

    def tensor(self, array: Array, dtype: str) -> Any:
        ops = self._package.ops if self._is_3 else sys.modules["tensorflow"]
        return ops.cast(ops.convert_to_tensor(array.copy()), dtype)

    def array(self, tensor: Any, dtype: Any = np.float32) -> Array:
        """A copy of a tensor as a NumPy array."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy's, of old __array__s
            if self._is_3:
                return np.array(self._package.ops.convert_to_numpy(tensor), dtype)
            return np.array(tensor if self.is_eager() else self._package.backend.get_value(tensor), dtype)

    def global_seed_generator(self) -> Any:
        """Keras 3's global generator of seeds, if anything has drawn from it."""
        return self._globals and self._globals.get_global_attribute(_GLOBAL_SEEDS)

    def set_global_seed_generator(self, generator: Any) -> None:
        if self._globals:
            self._globals.set_global_attribute(_GLOBAL_SEEDS, generator)


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def is_keras(thing: Any) -> bool:
    return _package(thing) in _PACKAGES


def is_of_keras_2(function: Any) -> bool:
    return bool(sys.modules[_package(function)].__version__.startswith("2."))


def lineage(thing: Any) -> list[str]:
    """The names of the classes of Keras that an object is an instance of."""
    return [kind.__name__ for kind in type(thing).__mro__ if is_keras(kind)]


def sides_of(layer: Any) -> list[Any]:
    return [layer.forward_layer, layer.backward_layer] if "Bidirectional" in lineage(layer) else [layer]


def is_time_major(layer: Any) -> bool:
    """Whether the layer takes time first, which only Keras 2 offers."""
    return bool(getattr(sides_of(layer)[0], "time_major", False))


def cells_of(rnn: Any) -> list[Any]:
    return list(rnn.cell.cells) if "StackedRNNCells" in lineage(rnn.cell) else [rnn.cell]


def parts_of(layer: Any) -> list[Any]:
    parts = [layer, *(part for side in sides_of(layer) for part in (side, side.cell, *cells_of(side)))]
    return list({id(part): part for part in parts}.values())


def zeroes_masked_steps(layer: Any, side: Any) -> bool:
    """Whether one direction of a layer would give zeros at masked steps with return_sequences=True.

    A Bidirectional sets its layers' option, unless it is None, to their return_sequences.
    """
    if side is not layer and not side.return_sequences:
        return side.zero_output_for_mask is not None
    return bool(side.zero_output_for_mask)


def customizations_of(layer: Any) -> list[str]:
    """In words, what in an importable layer is not plain Keras."""
    found = []
    for part in parts_of(layer):
        name = type(part).__name__
        if not is_keras(part.call):
            found.append(f"{name} has a call method of its own")
        elif not is_keras(type(part)):
            found.append(f"{name} is a subclass")
    for cell in (cell for side in sides_of(layer) for cell in cells_of(side)):
        if len(cell.weights) != (3 if cell.use_bias else 2):
            found.append(f"{type(cell).__name__} has weights beyond kernel, recurrent_kernel and bias")
        for argument in ("activation", "recurrent_activation"):
            function = getattr(cell, argument, None)
            if function and function is not getattr(sys.modules.get(function.__module__), function.__name__, None):
                found.append(f"{argument} is not Keras' own {function.__name__}")
    return list(dict.fromkeys(found))
