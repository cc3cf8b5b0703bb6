"""Recorder: lists the operators that functions run on fake tensors, whose batch size is a symbol without a value.

It works where ``make_fx`` does, and keeps what that loses: ``no_grad``, and which tensor is a view of which.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rnnl.cells.tracing.tracer import MAX_OPERATIONS, MAX_WIDTH
from rnnl.frontends.torch.scan import draws, places
from rnnl.frontends.torch.scan.aten.products import PRODUCTS
from rnnl.frontends.torch.scan.aten.shapes import VIEWS
from rnnl.frontends.torch.scan.aten.table import OPERATORS, WITH_BY_PRODUCTS
from rnnl.frontends.torch.scan.records import TensorKind
from rnnl.frontends.torch.scan.steps import Constant, OperatorCall, Step, ValueRef
from rnnl.frontends.torch.scan.symbols import Batch, Symbols, has_batch, with_batch
from rnnl.frontends.torch.support.internals import (
    DisableTorchFunction,
    FakeTensor,
    TorchDispatchMode,
    _disable_current_modes,
    core_aten_decompositions,
    tree_leaves,
    tree_map,
)

_MEANINGLESS = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
_FILLS = ("zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SHAPED = ("view", "_unsafe_view", "expand")


@dataclass(eq=False)
class _Storage:
    has_rows: bool
    is_given: bool = False
    writes: int = 0


@dataclass(frozen=True)
class _TensorInfo:
    tensor: Tensor  # kept, so that no other gets its id
    value: ValueRef | None  # None for a constant, which is a real tensor
    storage: _Storage
    writes: int | None = None  # those that it has seen, unless it sees them all, as a plain view of rows does


class Recorder(TorchDispatchMode):
    def __init__(self, symbols: Symbols, follows_gradients: bool, place: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.step = Step()
        self.symbols = symbols
        self.follows_gradients = follows_gradients
        self.place = place  # the user's line, and what it calls
        self.leaves: dict[int, str] = {}  # the names of the operands, by the id of their leaves in autograd
        self.has_written = False
        self._known: dict[int, _TensorInfo] = {}
        self._count = 0
        self._is_paused = False

    def refuse(self, what: str, instead: str, place: str = "") -> NoReturn:
        raise places.refusal(place or self.place, what, instead)

    def operand(self, name: str, kind: TensorKind, is_given: bool) -> Tensor:
        """A new fake tensor. One that is given to the step may not be written."""
        shape: list[Any] = [with_batch(size, self.symbols.batch) for size in kind.shape]
        with self.symbols.fake_mode:
            leaf = torch.empty(shape, dtype=kind.dtype, device=kind.device, requires_grad=kind.requires_grad)
            tensor = leaf.clone()  # no leaf, or autograd would refuse a change in place before we name it
        if kind.requires_grad:
            self.leaves[id(leaf)] = name
        self._known[id(tensor)] = _TensorInfo(tensor, ValueRef(name), _Storage(has_batch(kind.shape), is_given))
        return tensor

    def emit(self, name: str, *args: Any) -> ValueRef:
        return self._emit(name, args, {}, [None])[0]

    def adopt(self, tensor: Tensor, value: ValueRef, like: Tensor) -> None:
        """Lets a tensor that no operator made have this value, and the memory of another."""
        storage = self._lookup(like).storage
        self._known[id(tensor)] = _TensorInfo(tensor, value, storage, storage.writes)

    def argument(self, value: Any, passes_gradient: bool = True) -> Any:
        """What stands for a value among the arguments of a recorded call."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            size = self.symbols.plain(value)
            return self.refuse(*places.FROM_THE_BATCH) if size is None else size
        if not isinstance(value, Tensor):
            return value
        known = self._lookup(value)
        if known.value is None:
            array = value.detach().to("cpu", torch.float32 if value.dtype != torch.bool else None).numpy()
            is_integer = not value.is_floating_point() and value.dtype != torch.bool
            return Constant(array.tobytes(), array.shape, array.dtype, is_integer)
        if known.writes not in (None, known.storage.writes):
            self.refuse("a view of a tensor that was then changed in place", "write a = a + b in place of a += b")
        if value.requires_grad and not passes_gradient:
            return self.emit("stop_gradient", known.value)
        return known.value

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = before

    def whole(self, name: str, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
        """A function's result, recorded as one operator: those that PyTorch runs for it would fold the batch."""
        if self.is_constant(args, keywords) or not _fits(name, args, keywords):
            return function(*args, **keywords)
        with self.paused():
            result = function(*args, **keywords)
        with _disable_current_modes():
            self._record(name, args, keywords, result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            return self._dispatch(func, func.overloadpacket.__name__, args, kwargs or {})

    def _dispatch(self, func: Any, name: str, args: Any, keywords: Any) -> Any:
        if func.namespace == "prim" or name.startswith(("sym_", "is_contiguous")):
            return func(*args, **keywords)
        is_by_product = name == "detach" and isinstance(args[0], FakeTensor) and id(args[0]) not in self._known
        if self._is_paused or is_by_product:  # which autograd saves
            return self._faked(func, args, keywords)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._drawn(func, name, args, keywords)
        if self.is_constant(args, keywords) or (name in _FILLS and not _has_symbol(args)):
            return self._computed(func, name, args, keywords)
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            self.refuse(*places.READS_A_VALUE)
        if torch.Tag.inplace_view in func.tags:
            self.refuse("changing a shape in place", f"write a = a.{name.removesuffix('_')}(...)")

        in_place = func._schema.is_mutable and name.endswith("_")
        plain = name.removesuffix("_") if in_place else name
        needed = {key: value for key, value in keywords.items() if key not in _MEANINGLESS}
        if func._schema.is_mutable and (not in_place or self._lookup(args[0]).storage.is_given):
            self.refuse(*places.WRITES)
        if func.namespace != "aten" or not (name in _FILLS or _fits(plain, args, needed)):
            return self._decomposed(func, args, keywords)
        indices = [index if index is None else self._indices(index) for index in args[1]] if name == "index" else None
        result = self._faked(func, args, keywords)
        if indices:
            args = args[0], indices
        if name in _FILLS:
            fill = args[-1] if name.endswith("full") else float(name.endswith("ones"))
            number = Constant(np.float32(fill).tobytes(), (), np.dtype("f4")) if not _has_symbol(fill) else fill
            self._record("broadcast", (number, list(result.shape), result.dtype), {}, result)
        elif in_place:
            self._write(plain, args, needed)
        else:
            self._record(name, (args[0], list(result.shape)) if name in _SHAPED else args, needed, result)
        return result

    def _drawn(self, func: Any, name: str, args: Any, keywords: Any) -> Any:
        """The result of an operator that may draw random numbers."""
        keywords = {key: value for key, value in keywords.items() if value is not None}
        if name not in draws.FILLS or any(isinstance(parameter, Tensor) for parameter in args[1:]):
            with self:
                result = draws.DECOMPOSITIONS.get(name, _decomposition_of(func))(*args, **keywords)
            return self.refuse(*places.DRAWS) if result is NotImplemented else result
        target, *parameters = args
        shape = [self.argument(size) for size in target.shape]
        axes = sorted(range(len(shape)), key=lambda axis: not isinstance(shape[axis], Batch))  # the batch's first
        if not has_batch(shape) or _has_symbol(parameters) or keywords:
            self.refuse(*places.DRAWS)
        if self._lookup(target).storage.is_given:
            self.refuse(*places.WRITES)
        width = math.prod(with_batch(size, 1) for size in shape)
        label = f"src_layer.<draw {len(self.step.draws)}>"
        draw = draws.Draw(label, width, target.dtype, name, tuple(parameters), tuple(shape))
        self.step.draws.append(draw)
        values = self.emit("view", ValueRef(draw.name), [shape[axis] for axis in axes])
        self._write("copy", (target, self.emit("permute", values, np.argsort(axes).tolist())), {})
        return target

    def _faked(self, func: Any, args: Any, keywords: Any) -> Any:
        with self.symbols.fake_mode:
            result = func(*args, **keywords)
            if func is torch.ops.aten.div.Tensor and not (result.is_floating_point() or result.is_complex()):
                result = result.to(torch.get_default_dtype())  # earlier releases fake a quotient of integers as one
        if not self.symbols.are_free():
            advice = "pass each row's own values in the state or with x, and keep the batch as an axis of its own"
            self.refuse("an operation that fits only some batch sizes", advice)
        return result

    def _indices(self, tensor: Tensor) -> Tensor | list[int]:
        """An index that differs by row, or else a list of numbers. A mask would give a shape that depends on values."""
        has_rows = _has_symbol(list(tensor.shape))
        is_list = self._lookup(tensor).value is None and tensor.dim() == 1
        if tensor.dtype not in (torch.int32, torch.int64) or not (has_rows or is_list):
            self.refuse("this indexing by a tensor", "use slices, a list of numbers, gather, or torch.where")
        return tensor if has_rows else tensor.tolist()

    def is_constant(self, *arguments: Any) -> bool:
        tensors = [value for value in tree_leaves(arguments) if isinstance(value, Tensor)]
        return not _has_symbol(arguments) and all(self._lookup(value).value is None for value in tensors)

    def _computed(self, func: Any, name: str, args: Any, keywords: Any) -> Any:
        """The real result of an operator on numbers alone, such as ``eye(n)``."""
        if name.startswith("new_"):
            args = torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:]
        result = func(*args, **keywords)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._known[id(tensor)] = _TensorInfo(tensor, None, _Storage(False))
        return result

    def _decomposed(self, func: Any, args: Any, keywords: Any) -> Any:
        with self:
            result = _decomposition_of(func)(*args, **keywords)
        if result is NotImplemented:
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(args))
            self.refuse(*(places.UNKNOWN if has_tensors else places.BATCH_AS_NUMBER))
        return result

    def _lookup(self, tensor: Tensor) -> _TensorInfo:
        if id(tensor) not in self._known:
            if isinstance(tensor, FakeTensor):
                self.refuse(*places.UNKNOWN)
            self._known[id(tensor)] = _TensorInfo(tensor, None, _Storage(False))  # PyTorch has made it of a number
        return self._known[id(tensor)]

    def _emit(self, name: str, args: Any, keywords: Any, types: Sequence[torch.dtype | None]) -> tuple[ValueRef, ...]:
        if len(self.step.calls) > MAX_OPERATIONS:
            self.refuse(f"a step of more than {MAX_OPERATIONS} operations, which is too large,", "divide it into cells")
        results = tuple(map(ValueRef, range(self._count, self._count + len(types))))
        self._count += len(types)
        self.step.calls.append(OperatorCall(name, tuple(args), keywords, results, tuple(types), self.place))
        return results

    def _call(self, name: str, args: Any, keywords: Any, results: Sequence[Tensor]) -> tuple[ValueRef, ...]:
        passes = torch.is_grad_enabled() and name != "detach"
        for tensor in results:
            shape = [self.argument(size) for size in tensor.shape]
            if has_batch(shape) and math.prod(with_batch(size, 1) for size in shape) > MAX_WIDTH:
                self.refuse(f"a tensor of more than {MAX_WIDTH} units a row, which is too large,", "divide it")
            if tensor.dtype.is_complex or (tensor.dtype == torch.float64 and tensor.dim()):
                self.refuse(f"a result in {tensor.dtype}", "use float32, bfloat16 or float16")
        if name in _COMPARISONS and _wraps(*args):
            self.refuse(f"a comparison of {args[0].dtype} with {args[1]}, which wraps around,", "use a wider type")
        if name == "embedding" and any(args[3:]) and args[0].requires_grad and passes:
            self.refuse("an embedding with a sparse or a scaled gradient", "leave out sparse and scale_grad_by_freq")
        if name in PRODUCTS:
            self.step.product_types.add(results[0].dtype)
            types = {value.dtype for value in tree_leaves(args) if isinstance(value, Tensor)}
            if len(types) > 1 and not torch.is_autocast_enabled(results[0].device.type):  # fake tensors let it pass
                raise RuntimeError(f"{name} of different types, {' and '.join(sorted(map(str, types)))}")
        passes_on = passes or not self.follows_gradients
        args, keywords = tree_map(lambda value: self.argument(value, passes_on), (args, keywords))
        return self._emit(name, args, keywords, [tensor.dtype for tensor in results])

    def _record(self, name: str, args: Any, keywords: Any, result: Any) -> None:
        results = tree_leaves(result)
        values = self._call(name, args, keywords, results)
        for tensor, value in zip(results[: 1 if name in WITH_BY_PRODUCTS else None], values):
            if name in VIEWS:
                base = self._lookup(args[0])
                is_cut = args[0].requires_grad and (name == "detach" or not torch.is_grad_enabled())
                sees_all = base.writes is None and base.storage.has_rows and not (is_cut and self.follows_gradients)
                known = _TensorInfo(tensor, value, base.storage, None if sees_all else base.storage.writes)
            else:
                known = _TensorInfo(tensor, value, _Storage(_has_symbol(list(tensor.shape))))
            self._known[id(tensor)] = known

    def _write(self, name: str, args: Any, keywords: Any) -> None:
        target, known = args[0], self._lookup(args[0])
        if known.value is None or known.writes is not None:
            what = "a change in place, of a detached tensor, a Function's result, or a view of weights or numbers,"
            self.refuse(what, "write a = a + b in place of a += b")
        (value,) = self._call(name, args, keywords, [target])
        if target.requires_grad and self.follows_gradients and not torch.is_grad_enabled():  # autograd does not see it
            value = self.emit("with_gradient_of", value, known.value)
        known.storage.writes += 1
        self.has_written = True
        if known.storage.has_rows:
            self.emit("assign", known.value, value)
        else:
            self._known[id(target)] = replace(known, value=value)


def _wraps(tensor: Tensor, number: Any) -> bool:
    """Whether a number is outside the range of a tensor of integers."""
    if type(number) is not int or tensor.is_floating_point() or tensor.dtype == torch.bool:
        return False
    return not torch.iinfo(tensor.dtype).min <= number <= torch.iinfo(tensor.dtype).max


def _has_symbol(arguments: Any) -> bool:
    return any(isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) for value in tree_leaves(arguments))


_signature = cache(inspect.signature)


def _fits(name: str, args: Any, keywords: Any) -> bool:
    try:
        _signature(OPERATORS[name]).bind(*args, **keywords)
    except (KeyError, TypeError):
        return False
    return True


def _decomposition_of(func: Any) -> Callable[..., Any]:
    return _decompositions().get(func, func.decompose)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions().items())  # type: ignore[no-untyped-call]
