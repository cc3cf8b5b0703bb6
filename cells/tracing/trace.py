"""Calls a step on traced arrays, and makes a graph of what it does. The step only replays what a user's has done."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments, TooLarge, mismatch
from rnnl.base.lazy import lazy
from rnnl.base.nests import Form
from rnnl.cells.compiler.limits import Budget
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.graph import Builder, Channels, Graph, Node, State, Term
from rnnl.cells.operations import PLAIN_READERS, Op
from rnnl.cells.tracing import functions
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.integers import CHECKS, Failure, failures
from rnnl.cells.tracing.layouts import DOUBT
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import CAPTURED, Oversized, Prelude, Tracer, whole
from rnnl.cells.tracing.weights import Weights

_FEW_RUNS = 8


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]  # without T and N
    dtype: np.dtype[Any]


class Example(NamedTuple):
    """What a step is traced for."""

    forms: tuple[Form | str | None, ...]  # of its three or four arguments
    leaves: tuple[Leaf, ...]


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    output_form: Form | str | None = None
    output_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    preludes: tuple[Prelude, ...] = ()
    derived: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the dims of what the preludes make
    captured: dict[str, np.ndarray[Any, Any]] = field(default_factory=dict)
    output_types: dict[str, np.dtype[Any]] = field(default_factory=dict)  # as NumPy would give them
    range_checks: tuple[Failure, ...] = ()  # with any, the step has the output ``integers.CHECKS``

    @lazy
    def digest(self) -> bytes:
        return hashlib.blake2b(repr((self.graph.digest, self.derived)).encode(), digest_size=16).digest()


def target_of(state: str) -> str:
    return "dst_iter" + state.removeprefix("src_iter") if state.startswith("src_iter") else state


def traced(step: Callable[..., Any], example: Example) -> Trace:
    """The trace of a step, which must do the same at every call. It names the user's lines in ``Tracer.place``.

    A step whose values have only a few lines, or one for each head of its products, is traced again with those
    unrolled. Each head's work then fuses with its own product. So is a step that would otherwise multiply by a matrix
    of weights without the kernels of products.
    """
    tracer = Tracer(functions)
    with _refusing_too_large(tracer, step):
        trace = _trace_once(tracer, step, example)
    has_few_lines = 1 < tracer.most_runs <= max(_FEW_RUNS, tracer.most_heads)
    if (has_few_lines or tracer.spreads_a_matrix) and not tracer.has_memory:
        with suppress(TooLarge, Oversized, RecursionError):
            return _within_budget(_trace_once(Tracer(functions, unrolls=True), step, example))
    with _refusing_too_large(tracer, step):
        return _within_budget(trace)


def _within_budget(trace: Trace) -> Trace:
    budget = Budget()
    for passes in map(passes_of, (trace.graph, *(prelude.graph for prelude in trace.preludes))):
        for stage in (*passes.inference.stages(), *passes.training.stages(), *passes.backward.stages()):
            budget.spend(stage)
    return trace


@contextmanager
def _refusing_too_large(tracer: Tracer, step: Callable[..., Any]) -> Iterator[None]:
    try:
        yield
    except (TooLarge, RecursionError) as error:
        busiest = max(filter(None, tracer.operations_at), key=tracer.operations_at.__getitem__, default="")
        raise too_large(busiest or repr(step), error) from None


def too_large(place: str, error: TooLarge | RecursionError) -> Oversized:
    cause = error if isinstance(error, TooLarge) else "its expressions are nested too deeply"
    return Oversized(f"{place}: the step is too large to be compiled, as {cause}; divide it into cells")


def traced_arguments(tracer: Tracer, leaves: Iterable[Leaf]) -> dict[str, Traced]:
    """A traced array for each leaf, by name. All the states and constants of a tracer must come at once."""
    arrays: dict[str, Traced] = {}
    states = 0
    for name, shape, dtype in leaves:
        if name.startswith("weights"):
            tracer.given_elements += math.prod(shape)
            arrays[name] = Weights(tracer, whole(name, shape), dtype)
            continue
        if name.startswith("src_layer"):
            term = tracer.builder.add(Op.input, (), math.prod(shape), (name, 0))
        else:
            term = tracer.builder.add(Op.state, (), math.prod(shape), states)
            states += 1
        arrays[name] = rows = Rows.of(tracer, term, (1, *shape), 0, dtype)
        rows.storage.is_constant = name.startswith("constants")
        tracer.has_constants |= rows.storage.is_constant
        tracer.has_memory |= rows.storage.is_constant and len(shape) > 1
    return arrays


def _trace_once(tracer: Tracer, step: Callable[..., Any], example: Example) -> Trace:
    arrays = traced_arguments(tracer, example.leaves)
    values = {name: array.storage.term.number for name, array in arrays.items() if isinstance(array, Rows)}
    try:
        result = step(*[nests.rebuilt(form, arrays) for form in example.forms])
        if not tracer.refusal:
            return _finished(tracer, example, values, result)
    except Exception as error:
        if tracer.refusal in (None, error):
            raise
    finally:
        tracer.is_open = False
    assert tracer.refusal
    raise tracer.refusal from None


def checked_pair(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise mismatch("the step's result", "a pair: the output, and the new state", type(result).__name__)
    return result


def _finished(tracer: Tracer, example: Example, values: Mapping[str, int], result: Any) -> Trace:
    form, outputs = nests.flattened("dst_layer", checked_pair(result)[0])
    new = nests.matched("the step's new state", example.forms[1], result[1])
    shapes = {leaf.name: leaf.shape for leaf in example.leaves}
    states = []
    for name, value in values.items():
        if name.startswith("src_iter"):
            rows = _as_rows(f"the step's new {name}", new.get(name), tracer)
            if rows.dims[1:] != shapes[name]:
                raise mismatch(f"the step's new {name}", f"the old one's shape, {('N', *shapes[name])}", rows.shape)
            if rows.is_turned and tracer.relies_on_order:  # the next step gets it in that order
                tracer.refuse(*DOUBT)
            states.append(State(name, target_of(name), 0, value, rows.flat().number))
        elif name.startswith("constants"):
            states.append(State(name, "", 0, value, value))
    outputs = {name: _as_rows(f"the step's output {name}", value, tracer) for name, value in outputs.items()}
    if tracer.range_checks:
        outputs[CHECKS] = Rows.of(tracer, failures(tracer.range_checks), (1, 1), 0, "f4")
    leaving = tuple(Channels(name, 0, rows.flat().number) for name, rows in outputs.items())
    inputs = tuple(Channels(name, 0, value) for name, value in values.items() if name.startswith("src_layer"))
    graph = Graph(tuple(tracer.builder.nodes), inputs, tuple(states), leaving)
    graph = graph.rewritten(_as_number if tracer.has_constants else None)

    needed = set(graph.windows(*PLAIN_READERS, Op.product))
    preludes = []
    for prelude in reversed(tracer.preludes):
        if prelude.output.tensor in needed:
            needed |= {
                *prelude.graph.windows(*PLAIN_READERS, Op.product),
                *(window.tensor for window in prelude.inputs),
            }
            preludes.append(prelude)
    fixed = tuple(sorted(name for name in needed if name.startswith(CAPTURED)))
    work = repr([(prelude.graph.digest, *prelude[1:]) for prelude in preludes]).encode()
    return Trace(
        replace(graph, fixed=fixed, provenance=hashlib.blake2b(work, digest_size=16).digest()),
        form,
        {name: rows.dims[1:] for name, rows in outputs.items()},
        tuple(prelude._replace(graph=replace(prelude.graph, fixed=fixed)) for prelude in reversed(preludes)),
        {name: dims for name, dims in tracer.derived.items() if name in needed},
        {name: tracer.captured[name] for name in fixed},
        {name: rows.dtype for name, rows in outputs.items()},
        tuple(check.failure for check in tracer.range_checks),
    )


def _as_number(node: Node, args: list[Term], builder: Builder) -> Term | None:
    """A literal as a number that kernels read. It may come from the length of a memory, as that of a mean does."""
    if node.op is Op.literal and math.isfinite(node.real) and abs(node.real) not in (0, 1):
        return builder.add(Op.number, (), node.width, ("literal", node.real))
    return None


def _as_rows(what: str, value: Any, tracer: Tracer) -> Rows:
    if not isinstance(value, Rows) or value.row_axis != 0:
        got = f"shape {value.shape}" if isinstance(value, Traced | np.ndarray) else repr(value)
        raise InvalidArguments(f"{what}: expected an array whose first axis is the batch, got {got}")
    lifted(tracer, value)
    return value
