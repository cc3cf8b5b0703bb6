"""Step: the operators that one call of a cell ran, which are run again on rnnl's traced arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnl.base import nests
from rnnl.base.nests import Form, Nest
from rnnl.cells.recording.ops import stop_gradient
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.functions import assign
from rnnl.cells.tracing.ufuncs import with_gradient_of
from rnnl.cells.tracing.weights import Number
from rnnl.frontends.torch.scan.aten import folds
from rnnl.frontends.torch.scan.aten.shapes import VIEWS
from rnnl.frontends.torch.scan.aten.table import OPERATORS
from rnnl.frontends.torch.scan.aten.types import cast, in_type
from rnnl.frontends.torch.scan.draws import Draw
from rnnl.frontends.torch.scan.symbols import BATCH, Batch
from rnnl.frontends.torch.support.internals import tree_leaves, tree_map


class TensorSpec(NamedTuple):
    """A tensor of x, the state or the constants, an output or a new state. The shape has neither T nor N."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class ValueRef:
    """An argument's name, or the number of a result."""

    key: str | int
    is_number: bool = field(default=False, compare=False)  # the operator was given a Python number here


@dataclass(frozen=True)
class Constant:
    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_integer: bool = False  # its tensor was, though the data are floats

    def array(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class OperatorCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[ValueRef, ...]
    types: tuple[torch.dtype | None, ...]  # of the results
    place: str


_OPERATORS: dict[str, Callable[..., Any]] = OPERATORS | {
    "stop_gradient": stop_gradient,
    "with_gradient_of": with_gradient_of,
    "assign": assign,
    "broadcast": lambda x, shape, dtype: cast(np.broadcast_to(x, shape), dtype),
}


def _in_type(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, folds.Folded):
        return folds.Folded(in_type(value.array, dtype), value.outer)
    return in_type(value, dtype)


@dataclass
class Step:
    calls: list[OperatorCall] = field(default_factory=list)
    weights: list[TensorSpec] = field(default_factory=list)  # each with its whole shape
    numbers: tuple[str, ...] = ()  # the names of the weights that are Python's numbers, read at each call
    draws: list[Draw] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)  # the names of the autograd.Functions that it applies
    product_types: set[torch.dtype] = field(default_factory=set)
    output_form: Form | str | None = None
    results: dict[TensorSpec, ValueRef] = field(default_factory=dict)  # the outputs, then the new states
    reach: dict[str, frozenset[str]] = field(default_factory=dict)  # the arguments that each one's gradient goes to

    def replay(self, state_form: Form | str | None, arrays: Mapping[str, Any]) -> tuple[Nest, Nest]:
        """The output and the new state, of traced arrays by name."""
        tracer = next(iter(arrays.values())).tracer
        values: dict[Any, Any] = {ValueRef(name): array for name, array in arrays.items()}
        for name in self.numbers:
            values[ValueRef(name)] = Number(tracer, arrays[name].window, arrays[name].dtype)

        def resolved(operand: Any) -> Any:
            if isinstance(operand, Constant) and operand not in values:
                values[operand] = lifted(tracer, operand.array() if operand.shape else operand.array().item())
            if isinstance(operand, Batch) and operand == BATCH:
                return tracer.batch
            return values[operand] if isinstance(operand, ValueRef | Constant) else operand

        operands = tree_leaves([(call.args, call.keywords) for call in self.calls])
        used = {*self.results.values(), *(operand for operand in operands if isinstance(operand, ValueRef))}
        for call in self.calls:
            tracer.place = call.place
            args, keywords = tree_map(resolved, (call.args, call.keywords))
            if folds.has_folds((args, keywords)):
                made = folds.mapped(tracer, call.name, _OPERATORS[call.name], args, keywords)
            else:
                made = _OPERATORS[call.name](*args, **keywords)
            parts = made if isinstance(made, list | tuple) else [made]
            for value, dtype, array in zip(call.results, call.types, parts):
                values[value] = array
                if dtype and call.name not in VIEWS and value in used:
                    values[value] = _in_type(array, dtype)
        results = {spec.name: values[value] for spec, value in self.results.items()}
        return nests.rebuilt(self.output_form, results), nests.rebuilt(state_form, results)
