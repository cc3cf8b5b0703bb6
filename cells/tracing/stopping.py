"""Generation: ends each row of the batch at the step at which its condition is true.

The step is traced with ``with_until``, which gives it one more output. ``stopping`` turns that into two more states.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.base.nests import Form
from rnnl.cells.graph import Builder, State
from rnnl.cells.operations import Op
from rnnl.cells.tracing.integers import LARGEST
from rnnl.cells.tracing.trace import Trace, checked_pair, target_of

MOST_STEPS = 2**31 - 1  # the engines count them in 32 bits
# Both start from zeros, so the caller gives neither.
ENDED, STEPS_TAKEN = "src_iter.<ended>", "src_iter.<steps taken>"
LENGTHS = target_of(STEPS_TAKEN)  # the result that has each row's steps


def with_until(step: Callable[..., Any], until: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """The step whose output is a pair: that of ``step``, and the truths that ``until`` gives for it."""

    def run(*arguments: Any) -> Any:
        output, state = checked_pair(step(*arguments))
        truths = until(output, state)
        if getattr(truths, "row_axis", None) != 0:
            raise bad_truths(f"{reprlib.repr(truths)}, which does not depend on the rows")
        return (output, truths), state

    return run


def stopping(trace: Trace) -> Trace:
    """The trace of a step whose output is such a pair, with rows that end, and with the pair's first part as output.

    A row that has ended keeps its states, gives zeros, and fails no check. An engine may stop once all have ended,
    so the caller fills the outputs with zeros first.
    """
    assert isinstance(trace.output_form, Form)
    form, name = trace.output_form.parts
    if not isinstance(name, str):
        raise bad_truths("no single array")
    shapes, types = dict(trace.output_shapes), dict(trace.output_types)
    shape, dtype = shapes.pop(name), types.pop(name)
    if shape or dtype.kind != "b":
        raise bad_truths(f"{dtype} of shape ({', '.join(map(str, ('N', *shape)))})")

    graph = trace.graph
    builder = Builder.extending(graph)
    ended, taken = (builder.add(Op.state, (), 1, len(graph.states) + position) for position in range(2))
    (truths,) = (builder.term(output.value) for output in graph.outputs if output.tensor == name)
    states = [
        state._replace(next=ended.where(builder.term(state.value), builder.term(state.next)).number)
        if state.target
        else state
        for state in graph.states
    ]
    states += [
        State(ENDED, target_of(ENDED), 0, ended.number, ended.where(1, truths).number),
        State(STEPS_TAKEN, LENGTHS, 0, taken.number, (taken + (1 - ended)).number),
    ]
    outputs = [
        output._replace(value=ended.where(0, builder.term(output.value)).number)
        for output in graph.outputs
        if output.tensor != name
    ]
    graph = replace(graph, nodes=tuple(builder.nodes), states=tuple(states), outputs=tuple(outputs), stop=ENDED)
    return replace(trace, graph=graph.rewritten(), output_form=form, output_shapes=shapes, output_types=types)


def check_counted(longest: int, steps: int) -> None:
    """Refuses a row that ran for more steps than f32 counts."""
    if LARGEST <= longest < steps:
        raise Unimplemented("generate: a row has not ended after 2**24 steps, past which its length is not counted")


def bad_truths(got: str) -> Exception:
    return mismatch("the result of until", "truth values of shape (N,), as token == STOP gives", got)
