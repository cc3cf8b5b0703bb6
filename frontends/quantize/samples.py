"""Sample: one typical call of a Model, as ``quantize`` keeps it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.model import Model
from rnnl.frontends.shared.arguments import checked_validity, real_array

_KEYS = ("x", "state", "lengths", "mask", "resets")


class Sample(NamedTuple):
    """Time-major copies of the arguments of one call."""

    x: Array
    states: list[Array] | None  # flat, as StateLayout allocates them
    mask: Array | None  # (T, N) of bool
    resets: Array | None = None  # (T, N)

    def lengths(self) -> Array:
        """The valid steps of each sequence: a row, or a part of one between resets."""
        valid = np.ones(self.x.shape[:2], bool) if self.mask is None else self.mask
        if self.resets is None:
            return np.asarray(valid.sum(axis=0))
        sequences = np.cumsum(self.resets, axis=0, dtype=np.intp) + np.arange(valid.shape[1]) * (len(valid) + 1)
        return np.bincount(sequences[valid])

    def frames(self) -> Array:
        """The valid steps as (count, C), one row after the other."""
        rows = self.x.swapaxes(0, 1)
        return rows.reshape(-1, rows.shape[2]) if self.mask is None else rows[self.mask.T]

    def output(self, model: Model) -> Array:
        """``y``, with zeros at the padding, where a Keras layer would repeat an output and so count it twice."""
        state = None if self.states is None else model._state.nested(self.states)
        lengths = np.full(self.x.shape[1], len(self.x)) if self.mask is None and "lengths" in model.required else None
        y, _ = model(self.x, state, lengths=lengths, mask=self.mask, resets=self.resets, batch_first=False)
        if self.mask is not None:
            valid = self.mask[::-1] if model._finish == "reverse" else self.mask
            y[~valid] = 0
        return y


def checked_samples(model: Model, samples: Iterable[Any], batch_first: bool | None) -> Iterator[Sample]:
    if not isinstance(samples, Iterable):
        raise mismatch("samples", "an iterable of inputs", type(samples).__name__)
    if isinstance(samples, Mapping):
        raise mismatch("samples", "an iterable of inputs", "a dict; a single sample goes in a list, as [sample]")
    for position, sample in enumerate(samples):
        name = f"samples[{position}]"
        arguments = _arguments(name, sample)
        x = real_array(name, arguments.pop("x"))
        if x.ndim != 3 or x.shape[2] != model.input_size:
            expected = f"shape ({'N, T' if batch_first else 'T, N'}, {model.input_size})"
            raise mismatch(name, expected, f"{x.shape}; a single input goes in a list, as [x]")
        try:
            model._check_required(batch_first, *map(arguments.get, ("state", "lengths", "mask")))
            with np.errstate(over="ignore"):
                checked = _sample(model, bool(batch_first), x, **arguments)
        except InvalidArguments as error:
            raise InvalidArguments(f"{name}: {error}") from None
        if not all(np.isfinite(array).all() for array in (checked.x, *(checked.states or ()))):
            raise mismatch(name, "finite values", "NaN or infinity")
        yield checked


def _arguments(name: str, sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        if "x" not in sample or any(key not in _KEYS for key in sample):
            raise mismatch(name, "the key x, and any of state, lengths, mask and resets", list(sample))
        return dict(sample)
    if isinstance(sample, tuple) and sample and real_array(name, sample[0]).ndim == 3:  # else it is x, step by step
        if len(sample) > 2:
            raise mismatch(name, "(x, state), or a dict to give lengths, a mask or resets", f"a tuple of {len(sample)}")
        return dict(zip(_KEYS, sample))
    return {"x": sample}


def _sample(
    model: Model,
    batch_first: bool,
    x: Array,
    state: Any = None,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
) -> Sample:
    inputs = np.array(x.swapaxes(0, 1) if batch_first else x, np.float32, order="C")
    states = valid = None
    validity = checked_validity(lengths, mask, resets, x.shape[:2], batch_first)
    if lengths is not None or mask is not None:
        valid = np.arange(len(inputs))[:, None] < validity["seq_lengths"] if mask is None else validity["mask"] != 0
        if resets is not None and mask is None:  # past a row's length they are ignored, but not on a masked step
            validity["resets"] &= valid
        inputs[~valid] = 0  # padding may hold anything
    if state is not None:
        states = model._state.allocate(inputs.shape[1])
        model._state.fill(states, state)
    return Sample(inputs, states, valid, validity.get("resets"))
