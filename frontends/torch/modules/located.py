"""Located: where a module's parameters lie. Seeing that they still do takes a third of the time of checking them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch._C._dynamo.guards import TensorGuards

from rnnl.frontends.torch.modules.tally import Tally

_data_ptr, _nbytes = Tensor.data_ptr, UntypedStorage.nbytes


class Located:
    """It keeps their storages alive, so that no other gets the address of one."""

    __slots__ = ("_guard", "_sizes", "_storages", "_tally", "addresses", "aliases", "are_parameters", "bytes", "ready")

    def __init__(self, parameters: Sequence[Tensor], addresses: list[int]) -> None:
        self.aliases, self.addresses = [parameter.detach() for parameter in parameters], addresses
        self._storages = [parameter.untyped_storage() for parameter in parameters]
        self._sizes = [*map(_nbytes, self._storages)]
        self._guard: Callable[..., bool] | None = None  # made at the first look, as many get none
        self.are_parameters = all(isinstance(parameter, nn.Parameter) for parameter in parameters)
        self.bytes = sum(self._sizes)
        self._tally: weakref.ref[Tally] | None = None
        self.ready: dict[Any, Any] = {}  # by setting, as for packed weights

    def tally(self, parameters: Sequence[Tensor]) -> Tally | None:
        tally = self._tally() if self._tally else None
        if self.are_parameters and not (tally and tally.serves(parameters)):
            tally = Tally(tuple(parameters))
            self._tally = weakref.ref(tally)
        return tally

    def holds(self, parameters: Sequence[Any]) -> bool:
        try:
            return (
                [*map(_data_ptr, parameters)] == self.addresses
                and [*map(_nbytes, self._storages)] == self._sizes
                and ((self._guard and self._guard(*parameters)) or self._have_their_layouts(parameters))
            )
        except (TypeError, RuntimeError):  # one is no tensor, or has no storage
            return False

    def _have_their_layouts(self, parameters: Sequence[Tensor]) -> bool:
        """If so, a guard of Dynamo's answers faster from now on, until a mode such as autocast changes."""
        for parameter, alias in zip(parameters, self.aliases):
            if parameter.dtype != alias.dtype or not parameter.is_set_to(alias):
                return False
        self._guard = TensorGuards(*parameters, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True
