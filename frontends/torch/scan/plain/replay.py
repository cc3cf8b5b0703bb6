"""A program's recorded Step, run again by PyTorch's operators. As in the kernels, all floats are float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rnnl.descriptors.tensors import is_sequence
from rnnl.frontends.torch.scan.aten.products import PRODUCTS
from rnnl.frontends.torch.scan.aten.shapes import VIEWS
from rnnl.frontends.torch.scan.plain import loop
from rnnl.frontends.torch.scan.plain.loop import Operands
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.steps import Constant, OperatorCall, Step, ValueRef
from rnnl.frontends.torch.scan.symbols import with_batch
from rnnl.frontends.torch.support.internals import tree_map, tree_map_only

_aten = torch.ops.aten


def replayed(
    program: Program, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], reverse: bool
) -> list[Tensor]:
    """The program's results, in the cell's shapes."""
    steps, batch, _ = arguments[0].shape
    parts: dict[str, dict[str, Tensor]] = {"src_layer": {}, "src_iter": {}, "constants": {}, "weights": {}}
    for (name, shape, dtype), tensor in zip(program.given, arguments):
        role = name.partition(".")[0]
        leading = (steps, batch) if is_sequence(name) else () if role == "weights" else (batch,)
        parts[role][name] = _in_type(tensor, dtype).reshape((*leading, *shape))
    x, state, constants, weights = parts.values()
    types = {spec.name: spec.dtype for spec in program.given}

    def step(operands: Operands) -> tuple[list[Tensor], list[Tensor]]:
        rows = zip([*x, *state, *constants], [*operands.x, *operands.state, *operands.constants])
        given = {name: _in_type(row, types[name]) for name, row in rows}
        results = _Run(batch, program.device, given | weights).results(program.step)
        return results[: len(results) - len(state)], results[len(results) - len(state) :]

    with torch.autocast(program.device.type, enabled=False):
        return loop.run(step, Operands([*x.values()], [*state.values()], [*constants.values()]), validity, reverse)


def with_gradient_of(value: Tensor, other: Any) -> Tensor:
    """The value, whose gradient goes to ``other``. Adding ``other - other.detach()`` would make NaN of an infinity."""
    if not isinstance(other, Tensor) or not other.requires_grad:
        return value.detach()
    result = other.expand_as(value).to(value.dtype, copy=True)
    with torch.no_grad():
        result.copy_(value)
    return result


def _in_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(torch.float32 if dtype.is_floating_point else dtype)


# The Step's own operators, and those that ATen's of that name would not do for. A Step keeps no strides.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "stop_gradient": Tensor.detach,
    "with_gradient_of": with_gradient_of,
    "broadcast": lambda x, shape, dtype: x.to(dtype).expand(shape),
    "detach": lambda x: x,  # where it matters, a stop_gradient comes first
    "view": torch.reshape,
    "_unsafe_view": torch.reshape,
    "copy": lambda x, source, non_blocking=False: torch.as_tensor(source, device=x.device).expand_as(x),
    "zero": torch.zeros_like,
    "empty_like": torch.zeros_like,
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "linear": functional.linear,
    "matmul": torch.matmul,
    "one_hot": lambda tensor, num_classes: functional.one_hot(tensor, num_classes),
    "_softmax": lambda x, dim, half_to_float=False: x.softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float=False: x.log_softmax(dim),
    "native_group_norm": lambda x, *args: _aten.native_group_norm(x.contiguous(), *args),
    "_native_batch_norm_legit_no_training": lambda *args: _aten.native_batch_norm(*args[:5], False, *args[5:]),
    "_weight_norm_interface": lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)),
}


class _Run:
    """One step. Nothing is written in place, so all that autograd saves stays as it was."""

    def __init__(self, batch: int, device: torch.device, given: Mapping[str, Tensor]) -> None:
        self._batch = batch
        self._device = device
        self._values = {ValueRef(name): tensor for name, tensor in given.items()}
        self._bases: dict[ValueRef, Any] = {}  # of the views
        self._views: dict[Any, list[OperatorCall]] = {}  # the calls that have made them, by their base

    def results(self, step: Step) -> list[Tensor]:
        for call in step.calls:
            if call.name == "assign":
                self._assign(*call.args)
                continue
            self._call(call)
            if call.name in VIEWS:
                base = self._bases.get(call.args[0], call.args[0])
                self._bases.update(dict.fromkeys(call.results, base))
                self._views.setdefault(base, []).append(call)
        return [self._values[value] for value in step.results.values()]

    def _call(self, call: OperatorCall) -> None:
        args, keywords = tree_map(self._resolved, (call.args, call.keywords))
        if call.name in PRODUCTS and call.types[0] in (
            torch.bfloat16,
            torch.float16,
        ):  # autocast's casts are not listed
            args, keywords = tree_map_only(Tensor, lambda it: it.to(call.types[0]).float(), (args, keywords))
        made = (_OPERATORS.get(call.name) or getattr(_aten, call.name))(*args, **keywords)
        for value, dtype, tensor in zip(call.results, call.types, made if isinstance(made, list | tuple) else [made]):
            self._values[value] = tensor if dtype is None or call.name in VIEWS else _in_type(tensor, dtype)

    def _resolved(self, operand: Any) -> Any:
        if isinstance(operand, ValueRef):
            return self._values[operand].item() if operand.is_number else self._values[operand]
        if isinstance(operand, Constant):
            tensor = torch.tensor(operand.array(), device=self._device)
            return tensor.long() if operand.is_integer else tensor
        return with_batch(operand, self._batch)

    def _assign(self, target: ValueRef, source: ValueRef) -> None:
        """Replaces the base of the target. The same views of the numbers of its elements say which ones change."""
        base = self._bases.get(target, target)
        old, new = self._values[base], self._values[source]
        if base != target:
            self._replace(base, torch.arange(old.numel(), device=self._device).view(old.shape))
            new = old.flatten().index_put((self._values[target],), new).view(old.shape)
        self._replace(base, new)

    def _replace(self, base: ValueRef, tensor: Tensor) -> None:
        self._values[base] = tensor
        for call in self._views.get(base, ()):
            self._call(call)
