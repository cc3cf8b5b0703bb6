"""The class that ``convert`` gives to a user's subclass of one of ``torch.nn``'s six.

It derives from the user's class and from a thin one, which comes just before PyTorch's. That has nothing but PyTorch's
own ``forward``, ending on rnnl's drop-ins. So no name of the user's can collide, and what they override still counts.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, SupportsIndex

from torch import nn

from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support import spelling

_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_OF_EACH_CLASS = {"_abc_impl", "__abstractmethods__", "__dict__", "__weakref__"}

_THIN: set[type] = set()


def derived(kind: type, devices: tuple[str, ...]) -> type:
    """The converted class for a subclass, which may have been converted before."""
    if _THIN.intersection(kind.__bases__):
        kind = kind.__bases__[0]
    bases = kind, _thin(next(stock for stock in kind.__mro__ if stock in spelling.STOCK), tuple(sorted(devices)))
    known: type
    for known in type.__subclasses__(kind):  # which holds them weakly
        if known.__bases__ == bases:
            return known

    if methods := sorted(spelling.with_open_super(kind) - {"__init__"}):
        raise TypeError(f"its {methods[0]} gives super() the object's own class, and would call itself forever")
    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}

    @contextlib.contextmanager
    def unconverted(module: Any) -> Iterator[Any]:
        """For the user's code that may keep ``type(self)``, or pass it to ``super``."""
        if type(module) not in (converted, kind):  # kind, while another thread is here
            yield super(converted, module)
            return
        set_class(module, kind)
        try:
            yield module
        finally:
            if type(module) is kind:  # a parametrization makes a class of its own
                set_class(module, converted)

    @functools.wraps(kind.__init__)  # type: ignore[misc]
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with unconverted(self) as module:
            module.__init__(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        with unconverted(self) as module:
            reduced = module.__reduce_ex__(2)
        if isinstance(reduced, str) or module is not self:
            return reduced
        make, arguments = reduced[:2]
        how = () if make is _NEW and arguments == (kind,) else (make, arguments)
        return restore_subclass, (kind, devices, *how), *reduced[2:]

    members |= {"__init__": __init__, "__reduce_ex__": __reduce_ex__}
    converted: type = type(kind)(kind.__name__, bases, dict(members))
    _undo_hooks(converted, kind, members)
    return converted


def _undo_hooks(converted: type, kind: type, members: dict[str, Any]) -> None:
    """A metaclass or an ``__init_subclass__`` has run a second time, and without the keywords that ``kind`` gave it."""
    for name in vars(converted).keys() - members.keys() - _OF_EACH_CLASS:
        if hasattr(kind, name):
            type.__delattr__(converted, name)
    for name, member in members.items():
        type.__setattr__(converted, name, member)


def set_class(module: object, kind: type) -> None:
    object.__setattr__(module, "__class__", kind)


def restore_subclass(
    kind: type, devices: tuple[str, ...], make: Callable[..., Any] | None = None, arguments: Sequence[Any] = ()
) -> Any:
    """A converted module that awaits its pickled state. ``make`` is what the user's own reduction calls, if any."""
    module = _NEW(kind) if make is None else make(*arguments)
    if type(module) is kind:
        set_class(module, derived(kind, devices))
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
