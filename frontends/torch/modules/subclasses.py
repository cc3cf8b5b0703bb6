"""The class that ``convert`` gives to a user's subclass of one of ``torch.nn``'s six.

It derives from the user's class and from a thin one, which comes just before PyTorch's. That has nothing but PyTorch's
own ``forward``, ending on rnnl's drop-ins. So no name of the user's can collide, and what they override still counts.
"""

from __future__ import annotations

import copyreg
import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, SupportsIndex

from torch import nn

from rnnl.frontends.torch.modules import functions

_STOCK = nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]

_THIN: set[type] = set()


def derived(kind: type, devices: tuple[str, ...]) -> type:
    """The converted class for a subclass, which may have been converted before."""
    if _THIN.intersection(kind.__bases__):
        kind = kind.__bases__[0]
    bases = kind, _thin(next(stock for stock in kind.__mro__ if stock in _STOCK), tuple(sorted(devices)))
    known: type
    for known in type.__subclasses__(kind):  # which holds them weakly
        if known.__bases__ == bases:
            return known

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        reduced = super(converted, self).__reduce_ex__(2)  # type: ignore[arg-type]
        if isinstance(reduced, str) or type(self) is not converted:
            return reduced
        make, *arguments = [kind if part is converted else part for part in (reduced[0], *reduced[1])]
        how = () if make is _NEW and len(arguments) == 1 else (make, arguments)
        return restore_subclass, (kind, devices, *how), *reduced[2:]

    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    converted: type = type(kind)(kind.__name__, bases, members | {"__reduce_ex__": __reduce_ex__})
    return converted


def restore_subclass(
    kind: type, devices: tuple[str, ...], make: Callable[..., Any] | None = None, arguments: Sequence[Any] = ()
) -> Any:
    """A converted module that awaits its pickled state. ``make`` is what the user's own reduction calls, if any."""
    module = _NEW(kind) if make is None else make(*arguments)
    if type(module) is kind:
        object.__setattr__(module, "__class__", derived(kind, devices))
    return module


@functools.cache
def _thin(stock: type[nn.Module], devices: tuple[str, ...]) -> type:
    theirs: Any = stock.forward
    scope = _scope(devices)
    # A code object of its own, as Dynamo keeps what it has compiled there.
    forward = FunctionType(theirs.__code__.replace(), vars(scope), None, theirs.__defaults__, theirs.__closure__)
    forward.__annotations__ = theirs.__annotations__
    thin = type(f"{stock.__name__}Forward", (stock,), {"forward": forward, "__module__": scope.__name__})
    _THIN.add(thin)
    return thin


@functools.cache
def _scope(devices: tuple[str, ...]) -> ModuleType:
    """The globals of PyTorch's ``forward``, but for its functions. Dynamo looks for them in ``sys.modules``."""
    scope = ModuleType("_".join((__name__, "on", *devices)))
    theirs = vars(sys.modules[nn.LSTM.__module__])
    vars(scope).update(theirs | vars(scope))  # with its own name
    namespace = vars(scope)["_VF"] = ModuleType(f"{scope.__name__}_functions")  # TorchScript reads no other object
    functions.install(functions.drop_ins(devices, counts=False), namespace)
    sys.modules.update({module.__name__: module for module in (scope, namespace)})
    return scope
