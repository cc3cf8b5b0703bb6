"""RecordBuilder: numbers the tensors of one run of a step, and writes down what the step does to rows.

Work on rows is only noted. Each result is a *stand-in*: a new plain tensor of one row, whose shape comes from the first
time that the operation was met. Asked for its shape, it gives a symbol for the batch size, so a record serves every N.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rnnl.base.errors import Error
from rnnl.cells.tracing.tracer import MAX_OPERATIONS
from rnnl.frontends.torch.scan import places
from rnnl.frontends.torch.scan.observing.arguments import UNKNOWN, Arguments
from rnnl.frontends.torch.scan.observing.catalog import Catalog
from rnnl.frontends.torch.scan.records import TENSOR, Operation, Record, StepSetting, Surrogate, TensorKind
from rnnl.frontends.torch.support.internals import tree_leaves

Operand = tuple[int, TensorKind]  # a tensor's number in the record, and its kind


class RecordBuilder:
    def __init__(self, setting: StepSetting, catalog: Catalog, first_row: Sequence[Tensor] | None) -> None:
        """With ``first_row``, the run is careful. If that has values, the stand-ins get real values too."""
        self.record = Record()
        self.setting = setting
        self.catalog = catalog
        self.is_careful = first_row is not None
        self._first_row = first_row
        self._device_type = setting.device.type

        self.refusal: Error | None = None  # kept, as the step may swallow it
        self.function: Any = None  # that is being called
        self.in_backward_of: Surrogate | None = None

        # The tables are by id, and their tensors are kept alive, so that no other tensor gets the id of one.
        self.stand_ins: list[Tensor] = []
        self.rows: dict[int, Operand] = {}
        self.weights: dict[int, Operand] = {}
        self.views: dict[int, tuple[Any, Arguments, list[Tensor]]] = {}  # of weights: each one's call and its results
        self.without_gradient: list[Tensor] = []  # made lately. Any may have become a Function's result since
        self._by_storage: dict[int, tuple[Tensor, object]] = {}  # each stand-in, with its storage
        self.aliases: list[Tensor] = []
        self.ready_made: list[Tensor] = []  # the next stand-ins, last first, if the step has had them already

    def refuse(self, what: str, instead: str, place: str = "") -> NoReturn:
        if what == places.WRITES[0] and isinstance(places.present_module(), nn.modules.batchnorm._BatchNorm):
            what, instead = places.MIXES_IN_TRAINING  # its first act is to count the batch
        if self.in_backward_of and not place:
            what = f"{what.removesuffix(',')}, in the backward of {self.in_backward_of.name},"
        self._fail(places.refusal(place or places.present_place(self.function), what, instead))

    def _fail(self, error: Error) -> NoReturn:
        self.refusal = self.refusal or error
        raise error

    def size_of(self, symbol: Any) -> Any:
        """A Batch or a Python number, for a symbolic size."""
        size = self.catalog.symbols.plain(symbol)
        return self.refuse(*places.FROM_THE_BATCH) if size is None else size

    def given(self) -> dict[str, Tensor]:
        """Stand-ins for x, the state and the constants, by name."""
        stand_ins = {}
        for position, (spec, kind) in enumerate(zip(self.setting.given, self.catalog.given(self.setting))):
            stand_ins[spec.name] = self._stand_in(kind, self._first_row[position] if self._first_row else None)
        return stand_ins

    def release(self) -> list[weakref.ref[Any]]:
        """Weak references to the storages of the stand-ins, of which the builder lets go."""
        references = [weakref.ref(storage) for _, storage in self._by_storage.values()]
        for holder in (self.stand_ins, self._by_storage, self.aliases, self.without_gradient, self.views):
            holder.clear()
        return references

    def operand(self, tensor: Tensor) -> Operand:
        """The number and the kind of a tensor that is about to be an operand. A new weight joins the record."""
        found = self.rows.get(id(tensor)) or self.weights.get(id(tensor))
        if found:
            return found
        if id(tensor) in self.views:  # the kernels read these where they lie, and fuse the products of their parts
            function, arguments, views = self.views[id(tensor)]
            operation = self._note(function, arguments, is_view=True)
            for view, view_kind in zip(views, operation.results):
                self._add_weight(view, view_kind)
            return self.weights[id(tensor)]
        if self.is_alias(tensor):
            return self.rows[id(tensor)]
        kind = self.catalog.kind_of_weight(tensor)
        if kind is None:
            self.refuse(f"a weight of type {type(tensor).__name__}, {tensor.layout},", "use a plain, dense tensor")
        self.record.entries.append((kind, ()))
        self.record.weights.append(tensor)
        return self._add_weight(tensor, kind)

    def is_alias(self, tensor: Tensor) -> bool:
        """Whether a tensor is a row value under a new name, as from ``Variable`` or ``saved_tensors``. Both detach."""
        try:
            found = self._by_storage.get(id(tensor.untyped_storage()))
        except (ValueError, RuntimeError):  # a lazy or a sparse tensor has none
            return False
        if found is None:
            return False
        stand_in, _ = found
        if (tensor.shape, tensor.dtype) != (stand_in.shape, stand_in.dtype):
            self.refuse(*places.HIDDEN)
        self.define_as(tensor, Tensor.detach, stand_in)
        self.aliases.append(tensor)
        return True

    def define_as(self, tensor: Tensor, function: Any, source: Tensor) -> None:
        """Makes a row value of ``tensor``, which the record has as ``function(source)``."""
        result = self.on_rows(function, Arguments((source,), {}, False, self.size_of))
        self.rows[id(tensor)] = self.rows[id(result)]

    def on_rows(self, function: Any, arguments: Arguments) -> Any:
        """What the step gets for a call that involves rows: stand-ins, or the answer to a question."""
        operation = self._note(function, arguments)
        values = _values_of(operation, arguments) if self._first_row else None
        if not operation.results:
            return arguments.tensors[0] if operation.answer is TENSOR else operation.answer
        results = []
        for index, kind in enumerate(operation.results):
            results.append(self._stand_in(kind, values[index] if values else None))
        if self.setting.follows_gradients and not operation.follows_gradients:
            self.without_gradient += results
        return operation.container(results) if operation.container else results[0]

    def _add_weight(self, tensor: Tensor, kind: TensorKind) -> Operand:
        operand = self.weights[id(tensor)] = ~len(self.record.tensors), kind
        self.record.tensors.append(tensor)
        return operand

    def _note(self, function: Any, arguments: Arguments, is_view: bool = False) -> Operation:
        """The operation of a call, which is added to the record unless it only answers a question."""
        record = self.record
        numbers = arguments.numbers
        operands, kinds = zip(*map(self.operand, arguments.tensors)) if arguments.tensors else ((), ())
        if numbers and any(kind.dtype.is_floating_point for kind in kinds):
            numbers[:] = map(float, numbers)  # as PyTorch takes them; so 1 and then 0.99 are one record
        device = self._device_type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        follows_gradients = self.setting.follows_gradients if is_view else torch.is_grad_enabled()
        fields = function, tuple(arguments.tokens), follows_gradients, autocast, is_view
        key = fields, kinds, tuple(map(type, numbers))
        operation = self.catalog.on_rows.get(key)
        if operation is None:
            operation = self.catalog.on_rows.setdefault(key, self._first_met(Operation(*fields), kinds, numbers))
        if operation.results or operation.writes:
            record.entries.append((operation, operands))
            record.numbers += numbers
            if self.is_careful and not is_view:
                record.places.append(places.present_place(function))
            if len(record.entries) > MAX_OPERATIONS:
                self.refuse(f"a step of more than {MAX_OPERATIONS} operations, which is too large,", "divide it")
        return operation

    def _first_met(self, operation: Operation, kinds: Sequence[TensorKind], numbers: Sequence[Any]) -> Operation:
        if UNKNOWN in operation.tokens:
            self.refuse("an argument that is neither a tensor nor a plain value", "use tensors, and draw outside")
        try:
            return self.catalog.completed(operation, kinds, numbers, self.setting)
        except Error as refusal:
            self._fail(refusal)

    def _stand_in(self, kind: TensorKind, values: Tensor | None) -> Tensor:
        """A new row value."""
        tensor = self.ready_made.pop() if self.ready_made else new_stand_in(kind, values)
        self.rows[id(tensor)] = len(self.stand_ins), kind
        self.stand_ins.append(tensor)
        storage = tensor.untyped_storage()
        self._by_storage[id(storage)] = tensor, storage
        return tensor


def new_stand_in(kind: TensorKind, values: Tensor | None = None) -> Tensor:
    """It is a leaf of autograd, so a Function's node names its inputs, and nothing is saved."""
    tensor = torch.empty(kind.one_row, dtype=kind.dtype, device=kind.device)
    if values is not None:
        tensor.copy_(values)
    return tensor.requires_grad_() if kind.requires_grad else tensor


def _values_of(operation: Operation, arguments: Arguments) -> list[Tensor] | None:
    """What an operation gives on the real row, so that all that a step may leave behind is what it computed."""
    if not (operation.results or operation.writes):
        return None
    if operation.draws:  # it would move the generator in a first call alone, so a seeded run would not repeat
        return _zeros_for(operation)
    operands = [tensor.detach() for tensor in arguments.tensors]
    args, keywords = operation.arguments(operands, iter(arguments.numbers), 1)
    try:
        return [leaf for leaf in tree_leaves(operation.function(*args, **keywords)) if isinstance(leaf, Tensor)]
    except (IndexError, RuntimeError):  # as for a bad index, which the kernels report if its step is valid
        return _zeros_for(operation)


def _zeros_for(operation: Operation) -> list[Tensor]:
    return [torch.zeros((), dtype=kind.dtype) for kind in operation.results]
