"""Replay: the usual run of a step, which does just what the last one did.

Each call is only compared with the next one of a script. At the first difference, an observer is told of the calls so
far and takes over the same run. So a replay gives the record that the observer would have given.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_autocast_dtype, is_autocast_enabled, is_grad_enabled
from torch.overrides import TorchFunctionMode

from rnnl.frontends.torch.scan.observing.builder import RecordBuilder
from rnnl.frontends.torch.scan.observing.observer import Observer, explain, refuse_if_kept
from rnnl.frontends.torch.scan.observing.script import Script, Slot, mapped
from rnnl.frontends.torch.scan.observing.weights import tensors_in
from rnnl.frontends.torch.scan.records import Record
from rnnl.frontends.torch.support.internals import _pop_torch_function_stack, _push_on_torch_function_stack

_COMPARED_BY_VALUE = (int, float, str, range, torch.device, np.number)


def replayed(step: Callable[..., Any], script: Script) -> Record:
    """The record of one run. The script is still usable afterwards only if the run kept to it."""
    replay = Replay(script)
    try:
        replay.run(step)
    except Exception as error:
        if not (replay.observer and replay.observer.builder.refusal):
            explain(error, step, script.setting)
            raise
    if replay.observer:
        return replay.observer.checked_record(step)
    if not script.catalog.symbols.are_free():
        return replay.hand_over().checked_record(step)  # which refuses
    if not script.is_idle():
        refuse_if_kept(script.release(), step)
    return script.record(replay.tensors)


class Replay(TorchFunctionMode):
    def __init__(self, script: Script) -> None:
        self.observer: Observer | None = None  # from the first difference on
        self.tensors: list[Tensor] = []  # in the script's slots
        self._script = script
        self._calls = script.calls
        self._done = 0  # of the calls
        self._follows_gradients = script.setting.follows_gradients
        self._autocast = script.setting.autocast
        self._device_type = script.device_type

    def run(self, step: Callable[..., Any]) -> None:
        script = self._script
        arguments = []
        for build in script.builders:  # a comprehension would be one more call
            arguments.append(build(script.stand_ins))
        _push_on_torch_function_stack(self)  # as "with self" does, by way of four more calls
        try:
            result = step(*arguments)
        finally:
            _pop_torch_function_stack()
        if self.observer or self._done < len(self._calls) or not self._match([result], script.result):
            (self.observer or self.hand_over()).end(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._done < len(self._calls):
            function, their_args, their_keywords, is_on_rows, asked, their_result = self._calls[self._done]
            is_same = func is function or func == function  # the getter of an attribute is a new object each time
            if asked is not None and is_same and len(args) == 1 and args[0] is asked and not kwargs:
                self._done += 1  # in any mode, as the answer is the same
                return their_result
            device = self._device_type
            if (
                is_same
                and is_grad_enabled() is self._follows_gradients
                and (get_autocast_dtype(device) if is_autocast_enabled(device) else None) is self._autocast
                and self._match(args, their_args)
                and (not (kwargs or their_keywords) or self._match((kwargs,), (their_keywords,)))
            ):
                if is_on_rows:
                    self._done += 1
                    return their_result
                result = func(*args, **kwargs) if kwargs else func(*args)
                if self._match(tensors_in(result), their_result):
                    self._done += 1
                else:
                    self.hand_over().note_weight_work(func, args, kwargs or {}, tensors_in(result))
                return result
        return (self.observer or self.hand_over()).__torch_function__(func, types, args, kwargs)

    def hand_over(self) -> Observer:
        """An observer that has seen the calls so far, and has the script's stand-ins as its own."""
        script = self._script
        builder = RecordBuilder(script.setting, script.catalog, None)
        observer = self.observer = Observer(builder)
        calls = self._calls[: self._done]
        builder.ready_made = script.stand_ins[::-1]
        script.release()
        with contextlib.ExitStack() as modes:  # of those calls. The step may have changed them since
            modes.enter_context(torch.set_grad_enabled(self._follows_gradients))
            if self._autocast or is_autocast_enabled(self._device_type):
                modes.enter_context(torch.autocast(self._device_type, self._autocast, self._autocast is not None))
            builder.given()
            for call in calls:
                args, keywords = mapped(self._filled, (call.args, call.keywords))
                if call.is_on_rows:
                    observer.__torch_function__(call.function, (), args, keywords)
                else:
                    observer.note_weight_work(call.function, args, keywords, mapped(self._filled, call.result))
        builder.ready_made = []
        return observer

    def _filled(self, leaf: Any) -> Any:
        return self.tensors[leaf.number] if type(leaf) is Slot else leaf

    def _match(self, values: Sequence[Any], patterns: Sequence[Any]) -> bool:
        """Whether the values are those of the patterns. A tensor that is met for the first time fills its slot."""
        if len(values) != len(patterns):
            return False
        position = 0  # as zip would take longer than all the rest
        for value in values:
            pattern = patterns[position]
            position += 1
            if value is pattern:
                continue
            kind = type(pattern)
            if kind is Slot:
                if pattern.number < len(self.tensors):
                    fits = value is self.tensors[pattern.number]
                # On a stand-in's storage, it is a row value, perhaps under a new name.
                elif fits := pattern.guard(value) and id(value.untyped_storage()) not in self._script.storages:
                    self.tensors.append(value)
            elif kind is not type(value):
                fits = False
            elif kind is tuple or isinstance(value, (tuple, list)):
                fits = self._match(value, pattern)
            elif kind is dict:
                fits = [*value] == [*pattern] and self._match([*value.values()], [*pattern.values()])
            elif kind is slice:
                fits = self._match((value.start, value.stop, value.step), (pattern.start, pattern.stop, pattern.step))
            elif kind is torch.SymInt:  # as N * heads
                fits = value.node.shape_env is pattern.node.shape_env and value.node.expr == pattern.node.expr
            else:  # as text, -0.0 is not 0.0
                fits = isinstance(value, _COMPARED_BY_VALUE) and value == pattern
                fits = fits and (value != 0 or str(value) == str(pattern))
            if not fits:
                return False
        return True
