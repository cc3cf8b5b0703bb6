"""Guesses which of a step function's constants have a row for each sequence, as ``keras.backend.rnn`` is not told.

A constant whose first axis is N long may have rows, or be that long by chance. Any guess that can be traced is right.
This search is frozen: give it no new cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from rnnl.base.errors import Error
from rnnl.cells.recording.records import Match, TraceCache, Unsteady
from rnnl.frontends.tf.compiled.calls import AdaptedStep, StepCall

_MAX_GUESSES = 16
_MAX_REMEMBERED = 64

_records = TraceCache()
_remembered: dict[Hashable, tuple[bool, ...]] = {}  # the last guess that could be traced, by the key of the likeliest


def first_traceable(call: StepCall, training: bool) -> tuple[AdaptedStep, Match]:
    """The step under the first guess that can be traced, and its record. Failing all, the likeliest's error stands."""
    if not call.constants:
        adapted = AdaptedStep(call, (), training)
        return adapted, _records.match(adapted.step)
    choices = [_choices(constant.shape, call.rows) for constant in call.constants]
    guesses = list(itertools.islice(itertools.product(*choices), _MAX_GUESSES))
    key = call.key(guesses[0]) if len(guesses) > 1 else None
    errors = {}
    for has_rows in sorted(guesses, key=lambda guess: guess != _remembered.get(key)):
        adapted = AdaptedStep(call, has_rows, training)
        try:
            record = _records.match(adapted.step)
        except Unsteady:
            raise
        except Error as error:
            errors[has_rows] = error
            continue
        if errors:
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            _remembered[key] = has_rows
        return adapted, record
    raise errors[guesses[0]]


def _choices(shape: tuple[int, ...], rows: int) -> tuple[bool, ...]:
    """Whether a constant of this shape has rows: each possible answer, the likeliest first."""
    if shape[:1] != (rows,):
        return (False,)
    return (True, False) if len(shape) > 1 else (False, True)
