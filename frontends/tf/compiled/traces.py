"""Records a cell or a step function at each call, after letting it build its weights if it has none yet."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.base.nests import Nest
from rnnl.cells.recording.lost_gradients import unknown_gradients
from rnnl.cells.recording.records import Match, Unsteady
from rnnl.cells.tracing.tracer import Oversized
from rnnl.engines.system import forks
from rnnl.frontends.tf.cells.wrappers import MasksFrom
from rnnl.frontends.tf.compiled.calls import AdaptedStep, ResultTypes, StepCall, StepWeights
from rnnl.frontends.tf.compiled.guesses import first_traceable
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import F32


class Recorded(NamedTuple):
    call: StepCall
    adapted: AdaptedStep
    record: Match
    types: ResultTypes
    unknown: set[str]  # the weights whose gradient is not known


def recorded(owner: Any, x: Nest, state: Nest, constants: tuple[Nest, ...] | None, training: bool) -> Recorded:
    with forks.lock:  # in training, the step holds stand-ins for its weights while it runs
        call = StepCall(owner, x, state, constants, training)
        try:
            found = first_traceable(call, training)
        except (Unsteady, Oversized):
            raise
        except Exception as error:
            _build_plainly(call, error)
            found = None
        # Weights that the step has just built would be arrays from outside in its record, or else have no gradient.
        may_have_built = training or not found or found[1].record.has_outside_arrays
        if not found or (may_have_built and not call.weights.is_same(StepWeights(owner))):
            call.weights = StepWeights(owner, training)
            found = first_traceable(call, training)
            if training and not call.weights.is_same(StepWeights(owner)):
                raise Unimplemented(
                    f"{call.name}: the gradient of weights that are new arrays each time they are read cannot be "
                    "compiled; list the very arrays that the step reads in weights"
                )
        adapted, record = found
        kept = record.cached.kept
        types = kept.get(ResultTypes) or kept.setdefault(ResultTypes, _result_types(call))
    unknown = unknown_gradients(call.name, adapted.step, record, is_lent=True) if training else set()
    return Recorded(call, adapted, record, types, unknown)


def _build_plainly(call: StepCall, error: Exception) -> None:
    """Let a step that failed on stand-ins build its weights from real data. If it builds none, the failure stands."""
    before = StepWeights(call.owner)
    try:
        _result_types(call)
    except Exception as own:
        # A refusal names the cause better, as of a branch on an array. Otherwise the plain step's own error does.
        raise (error if isinstance(error, Unimplemented) else own) from None
    if len(StepWeights(call.owner).arrays) <= len(before.arrays):
        raise error


def _result_types(call: StepCall) -> ResultTypes:
    """The types of the step's results, from one run on copies of the real arrays."""
    x = [leaf[0].copy() if call.steps else np.zeros(leaf.shape[1:], leaf.dtype) for leaf in call.x]
    with MasksFrom(lambda draw: np.ones(draw.shape, bool)), np.errstate(all="ignore"):
        output, new = call.step(x, *([leaf.copy() for leaf in part] for part in (call.states, call.constants)))
    outputs = [leaf.dtype for leaf in nest.flatten(nest.arrays("output", output))]
    states = [leaf.dtype for leaf in nest.shaped_like("the new state", call.states, new)]
    return ResultTypes(outputs, states, any(dtype.itemsize >= F32.itemsize for dtype in outputs))
