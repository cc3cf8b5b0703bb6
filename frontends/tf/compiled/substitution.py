"""Puts stand-ins in the places where a step holds its weights, for one run, so that all it does with them is noted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rnnl.base.errors import Unimplemented
from rnnl.cells.recording.holders import Holdings
from rnnl.cells.recording.records import place_of
from rnnl.cells.recording.stand_ins import StandIn

ItemKey = tuple[int, Any]  # the id of a container, and a key


@contextlib.contextmanager
def substituted(
    owner: Any, weights: Sequence[Any], stand_ins: Sequence[StandIn], entries: Mapping[ItemKey, int]
) -> Iterator[None]:
    """Meanwhile ``owner`` holds stand-ins for its weights. ``entries`` tells apart weights that are one array."""
    positions = {id(weight): position for position, weight in reversed(list(enumerate(weights)))}

    def swapped(holder: Any, key: Any, value: Any) -> Any:
        if id(value) in positions:
            return stand_ins[entries.get((id(holder), key), positions[id(value)])]
        if not isinstance(value, tuple):
            return value
        parts = [swapped(value, index, part) for index, part in enumerate(value)]
        if all(new is old for new, old in zip(parts, value)):
            return value
        return tuple.__new__(type(value), parts)

    swaps = {}
    for slot in Holdings(owner).slots:
        new = swapped(*slot)
        if new is not slot.value:
            swaps[id(slot.holder), slot.key] = slot, new
    is_rebound = False
    try:
        for slot, new in swaps.values():
            slot.put(new)
        yield
    finally:
        for slot, new in swaps.values():
            now = slot.get()
            if now is new or isinstance(now, StandIn):
                slot.put(slot.value)
                is_rebound |= now is not new
    if is_rebound:
        raise Unimplemented(
            f"{place_of(owner)}: a step that replaces its own weights cannot be compiled; carry them in the state"
        )
