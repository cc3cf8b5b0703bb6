"""The user's own cell in the plain loop. ``torch.compile`` can read this."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.base import nests
from rnnl.base.nests import Form, Nest
from rnnl.frontends.torch.scan.plain import loop
from rnnl.frontends.torch.scan.plain.loop import Operands
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.tracing import output_and_state
from rnnl.frontends.torch.support.internals import _is_tracing
from rnnl.frontends.torch.support.tensors import ShapeError


def looped(
    cell: Callable[..., Any],
    setting: StepSetting,
    given: Sequence[Tensor],
    validity: Mapping[str, Tensor],
    reverse: bool,
) -> tuple[Nest, Nest, list[Tensor]]:
    """The outputs and the final state, and the flat list of the loop's results."""
    names = [spec.name for spec in setting.given]
    state_form = setting.forms[1]
    state_names = list(nests.names(state_form))
    output_forms: list[Form | str | None] = []

    def step(operands: Operands) -> tuple[list[Tensor], list[Tensor]]:
        named = dict(zip(names, [*operands.x, *operands.state, *operands.constants]))
        result = cell(*[nests.rebuilt(form, named) for form in setting.forms])
        output, new = output_and_state(state_form, result, "the cell's")
        form, outputs = nests.flattened("dst_layer", output[0] if setting.stops else output)
        if not output_forms:
            output_forms.append(form)
            _check_results(outputs | new, named, operands.x[0])
        return [*outputs.values(), *(output[1:] if setting.stops else ())], list(new.values())

    inputs = len([name for name in names if name.startswith("src_layer")])
    carried = inputs + len(state_names)
    operands = Operands(list(given[:inputs]), list(given[inputs:carried]), list(given[carried:]))
    results = loop.run(step, operands, validity, reverse, setting.stops)
    if _is_traced():
        results = _for_these_steps(results, given[0])
    named = dict(zip([*nests.names(output_forms[0]), *state_names], results))
    return nests.rebuilt(output_forms[0], named), nests.rebuilt(state_form, named), results


def checking_shapes() -> contextlib.AbstractContextManager[None]:
    """A context for checks. ``torch.jit.trace`` would warn of each size that they compare."""
    return _without_warnings() if _is_traced() else contextlib.nullcontext()


def _is_traced() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _is_tracing()


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        yield


def _check_results(results: Mapping[str, Any], given: Mapping[str, Tensor], frame: Tensor) -> None:
    """Raises for results of a step that the loop would broadcast."""
    with checking_shapes():
        for name, tensor in results.items():
            shape = tuple(tensor.shape) if isinstance(tensor, Tensor) else ()
            if shape[:1] != (frame.shape[0],) or (name in given and shape != tuple(given[name].shape)):
                what = name.replace("dst_layer", "output").replace("src_iter", "new state")
                wanted = f"of shape {tuple(given[name].shape)}" if name in given else "whose first axis is the batch"
                got = shape if isinstance(tensor, Tensor) else tensor
                raise ShapeError(f"the cell's {what}: expected a tensor {wanted}, got {got}")


def _for_these_steps(results: list[Tensor], x: Tensor) -> list[Tensor]:
    """The results, by operators that fail on another T. A trace checks no shapes, and drops what no result needs."""
    fits = x.new_ones(x.shape[0], dtype=torch.bool).view(len(x.unbind())).all()
    return [torch.where(fits, result, result) for result in results]
