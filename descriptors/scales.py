"""Scales: a frozen array of quantization scales."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rnnl.base.errors import mismatch


@dataclass(frozen=True, repr=False)
class Scales:
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, name: str, values: ArrayLike) -> Scales:
        try:
            scales = np.asarray(values).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError, MemoryError):
            raise mismatch(name, "numbers", repr(values)) from None
        smallest = np.finfo(np.float32).tiny  # so that the inverse is a normal number too
        bad = scales[~((scales >= smallest) & (scales <= 1 / smallest))]
        if bad.size or not scales.size:
            raise mismatch(name, "positive, finite f32 values", bad[0] if bad.size else "none")
        return cls(scales.shape, scales.astype(np.float32).tobytes())

    @property
    def array(self) -> NDArray[np.float32]:
        return np.frombuffer(self.data, np.float32).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<scales {self.shape} {hashlib.blake2b(self.data, digest_size=12).hexdigest()}>"
