"""PrimitiveAttr, the one mutable descriptor, and the frozen copy that a primitive descriptor keeps."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rnnl.base.errors import finite, integer
from rnnl.descriptors.enums import FpmathMode, ScratchpadMode
from rnnl.descriptors.scales import Scales


class DataQparams(NamedTuple):
    scale: float
    shift: float

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # as its getter promises no more


class WeightsQparams(NamedTuple):
    mask: int
    scales: tuple[float, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # as its getter promises no more


class DynamicQparams(NamedTuple):
    weights_layer: Scales | None
    weights_iter: Scales
    weights_projection: Scales | None


@dataclass(frozen=True)
class Attributes:
    """The values of a PrimitiveAttr, frozen, so that they can be part of a key."""

    data_qparams: DataQparams | None = None
    weights_qparams: WeightsQparams | None = None
    projection_qparams: WeightsQparams | None = None
    dynamic_qparams: DynamicQparams | None = None
    fpmath_mode: FpmathMode = FpmathMode.strict
    scratchpad_mode: ScratchpadMode = ScratchpadMode.library
    checkpoint_interval: int = 0

    @property
    def has_static_qparams(self) -> bool:
        return bool(self.data_qparams or self.weights_qparams or self.projection_qparams)


class PrimitiveAttr:
    """Options of a primitive that are not part of its operation. A getter gives the neutral value until it is set."""

    def __init__(self) -> None:
        self._values = Attributes()

    def set_rnn_data_qparams(self, scale: float, shift: float) -> None:
        """Integer data and states stand for real values as ``round(value * scale + shift)``."""
        (scale,) = _scales("scale", finite("scale", scale))
        self._values = replace(self._values, data_qparams=DataQparams(scale, finite("shift", shift)))

    def get_rnn_data_qparams(self) -> tuple[float, float]:
        return self._values.data_qparams or DataQparams(1.0, 0.0)

    def set_rnn_weights_qparams(self, mask: int, scales: ArrayLike) -> None:
        """One scale for weights_layer and weights_iter (mask 0), or one for each gate and channel (24, or 3)."""
        self._values = replace(self._values, weights_qparams=_weights_qparams(mask, scales))

    def get_rnn_weights_qparams(self) -> tuple[int, tuple[float, ...]]:
        return self._values.weights_qparams or WeightsQparams(0, (1.0,))

    def set_rnn_weights_projection_qparams(self, mask: int, scales: ArrayLike) -> None:
        """One scale for weights_projection (mask 0), or one for each output channel (8)."""
        self._values = replace(self._values, projection_qparams=_weights_qparams(mask, scales))

    def get_rnn_weights_projection_qparams(self) -> tuple[int, tuple[float, ...]]:
        return self._values.projection_qparams or WeightsQparams(0, (1.0,))

    def set_rnn_dynamic_qparams(
        self,
        *,
        weights_iter: ArrayLike,
        weights_layer: ArrayLike | None = None,
        weights_projection: ArrayLike | None = None,
    ) -> None:
        """Accurate int8: f32 data, quantized row by row inside the kernel, and s8 matrices with these scales.

        Each is shaped like its matrix without the input axis: (L, D, G, DHC), or (L, D, DIC). Without scales,
        weights_layer is f32, and so is the input product.
        """
        layer = None if weights_layer is None else Scales.of("weights_layer", weights_layer)
        projection = None if weights_projection is None else Scales.of("weights_projection", weights_projection)
        scales = DynamicQparams(layer, Scales.of("weights_iter", weights_iter), projection)
        self._values = replace(self._values, dynamic_qparams=scales)

    def get_rnn_dynamic_qparams(self) -> dict[str, NDArray[np.float32]]:
        """The scales that were given, by keyword."""
        given = zip(DynamicQparams._fields, self._values.dynamic_qparams or ())
        return {name: scales.array for name, scales in given if scales}

    def set_fpmath_mode(self, mode: FpmathMode | str) -> None:
        """Let an f32 primitive use faster, less exact products."""
        self._values = replace(self._values, fpmath_mode=FpmathMode(mode))

    def get_fpmath_mode(self) -> FpmathMode:
        return self._values.fpmath_mode

    def set_scratchpad_mode(self, mode: ScratchpadMode | str) -> None:
        """With ``user``, the caller passes the working memory as the argument ``scratchpad``."""
        self._values = replace(self._values, scratchpad_mode=ScratchpadMode(mode))

    def get_scratchpad_mode(self) -> ScratchpadMode:
        return self._values.scratchpad_mode

    def set_checkpoint_interval(self, steps: int) -> None:
        """In training, keep only the states of every so many steps and compute the rest again. 0 keeps everything."""
        self._values = replace(self._values, checkpoint_interval=integer("steps", steps))

    def get_checkpoint_interval(self) -> int:
        return self._values.checkpoint_interval

    def __getstate__(self) -> dict[str, Any]:
        """The calls that make it again: the keywords of each setter, beside any attributes of the user's."""
        values = self._values
        calls = {
            "set_rnn_data_qparams": values.data_qparams and values.data_qparams._asdict(),
            "set_rnn_weights_qparams": values.weights_qparams and values.weights_qparams._asdict(),
            "set_rnn_weights_projection_qparams": values.projection_qparams and values.projection_qparams._asdict(),
            "set_rnn_dynamic_qparams": self.get_rnn_dynamic_qparams(),
            "set_fpmath_mode": {"mode": values.fpmath_mode},
            "set_scratchpad_mode": {"mode": values.scratchpad_mode},
            "set_checkpoint_interval": {"steps": values.checkpoint_interval},
        }
        others = {name: value for name, value in vars(self).items() if name != "_values"}
        return others | {"setter calls": {name: keywords for name, keywords in calls.items() if keywords}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_values": Attributes()} | state)  # release 0.1.0 stored _values itself
        for name, keywords in vars(self).pop("setter calls", {}).items():
            getattr(PrimitiveAttr, name)(self, **keywords)

    def __eq__(self, other: object) -> bool:
        return self._values == other._values if isinstance(other, PrimitiveAttr) else NotImplemented

    def __repr__(self) -> str:
        values = ((field.name, getattr(self._values, field.name), field.default) for field in fields(Attributes))
        return f"PrimitiveAttr({', '.join(f'{name}={value!r}' for name, value, default in values if value != default)})"


def frozen(attr: PrimitiveAttr) -> Attributes:
    return attr._values


def thawed(values: Attributes) -> PrimitiveAttr:
    attr = PrimitiveAttr()
    attr._values = values
    return attr


def _weights_qparams(mask: int, scales: ArrayLike) -> WeightsQparams:
    return WeightsQparams(integer("mask", mask), _scales("scales", scales))


def _scales(name: str, values: ArrayLike) -> tuple[float, ...]:
    Scales.of(name, values)
    return tuple(np.asarray(values, np.float64).ravel().tolist())
