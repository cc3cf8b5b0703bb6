"""WeightWork: what a step does to weights alone. That really runs, at every call, and joins autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnnl.frontends.torch.scan import places
from rnnl.frontends.torch.scan.observing.arguments import UNKNOWN, Arguments
from rnnl.frontends.torch.scan.observing.builder import RecordBuilder
from rnnl.frontends.torch.scan.observing.catalog import Role
from rnnl.frontends.torch.scan.observing.checker import OperatorChecker, storage_of
from rnnl.frontends.torch.support.internals import tree_map_only


class WeightWork:
    def __init__(self, builder: RecordBuilder) -> None:
        self._builder = builder
        self.tracer: Any = None  # the mode of make_fx or torch.compile, which must see this work
        self.outside: dict[int, Tensor] = {}  # by id, the tensors that the step did not make
        self.computed: dict[int, Tensor] = {}  # by id, those that it made of weights alone
        self.has_checked = False  # whether any call had its operators checked

    def read_only(self) -> list[Tensor]:
        """What the step may not write: all that it did not make, and the weights that rows have met already."""
        return [*self.outside.values(), *self._builder.record.tensors]

    def run(self, function: Any, role: Role, arguments: Arguments, args: Any, keywords: dict[str, Any]) -> Any:
        """The result of a call that involves no rows."""
        if self.tracer is None:
            return self._run(function, role, arguments, args, keywords)
        with self.tracer:
            args, keywords = tree_map_only(Tensor, self._traceable, (args, keywords))
            return self._run(function, role, arguments, args, keywords)

    def _traceable(self, tensor: Tensor) -> Tensor:
        """The tensor, or for a stand-in, which only lends its type here, one that the tracer knows."""
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device) if id(tensor) in self._builder.rows else tensor

    def _run(self, function: Any, role: Role, arguments: Arguments, args: Any, keywords: dict[str, Any]) -> Any:
        self.note_operands(arguments)
        if role in (Role.ASKS, Role.READS, Role.READS_NODE) or (role is Role.VIEWS and UNKNOWN not in arguments.tokens):
            result = function(*args, **keywords)
        else:
            result = self._run_checked(function, arguments, args, keywords)
        self.note_results(function, role, arguments, tensors_in(result))
        return result

    def note_operands(self, arguments: Arguments) -> None:
        for tensor in arguments.tensors:
            if id(tensor) not in self.computed and id(tensor) not in self._builder.rows:
                self.outside[id(tensor)] = tensor

    def note_results(self, function: Any, role: Role, arguments: Arguments, made: list[Tensor]) -> None:
        builder = self._builder
        has_gradient = torch.is_grad_enabled() or not builder.setting.follows_gradients
        if role in (Role.VIEWS, Role.INDEXES) and has_gradient and _is_plain_view(arguments, made):
            for view in made:
                if view is not arguments.tensors[0]:
                    builder.views[id(view)] = function, arguments, made
        for tensor in made:
            if id(tensor) not in self.outside and id(tensor) not in builder.rows:
                self.computed[id(tensor)] = tensor
                if not has_gradient:
                    builder.without_gradient.append(tensor)

    def _run_checked(self, function: Any, arguments: Arguments, args: Any, keywords: dict[str, Any]) -> Any:
        """The result of a call, whose operators are checked unless the same call has been seen to write nothing."""
        builder = self._builder
        if any(map(nn.parameter.is_lazy, arguments.tensors)):
            builder.refuse(*places.LAZY)
        sizes = [(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in arguments.tensors]
        key = function, tuple(arguments.tokens), tuple(arguments.numbers), tuple(sizes)
        writes = builder.catalog.on_weights.get(key)
        if writes is False and UNKNOWN not in arguments.tokens:
            return function(*args, **keywords)
        self.has_checked = True
        self._keep_values_of(arguments.tensors)
        with OperatorChecker(builder.refuse, self.read_only) as checker:
            result = function(*args, **keywords)
        builder.record.is_novel |= writes is None
        builder.catalog.on_weights[key] = checker.has_written
        return result

    def _keep_values_of(self, tensors: Sequence[Tensor]) -> None:
        """Before a possible write into the step's own tensors, copies the weights that rows have met on that memory."""
        storages = {*map(storage_of, tensors)} - {*map(storage_of, self.outside.values())}
        record = self._builder.record
        copies = {id(tensor): tensor.clone() for tensor in record.tensors if storage_of(tensor) in storages}
        for listed in (record.tensors, record.weights):
            listed[:] = [copies.get(id(tensor), tensor) for tensor in listed]
        for key in copies:
            del self._builder.weights[key]


def tensors_in(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, (tuple, list)) else (result,)
    return [part for part in parts if isinstance(part, Tensor)]


def _is_plain_view(arguments: Arguments, results: Sequence[Tensor]) -> bool:
    """Whether a call gave only views of its one tensor, each with elements."""
    if len(arguments.tensors) != 1 or arguments.numbers or UNKNOWN in arguments.tokens:
        return False
    dtype = arguments.tensors[0].dtype
    return bool(results) and all(view._is_view() and view.dtype == dtype and view.numel() for view in results)
