"""``Scan.generate``: a scan that may have no input, and whose rows end when a condition of the user's is true."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnnl.base import nests
from rnnl.base.errors import integer, mismatch
from rnnl.base.nests import Form, Nest
from rnnl.cells.tracing.stopping import MOST_STEPS, bad_truths, check_counted
from rnnl.frontends.torch.scan import calls, places
from rnnl.frontends.torch.scan.plain.cells import checking_shapes, looped
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.scan.tracing import output_and_state
from rnnl.frontends.torch.support.internals import _len_torch_dispatch_stack


def generated(
    traces: Traces, cell: Callable[..., Any], x: Nest, state: Nest, steps: Any, constants: Nest, until: Any
) -> tuple[Nest, Nest, Tensor]:
    """The outputs, the final state, and each row's length."""
    setting, given = _checked(partial(calls.recognized, traces.settings), x, state, steps, constants, until)
    length, batch = given[0].shape[:2]
    if until is None:
        program, results = calls.scanned(traces, cell, setting, given, {}, False)
        return (
            program.output_of(results),
            program.state_of(results),
            torch.full((batch,), length, device=setting.device),
        )
    if _len_torch_dispatch_stack():
        calls.refuse("make_fx or another dispatch mode, with until=")
    step = _stopping(cell, until, setting.forms[1], f"{places.place_of(cell)}: the cell's")
    step.__wrapped__ = cell  # type: ignore[attr-defined]
    program, results = calls.scanned(traces, step, setting, given, {}, False)
    lengths = results[-1][:, 0].long()
    check_counted(int(lengths.max()) if batch else 0, length)
    return program.output_of(results), program.state_of(results), lengths


def by_the_loop(
    cell: Callable[..., Any], x: Nest, state: Nest, steps: Any, constants: Nest, until: Any
) -> tuple[Nest, Nest, Tensor]:
    """The same in PyTorch's operators, which take all T steps. ``torch.compile`` can read this."""
    with checking_shapes():
        setting, given = _checked(calls.checked, x, state, steps, constants, until)
    step = cell if until is None else _stopping(cell, until, setting.forms[1], "the cell's")
    with torch.no_grad():
        outputs, state, results = looped(step, setting, given, {}, False)
    lengths = results[-1] if setting.stops else given[0].new_ones(given[0].shape[:2], dtype=torch.long).sum(0)
    return _detached(outputs), _detached(state), lengths


def _detached(nest: Nest) -> Nest:
    """For traces and forward-mode autograd, which pass ``no_grad`` by."""
    form, named = nests.flattened("result", nest)
    return nests.rebuilt(form, {name: tensor.detach() for name, tensor in named.items()})


def _checked(
    check: Callable[..., tuple[StepSetting, list[Tensor]]],
    x: Nest,
    state: Nest,
    steps: Any,
    constants: Nest,
    until: Any,
) -> tuple[StepSetting, list[Tensor]]:
    """The setting and the tensors of a call. ``check`` gives those of a plain scan."""
    if until is not None and not callable(until):
        raise mismatch("until", "a function of (output, state)", type(until).__name__)
    steps = steps if steps is None else integer("steps", steps, 0, MOST_STEPS)
    setting, given = check(_extent_for(steps, state) if x is None else x, state, constants)
    if steps is not None and steps != given[0].shape[0]:
        raise mismatch("steps", f"None, or {given[0].shape[0]} as x has", steps)
    if x is None:
        setting = setting._replace(forms=(None, *setting.forms[1:]))
    return setting if until is None else setting._replace(stops=True), given


def _extent_for(steps: int | None, state: Nest) -> Tensor:
    """An x that only gives T and N."""
    if steps is None:
        raise mismatch("steps", "a number, as x is None", None)
    first = next(iter(nests.flattened("state", state)[1].values()), None)
    if not isinstance(first, Tensor) or not first.dim():
        raise mismatch("state", "tensors of shape (N, ...), as x is None", type(first).__name__)
    return torch.empty((steps, first.shape[0], 1), dtype=torch.float32, device=first.device)  # which nothing reads


def _stopping(cell: Callable[..., Any], until: Any, state_form: Form | str | None, whose: str) -> Callable[..., Any]:
    """The step whose output is a pair: the cell's, and the truths that ``until`` gives for it."""

    def step(*arguments: Any) -> Any:
        output, new = output_and_state(state_form, cell(*arguments), whose)
        state = nests.rebuilt(state_form, new)
        truths = until(output, state)
        if not isinstance(truths, Tensor) or truths.dtype != torch.bool or truths.dim() != 1:
            raise bad_truths(f"{truths.dtype} of {truths.dim()} axes" if isinstance(truths, Tensor) else repr(truths))
        return (output, truths), state

    return step
