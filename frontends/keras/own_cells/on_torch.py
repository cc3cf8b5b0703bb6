"""Keras' loop on PyTorch as a Scan, which runs the cell once at each call to see what it does."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from keras import StatelessScope, Variable, tree
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnl.base.errors import Unimplemented
from rnnl.frontends.torch.scan import calls
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.support.internals import tree_map_only
from rnnl.frontends.torch.support.tools import active_tool

_MASKS = "_dropout_mask", "_recurrent_dropout_mask"
_traces: weakref.WeakKeyDictionary[Any, Traces] = weakref.WeakKeyDictionary()  # by layer


def loop(layer: Any, stock: Callable[..., Any], report: Callable[[str | None], None]) -> Callable[..., Any]:
    """What stands for ``stock``, the back end's ``rnn``, in one call of a layer."""

    def rnn(step: Callable[..., Any], inputs: Any, initial_states: Any, **options: Any) -> Any:
        try:
            results = _scanned(layer, step, inputs, initial_states, **options)
        except Exception as error:  # of any kind: if the call itself is wrong, Keras will tell in its own words
            report(str(error))
        else:
            report(None)
            return results
        return stock(step, inputs, initial_states, **options)

    return rnn


def _scanned(
    layer: Any,
    step: Callable[..., Any],
    inputs: Tensor,
    initial_states: Any,
    *,
    go_backwards: bool,
    mask: Tensor | None,
    zero_output_for_mask: bool,
    return_all_outputs: bool,
    **_: object,
) -> tuple[Any, Any, Any]:
    """The last output, the outputs in the order in which they were made, and the final states."""
    if tool := active_tool():
        raise Unimplemented(f"under {tool}")
    if inputs.device.type != "cpu" or not inputs.numel():
        raise Unimplemented(f"on {inputs.device.type}" if inputs.numel() else "an empty input")
    holders = [part for part in layer.cell._flatten_layers() if isinstance(part, DropoutRNNCell)]
    masks = [[getattr(holder, name, None) for name in _MASKS] for holder in holders]
    form: Any = ()  # of what the step returns

    def keras_cell(x: Tensor, states: Sequence[Tensor], rows: Sequence[Tensor] = ()) -> Any:
        nonlocal form
        with _holding(holders, masks, rows), _without_effects(), _Unwrapping():
            output, new = step(x, tree.pack_sequence_as(tuple(initial_states), states))
        form = tree.map_structure(lambda _: 0, (output, new))
        return {"outputs": tree.flatten(output)}, tree.flatten(new)

    traces = _traces.get(layer) or _traces.setdefault(layer, Traces())
    constants = [leaf for leaf in tree.flatten(masks) if leaf is not None] or None
    states = [state.clone() for state in tree.flatten(initial_states)]  # a stateful layer overwrites its own
    setting, given = calls.recognized(traces.settings, inputs.transpose(0, 1), states, constants)
    valid = None if mask is None else mask.reshape(inputs.shape[:2]).bool()
    validity = calls.validity_of(None, valid, None, given[0], True)
    program, results = calls.scanned(traces, keras_cell, setting, given, validity, bool(go_backwards))

    outputs = [y.flip(0) if go_backwards else y for y in program.output_of(results)["outputs"]]
    if valid is not None and not zero_output_for_mask:
        outputs = [_repeated(y, valid.flip(1) if go_backwards else valid) for y in outputs]
    output_form, state_form = form
    return (
        tree.pack_sequence_as(output_form, [y[-1] for y in outputs]),
        tree.pack_sequence_as(output_form, [(y if return_all_outputs else y[-1:]).transpose(0, 1) for y in outputs]),
        tuple(tree.pack_sequence_as(initial_states if mask is None else state_form, program.state_of(results))),
    )


def _repeated(outputs: Tensor, valid: Tensor) -> Tensor:
    """Each masked step gets the last valid output. Before the first, that of step 0 serves: it is zeros."""
    steps, rows = torch.arange(len(outputs), device="cpu"), torch.arange(len(valid), device="cpu")
    return outputs[(steps * valid).cummax(1).values.T, rows]


@contextlib.contextmanager
def _holding(holders: Sequence[Any], masks: Any, rows: Sequence[Tensor]) -> Iterator[None]:
    """A context in which cells have stand-ins for their dropout masks, which differ from row to row."""

    def give(values: Any) -> None:
        for holder, own in zip(holders, values):
            vars(holder).update(zip(_MASKS, own))

    remaining = iter(rows)
    give(tree.map_structure(lambda mask: None if mask is None else next(remaining), masks))
    try:
        yield
    finally:
        give(masks)


@contextlib.contextmanager
def _without_effects() -> Iterator[None]:
    """A context that undoes and refuses what would have to happen at every step: losses, updates and Keras' draws."""
    outer, scope = get_stateless_scope(), StatelessScope(collect_losses=True, initialize_variables=False)
    before = dict(outer.state_mapping) if outer else {}
    scope.state_mapping.update(before)
    with scope:
        yield
    if scope.losses:
        raise Unimplemented("the cell adds a loss at each step")
    if any(value is not before.get(key) for key, value in scope.state_mapping.items()):
        raise Unimplemented("the cell changes a variable, or draws random numbers, at each step")


class _Unwrapping(TorchFunctionMode):
    """Hands on the values of Keras' variables, which PyTorch would only ask for after the Scan has looked."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Variable) for kind in types):
            args, kwargs = tree_map_only(Variable, lambda variable: variable.value, (args, kwargs))
        return func(*args, **kwargs or {})
