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
from collections.abc import Callable, Iterator, Sequence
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
from rnnl.frontends.torch.scan.observing.catalog import Catalog, Role, role_of
from rnnl.frontends.torch.scan.observing.checker import OperatorChecker
from rnnl.frontends.torch.scan.observing.functions import FunctionFinder
from rnnl.frontends.torch.scan.observing.weights import WeightWork
from rnnl.frontends.torch.scan.records import Record, StepSetting
from rnnl.frontends.torch.support.internals import (
    DisableTorchFunction,
    _len_torch_dispatch_stack,
    may_have_saved_tensor_hooks,
)
from rnnl.frontends.torch.support.tensors import ShapeError

_MAY_BE_REFUSED = Role.READS, Role.READS_NODE, Role.CHANGES_AUTOGRAD
_MOST_WAITS = 5000  # of a millisecond, as the collection under way may be this thread's own


def observed(
    step: Callable[..., Any], setting: StepSetting, catalog: Catalog, first_row: Sequence[Tensor] | None
) -> Record:
    """The record of one run. With the values of a row of x and the state, the run is careful."""
    builder = RecordBuilder(setting, catalog, first_row)
    observer = Observer(builder)
    try:
        observer.run(step)
    except Exception as error:
        if not builder.refusal:
            _explain(error, step, setting)
            raise
    if builder.refusal:
        raise builder.refusal from None
    if not catalog.symbols.are_free():
        raise places.refusal(places.place_of(step), *places.BATCH_AS_NUMBER)
    if _outlive(observer.release()):
        raise places.refusal(places.place_of(step), "a step that keeps a tensor, or changes the cell,", places.CARRY_IT)
    return builder.record


def _explain(error: Exception, step: Any, setting: StepSetting) -> None:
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
    def __init__(self, builder: RecordBuilder) -> None:
        self._builder = builder
        self._weights = WeightWork(builder)
        self._functions = FunctionFinder(builder, self._weights)
        self._checker: OperatorChecker | None = None  # over the whole of a careful run

    def run(self, step: Callable[..., Any]) -> None:
        """Completes the builder's record."""
        builder = self._builder
        is_traced = _len_torch_dispatch_stack()
        has_hooks = builder.setting.follows_gradients and may_have_saved_tensor_hooks()
        if not (is_traced or has_hooks or builder.is_careful):
            return self._run(step, builder.given())
        with contextlib.ExitStack() as contexts:
            if is_traced:  # a tracer's graph has no place for rows, or for the batch's symbol
                self._weights.tracer = contexts.enter_context(disable_proxy_modes_tracing())
            given = builder.given()
            if has_hooks:  # an activation checkpoint counts what is saved, which differs between its two passes
                hooks = torch.autograd.graph.saved_tensors_hooks(_unobserved_detach, lambda saved: saved)
                contexts.enter_context(hooks)
            if builder.is_careful:
                checker = OperatorChecker(builder.refuse, self._weights.read_only, lambda: builder.stand_ins)
                self._checker = contexts.enter_context(checker)
            return self._run(step, given)

    def _run(self, step: Callable[..., Any], given: dict[str, Tensor]) -> None:
        builder, record = self._builder, self._builder.record
        x_form, state_form = builder.setting.forms
        x, state = nests.rebuilt(x_form, given), nests.rebuilt(state_form, given)
        with self:
            result = step(x, state)
        builder.function = None
        if self._checker:  # what follows is not the step's own work
            self._checker.is_paused = True
        record.result_form, named = nests.flattened("result", result)
        leaves = named.values()
        self._functions.record_ended([leaf for leaf in leaves if isinstance(leaf, Tensor)], self._observing)
        record.result = tuple(
            [builder.operand(leaf)[0] if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves]
        )

    def release(self) -> list[weakref.ref[Any]]:
        """Weak references to the storages of the stand-ins, of which the observer lets go."""
        self._functions.nodes.clear()
        self._checker = None
        return self._builder.release()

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
        builder = self._builder
        builder.function = function
        role = role_of(function)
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
            return builder.on_rows(function, arguments)
        return self._weights.run(function, role, arguments, args, keywords)

    def _check_use(self, role: Role, function: Any, arguments: Arguments, on_rows: bool) -> None:
        refuse = self._builder.refuse
        if role is Role.READS and on_rows:
            refuse(*places.READS_A_VALUE)
        is_the_steps = on_rows or any(id(tensor) in self._weights.computed for tensor in arguments.tensors)
        if role is Role.READS_NODE and is_the_steps and self._builder.setting.follows_gradients:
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
