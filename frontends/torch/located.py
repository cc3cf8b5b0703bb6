"""Located: where a module's parameters lie. Seeing that they still do takes a third of the time of checking them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage, nn

from rnnl.frontends.torch.tally import Tally

_data_ptr, _is_set_to, _nbytes = Tensor.data_ptr, Tensor.is_set_to, UntypedStorage.nbytes


class Located:
    """It keeps their storages alive, so that no other gets the address of one."""

    __slots__ = ("_sizes", "_storages", "_tally", "addresses", "aliases", "are_parameters", "bytes", "ready")

    def __init__(self, parameters: Sequence[Tensor], addresses: list[int]) -> None:
        self.aliases, self.addresses = [parameter.detach() for parameter in parameters], addresses
        self._storages = [parameter.untyped_storage() for parameter in parameters]
        self._sizes = [*map(_nbytes, self._storages)]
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
                and all(map(_is_set_to, parameters, self.aliases))
                and [*map(_nbytes, self._storages)] == self._sizes
            )
        except (TypeError, RuntimeError):  # one is no tensor, or has no storage
            return False
