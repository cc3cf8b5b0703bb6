"""Runs Keras' own functions with one of their global names replaced, and changes nothing for anyone else."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any


class Overlay:
    """A module, with some other attributes."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def rebound(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of a function that sees these values under some of its global names."""
    scope = function.__globals__ | names
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
