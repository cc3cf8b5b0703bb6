"""Script: every call that one run of a step made, with what it got back, for a later run to be compared with.

A *pattern* is a copy of some arguments or of a result. Its row values are the script's own stand-ins, which serve run
after run. Any other tensor is a Slot, so a script keeps none of the cell's tensors alive.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnnl.base import nests
from rnnl.frontends.torch.scan.guards import Guard, guard_of
from rnnl.frontends.torch.scan.observing.arguments import PLAIN
from rnnl.frontends.torch.scan.observing.builder import RecordBuilder, new_stand_in
from rnnl.frontends.torch.scan.observing.catalog import Role, role_of
from rnnl.frontends.torch.scan.records import Record
from rnnl.frontends.torch.support.internals import _has_storage, storage_use_count
from rnnl.frontends.torch.support.tensors import has_bytes

_UNCHANGING = (*PLAIN, int, float, range, torch.Size, torch.SymInt, np.bool_, np.number)
_use_count = Tensor._use_count  # type: ignore[attr-defined]


@dataclass(slots=True)
class Slot:
    """A tensor that is no row value. Slots are numbered in the order in which a run first meets them."""

    number: int
    guard: Guard


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    is_on_rows: bool
    asked: Tensor | None  # the row value, if the call only asks for its shape or the like
    result: Any  # of work on weights, only the list of the tensors in it


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested arguments, with the function's result for each leaf."""
    kind = type(value)
    if kind is slice:
        return slice(*mapped(function, [value.start, value.stop, value.step]))
    is_named = isinstance(value, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))
    if kind is tuple or kind is list or kind is dict or is_named:
        return nests.with_children(value, [mapped(function, part) for part in nests.children(value)])
    return function(value)


class Script:
    """The observer writes it during a run. Only one later run at a time may use it."""

    def __init__(self, builder: RecordBuilder) -> None:
        self.setting = builder.setting
        self.catalog = builder.catalog
        self.device_type = builder.setting.device.type
        # False once the run has done what only the observer can follow, or if this release cannot tell ``is_idle``.
        self.is_usable = storage_use_count is not None
        self.calls: list[Call] = []
        self.result: Any = None
        self.stand_ins: list[Tensor] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # of the stand-ins, by id
        self._slots: dict[int, Slot] = {}  # by the id of the tensor, which the observer keeps alive
        self._tensors_met = 0

    def begin_call(self) -> None:
        """A replay stays in the modes of its setting."""
        autocast = torch.get_autocast_dtype(self.device_type) if torch.is_autocast_enabled(self.device_type) else None
        modes = torch.is_grad_enabled(), autocast
        if modes != (self.setting.follows_gradients, self.setting.autocast):
            self.is_usable = False

    def add(self, builder: RecordBuilder, function: Any, given: Any, operands: int, on_rows: bool, result: Any) -> None:
        """Adds a call. ``given`` has its positional and keyword arguments, of whose tensors some are ``operands``."""
        if not self.is_usable:
            return
        rows_before = len(self.stand_ins)
        self._follow(builder)
        before = self._tensors_met
        args, keywords = self._pattern(given, builder)
        has_read_indices = self._tensors_met - before != operands
        if has_read_indices or (on_rows and type(result) is list):  # a step could change that list
            self.is_usable = False
        if isinstance(result, Tensor) or not on_rows or len(self.stand_ins) > rows_before:
            result = self._pattern(result, builder)
        is_question = on_rows and role_of(function) is Role.ASKS and len(args) == 1 and not keywords
        self.calls.append(Call(function, args, keywords, on_rows, args[0] if is_question else None, result))

    def end(self, builder: RecordBuilder, result: Any) -> None:
        """Adds the step's result."""
        if not self.is_usable:
            return
        self._follow(builder)
        self.result = self._pattern([result], builder)
        record = builder.record
        if not all(id(tensor) in self._slots for tensor in record.tensors):
            self.is_usable = False
            return
        self._tensors = [self._slots[id(tensor)].number for tensor in record.tensors]
        self._weights = [self._slots[id(tensor)].number for tensor in record.weights]
        self._are_all_weights = self._weights == self._tensors == [*range(len(self._slots))]
        self._record = replace(record, tensors=[], weights=[])
        names = [spec.name for spec in self.setting.given]
        self.builders = [nests.builder(form, names) for form in self.setting.forms]  # of the step's arguments
        self._handles = [storage._cdata for storage in self.storages.values()]
        self._idle = self._users()

    def record(self, tensors: list[Tensor]) -> Record:
        """The record of a run that kept to the script, given the tensors that it had in the slots."""
        own = self._record
        met = weights = tensors  # unless the step did work on weights
        if not self._are_all_weights:
            met = [tensors[number] for number in self._tensors]
            weights = [tensors[number] for number in self._weights]
        return Record(own.entries, own.numbers, met, weights, own.result_form, own.result, own.places)

    def is_idle(self) -> bool:
        """Whether no step holds a stand-in or its memory, or has set an attribute on one."""
        return self._users() == self._idle and not any(map(vars, self.stand_ins))

    def release(self) -> list[weakref.ref[Any]]:
        """Weak references to the storages of the stand-ins, of which the script lets go for good."""
        references: list[weakref.ref[Any]] = [*map(weakref.ref, self.storages.values())]
        self.is_usable = False
        self.result = None
        for holder in (self.calls, self.stand_ins, self.storages):
            holder.clear()
        return references

    def _users(self) -> list[int]:
        return [
            *map(sys.getrefcount, self.stand_ins),
            *map(_use_count, self.stand_ins),
            *map(storage_use_count, self._handles),
        ]

    def _follow(self, builder: RecordBuilder) -> None:
        """Makes a stand-in for each of the builder's new ones."""
        for theirs in builder.stand_ins[len(self.stand_ins) :]:
            self.stand_ins.append(new_stand_in(builder.rows[id(theirs)][1]))
            storage = self.stand_ins[-1].untyped_storage()
            self.storages[id(storage)] = storage

    def _pattern(self, value: Any, builder: RecordBuilder) -> Any:
        return mapped(lambda leaf: self._pattern_of_leaf(leaf, builder.rows), value)

    def _pattern_of_leaf(self, leaf: Any, rows: Mapping[int, tuple[int, Any]]) -> Any:
        if isinstance(leaf, Tensor):
            self._tensors_met += 1
            if id(leaf) in rows:
                return self.stand_ins[rows[id(leaf)][0]]
            if type(leaf) in (Tensor, nn.Parameter) and has_bytes(leaf) and _has_storage(leaf) and not leaf.is_nested:
                if id(leaf) not in self._slots:
                    self._slots[id(leaf)] = Slot(len(self._slots), guard_of([leaf]))
                return self._slots[id(leaf)]
        elif isinstance(leaf, _UNCHANGING):
            return leaf
        self.is_usable = False
        return None
