"""Calls a cell once on fake tensors, and leaves it, and PyTorch's modes, as they were."""

from __future__ import annotations

import logging
import random
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decompositions as _decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from rnnl.cells import nests
from rnnl.cells.errors import InvalidArguments, Unimplemented
from rnnl.cells.nests import Form
from rnnl.frontends.torch.modules import ShapeError
from rnnl.frontends.torch.scan import aten, surrogates
from rnnl.frontends.torch.scan.recorder import BATCH_AS_NUMBER, CHANGES_THE_CELL, READS_A_VALUE, Recorder
from rnnl.frontends.torch.scan.snapshot import Snapshot, is_library, place_of_forward
from rnnl.frontends.torch.scan.steps import BATCH, Rows, Step, Value

_WHOLE = {
    functional.linear: "linear",
    torch.einsum: "einsum",
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), "matmul"),
}
_CELLS: Any = _decompositions
_READS = ("numpy", "tolist", "item", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__bool__", "__float__")
_AUTOGRAD = ("register_hook", "retain_grad", "backward", "grad", "requires_grad_", "detach_")


class Setting(NamedTuple):
    """What a trace depends on, beside the cell."""

    forms: tuple[Form | str | None, Form | str | None]  # of x and the state
    given: tuple[Rows, ...]
    device: torch.device
    autocast: torch.dtype | None
    follows_gradients: bool
    default_type: torch.dtype


def recorded(snapshot: Snapshot, setting: Setting) -> Step:
    """Twice, as the two must agree."""
    cell = snapshot.cell
    modules = [it for it in snapshot.objects if isinstance(it, nn.Module)]
    if any(isinstance(it, torch.jit.ScriptModule) for it in cell.modules()):
        raise Unimplemented(f"{place_of_forward(cell)}: a TorchScript module cannot be compiled; use the original one")
    if any(map(nn.parameter.is_lazy, (*cell.parameters(), *cell.buffers()))):
        raise Unimplemented(f"{place_of_forward(cell)}: a lazy module cannot be compiled; call the cell once first")
    for module in modules if setting.follows_gradients else ():
        hooks: Any = nn.Module
        if any((*hooks._get_backward_hooks(module), hooks._get_backward_pre_hooks(module))):
            raise Unimplemented(
                f"{place_of_forward(cell)}: a backward hook on {type(module).__name__} cannot be compiled; remove it, "
                "or put it on Scan's results or on a parameter"
            )
    steps, draws = [], []
    for _ in range(2):
        before = _generator_states()
        steps.append(_recorded_once(snapshot, setting))
        draws.append(before != _generator_states())
    if all(draws) or repr(steps[0]) != repr(steps[1]):  # as text, in which NaN equals itself
        raise Unimplemented(
            f"{place_of_forward(cell)}: a forward that differs from call to call, as with a random draw or a counter, "
            "cannot be compiled; draw such values outside, and pass them in with x"
        )
    return steps[0]


def _generator_states() -> object:
    _, key, *rest = np.random.get_state()
    return random.getstate(), bytes(key), rest  # type: ignore[arg-type]


def _recorded_once(snapshot: Snapshot, setting: Setting) -> Step:
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.set_grad_enabled(setting.follows_gradients),
        torch.autocast(setting.device.type, setting.autocast, setting.autocast is not None, cache_enabled=False),
        enable_python_dispatcher(),  # whose forms of operators take symbolic sizes
        _unobserved(),
    ):
        recorder = Recorder(snapshot, setting.follows_gradients)
        try:
            _call(recorder, setting)
        except Exception as error:
            if not (recorder.refusal or isinstance(error, InvalidArguments)):
                _explain(recorder, setting, error)
            if not recorder.refusal:
                raise
        finally:
            change = snapshot.undo()
    if recorder.refusal:
        raise recorder.refusal from None
    if change:
        recorder.refuse(f"a forward that changes {change[1]}", CHANGES_THE_CELL, change[0])
    return recorder.step


@contextmanager
def _unobserved() -> Iterator[None]:
    """A checkpoint's hooks must not see fake tensors, and an error that we raise needs no log."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_of_another_thread)
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)
        logger.removeFilter(is_of_another_thread)


def _explain(recorder: Recorder, setting: Setting, error: Exception) -> None:
    """An error of the user's own goes through as it is."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{it.f_code.co_filename}:{line}" for it, line in frames if not is_library(it.f_globals.get("__name__"))]
    place = places[-1] if places else place_of_forward(recorder.snapshot.cell)
    if isinstance(error, GuardOnDataDependentSymNode) or "SymInt" in str(error) or "symbolic sizes" in str(error):
        recorder.refusal = Unimplemented(f"{place}: {' cannot be compiled; '.join(BATCH_AS_NUMBER)}")
    elif isinstance(error, RuntimeError) and type(error).__module__.startswith(("torch", "builtins")):
        given = ", ".join(f"{('N', *rows.shape)} of {rows.dtype}" for rows in setting.given).replace("'", "")
        raise ShapeError(
            f"{place}: the cell fails on x and a state of {given}, on {setting.device}: {error}"
        ) from error


def _call(recorder: Recorder, setting: Setting) -> None:
    tensors = {}
    for name, dims, dtype in setting.given:
        learns = setting.follows_gradients and dtype.is_floating_point
        with recorder.fake_mode:  # no leaf, or autograd would refuse a change in place before we name it
            tensor = torch.empty((recorder.batch, *dims), dtype=dtype, device=setting.device, requires_grad=learns)
            tensors[name] = tensor.clone()
        recorder.given(name, tensors[name])
    with recorder, _Functions(recorder) as functions:
        result = recorder.snapshot.cell(*[nests.rebuilt(form, tensors) for form in setting.forms])
        functions.give_gradients(nests.flattened("the cell's result", result)[1].values())

    place = f"{place_of_forward(recorder.snapshot.cell)}: the cell's"
    if (new := _matched(setting.forms[1], result)) is not None and new:
        output = next(iter(nests.flattened("", result)[1].values()))
    elif isinstance(result, tuple | list) and len(result) == 2:
        output, new = result[0], _matched(setting.forms[1], result[1])
    if new is None:
        raise InvalidArguments(f"{place} result is neither a state, nested as the given one is, nor (output, state)")
    recorder.step.output_form, outputs = nests.flattened("dst_layer", output)
    shapes = {rows.name: rows.shape for rows in setting.given}
    for name, tensor in (outputs | new).items():
        shape: Any = tuple(map(recorder.argument, tensor.shape)) if isinstance(tensor, Tensor) else ()
        if shape[:1] != (BATCH,) or BATCH in shape[1:] or shape[1:] != shapes.get(name, shape[1:]):
            what = name.replace("dst_layer", "output").replace("src_iter", "new state")
            wanted = f"of shape {(BATCH, *shapes[name])}" if name in new else "whose first axis alone is the batch"
            got = shape if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ShapeError(f"{place} {what}: expected a tensor {wanted}, got {got}".replace(repr(BATCH), "N"))
        value = recorder.argument(tensor)
        assert isinstance(value, Value)
        recorder.step.results[Rows(name, shape[1:], tensor.dtype)] = value


def _matched(form: Form | str | None, nest: Any) -> dict[str, Any] | None:
    try:
        found = nests.matched("", form, nest)
    except InvalidArguments:
        return None
    return found if list(found) == list(nests.names(form)) else None


class _Functions(TorchFunctionMode):
    """Sees what never becomes an operator, and the results of ``autograd.Function``s before they are used."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def give_gradients(self, values: Iterable[Any]) -> None:
        for it in values:
            node = it.grad_fn if isinstance(it, torch._subclasses.FakeTensor) else None
            if isinstance(node, BackwardCFunction) and node not in self._recorder.functions:
                self._recorder.functions.add(node)
                surrogates.give_gradient(self._recorder, it, self.give_gradients)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, keywords, name = self._recorder, kwargs or {}, getattr(func, "__name__", "")
        if name in _READS and not recorder.is_constant(args[0]):
            recorder.refuse(*READS_A_VALUE)
        if name in _AUTOGRAD or name == "__set__":
            what = f"setting a tensor's {func.__self__.__name__}" if name == "__set__" else name
            recorder.refuse(f"{what} inside the cell", "do that outside, or use detach()")
        if name != "__get__" or func.__self__.__name__ in ("T", "mT", "H", "mH", "real"):
            self.give_gradients(tree_leaves((args, keywords)))
        if name == "batch_norm" and keywords.get("training"):
            recorder.refuse(*aten.BATCH_NORM_IN_TRAINING)
        if func in _WHOLE:
            return recorder.whole(_WHOLE[func], func, args, keywords)
        if name in ("lstm_cell", "gru_cell") and len(args) == 6:  # on CUDA each is one opaque operator
            with self:
                x, state, input_weight, state_weight, input_bias, state_bias = args
                if name == "gru_cell":
                    return _CELLS.gru_cell_data(x, state, input_weight, input_bias, state_weight, state_bias)
                gates = functional.linear(x, input_weight, input_bias)
                return _CELLS.lstm_cell(gates, *state, state_weight, state_bias, None, 1)
        return func(*args, **keywords)
