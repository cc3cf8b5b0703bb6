"""A Recurrence as a differentiable operation of each of Keras' back ends."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rnnl.base.errors import Unimplemented
from rnnl.frontends.shared.recurrence import Recurrence

Attempt = Callable[..., Any]


class BackEnd(Protocol):
    """What each module here has."""

    FLOAT: Any  # its float32

    def guarded(self, attempt: Attempt, described: Callable[[Any], str]) -> Attempt:
        """``attempt``, hidden from a compiler that reads Python. ``described`` names its layer in ``usage``."""

    def threads(self) -> int | None:
        """The number that the user has given the framework, if any."""

    def checked(self, values: Sequence[Any]) -> list[Any]:
        """The values as dense tensors. Raises Unimplemented if a device, or a tool that is at work, rules rnnl out."""

    def apply(
        self,
        recurrence: Recurrence,
        tensors: Sequence[Any],
        reference: Callable[..., Any],
        on_fallback: Callable[[str], None],
    ) -> Sequence[Any]:
        """The results. ``reference`` is a pure function that gives them too, and ``on_fallback`` hears of its use."""


def load(name: str) -> BackEnd:
    if name not in ("jax", "tensorflow", "torch"):
        raise Unimplemented(f"its back end is {name}, and not TensorFlow, JAX or PyTorch")
    module: Any = importlib.import_module(f"{__name__}.on_{name}")
    return module  # type: ignore[no-any-return]
