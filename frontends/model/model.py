"""Model: a stack of recurrent layers, ready to run on NumPy arrays."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory.buffers import Array, addresses_of, dtype_of
from rnnl.engines.memory.engine import Engine, Stream, device_of
from rnnl.engines.system import forks
from rnnl.frontends.model import storage
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.model.report import Report
from rnnl.frontends.model.state import StateLayout
from rnnl.frontends.shared.arguments import checked_engine, checked_validity, real_array
from rnnl.frontends.shared.staging import Staging

EngineLike = Engine | str | None

_FLOATS = {"float32": DataType.f32, "bfloat16": DataType.bf16, "float16": DataType.f16}

# What Keras does to y after the recurrence, unless it reverses it. Each also takes a traced array.
_MERGES: dict[str, Callable[[Array], Array]] = {
    "mul": lambda y: np.multiply(*np.split(y, 2, -1)),
    "ave": lambda y: (np.add(*np.split(y, 2, -1)) * 0.5).astype(y.dtype, copy=False),
}

# The arguments for which a source may leave no default that is right, and what to say to a call without one.
_REQUIRABLE = {
    "batch_first": "this model came from a batch-first source. Pass batch_first=True if x is (N, T, C), as it was "
    "there, or batch_first=False if x is (T, N, C)",
    "state": "this model came from a graph that computes or draws its initial state, and the import leaves that part "
    "out. Pass state=, with zeros if you want to start from those",
    "lengths": "this model came from a graph that computes the lengths of its rows, and the import leaves that part "
    "out. Pass lengths= or mask=",
}


class Model:
    """The recurrent layers of a network, and none of its other parts, ready to run on NumPy arrays.

    ``from_torch``, ``from_onnx``, ``from_keras``, ``quantize`` and ``load`` return one. It keeps no state between calls
    and never changes, so any number of threads may call it at once.
    """

    _on_reference = False

    def __init__(
        self,
        layers: Sequence[Layer],
        engine: EngineLike = None,
        finish: str | None = None,
        report: Report | None = None,
        required: Sequence[str] = (),
    ) -> None:
        if not all(name in _REQUIRABLE for name in required):
            raise mismatch("required", f"names among {', '.join(_REQUIRABLE)}", repr(required))
        self._required = tuple(required)
        self._layers = tuple(layers)
        self._finish = finish
        self._report = report
        self._engine = checked_engine(engine)
        _check_stack(self._layers, finish)
        first = self._layers[0]
        self._data_type = DataType.f32 if first.scales else _FLOATS[first.weights["weights_iter"].dtype.name]
        self._dtype = dtype_of(self._data_type)
        self._input_size = first.input_size
        self._state = StateLayout(self._layers, self._dtype)
        self._width = self._layers[-1].output_size
        self._levels = Levels(self._layers, self._state, self._data_type, self._engine, self._on_reference)
        self._host_stream = Stream(self._engine) if device_of(self._engine).is_host else None

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def data_type(self) -> DataType:
        """The type of ``y`` and ``h``; f32 for an int8 model."""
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
        return self._levels.impl_info

    @property
    def report(self) -> Report | None:
        """What ``quantize`` measured, if it made this model."""
        return self._report

    @property
    def required(self) -> tuple[str, ...]:
        """The arguments that every call must give, as a default would be a guess at what the source did."""
        return self._required

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        batch_first: bool | None = None,
    ) -> tuple[Array, Any]:
        """``y`` (T, N, D·H) and the final state, from ``x`` (T, N, C) and ``h`` or ``(h, c)``, each (L·D, N, ·).

        A step beyond its row's length, or with a zero in ``mask`` (T, N), leaves the state alone.
        ``resets`` (T, N) is nonzero where a new sequence begins, from a state of zeros.
        ``batch_first`` swaps T and N in ``x``, ``y``, ``mask`` and ``resets``. The arguments are never written.
        Those named in ``required`` must be given.
        """
        if self._required:
            self._check_required(batch_first, state, lengths, mask)
        if type(x) is not np.ndarray or x.dtype is not self._dtype or not x.flags.c_contiguous:
            with np.errstate(all="ignore"):
                x = np.asarray(real_array("x", x), self._dtype, "C")
        shape = x.shape
        if len(shape) != 3 or shape[2] != self._input_size:
            raise mismatch("x", f"shape ({'N, T' if batch_first else 'T, N'}, {self._input_size})", shape)
        steps, batch, tag = (shape[1], shape[0], "ntc") if batch_first else (shape[0], shape[1], "tnc")
        validity = {}
        if lengths is not None or mask is not None or resets is not None:
            validity = checked_validity(lengths, mask, resets, shape[:2], bool(batch_first))
        y = np.empty((shape[0], shape[1], self._width), self._dtype)
        initial, final = self._state.before_and_after(state, batch)
        runner, weights = self._levels.ready.get((tag, *validity)) or self._levels.prepare(tag, *validity)
        if self._host_stream and not runner.needs_spare:  # a single step counts every call on the way
            addresses = addresses_of((x, y, *initial, *final)) + weights
            if validity:
                addresses += addresses_of(validity.values())
            addresses.append(0)
            runner.inference.run(self._host_stream, steps, batch, addresses)
        else:
            staging = Staging(self._host_stream or Stream(self._engine))
            addresses = [staging.given(x), staging.result(y), *map(staging.given, initial), *map(staging.result, final)]
            addresses += [*weights, *map(staging.given, validity.values())]
            runner.inference.run(
                staging.stream, steps, batch, [*addresses, staging.spare(runner.spare_size(steps, batch))]
            )
            staging.finish()
        if self._finish:
            y = np.flip(y, 1 if batch_first else 0).copy() if self._finish == "reverse" else _MERGES[self._finish](y)
        return y, self._state.nested(final)

    def _check_required(self, batch_first: bool | None, state: Any, lengths: Any, mask: Any) -> None:
        given = {"batch_first": batch_first, "state": state, "lengths": mask if lengths is None else lengths}
        for name in self._required:
            if given[name] is None:
                raise InvalidArguments(f"{name}: {_REQUIRABLE[name]}")

    def astype(self, data_type: DataType | str) -> Model:
        """A model whose matrices, ``y`` and ``h`` are f32, bf16 or f16. The biases and ``c`` stay f32."""
        kind = DataType(data_type)
        if kind not in _FLOATS.values():
            raise mismatch("data_type", "f32, bf16 or f16 (rnnl.quantize makes int8 models)", kind)
        try:
            with np.errstate(over="raise", under="ignore"):
                layers = [layer.cast(kind) for layer in self._layers]
        except FloatingPointError:
            raise InvalidArguments(f"data_type: some weights are too large for {kind}") from None
        return Model(layers, self._engine, self._finish, required=self._required)

    def to(self, engine: Engine | str) -> Model:
        """The same model on another engine."""
        return Model(self._layers, engine, self._finish, self._report, self._required)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for ``rnnl.load``. The path holds the old file or the new one, never a part."""
        storage.write(path, storage.SavedModel(self._layers, self._finish, self._report, self._required))

    def export(
        self, stem: str | os.PathLike[str], *, targets: Iterable[str] | None = None, batch_first: bool = False
    ) -> None:
        """Write ``STEM.h`` and ``STEM.o``, with which a C program runs this model without Python.

        ``targets`` names instruction sets of one architecture; by default they are all those of the host's.
        """
        export = forks.imported("rnnl.frontends.model.export")
        levels = Levels(self._layers, self._state, self._data_type, Engine("cpu", threads=1), False)
        widths = self._input_size, self._width, self.output_size
        merge, reverses = _MERGES.get(self._finish or ""), self._finish == "reverse"
        stacked = export.Stacked(levels, self._state, self._data_type, widths, merge, reverses, bool(batch_first))
        summary = [f"A model in {self._data_type}:", *(f"  {layer}" for layer in self._layers)]
        export.write(stem, partial(export.program_of, stacked, summary, "lengths" in self._required), targets)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._layers, self._engine, self._finish, self._report, self._required)

    def __repr__(self) -> str:
        lines = [f"{position}: {layer}" for position, layer in enumerate(self._layers)]
        if self._finish:
            lines.append(f"then: {self._finish}")
        if self._required:
            lines.append(f"a call must give: {', '.join(self._required)}")
        return "\n  ".join([f"Model, {self._data_type} on {self._engine}", *lines])


def load(path: str | os.PathLike[str], *, engine: EngineLike = None) -> Model:
    """The model that ``Model.save`` wrote."""
    chosen = checked_engine(engine)
    stored = storage.read(path)
    try:
        return Model(stored.layers, chosen, stored.finish, stored.report, stored.required)
    except (ValueError, TypeError, LookupError) as error:
        raise storage.damaged(path, error) from None


def _check_stack(layers: Sequence[Layer], finish: str | None) -> None:
    if not layers or not all(isinstance(layer, Layer) for layer in layers):
        raise InvalidArguments("a Model is made by from_torch, from_onnx, from_keras, quantize or load")
    for position, (before, layer) in enumerate(itertools.pairwise(layers), start=1):
        if layer.input_size != before.output_size:
            raise mismatch(f"layer {position}", f"{before.output_size} input channels", layer.input_size)
    for position, layer in enumerate(layers):
        if layer.direction == "bidirectional_sum" and layer.options[0] != layer.options[-1]:
            raise mismatch(f"layer {position}", "the same options in the two directions that it sums", layer.options)
    if finish not in (None, "reverse", *(_MERGES if layers[-1].direction == "bidirectional_concat" else ())):
        raise mismatch("finish", f"one that suits a {layers[-1].direction} layer", repr(finish))
