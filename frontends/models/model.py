"""Model: a stack of recurrent layers, ready to run on NumPy arrays."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnl.cells.errors import InvalidArguments, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.frontends.arguments import checked_engine, checked_validity, real_array
from rnnl.frontends.models import storage
from rnnl.frontends.models.block import Variant, stages_of
from rnnl.frontends.models.call import Call
from rnnl.frontends.models.layer import Layer
from rnnl.frontends.models.report import Report
from rnnl.frontends.models.state import StateLayout

EngineLike = Engine | str | None

_FLOATS = {"float32": DataType.f32, "bfloat16": DataType.bf16, "float16": DataType.f16}
_STAGED_BYTES = 256 << 10  # up to here, copying into a bound call costs less than checking new buffers
_KEPT_SHAPES = 16

# What Keras does to y after the recurrence. Each takes y and its time axis.
_FINISHES: dict[str, Callable[[Array, int], Array]] = {
    "reverse": lambda y, axis: np.flip(y, axis).copy(),
    "mul": lambda y, _: np.multiply(*np.split(y, 2, axis=2)),
    "ave": lambda y, _: np.add(*np.split(y, 2, axis=2)) / y.dtype.type(2),
}


class Model:
    """What ``from_torch``, ``from_onnx``, ``from_keras``, ``quantize`` and ``load`` return.

    It keeps no state between calls and never changes, so any number of threads may call it at once.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        engine: EngineLike = None,
        finish: str | None = None,
        report: Report | None = None,
    ) -> None:
        self._layers, self._finish, self._report = tuple(layers), finish, report
        self._engine = checked_engine(engine)
        _check_stack(self._layers, finish)
        first = self._layers[0]
        self._data_type = DataType.f32 if first.scales else _FLOATS[first.weights["weights_iter"].dtype.name]
        self._dtype, self._input_size = dtype_of(self._data_type), first.input_size
        self._stages = list(stages_of(self._layers, self._data_type, self._engine))
        self._state = StateLayout(self._layers, self._dtype)
        # The bound calls that no thread is using. No lock guards them, so a fork cannot strand one.
        self._idle: OrderedDict[object, list[Call]] = OrderedDict()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def data_type(self) -> DataType:
        """That of ``y`` and ``h``; f32 for an int8 model."""
        return self._data_type

    @property
    def input_size(self) -> int:
        return self._input_size

    @property
    def output_size(self) -> int:
        return self._layers[-1].output_size // (2 if self._finish in ("mul", "ave") else 1)

    @property
    def impl_info(self) -> tuple[str, ...]:
        """The implementation of each primitive, in order. Equal layers share one primitive."""
        return tuple(block.impl_info for stage in self._stages for block in stage)

    @property
    def report(self) -> Report | None:
        """What ``quantize`` measured, if it made this model."""
        return self._report

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        batch_first: bool = False,
    ) -> tuple[Array, Any]:
        """``y`` (T, N, D·H) and the final state, from ``x`` (T, N, C) and ``h`` or ``(h, c)``, each (L·D, N, ·).

        A step beyond its row's length, or with a zero in ``mask`` (T, N), leaves the state alone.
        ``resets`` (T, N) is nonzero where a new sequence begins, from a state of zeros.
        ``batch_first`` swaps T and N in ``x``, ``y``, ``mask`` and ``resets``. The arguments are never written.
        """
        x = real_array("x", x)
        validity = {}
        if x.ndim != 3 or x.shape[2] != self._input_size:
            raise mismatch("x", f"shape ({'N, T' if batch_first else 'T, N'}, {self._input_size})", x.shape)
        if lengths is not None or mask is not None or resets is not None:
            validity = checked_validity(lengths, mask, resets, x.shape[:2], batch_first)
        idle = self._idle.get((x.shape, not batch_first, *validity))
        try:
            call = idle.pop() if idle else None
        except IndexError:  # another thread took the last one
            call = None
        if call is None:
            call = self._new_call(x, validity, batch_first, repeats=idle is not None)
        else:
            call.x[...] = x
            for name, array in validity.items():
                call.validity[name][...] = array
        y, states = call.y, call.states
        self._state.fill(states, state)
        for step in call.steps:
            step()
        if idle is not None:
            y, states = y.copy(), [array.copy() for array in states]
            idle.append(call)
        if self._finish:
            y = _FINISHES[self._finish](y, 1 if batch_first else 0)
        return y, self._state.nested(states)

    def _new_call(self, x: Array, validity: dict[str, Array], batch_first: bool, repeats: bool) -> Call:
        """A small shape that comes a second time gets a bound call with buffers of its own."""
        moved = x.shape[0] * x.shape[1] * (self._input_size + self._layers[-1].output_size) * self._dtype.itemsize
        moved += x.shape[0 if batch_first else 1] * self._state.bytes_per_row()
        if moved <= _STAGED_BYTES and not repeats:
            self._idle[x.shape, not batch_first, *validity] = []
            with contextlib.suppress(KeyError):
                while len(self._idle) > _KEPT_SHAPES:
                    self._idle.popitem(last=False)
        x = np.array(x, self._dtype, order="C", copy=True if repeats or not x.flags.aligned else None)
        variant = Variant(tuple(validity), "ntc" if batch_first else "tnc")
        return Call(self._stages, self._state, Stream(self._engine), variant, x, validity, repeats)

    def astype(self, data_type: DataType | str) -> Model:
        """A model whose matrices, ``y`` and ``h`` are f32, bf16 or f16. The biases and ``c`` stay f32."""
        if (kind := DataType(data_type)) not in _FLOATS.values():
            raise mismatch("data_type", "f32, bf16 or f16 (rnnl.quantize makes int8 models)", kind)
        try:
            with np.errstate(over="raise", under="ignore"):
                layers = [layer.cast(kind) for layer in self._layers]
        except FloatingPointError:
            raise InvalidArguments(f"data_type: some weights are too large for {kind}") from None
        return Model(layers, self._engine, self._finish)

    def to(self, engine: Engine | str) -> Model:
        """The same model on another engine."""
        return Model(self._layers, engine, self._finish, self._report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for ``rnnl.load``. The path holds the old file or the new one, never a part."""
        storage.write(path, storage.Stored(self._layers, self._finish, self._report))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._layers, self._engine, self._finish, self._report)

    def __repr__(self) -> str:
        lines = [f"{position}: {layer}" for position, layer in enumerate(self._layers)]
        lines += [f"then: {self._finish}"] * bool(self._finish)
        return "\n  ".join([f"Model, {self._data_type} on {self._engine}", *lines])


def load(path: str | os.PathLike[str], *, engine: EngineLike = None) -> Model:
    """The model that ``Model.save`` wrote."""
    chosen, stored = checked_engine(engine), storage.read(path)
    try:
        return Model(stored.layers, chosen, stored.finish, stored.report)
    except (ValueError, TypeError, LookupError) as error:
        raise storage.damaged(path, error) from None


def _check_stack(layers: Sequence[Layer], finish: str | None) -> None:
    if not layers or not all(isinstance(layer, Layer) for layer in layers):
        raise InvalidArguments("a Model is made by from_torch, from_onnx, from_keras, quantize or load")
    for position, (before, layer) in enumerate(itertools.pairwise(layers), start=1):
        if layer.input_size != before.output_size:
            raise mismatch(f"layer {position}", f"{before.output_size} input channels", layer.input_size)
    if finish not in (None, "reverse", *(_FINISHES if layers[-1].direction == "bidirectional_concat" else ())):
        raise mismatch("finish", f"one that suits a {layers[-1].direction} layer", repr(finish))
