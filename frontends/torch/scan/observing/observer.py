"""Observer: sees each call of a PyTorch function that a step makes, and sends it to the work on rows or on weights.

A *careful* run also computes the rows' values, notes the user's lines, and checks for what bypasses the observer.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from rnnl.base import nests
from rnnl.base.errors import Error
from rnnl.frontends.torch.scan import places
from rnnl.frontends.torch.scan.observing.arguments import Arguments, with_lists
from rnnl.frontends.torch.scan.observing.builder import RecordBuilder
from rnnl.frontends.torch.scan.observing.catalog import Role, role_of
from rnnl.frontends.torch.scan.observing.checker import OperatorChecker
from rnnl.frontends.torch.scan.observing.functions import FunctionFinder
from rnnl.frontends.torch.scan.observing.script import Script
from rnnl.frontends.torch.scan.observing.weights import WeightWork, tensors_in
from rnnl.frontends.torch.scan.records import Record, StepSetting
from rnnl.frontends.torch.support.internals import (
    DisableTorchFunction,
    _len_torch_dispatch_stack,
    may_have_saved_tensor_hooks,
)
from rnnl.frontends.torch.support.tensors import ShapeError

_MAY_BE_REFUSED = Role.READS, Role.READS_NODE, Role.CHANGES_AUTOGRAD
_MOST_WAITS = 5000  # of a millisecond, as the collection under way may be this thread's own


def observed(step: Callable[..., Any], builder: RecordBuilder, script: Script | None = None) -> Record:
    """The record of one run, which is also written into ``script``."""
    observer = Observer(builder, script)
    try:
        observer.run(step)
    except Exception as error:
        if not builder.refusal:
            explain(error, step, builder.setting)
            raise
    return observer.checked_record(step)


def is_watched(setting: StepSetting) -> bool:
    """Whether a tracer or hooks on saved tensors are active, from which the work on rows must be hidden."""
    return bool(_len_torch_dispatch_stack()) or (setting.follows_gradients and may_have_saved_tensor_hooks())


def refuse_if_kept(stand_ins: list[weakref.ref[Any]], step: Any) -> None:
    if _outlive(stand_ins):
        raise places.refusal(places.place_of(step), "a step that keeps a tensor, or changes the cell,", places.CARRY_IT)


def explain(error: Exception, step: Any, setting: StepSetting) -> None:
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
        given = ", ".join(f"{('N', *spec.shape)} of {spec.dtype}" for spec in setting.given).replace("'", "")
        message = f"{place}: the cell fails on x and a state of {given}, on {setting.device}: {error}"
        raise ShapeError(message) from error


def _outlive(stand_ins: list[weakref.ref[Any]]) -> bool:
    """Whether the step has kept a stand-in. A loop would leave it the values of a whole batch, and of another step."""
    for generation in (0, 1, 2, 2):  # the last twice, as the first may be another thread's, begun too early
        if _are_gone(stand_ins):
            return False
        _collect(generation)  # they may only be in a cycle
    return not _are_gone(stand_ins)


def _collect(generation: int) -> None:
    """Waits for a garbage collection: ``gc.collect`` does nothing while another thread is in one."""
    before = gc.get_stats()[generation]["collections"]
    for _ in range(_MOST_WAITS):
        gc.collect(generation)
        if gc.get_stats()[generation]["collections"] > before:
            return
        time.sleep(0.001)


def _are_gone(references: list[weakref.ref[Any]]) -> bool:
    return [*map(operator.call, references)].count(None) == len(references)


class Observer(TorchFunctionMode):
    def __init__(self, builder: RecordBuilder, script: Script | None = None) -> None:
        self.builder = builder
        self._script = script
        self._weights = WeightWork(builder)
        self._functions = FunctionFinder(builder, self._weights)
        self._checker: OperatorChecker | None = None  # over the whole of a careful run

    def run(self, step: Callable[..., Any]) -> None:
        """Completes the builder's record."""
        builder = self.builder
        if not (builder.is_careful or is_watched(builder.setting)):
            return self._run(step, builder.given())
        with contextlib.ExitStack() as contexts:
            if _len_torch_dispatch_stack():  # a tracer's graph has no place for rows, or for the batch's symbol
                self._weights.tracer = contexts.enter_context(disable_proxy_modes_tracing())
            given = builder.given()
            if builder.setting.follows_gradients and may_have_saved_tensor_hooks():
                # An activation checkpoint counts what is saved, which differs between its two passes.
                hooks = torch.autograd.graph.saved_tensors_hooks(_unobserved_detach, lambda saved: saved)
                contexts.enter_context(hooks)
            if builder.is_careful:
                checker = OperatorChecker(builder.refuse, self._weights.read_only, lambda: builder.stand_ins)
                self._checker = contexts.enter_context(checker)
            return self._run(step, given)

    def _run(self, step: Callable[..., Any], given: dict[str, Tensor]) -> None:
        arguments = [nests.rebuilt(form, given) for form in self.builder.setting.forms]
        with self:
            result = step(*arguments)
        self.end(result)

    def end(self, result: Any) -> None:
        """Adds the step's result to the record."""
        builder, record = self.builder, self.builder.record
        builder.function = None
        if self._checker:  # what follows is not the step's own work
            self._checker.is_paused = True
        record.result_form, named = nests.flattened("result", result)
        leaves = named.values()
        self._functions.record_ended([leaf for leaf in leaves if isinstance(leaf, Tensor)], self._observing)
        record.result = tuple(
            [builder.operand(leaf)[0] if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves]
        )
        if script := self._script:
            script.is_usable &= not (builder.aliases or self._functions.nodes or self._weights.has_checked)
            script.end(builder, result)

    def checked_record(self, step: Any) -> Record:
        """The record of a run that has ended. Raises what the run has earned, even if the step swallowed it."""
        builder = self.builder
        if builder.refusal:
            raise builder.refusal from None
        if not builder.catalog.symbols.are_free():
            raise places.refusal(places.place_of(step), *places.BATCH_AS_NUMBER)
        self._functions.nodes.clear()
        self._checker = None
        refuse_if_kept(builder.release(), step)
        return builder.record

    def note_weight_work(self, function: Any, args: Any, keywords: dict[str, Any], made: list[Tensor]) -> None:
        """Takes note of a call without rows, which has run already, wrote nothing, and gave the tensors ``made``."""
        role = role_of(function)
        arguments = Arguments(args, keywords, role is Role.ARITHMETIC, self.builder.size_of)
        self._weights.note_operands(arguments)
        self._weights.note_results(function, role, arguments, made)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._checker is None:
            return self._handle(func, args, kwargs or {})
        with self._checker.paused():
            return self._handle(func, args, kwargs or {})

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        """A context in which calls count as the step's own, though the observer is at work."""
        with self, self._checker.paused(False) if self._checker else contextlib.nullcontext():
            yield

    def _handle(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        builder = self.builder
        builder.function = function
        role = role_of(function)
        given = args, keywords
        if self._script:
            self._script.begin_call()
        if role is Role.INDEXES and id(args[0]) in builder.rows:
            args = args[0], with_lists(args[1], builder.rows), *args[2:]
        arguments = Arguments(args, keywords, role is Role.ARITHMETIC, builder.size_of)
        if builder.setting.follows_gradients and torch.is_grad_enabled():
            self._functions.record_ended(arguments.tensors, self._observing)
            builder.function = function
        are_rows = [id(tensor) in builder.rows or builder.is_alias(tensor) for tensor in arguments.tensors]
        if role is Role.TAKES_TYPE_OF_SELF:
            are_rows = are_rows[1:]
        elif role is Role.TAKES_TYPE_OF_OTHER:
            are_rows = are_rows[:1]
        on_rows = arguments.has_batch or True in are_rows
        if role in _MAY_BE_REFUSED:
            self._check_use(role, function, arguments, on_rows)
        if on_rows:
            result = builder.on_rows(function, arguments)
        else:
            result = self._weights.run(function, role, arguments, args, keywords)
        if self._script:
            made = result if on_rows else tensors_in(result)
            self._script.add(builder, function, given, len(arguments.tensors), on_rows, made)
        return result

    def _check_use(self, role: Role, function: Any, arguments: Arguments, on_rows: bool) -> None:
        refuse = self.builder.refuse
        if role is Role.READS and on_rows:
            refuse(*places.READS_A_VALUE)
        is_the_steps = on_rows or any(id(tensor) in self._weights.computed for tensor in arguments.tensors)
        if role is Role.READS_NODE and is_the_steps and self.builder.setting.follows_gradients:
            module = places.present_module()
            what = f"a backward hook on {type(module).__name__}" if module else "a use of autograd's graph"
            refuse(what, "remove it, or put it on Scan's results or on a parameter")
        if role is Role.CHANGES_AUTOGRAD:
            if any(map(nn.parameter.is_lazy, arguments.tensors)):
                refuse(*places.LAZY)
            refuse(f"a use of {places.name_of(function)} inside the cell", "do that outside, or use detach()")


def _unobserved_detach(tensor: Tensor) -> Tensor:
    with DisableTorchFunction():
        return tensor.detach()
