"""What a record says of gradients that would bypass the weights, through arrays that the step holds itself.

Whatever a step computes from a plain array, without a stand-in, reaches the recorder as a constant.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.cells.operations import PLAIN_READERS, Op
from rnnl.cells.recording.holders import Holdings
from rnnl.cells.recording.notes import slots_in
from rnnl.cells.recording.programs import Array, CachedTrace
from rnnl.cells.recording.records import Match, UserStep, place_of


def unknown_gradients(name: str, step: UserStep, match: Match, *, is_lent: bool) -> set[str]:
    """The weights that the step holds but does not read, while it reads values that may have come from them.

    It refuses a step that may be computing such values itself. ``name`` is that of the step. ``is_lent`` says that it
    holds all its weights, and had stand-ins in their places while it ran; otherwise they were its arguments.
    """
    recorder = match.record.recorder
    unread = step.weights.keys() - _read_by(match.cached)
    has_real_arrays = any(array.dtype.kind not in "biu" for array in recorder.arrays)
    is_suspect = has_real_arrays or any(isinstance(number, np.floating) for number in recorder.numbers)
    if not is_suspect and not (unread and recorder.numbers):
        return set()
    held = Holdings(step.owner).values
    ids = set() if is_lent else set(map(id, held))
    outer = recorder.plain_weights | {key for key, weight in step.weights.items() if id(weight) in ids}
    if not is_suspect:  # but one of Python's numbers may be a weight, or come from one
        single = {key for key in unread if step.weights[key].size == 1}
        return unread & outer | {key for key in single if step.weights[key].item() in recorder.numbers}
    if outer:
        raise Unimplemented(
            f"{place_of(step.owner)}: the gradient of {min(outer)} cannot be compiled, as the step also holds that "
            "array by an outer name, and reads values that it may have computed from it; read it only from weights"
        )
    _refuse_views(name, [*recorder.arrays, *held], step.weights.values())
    # A step that uses some of its weights as arguments is trusted to take all that it needs from there.
    if not is_lent and (len(unread) < len(step.weights) or _touches_weights(step, match)):
        return set()
    return unread


def _touches_weights(step: UserStep, match: Match) -> bool:
    """Whether any operation takes a weight, even one whose result is dropped."""
    recorder = match.record.recorder
    slots = {recorder.root.specs[key][0] for key in step.weights}
    return any(slots.intersection(slots_in(note.call[2])) for note in recorder.notes)


def _refuse_views(name: str, values: Iterable[Any], weights: Collection[Array]) -> None:
    own = set(map(id, weights))
    for array in (value for value in values if issubclass(type(value), np.ndarray) and id(value) not in own):
        if any(np.shares_memory(array, weight) for weight in weights):
            raise Unimplemented(
                f"{name}: the gradient through a stored view of a weight, of shape {array.shape}, cannot be compiled; "
                "give the very arrays that the step reads as weights, and take views of those inside the step"
            )


def _read_by(cached: CachedTrace) -> set[str]:
    """The names of the tensors that a trace reads as weights."""
    if "read" not in cached.kept:
        trace = cached.trace
        graphs = trace.graph, *(prelude.graph for prelude in trace.preludes)
        read = {name for graph in graphs for name in graph.windows(*PLAIN_READERS, Op.product)}
        cached.kept["read"] = read | {window.tensor for prelude in trace.preludes for window in prelude.inputs}
    return set(cached.kept["read"])
