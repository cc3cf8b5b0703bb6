"""Gives a batch to a step that has none, such as ``tanh(W @ x + U @ h)`` on vectors. ``torch.vmap`` knows how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from rnnl.frontends.torch.compiling.batch_axes import PROBE, Axis, Misfit, Placement, fake
from rnnl.frontends.torch.compiling.bodies import Body, Call, Ref, Role
from rnnl.frontends.torch.compiling.effects import on_fake_tensors
from rnnl.frontends.torch.compiling.stepping import Values, result_of, stepped, value_of
from rnnl.frontends.torch.support.internals import _is_vmap_fallback_enabled, _set_vmap_fallback_enabled


def has_no_batch(body: Body, given: Values) -> bool:
    """Whether each state is one vector."""
    states = [given[Ref(Role.STATE, number)] for number in range(len(body.states))]
    return all(max(state.shape, default=1) == state.numel() for state in states)


def lifted(body: Body, given: Values) -> Placement:
    """The body as one row, with a new first axis on all but what is fixed."""
    calls = []
    with on_fake_tensors(body.calls[0].operation.modes.autocasts):
        values = {ref: fake(value) for ref, value in given.items()}
        stepped(body, values, result_of)
        shared = {ref for ref in given if ref.role is Role.FIXED}  # by all rows
        for call in body.calls:
            sources = {Ref(leaf.role, leaf.number) for leaf in call.leaves if isinstance(leaf, Ref)}
            if sources <= shared and call.is_steady:
                shared.add(Ref(Role.RESULT, call.place))
                calls.append(call)
                continue
            try:
                calls.append(call._replace(lifted=_lifted(call, values, shared)))
            except Exception:  # of any kind, from an operation that vmap does not take
                what = f"{call.operation.place}: {call.operation.name}"
                raise Misfit(call.place, f"{what} cannot be given an axis for a batch") from None
    axes = {ref: None if ref.role is Role.FIXED else Axis(0, is_new=True) for ref in given}
    return Placement(replace(body, calls=calls), 1, axes, [Axis(0, is_new=True)] * len(body.outputs))


def _lifted(call: Call, values: Values, shared: set[Ref]) -> Callable[[Values, Any], Any]:
    if call.operation.name == "autograd_function_apply":  # whose backward a graph of operators would lose
        raise NotImplementedError
    refs = [*dict.fromkeys(leaf for leaf in call.leaves if isinstance(leaf, Ref))]
    if not all(isinstance(value_of(values, ref), Tensor) for ref in refs):  # a number would be compiled in
        raise NotImplementedError
    plain = call._replace(leaves=[Ref(Role.INPUT, refs.index(leaf)) if leaf in refs else leaf for leaf in call.leaves])

    def function(_: Tensor, *operands: Tensor) -> Any:
        result = result_of(plain, {Ref(Role.INPUT, number): tensor for number, tensor in enumerate(operands)})
        return () if result is None else tuple(result) if isinstance(result, tuple | list) else result

    # The first operand only tells the batch size, to a call that has no other rows.
    operands = [torch.empty(()), *(fake(value_of(values, ref)) for ref in refs)]
    dims = (0, *(None if Ref(ref.role, ref.number) in shared else 0 for ref in refs))
    # vmap has no rule for some functions that are made of others, such as lstm_cell.
    operators = make_fx(function, {torch.ops.aten.addmm.default: _addmm})(*operands)
    rows = [each if dim is None else fake(each, (PROBE, *each.shape)) for each, dim in zip(operands, dims)]
    had_fallback = _is_vmap_fallback_enabled()
    _set_vmap_fallback_enabled(False)  # which would trace an operator once for each row
    try:
        graph = make_fx(lambda *tensors: torch.vmap(operators, dims, randomness="different")(*tensors))(*rows)
    finally:
        _set_vmap_fallback_enabled(had_fallback)
    if graph.graph.find_nodes(op="get_attr"):  # a fake constant
        raise NotImplementedError
    return lambda known, batch: _ForBatch(graph, batch).run(None, *(value_of(known, ref) for ref in refs))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Any:
    """vmap's own rule would multiply the bias by one, and so make a new weight at each call."""
    return NotImplemented if factors else a @ b + bias


class _ForBatch(fx.Interpreter):
    """Runs a graph with another batch size in its shapes."""

    def __init__(self, module: fx.GraphModule, batch: Any) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._batch = batch

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        target = getattr(target, "overloadpacket", target)  # by whose name a Scan knows a view of a weight
        return target(*[self._sizes(each) if isinstance(each, list) else each for each in args], **kwargs)

    def _sizes(self, sizes: list[Any]) -> list[Any]:
        return [self._batch * (n // PROBE) if type(n) is int and n > 0 and not n % PROBE else n for n in sizes]
