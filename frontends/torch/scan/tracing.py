"""Runs a Record again on fake tensors, to get the operators that its functions are made of: a Step."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments
from rnnl.base.nests import Form
from rnnl.engines.system import forks
from rnnl.frontends.torch.scan import places, surrogates
from rnnl.frontends.torch.scan.dispatch import Recorder
from rnnl.frontends.torch.scan.records import Operation, Record, StepSetting, Surrogate, TensorKind
from rnnl.frontends.torch.scan.steps import Step, TensorSpec, ValueRef
from rnnl.frontends.torch.scan.symbols import BATCH, Symbols, has_batch
from rnnl.frontends.torch.support.decompositions import decomposed_cell
from rnnl.frontends.torch.support.internals import (
    _VF,
    FakeTensorMode,
    _disable_current_modes,
    _saved_tensors_hooks_set_tracing,
    enable_python_dispatcher,
)
from rnnl.frontends.torch.support.tensors import ShapeError

_PRODUCTS = {functional.linear: "linear", **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), "matmul")}


def step_of(
    record: Record,
    numbers: Sequence[Any],
    setting: StepSetting,
    given: Sequence[TensorKind],
    symbols: Symbols,
    place: str,
) -> Step:
    """The operators of a record, with these numbers in place of its own. ``place`` is the step's first line."""
    recorder = Recorder(symbols, setting.follows_gradients, place)
    remaining = iter(numbers)
    lines = iter(record.places)
    with faking():
        rows = [recorder.operand(leaf.name, kind, True) for leaf, kind in zip(setting.given, given)]
        weights: list[Tensor] = []
        for entry, operands in record.entries:
            tensors = [rows[number] if number >= 0 else weights[~number] for number in operands]
            if isinstance(entry, TensorKind):
                name = f"weights.{len(recorder.step.weights)}"
                recorder.step.weights.append(TensorSpec(name, entry.one_row, entry.dtype))
                weights.append(recorder.operand(name, entry, True))
            elif isinstance(entry, Surrogate):
                rows[operands[0]] = surrogates.with_gradient(recorder, entry, *tensors)
            else:
                recorder.place = recorder.place if entry.is_view else next(lines)
                result = replayed(recorder, entry, tensors, remaining, setting)
                if entry.results:
                    (weights if entry.is_view else rows).extend(result if entry.container else [result])
        leaves = [
            number if isinstance(number, str) else rows[number] if number >= 0 else weights[~number]
            for number in record.result
        ]
        result = nests.rebuilt(record.result_form, dict(zip(nests.names(record.result_form), leaves)))
        _finish(recorder, setting, result, f"{place}: the cell's")
    return recorder.step


@contextmanager
def faking() -> Iterator[None]:
    """A context for fake tensors, which no mode or hook of the caller's sees, and whose errors are not logged."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_of_another_thread)
    before = _saved_tensors_hooks_set_tracing(True)
    try:
        with (
            forks.lock,  # a fake mode serves one thread at a time
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.enable_grad(),
            enable_python_dispatcher(),  # whose forms of operators take symbolic sizes
        ):
            yield
    finally:
        _saved_tensors_hooks_set_tracing(before)
        logger.removeFilter(is_of_another_thread)


def replayed(
    recorder: Recorder, operation: Operation, tensors: Sequence[Tensor], numbers: Iterator[Any], setting: StepSetting
) -> Any:
    """What an operation gives on fake tensors, in the modes that it ran in."""
    args, keywords = operation.arguments(tensors, numbers, recorder.symbols.batch)
    autocast = torch.autocast(setting.device.type, operation.autocast, operation.autocast is not None, False)
    with torch.set_grad_enabled(operation.follows_gradients), autocast, recorder, _WholeProducts(recorder):
        return operation.function(*args, **keywords)


def _finish(recorder: Recorder, setting: StepSetting, result: Any, whose: str) -> None:
    """Gives the step its outputs and new states, and what each passes its gradient to."""
    output, new = output_and_state(setting.forms[1], result, whose)
    step = recorder.step
    step.output_form, outputs = nests.flattened("dst_layer", output)
    shapes = {spec.name: spec.shape for spec in setting.given}
    for name, tensor in (outputs | new).items():
        shape: Any = tuple(map(recorder.argument, tensor.shape)) if isinstance(tensor, Tensor) else ()
        if shape[:1] != (BATCH,) or has_batch(shape[1:]) or shape[1:] != shapes.get(name, shape[1:]):
            what = name.replace("dst_layer", "output").replace("src_iter", "new state")
            wanted = f"of shape {(BATCH, *shapes[name])}" if name in new else "whose first axis alone is the batch"
            got = shape if isinstance(tensor, Tensor) else tensor
            raise ShapeError(f"{whose} {what}: expected a tensor {wanted}, got {got}")
        value = recorder.argument(tensor)
        assert isinstance(value, ValueRef)
        step.results[TensorSpec(name, shape[1:], tensor.dtype)] = value
        step.reach[name] = _reached(tensor, recorder.leaves)


def output_and_state(state_form: Form | str | None, result: Any, whose: str) -> tuple[Any, dict[str, Any]]:
    """The output in a cell's result, and the tensors of the new state by name."""
    new = _matched(state_form, result)
    if new:
        return next(iter(nests.flattened("", result)[1].values())), new
    if isinstance(result, tuple | list) and len(result) == 2:
        new = _matched(state_form, result[1])
        if new is not None:
            return result[0], new
    raise InvalidArguments(f"{whose} result is neither a state, nested as the given one is, nor (output, state)")


def _reached(tensor: Tensor, leaves: Mapping[int, str]) -> frozenset[str]:
    """The names of the arguments to which autograd would pass this tensor's gradient."""
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        sources = {source for source, _ in node.next_functions if source} - seen
        seen |= sources
        nodes += sources
    variables = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return frozenset(name for variable, name in leaves.items() if variable in variables)


def _matched(form: Form | str | None, nest: Any) -> dict[str, Any] | None:
    try:
        found = nests.matched("", form, nest)
    except InvalidArguments:
        return None
    return found if list(found) == list(nests.names(form)) else None


def _take_along_dim(recorder: Recorder, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        recorder.refuse("indexing all the elements, which mixes rows,", "give dim")
    lines, picks = input.movedim(dim, -1), indices.movedim(dim, -1)
    others = torch.broadcast_shapes(lines.shape[:-1], picks.shape[:-1])  # type: ignore[no-untyped-call]
    picks = torch.where(picks < 0, picks + lines.shape[-1], picks)
    return lines.expand(*others, -1).gather(-1, picks.expand(*others, -1)).movedim(-1, dim)


class _WholeProducts(TorchFunctionMode):
    """Keeps products whole, as the operators that PyTorch runs for them would fold the batch into other axes."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, keywords, name = self._recorder, kwargs or {}, getattr(func, "__name__", "")
        if name == "batch_norm" and keywords.get("training"):
            recorder.refuse(*places.MIXES_IN_TRAINING)
        if func in _PRODUCTS:
            return recorder.whole(_PRODUCTS[func], func, args, keywords)
        if name == "take_along_dim":  # PyTorch's own takes no symbolic sizes
            with self:
                return _take_along_dim(recorder, *args, **keywords)
        if func is functional.one_hot:  # whose operators would not check the index
            if (args[1] if args[1:] else keywords.get("num_classes", -1)) < 0:
                recorder.refuse("a number of classes that depends on values", "give num_classes")
            return recorder.whole("one_hot", func, args, keywords)
        if func is torch.einsum and isinstance(args[0], str):  # which would have opt_einsum plan by the batch size
            operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
            return recorder.whole("einsum", _VF.einsum, (args[0], operands), {})  # type: ignore[attr-defined]
        if name in ("lstm_cell", "gru_cell") and len(args) == 6:  # on CUDA each is one opaque operator
            with self:
                return decomposed_cell(name.removesuffix("_cell").upper(), *args)
        return func(*args, **keywords)
