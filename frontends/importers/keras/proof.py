"""Running a Keras layer on the probes, with no trace left on it or on the random generators."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.keras.observer import KerasWatch
from rnnl.frontends.importers.keras.parts import (
    Keras,
    cells_of,
    customizations_of,
    is_time_major,
    parts_of,
    sides_of,
    zeroes_masked_steps,
)
from rnnl.frontends.importers.proof import probe
from rnnl.frontends.importers.proof.watch import leaves
from rnnl.frontends.model.model import Model

_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_ACCELERATED_ROUNDING = 2.0**-8  # a GPU or TPU multiplies f32 in fewer bits
_F16_INPUT_LIMIT = 100  # larger input may overflow in a sum


def prove(model: Model, layer: Any) -> None:
    """Raise Unimplemented unless the layer gives the model's results.

    Keras' own classes get a few probes, and none if they cannot be run here. A user's code gets all.
    """
    keras = Keras(layer)
    custom = customizations_of(layer)
    source = f"{type(layer).__name__} {layer.name!r}" + (f", in which {' and '.join(custom)}," if custom else "")
    if not keras.is_eager():
        if custom:
            raise Unimplemented(f"{source} can only be checked, and so imported, while TensorFlow executes eagerly")
        return
    probes = list(probe.probes_of_every_form(model, "mask"))
    if not custom:
        probes = [*probe.short_probes(model), next(case for case in probes if case.mask is not None)]
    runner = _LayerRunner(keras, layer, model)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # they would be about calls that the user never made
            _generators_kept(keras),
            _variables_kept(keras, layer),
            _giving_sequences(layer),
        ):
            probe.prove(model, source, runner, probes, runner.rounding, is_custom=bool(custom))
    except Unimplemented as error:
        if custom or error.__cause__ is None:  # else Keras itself raised, as with use_cudnn=True and no GPU
            raise


class _LayerRunner:
    def __init__(self, keras: Keras, layer: Any, model: Model) -> None:
        self._keras = keras
        self._layer = layer
        self._model = model
        self.is_watching = True
        self.operation = ""
        self.chunk = 0
        self._types = {getattr(part, "compute_dtype", None) for part in parts_of(layer)}
        self._axes = (0, 1) if is_time_major(layer) else (1, 0)
        roundings = [_ROUNDING.get(str(name), probe.F32_ROUNDING) for name in self._types]
        if any(map(keras.is_accelerated, layer.weights)):
            roundings.append(_ACCELERATED_ROUNDING)
        self.rounding = max(roundings)

    def __call__(self, case: probe.Probe) -> tuple[Array, Any] | None:
        keras = self._keras
        layer = self._layer
        arguments: dict[str, Any] = {}
        if case.mask is not None:
            arguments["mask"] = keras.tensor(case.mask.transpose(self._axes), "bool")
        if case.state is not None:
            arguments["initial_state"] = self._their_state(case.state)
        if not self._takes(case, arguments):
            return None
        x = keras.tensor(case.x.swapaxes(0, self._axes[0]), layer.compute_dtype or "float32")
        if self._has_parameter("training"):
            arguments["training"] = False
        watch = KerasWatch(keras, layer)
        with watch.watching() if self.is_watching else contextlib.nullcontext():
            result = keras.unconverted(layer)(x, **arguments)
        self.operation = watch.first_operation() or self.operation
        self.chunk = max(self.chunk, watch.chunk)
        y, *states = map(keras.array, leaves(result))
        return y.swapaxes(0, self._axes[0]), self._our_state(states, case.x.shape[1]) if states else None

    def _takes(self, case: probe.Probe, arguments: dict[str, Any]) -> bool:
        arrays = leaves([case.x] if case.state is None else [case.x, case.state])
        if "float16" in self._types and max(np.abs(array).max() for array in arrays) > _F16_INPUT_LIMIT:
            return False
        # These back ends repeat a state at a masked step, which is not the output if it was given, or in a stack.
        shows_state = len(self._model.layers) > 1 or case.state is not None
        if "mask" in arguments and shows_state and self._keras.backend in ("jax", "numpy"):
            return zeroes_masked_steps(self._layer, sides_of(self._layer)[0])
        return all(map(self._has_parameter, arguments))

    def _has_parameter(self, name: str) -> bool:
        parameters = inspect.signature(self._layer.call).parameters
        return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def _by_cell(self, arrays: Sequence[Array]) -> list[list[Array]]:
        """Views of h, and of c, for each cell in Keras' order: layer by layer, or direction by direction."""
        count = sum(layer.directions for layer in self._model.layers)
        return [[rows[0] for rows in self._model._state.rows(arrays, range(row, row + 1))] for row in range(count)]

    def _their_state(self, state: Any) -> list[Any]:
        theirs: list[Any] = []
        by_cell = iter(self._by_cell(leaves(state)))
        for side in sides_of(self._layer):
            for cell, arrays in zip(cells_of(side), by_cell):
                tensors = [self._keras.tensor(array, cell.compute_dtype or "float32") for array in arrays]
                theirs += [tensors] if cell is not side.cell and len(tensors) > 1 else tensors  # a stack nests them
        return theirs

    def _our_state(self, theirs: Sequence[Array], batch: int) -> Any:
        arrays = self._model._state.allocate(batch)
        targets = leaves(self._by_cell(arrays))
        if [array.shape for array in theirs] != [array.shape for array in targets]:
            raise ValueError(f"beside its output it returns arrays of the shapes {[array.shape for array in theirs]}")
        for target, array in zip(targets, theirs):
            target[...] = array
        return self._model._state.nested(arrays)


@contextlib.contextmanager
def _giving_sequences(layer: Any) -> Iterator[None]:
    """Inside, the layer returns sequences and keeps no state. Afterwards every attribute is as before."""
    saved = [(part, dict(vars(part))) for part in parts_of(layer)]
    changes: list[tuple[Any, str, Any]] = []
    for side in sides_of(layer):  # from_keras warns of what unrolling changes
        changes += [(side, "zero_output_for_mask", zeroes_masked_steps(layer, side)), (side, "unroll", False)]
    for part in (layer, *sides_of(layer)):
        changes += [(part, "return_sequences", True), (part, "stateful", False), (part, "input_spec", None)]
    try:
        for part, attributes in saved:
            vars(part).update(
                {name: copy.copy(value) for name, value in attributes.items() if type(value) in (list, dict, set)}
            )
        for part, name, value in changes:
            object.__setattr__(part, name, value)  # past Keras' tracking
        yield
    finally:
        for part, attributes in saved:
            vars(part).update(attributes)
            for name in vars(part).keys() - attributes.keys():
                del vars(part)[name]


@contextlib.contextmanager
def _variables_kept(keras: Keras, layer: Any) -> Iterator[None]:
    """Restore the layer's variables afterwards: Keras 3 advances the seeds of dropout even in inference."""
    seeds = keras.global_seed_generator()
    saved = [
        (variable, keras.array(variable, None))
        for variable in (*layer.variables, *([] if seeds is None else [seeds.state]))
    ]
    try:
        yield
    finally:
        for variable, values in saved:
            if keras.array(variable, None).tobytes() != values.tobytes():
                variable.assign(values)
        keras.set_global_seed_generator(seeds)


@contextlib.contextmanager
def _generators_kept(keras: Keras) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if keras.backend == "torch":
            stack.enter_context(sys.modules["torch"].random.fork_rng(devices=[]))
        yield
