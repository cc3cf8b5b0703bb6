"""Tells a DataWatch of each PyTorch operation that runs, and whether the user's code or a stock module asked for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rnnl.frontends.importers.proof import operations, user_code
from rnnl.frontends.importers.proof.probe import Objection
from rnnl.frontends.importers.proof.watch import DataWatch, Note

STOCK_MODULES = ("torch.nn.modules.rnn", "torch.ao.nn.quantized.dynamic.modules.rnn", "rnnl.frontends.torch")


def watched_call(module: nn.Module, arguments: Sequence[Any]) -> tuple[Any, DataWatch]:
    """The module's results, and the watch that has followed the call. It may raise Objection."""
    watch = DataWatch(torch.is_tensor, lambda tensor: isinstance(tensor, nn.Parameter))
    watch.mark(list(_constant_tensors(module)), None)
    watch.mark(arguments, Note())
    for x in watch.tensors(arguments)[:1]:
        watch.call_sizes = {*x.shape[:-1], x.shape[:-1].numel()}
    versions = [(tensor, tensor._version) for tensor in watch.tensors(arguments) if not tensor.is_inference()]
    try:
        with _uncompiled(), WatchMode(watch), watch.tracing():
            results = module(*arguments)
    except ValueError as error:
        if watch.last_read and "read-only" in str(error):
            raise Objection(f"it writes to its data through {watch.last_read}") from None
        raise
    for tensor, version in versions:
        if tensor._version != version and watch.note_of(tensor) == Note():
            raise Objection("code that cannot be watched, such as a scripted function, writes to its input")
    return results, watch


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """A function under ``torch.compile`` must run its own lines. If Dynamo is not loaded, there is none."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: Any = torch.compiler.set_stance("force_eager")
        return stance  # type: ignore[no-any-return]
    return contextlib.nullcontext()


class WatchMode(TorchFunctionMode):
    def __init__(self, watch: DataWatch, is_direct_only: bool = False) -> None:
        """With ``is_direct_only`` it passes over what Keras asks for, which the watch sees as a call of Keras."""
        super().__init__()
        self._watch = watch
        self._is_direct_only = is_direct_only
        self._seen: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        frame = self._asking_frame(sys._getframe(1))
        if self._is_direct_only and (frame is None or not user_code.is_users(frame)):
            return result
        watch = self._watch
        name = _name(function, [*args, *kwargs.values()])
        arguments = [*args, *(value for key, value in kwargs.items() if key != "out")]
        written = watch.tensors(kwargs.get("out"))
        if _writes(function) or kwargs.get("inplace"):
            written += watch.tensors(arguments[:1])
        made = [*watch.tensors(result), *written]
        if not made:
            return self._read(name, arguments, result, frame) if frame else result
        note = watch.applied(name, arguments, made, frame) if frame else watch.note_of(arguments)
        if note is None and not written:  # a constant, or an operand as it was
            made = [tensor for tensor in made if not watch.knows(tensor)]
        self._seen += [*watch.tensors(arguments), *made]
        watch.mark([made, self._aliases(written)], note)
        return result

    def _asking_frame(self, innermost: FrameType) -> FrameType | None:
        """The frame of the user's line, or else a library's hook, that runs an operation. None in a stock module."""
        frames = list(user_code.callers(innermost)) or [innermost]
        for frame in frames:
            if user_code.is_users(frame):
                return frame
            if user_code.module_of(frame).startswith("keras." if self._is_direct_only else STOCK_MODULES):
                return None
        return frames[0]

    def _aliases(self, written: list[Tensor]) -> list[Tensor]:
        places = set(map(_storage, written)) - {0}
        return [tensor for tensor in self._seen if _storage(tensor) in places] if places else []

    def _read(self, name: str, arguments: Sequence[Any], result: Any, frame: FrameType) -> Any:
        if result is None or operations.DESCRIBING.fullmatch(name) or self._watch.note_of(arguments) is None:
            return result
        if name in ("shape", "size", "numel", "nelement"):
            return self._sizes(arguments, result)
        self._watch.read(name, frame)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # it shares the tensor's memory, and a write would go unseen
        return result

    def _sizes(self, arguments: Sequence[Any], result: Any) -> Any:
        """The result of asking for a size or a shape, with a _Size for each size that may be T or N.

        That is any but the size of the channels, which come last unless the user has moved them.
        """
        self._watch.has_exposed_sizes = True
        tensor, *axis = arguments
        has_channels = tensor.dim() > 1
        if has_channels and self._watch.note_of(tensor) != Note():
            has_channels = tensor.shape[-1] not in self._watch.call_sizes
        channels = tensor.dim() - 1 if has_channels else None
        if isinstance(result, int):
            return result if axis and axis[0] % tensor.dim() == channels else _Size(result, self._watch)
        return torch.Size([size if i == channels else _Size(size, self._watch) for i, size in enumerate(result)])


class _Size(int):
    """T or N. It may give a tensor its shape; any use that could pick out some sizes counts as a read."""

    watch: DataWatch

    def __new__(cls, value: int, watch: DataWatch) -> _Size:
        size = super().__new__(cls, value)
        size.watch = watch
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int.__index__(self),)


def _are_sizes(operand: Any, *_: Any) -> bool:
    """Whether an operand is a list of sizes, as in ``[T] * N``. Its items go on reporting their uses."""
    return isinstance(operand, list | tuple) and all(isinstance(item, _Size) for item in operand)


def _size_method(name: str, is_read: bool) -> Callable[..., Any]:
    def method(size: _Size, *others: Any) -> Any:
        result = getattr(int, name)(size, *others)
        frame = sys._getframe(1)
        is_unfollowed = result is NotImplemented and not _are_sizes(*others)
        if (is_read or is_unfollowed) and user_code.is_users(frame):
            size.watch.read("the size of its input", frame)
        return _Size(result, size.watch) if type(result) is int and not is_read else result

    return method


_FOLLOWED = ("add", "radd", "sub", "rsub", "mul", "rmul", "neg", "pos", "abs", "pow")
_DIVIDING = ("mod", "rmod", "floordiv", "rfloordiv", "truediv", "rtruediv", "divmod", "and", "rshift")
_READING = ("lt", "le", "eq", "ne", "gt", "ge", "bool", "hash", "int", "float", *_DIVIDING)
for _operator in (*_FOLLOWED, *_READING):
    setattr(_Size, f"__{_operator}__", _size_method(f"__{_operator}__", _operator in _READING))


def _name(function: Any, arguments: Sequence[Any]) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):  # of an attribute, such as shape
        name = getattr(function.__self__, "__name__", name)
    if "dropout" in name and not all(arguments[1:3]):  # its probability, and whether it is training
        return "identity"
    return name.partition(".")[0].strip("_")


def _writes(function: Any) -> bool:
    name: str = getattr(function, "__name__", "").partition(".")[0]
    if name.endswith("__"):
        return name in ("__set__", "__setitem__") or (name.startswith("__i") and hasattr(int, f"__{name[3:]}"))
    return name.endswith("_")


def _storage(tensor: Tensor) -> int:
    """Where a tensor's memory begins, or 0 if it has none."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _constant_tensors(module: nn.Module) -> Iterator[Any]:
    for part in module.modules():
        yield from part.buffers(recurse=False)
        yield from (value for value in vars(part).values() if isinstance(value, Tensor))
        yield vars(part).get("_flat_weights")
