"""Keras on JAX. The operator is that of ``rnnl.frontends.jax``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.frontends.jax.operator import apply
from rnnl.frontends.keras.back_ends import Attempt

__all__ = ["FLOAT", "apply", "checked", "guarded", "threads"]

FLOAT = np.dtype(np.float32)


def guarded(attempt: Attempt, described: Callable[[Any], str]) -> Attempt:
    return attempt


def threads() -> int | None:
    return None


def checked(values: Sequence[Any]) -> list[Any]:
    if (device := jax.default_backend()) != "cpu":  # where Keras may have a faster way than its loop
        raise Unimplemented(f"on a {device}")
    if not all(isinstance(value, jax.Array | np.ndarray) for value in values):
        raise Unimplemented("an argument is no dense tensor")
    return [jax.numpy.asarray(value) for value in values]
