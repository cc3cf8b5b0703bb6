"""StandIn: what a user's step gets in place of an array. It only notes each operation, in about a microsecond."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnl.cells.recording.notes import Code, Layout, do_call, do_function, do_member, do_ufunc
from rnnl.cells.tracing.arrays import Symbolic

if TYPE_CHECKING:
    from rnnl.cells.recording.recorder import Recorder

_JOINS = ("concat", "concatenate", "hstack", "stack")
# The arguments that are operands, by position and by name. Any other is part of the program: to leave one out here
# costs a compilation whenever it changes, but gives no wrong result.
_OPERANDS: dict[str, Sequence[int | str]] = {
    "clip": (0, 1, 2, "a", "a_min", "a_max", "min", "max"),
    "dot": (0, 1, "a", "b"),
    "einsum": range(1, 64),
    "full_like": (1, "fill_value"),
    "where": (0, 1, 2),
    **dict.fromkeys(_JOINS, (0, "arrays", "tup")),
}
_POWERS = (np.power, np.float_power)
_GET, _SET = ("", operator.getitem), ("", operator.setitem)


def _operator(ufunc: np.ufunc, *, is_reflected: bool = False) -> Callable[[StandIn, Any], Any]:
    """NumPy's own way to ``__array_ufunc__`` would take as long again."""
    what = ufunc, "__call__"

    def apply(self: StandIn, other: Any) -> Any:
        recorder = self.recording
        code = other.slot if type(other) is StandIn and other.recording is recorder else recorder.operand(other)
        return recorder.noted((do_ufunc, what, (code, self.slot) if is_reflected else (self.slot, code), ()))

    return apply


def _method(name: str) -> Callable[..., Any]:
    """Any other is found by ``__getattr__``, more slowly."""
    return lambda self, *args, **keywords: self._apply(do_member, name, self, *args, **keywords)


class StandIn(Symbolic):
    __slots__ = ("dims", "dtype", "recording", "row_axis", "slot")
    recording: Recorder

    def __init__(self, recorder: Recorder, layout: Layout) -> None:
        self.recording = recorder
        self.slot, self.dims, self.row_axis, self.dtype = layout

    __add__, __radd__ = _operator(np.add), _operator(np.add, is_reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, is_reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, is_reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, is_reflected=True)
    __matmul__ = _operator(np.matmul)
    astype, max, mean, reshape, sum = map(_method, ("astype", "max", "mean", "reshape", "sum"))

    def __getitem__(self, key: Any) -> Any:
        return self.recording.noted((do_call, _GET, (self.slot, self.recording.fixed(key)), ()))

    def __setitem__(self, key: Any, value: Any) -> None:
        recorder = self.recording
        recorder.noted((do_call, _SET, (self.slot, recorder.fixed(key), recorder.operand(value)), ()))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        recorder = self.recording
        if ufunc in _POWERS and isinstance(inputs[0], int | float | np.number) and not inputs[0] > 0:
            codes = recorder.fixed(inputs[0]), *map(recorder.operand, inputs[1:])  # only a positive base has a log
        else:
            codes = tuple(map(recorder.operand, inputs))
        return recorder.noted((do_ufunc, (ufunc, method), codes, _named(recorder.fixed, keywords)))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function is np.shape or function is np.ndim:
            return getattr(self, function.__name__)
        return self._apply(do_function, function.__name__, *args, **keywords)

    def _member(self, name: str) -> Any:
        bound = functools.partial(self._apply, do_member, name, self)
        return bound if callable(getattr(np.ndarray, name)) else bound()

    def _apply(self, do: Callable[..., Any], name: str, /, *args: Any, **keywords: Any) -> Any:
        recorder = self.recording
        if not (places := _OPERANDS.get(name)):
            return recorder.noted((do, name, tuple(map(recorder.fixed, args)), _named(recorder.fixed, keywords)))
        operand = recorder.operands if name in _JOINS else recorder.operand

        def code(place: int | str, value: Any) -> Code:
            return operand(value) if place in places else recorder.fixed(value)

        named = tuple([(key, code(key, value)) for key, value in keywords.items()])
        return recorder.noted((do, name, tuple(map(code, range(len(args)), args)), named))


def called(
    recorder: Recorder, name: str, function: Callable[..., Any], operands: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Note a function of traced arrays as one operation. It must read nothing but its arguments.

    Those are operands, and a keyword may also be a list of them.
    """
    codes = tuple(map(recorder.operand, operands))
    return recorder.noted((do_call, (name, function), codes, _named(recorder.operands, keywords)))


def _named(code_of: Callable[[Any], Code], keywords: Mapping[str, Any]) -> tuple[tuple[str, Code], ...]:
    return tuple([(name, code_of(value)) for name, value in keywords.items()]) if keywords else ()
