"""Observer: runs a step once, on stand-ins for one row, and gives a Record of what it did.

What the step does to weights alone really runs, and joins autograd. What it does to rows is only noted: each result is
a new plain tensor of one row, whose shape comes from the first time that the operation was met. Asked for its shape, a
stand-in gives a symbol for the batch size, so that one record serves every N.

A *careful* run also computes the rows' values, notes the user's lines, and watches for what bypasses the observer.
"""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from rnnl.base import nests
from rnnl.base.errors import Error
from rnnl.cells.tracing.tracer import MAX_OPERATIONS
from rnnl.frontends.torch.scan import places, surrogates
from rnnl.frontends.torch.scan.catalog import Catalog, Role, role_of
from rnnl.frontends.torch.scan.guard import Guard, storage_of
from rnnl.frontends.torch.scan.records import NUMBER, TENSOR, Kind, Operation, Record, Setting, Surrogate
from rnnl.frontends.torch.scan.steps import BATCH
from rnnl.frontends.torch.support.internals import (
    DisableTorchFunction,
    _len_torch_dispatch_stack,
    may_have_saved_tensor_hooks,
    tree_leaves,
    tree_map_only,
)
from rnnl.frontends.torch.support.tensors import ShapeError

_PLAIN = frozenset(
    (type(None), type(...), type(torch.FloatTensor), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_UNKNOWN = object()  # the token of an argument of any other type
_LAZY = "a lazy module", "call the cell once first"

Known = tuple[int, Kind]  # a tensor's number in the record, and its kind


def observed(
    step: Callable[..., Any], setting: Setting, catalog: Catalog, first_row: Sequence[Tensor] | None
) -> Record:
    """The record of one run. With the values of a row of x and the state, the run is careful."""
    observer = Observer(setting, catalog, first_row)
    try:
        observer.run(step)
    except Exception as error:
        if not observer.refusal:
            _explain(error, step, setting)
            raise
    if observer.refusal:
        raise observer.refusal from None
    if not catalog.symbols.are_free():
        raise places.refusal(places.place_of(step), *places.BATCH_AS_NUMBER)
    if _outlive(observer.released()):
        raise places.refusal(places.place_of(step), "a step that keeps a tensor, or changes the cell,", places.CARRY_IT)
    return observer.record


def _explain(error: Exception, step: Any, setting: Setting) -> None:
    """Raises an error of rnnl's for one of PyTorch's. One of the user's own goes through as it is."""
    if isinstance(error, Error):
        return
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not places.is_library(frame)]
    place = f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else places.place_of(step)
    if isinstance(error, GuardOnDataDependentSymNode) or "SymInt" in str(error) or "symbolic sizes" in str(error):
        raise places.refusal(place, *places.BATCH_AS_NUMBER) from None
    if "leaf Variable" in str(error):  # which a stand-in is
        raise places.refusal(
            place, "an autograd.Function that changes its input in place", "return a new tensor"
        ) from None
    if isinstance(error, RuntimeError) and type(error).__module__.startswith(("torch", "builtins")):
        given = ", ".join(f"{('N', *rows.shape)} of {rows.dtype}" for rows in setting.given).replace("'", "")
        message = f"{place}: the cell fails on x and a state of {given}, on {setting.device}: {error}"
        raise ShapeError(message) from error


def _outlive(stand_ins: list[weakref.ref[Any]]) -> bool:
    """Whether the step has kept any. A loop would leave it the values of a whole batch, and of another step."""
    for generation in range(3):
        if all(stand_in() is None for stand_in in stand_ins):
            return False
        gc.collect(generation)  # they may only be in a cycle
    return any(stand_in() is not None for stand_in in stand_ins)


class _Call:
    """The arguments of a call, taken apart."""

    __slots__ = ("has_batch", "numbers", "tensors", "tokens")

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.has_batch = False


class Observer(TorchFunctionMode):
    def __init__(self, setting: Setting, catalog: Catalog, first_row: Sequence[Tensor] | None) -> None:
        self.record = Record()
        self.refusal: Error | None = None  # kept, as the step may swallow it
        self._setting, self._catalog, self._first_row = setting, catalog, first_row
        self._device_type = setting.device.type
        self._function: Any = None  # that is being called
        self._guard: Guard | None = None  # over the whole of a careful run
        self._tracer: Any = None  # the mode of make_fx or torch.compile, which must see the work on weights

        # These are by id, and the tensors are kept alive, so that no other gets the id of one.
        self._stand_ins: list[Tensor] = []
        self._storages: list[object] = []  # of those
        self._by_storage: dict[int, Tensor] = {}
        self._aliases: list[Tensor] = []
        self._rows: dict[int, Known] = {}
        self._weights: dict[int, Known] = {}
        self._outside: dict[int, Tensor] = {}
        self._computed: dict[int, Tensor] = {}  # from weights alone, in this run
        self._views: dict[int, tuple[Any, _Call, list[Tensor]]] = {}  # how each was made, and all that the call gave

        self._without_gradient: list[Tensor] = []  # made lately. Any may have become a Function's result since
        self._functions: set[object] = set()  # the nodes of the Functions whose backward has been recorded
        self._in_backward_of: Surrogate | None = None

    def run(self, step: Callable[..., Any]) -> None:
        if not _len_torch_dispatch_stack():
            return self._run(step)
        with disable_proxy_modes_tracing() as self._tracer:  # whose graph has no place for rows, or the batch's symbol
            return self._run(step)

    def _run(self, step: Callable[..., Any]) -> None:
        setting, given = self._setting, {}
        for position, (rows, kind) in enumerate(zip(setting.given, self._catalog.given(setting))):
            given[rows.name] = self._stand_in(kind, self._first_row[position] if self._first_row else None)
        arguments = [nests.rebuilt(form, given) for form in setting.forms]
        with contextlib.ExitStack() as contexts:
            if setting.follows_gradients and may_have_saved_tensor_hooks():
                contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(_unobserved_detach, lambda it: it))
            if self._first_row is not None:
                self._guard = contexts.enter_context(Guard(self.refuse, self._foreign, lambda: self._stand_ins))
            with self:
                result = step(*arguments)
            self._function = None
            self.record.result_form, leaves = nests.flattened("result", result)
            with self._unguarded():
                self._follow_functions([leaf for leaf in leaves.values() if isinstance(leaf, Tensor)])
                self.record.result = tuple(
                    self.known(leaf)[0] if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves.values()
                )

    def released(self) -> list[weakref.ref[Any]]:
        """Lets go of the stand-ins, and gives weak references to their memory."""
        references = list(map(weakref.ref, self._storages))
        for holder in (self._stand_ins, self._storages, self._by_storage, self._aliases):
            holder.clear()
        for other in (self._without_gradient, self._functions, self._views):
            other.clear()
        self._guard = None
        return references

    def refuse(self, what: str, instead: str, place: str = "") -> NoReturn:
        if what == places.WRITES[0] and isinstance(places.present_module(), nn.modules.batchnorm._BatchNorm):
            what, instead = places.MIXES_IN_TRAINING  # its first act is to count the batch
        if self._in_backward_of and not place:
            what = f"{what.removesuffix(',')}, in the backward of {self._in_backward_of.name},"
        self._fail(places.refusal(place or places.present_place(self._function), what, instead))

    def _fail(self, error: Error) -> NoReturn:
        self.refusal = self.refusal or error
        raise error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._guard is None:
            return self._handle(func, args, kwargs or {})
        with self._unguarded():
            return self._handle(func, args, kwargs or {})

    @contextlib.contextmanager
    def _unguarded(self, is_paused: bool = True) -> Iterator[None]:
        guard = self._guard
        before = guard is not None and guard.is_paused
        if guard:
            guard.is_paused = is_paused
        try:
            yield
        finally:
            if guard:
                guard.is_paused = before

    def _handle(self, func: Any, args: Any, keywords: dict[str, Any]) -> Any:
        role, call = role_of(func), _Call()
        self._function = func
        if role is Role.INDEXES and id(args[0]) in self._rows:
            args = args[0], self._with_lists(args[1]), *args[2:]
        self._take_apart((args, tuple(keywords), tuple(keywords.values())), call, role is Role.ARITHMETIC)
        if self._setting.follows_gradients and torch.is_grad_enabled():
            self._follow_functions(call.tensors)
            self._function = func
        rows = [id(tensor) in self._rows or self._is_alias(tensor) for tensor in call.tensors]
        if role is Role.TAKES_TYPE_OF_SELF:
            rows = rows[1:]
        elif role is Role.TAKES_TYPE_OF_OTHER:
            rows = rows[:1]
        on_rows = call.has_batch or True in rows
        if role.value >= Role.READS.value:
            self._check_use(role, func, call, on_rows)
        if on_rows:
            return self._on_rows(func, call)
        if self._tracer is None:
            return self._on_weights(func, role, call, args, keywords)
        with self._tracer:
            args, keywords = tree_map_only(Tensor, self._traceable, (args, keywords))
            return self._on_weights(func, role, call, args, keywords)

    def _traceable(self, tensor: Tensor) -> Tensor:
        """For a stand-in, which only lends its type here, a tensor that the tracer knows."""
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device) if id(tensor) in self._rows else tensor

    def _take_apart(self, values: Iterable[Any], call: _Call, integers_are_numbers: bool) -> None:
        tokens = call.tokens
        for value in values:
            kind = type(value)
            if kind is tuple or kind is list or kind is torch.Size:
                tokens.append((list if kind is list else tuple, len(value)))
                self._take_apart(value, call, integers_are_numbers)
            elif kind in _PLAIN or (kind is int and not integers_are_numbers):
                tokens.append(value)
            elif kind is float or kind is int:
                tokens.append(NUMBER)
                call.numbers.append(value)
            elif kind is bool:  # which would equal 0 or 1
                tokens.append((bool, value))
            elif kind is slice:
                tokens.append((slice, 3))
                self._take_apart((value.start, value.stop, value.step), call, False)
            elif isinstance(value, Tensor):
                tokens.append(TENSOR)
                call.tensors.append(value)
            elif (plain := self._plain(value)) is BATCH or plain is _UNKNOWN:
                tokens.append(plain)
                call.has_batch |= plain is BATCH
            else:
                self._take_apart((plain,), call, integers_are_numbers)

    def _plain(self, value: Any) -> Any:
        """A value of one of Python's own types that means the same, BATCH, or _UNKNOWN."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            size = self._catalog.symbols.plain(value)
            return self.refuse(*places.FROM_THE_BATCH) if size is None else size
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return value.item()
        bases: list[Any] = [kind for kind in (int, float, str, tuple, list) if isinstance(value, kind)]
        return bases[0](value) if bases else _UNKNOWN

    def _with_lists(self, index: Any) -> Any:
        """An index, with lists in place of arrays of integers, as the units that they pick are compiled in."""
        if isinstance(index, tuple):
            return tuple(map(self._with_lists, index))
        if isinstance(index, Tensor) and id(index) not in self._rows and index.dtype in (torch.int32, torch.int64):
            return index.tolist() if index.dim() <= 1 else index
        if isinstance(index, np.ndarray) and index.dtype.kind in "iu" and index.ndim <= 1:
            return index.tolist()
        return list(index) if isinstance(index, range) else index

    def _check_use(self, role: Role, func: Any, call: _Call, on_rows: bool) -> None:
        is_the_steps = on_rows or any(id(tensor) in self._computed for tensor in call.tensors)
        if role is Role.READS and on_rows:
            self.refuse(*places.READS_A_VALUE)
        if role is Role.READS_NODE and is_the_steps and self._setting.follows_gradients:
            module = places.present_module()
            what = f"a backward hook on {type(module).__name__}" if module else "a use of autograd's graph"
            self.refuse(what, "remove it, or put it on Scan's results or on a parameter")
        if role is Role.CHANGES_AUTOGRAD and any(map(nn.parameter.is_lazy, call.tensors)):
            self.refuse(*_LAZY)
        if role is Role.CHANGES_AUTOGRAD:
            self.refuse(f"a use of {places.name_of(func)} inside the cell", "do that outside, or use detach()")

    # Weights alone

    def _on_weights(self, func: Any, role: Role, call: _Call, args: Any, keywords: dict[str, Any]) -> Any:
        for tensor in call.tensors:
            if id(tensor) not in self._computed and id(tensor) not in self._rows:
                self._outside[id(tensor)] = tensor
        if role in (Role.ASKS, Role.READS, Role.READS_NODE) or (role is Role.VIEWS and _UNKNOWN not in call.tokens):
            result = func(*args, **keywords)
        else:
            result = self._checked(func, call, args, keywords)
        made = [result] if isinstance(result, Tensor) else result if isinstance(result, tuple | list) else ()
        made = [tensor for tensor in made if isinstance(tensor, Tensor)]
        has_gradient = torch.is_grad_enabled() or not self._setting.follows_gradients
        if role in (Role.VIEWS, Role.INDEXES) and has_gradient and _is_plain_view(call, made):
            self._views.update({id(view): (func, call, made) for view in made if view is not call.tensors[0]})
        for tensor in made:
            if id(tensor) not in self._outside and id(tensor) not in self._rows:
                self._computed[id(tensor)] = tensor
                if not has_gradient:
                    self._without_gradient.append(tensor)
        return result

    def _checked(self, func: Any, call: _Call, args: Any, keywords: dict[str, Any]) -> Any:
        """Runs a function on weights, under a guard unless the same call has been seen to write nothing."""
        if any(map(nn.parameter.is_lazy, call.tensors)):
            self.refuse(*_LAZY)
        sizes = [(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in call.tensors]
        key = func, tuple(call.tokens), tuple(call.numbers), tuple(sizes)
        writes = self._catalog.on_weights.get(key)
        if writes is False and _UNKNOWN not in call.tokens:
            return func(*args, **keywords)
        self._keep_values_of(call.tensors)
        with Guard(self.refuse, self._foreign) as guard:
            result = func(*args, **keywords)
        self.record.is_novel |= writes is None
        self._catalog.on_weights[key] = guard.has_written
        return result

    def _keep_values_of(self, tensors: Sequence[Tensor]) -> None:
        """Before a possible write into the step's own tensors, copies the weights that rows have met on that memory."""
        storages = {*map(storage_of, tensors)} - {*map(storage_of, self._outside.values())}
        record = self.record
        copies = {id(tensor): tensor.clone() for tensor in record.tensors if storage_of(tensor) in storages}
        for listed in (record.tensors, record.weights):
            listed[:] = [copies.get(id(tensor), tensor) for tensor in listed]
        for key in copies:
            del self._weights[key]

    def _foreign(self) -> list[Tensor]:
        """What the step may not write: all that it did not make, and the weights that rows have met already."""
        return [*self._outside.values(), *self.record.tensors]

    # Rows

    def known(self, tensor: Tensor) -> Known:
        """The number and the kind of a tensor that is about to be an operand."""
        found = self._rows.get(id(tensor)) or self._weights.get(id(tensor))
        if found:
            return found
        if id(tensor) in self._views:  # the kernels read these where they lie, and join the products of their parts
            func, call, views = self._views[id(tensor)]
            operation = self._noted(func, call, is_view=True)
            for view, kind in zip(views, operation.results):
                self._add_weight(view, kind)
            return self._weights[id(tensor)]
        if self._is_alias(tensor):
            return self._rows[id(tensor)]
        kind = self._catalog.kind_of_weight(tensor) or self.refuse(
            f"a weight of type {type(tensor).__name__}, {tensor.layout},", "use a plain, dense tensor"
        )
        self.record.entries.append((kind, ()))
        self.record.weights.append(tensor)
        return self._add_weight(tensor, kind)

    def _is_alias(self, tensor: Tensor) -> bool:
        """Whether a tensor is a row value under a new name, as from ``Variable`` or ``saved_tensors``. Both detach."""
        try:
            stand_in = self._by_storage.get(id(tensor.untyped_storage()))
        except (ValueError, RuntimeError):  # a lazy or a sparse tensor has none
            return False
        if stand_in is None:
            return False
        if (tensor.shape, tensor.dtype) != (stand_in.shape, stand_in.dtype):
            self.refuse(*places.HIDDEN)
        self._rows[id(tensor)] = self._rows[id(self._call_on(Tensor.detach, stand_in))]
        self._aliases.append(tensor)
        return True

    def _call_on(self, function: Any, tensor: Tensor) -> Tensor:
        """Records a function of one tensor as work on rows."""
        call = _Call()
        self._take_apart(((tensor,), (), ()), call, False)
        result: Tensor = self._on_rows(function, call)
        return result

    def _add_weight(self, tensor: Tensor, kind: Kind) -> Known:
        known = self._weights[id(tensor)] = ~len(self.record.tensors), kind
        self.record.tensors.append(tensor)
        return known

    def _noted(self, func: Any, call: _Call, is_view: bool = False) -> Operation:
        """The operation of a call, which is added to the record unless it only answers a question."""
        record, numbers = self.record, call.numbers
        operands, kinds = zip(*map(self.known, call.tensors)) if call.tensors else ((), ())
        if numbers and any(kind.dtype.is_floating_point for kind in kinds):
            numbers[:] = map(float, numbers)  # as PyTorch takes them; so 1 and then 0.99 are one record
        device = self._device_type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        follows = self._setting.follows_gradients if is_view else torch.is_grad_enabled()
        fields = func, tuple(call.tokens), follows, autocast, is_view
        key = fields, kinds, tuple(map(type, numbers))
        operation = self._catalog.on_rows.get(key)
        if operation is None:
            operation = self._catalog.on_rows.setdefault(key, self._first_met(Operation(*fields), kinds, numbers))
        if operation.results or operation.writes:
            record.entries.append((operation, operands))
            record.numbers += numbers
            if self._guard and not is_view:
                record.places.append(places.present_place(func))
            if len(record.entries) > MAX_OPERATIONS:
                self.refuse(f"a step of more than {MAX_OPERATIONS} operations, which is too large,", "divide it")
        return operation

    def _first_met(self, operation: Operation, kinds: Sequence[Kind], numbers: Sequence[Any]) -> Operation:
        if _UNKNOWN in operation.tokens:
            self.refuse("an argument that is neither a tensor nor a plain value", "use tensors, and draw outside")
        try:
            return self._catalog.completed(operation, kinds, numbers, self._setting)
        except Error as refusal:
            self._fail(refusal)

    def _on_rows(self, func: Any, call: _Call) -> Any:
        operation = self._noted(func, call)
        values = self._values(operation, call) if self._first_row else None
        if not operation.results:
            return call.tensors[0] if operation.answer is TENSOR else operation.answer
        results = [
            self._stand_in(kind, values[index] if values else None) for index, kind in enumerate(operation.results)
        ]
        if self._setting.follows_gradients and not operation.follows_gradients:
            self._without_gradient += results
        return operation.container(results) if operation.container else results[0]

    def _values(self, operation: Operation, call: _Call) -> list[Tensor] | None:
        """What the operation gives on the real row, so that all that a step may leave behind is what it computed."""
        if not (operation.results or operation.writes):
            return None
        operands = [tensor.detach() for tensor in call.tensors]
        args, keywords = operation.arguments(operands, iter(call.numbers), 1)
        return [leaf for leaf in tree_leaves(operation.function(*args, **keywords)) if isinstance(leaf, Tensor)]

    def _stand_in(self, kind: Kind, values: Tensor | None) -> Tensor:
        """It is a leaf of autograd, so that a Function's node names its inputs, and nothing is saved for it."""
        tensor = torch.empty(kind.one_row, dtype=kind.dtype, device=kind.device)
        if values is not None:
            tensor.copy_(values)
        if kind.requires_grad:
            tensor.requires_grad_()
        self._rows[id(tensor)] = len(self._stand_ins), kind
        self._stand_ins.append(tensor)
        self._storages.append(tensor.untyped_storage())
        self._by_storage[id(self._storages[-1])] = tensor
        return tensor

    # autograd.Function, whose ``apply`` no mode sees

    def _follow_functions(self, operands: Sequence[Tensor]) -> None:
        """Records the backward of each Function that has ended, before anything can change its inputs."""
        recent, self._without_gradient = self._without_gradient, []
        for tensor in (*recent, *operands):
            node = tensor.grad_fn
            if node is None or not isinstance(node, BackwardCFunction) or node in self._functions:
                continue
            if id(tensor) in self._rows or id(tensor) in self._computed:
                self._functions.add(node)
                self._follow_function(tensor)

    def _follow_function(self, result: Tensor) -> None:
        seen = [*self._stand_ins, *self._computed.values(), *self._outside.values()]
        inputs = surrogates.inputs_of(result, seen, self.refuse)
        self._follow_functions(inputs)
        node, function = result.grad_fn, surrogates.described(result)
        with torch.no_grad():
            if id(result) not in self._rows:  # of weights alone, but a loop would run its backward at every step
                with self._tracer or contextlib.nullcontext():
                    value = result.detach()
                self._rows[id(result)] = self._rows[id(self._call_on(Tensor.clone, value))]
            self._in_backward_of = function
            with self, self._unguarded(False):
                ones = torch.ones_like(result)
                slopes = surrogates.slopes_of(node, function, ones, self.refuse)
            self._in_backward_of = None
        pairs = [(tensor, slope) for tensor, slope in zip(inputs, slopes) if slope is not None]
        operands = [result, ones, *(tensor for tensor, _ in pairs), *(slope for _, slope in pairs)]
        numbers = tuple(self.known(tensor)[0] for tensor in operands)
        self.record.entries.append((function, numbers))
        self._without_gradient.clear()


def _is_plain_view(call: _Call, results: Sequence[Tensor]) -> bool:
    """Whether a call gave only views of its one tensor, each with elements."""
    if len(call.tensors) != 1 or call.numbers or _UNKNOWN in call.tokens:
        return False
    dtype = call.tensors[0].dtype
    return bool(results) and all(view._is_view() and view.dtype == dtype and view.numel() for view in results)


def _unobserved_detach(tensor: Tensor) -> Tensor:
    with DisableTorchFunction():
        return tensor.detach()
