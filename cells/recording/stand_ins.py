"""StandIn: what a user's step gets in place of an array. It only notes each operation, in about a microsecond."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.cells.recording.notes import Code, NotedCall, do_call, do_function, do_input, do_lift, do_member, do_ufunc
from rnnl.cells.tracing.arrays import Symbolic
from rnnl.cells.tracing.trace import Leaf
from rnnl.cells.tracing.tracer import StepCall

_JOINS = ("concat", "concatenate", "hstack", "stack")
# The arguments that are operands, by position and by name. Any other is compiled in: to leave one out here
# costs a compilation whenever it changes, but gives no wrong result.
_OPERANDS: dict[str, Sequence[int | str]] = {
    "clip": (0, 1, 2, "a", "a_min", "a_max", "min", "max"),
    "dot": (0, 1, "a", "b"),
    "einsum": range(1, 64),
    "full_like": (1, "fill_value"),
    "outer": (0, 1, "a", "b"),
    "take_along_axis": (0, 1, "arr", "indices"),
    "where": (0, 1, 2),
    **dict.fromkeys(_JOINS, (0, "arrays", "tup")),
}
_POWERS = (np.power, np.float_power)
_GET, _SET = ("", operator.getitem), ("", operator.setitem)


class NoteTaker(StepCall, ABC):
    """What stand-ins report their operations to. ``recorder.Recorder`` implements it."""

    @abstractmethod
    def noted(self, call: NotedCall) -> Any:
        """The stand-ins for the results of an operation."""

    @abstractmethod
    def operand(self, value: Any) -> Code:
        """The code of an argument whose value the kernels may read at run time."""

    @abstractmethod
    def fixed(self, value: Any) -> Code:
        """The code of an argument that is compiled in."""

    def operands(self, values: Any) -> Code:
        """The code of a sequence of operands, such as the arrays to be joined."""
        return (tuple, *map(self.operand, values)) if isinstance(values, (list, tuple)) else self.operand(values)

    def new_input(self, leaf: Leaf) -> Any:
        """A stand-in for one more array of x, for which the step itself asks."""
        return self.noted((do_input, leaf, (), ()))

    def lifted(self, array: Any) -> Any:
        """A stand-in for an array from outside, so that what is done with it is noted too."""
        return self.noted((do_lift, None, (self.operand(array),), ()))


def _operator(ufunc: np.ufunc, *, is_reflected: bool = False) -> Callable[[StandIn, Any], Any]:
    """The method for a Python operator. NumPy's own way to ``__array_ufunc__`` would take as long again."""
    what = ufunc, "__call__"

    def apply(self: StandIn, other: Any) -> Any:
        recorder = self.recorder
        code = other.slot if type(other) is StandIn and other.recorder is recorder else recorder.operand(other)
        return recorder.noted((do_ufunc, what, (code, self.slot) if is_reflected else (self.slot, code), ()))

    return apply


def _method(name: str) -> Callable[..., Any]:
    """An ndarray's method of this name. ``__getattr__`` would find it too, but more slowly."""
    return lambda self, *args, **keywords: self._noted(do_member, name, (self, *args), keywords)


class StandIn(Symbolic):
    """Its recorder fills the fields in: a constructor would take as long as the rest of an operation."""

    __slots__ = ("dims", "dtype", "recorder", "row_axis", "slot")
    recorder: NoteTaker
    slot: int  # its position among the arguments and the results of this call of the step

    @property
    def _call(self) -> StepCall:
        return self.recorder

    __add__, __radd__ = _operator(np.add), _operator(np.add, is_reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, is_reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, is_reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, is_reflected=True)
    __matmul__ = _operator(np.matmul)
    astype, max, mean, reshape, sum = map(_method, ("astype", "max", "mean", "reshape", "sum"))

    def __getitem__(self, key: Any) -> Any:
        return self.recorder.noted((do_call, _GET, (self.slot, self.recorder.fixed(key)), ()))

    def __setitem__(self, key: Any, value: Any) -> None:
        recorder = self.recorder
        recorder.noted((do_call, _SET, (self.slot, recorder.fixed(key), recorder.operand(value)), ()))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        recorder = self.recorder
        if len(inputs) == 1 and not keywords:  # and so the input is this array
            return recorder.noted((do_ufunc, (ufunc, method), (self.slot,), ()))
        if ufunc in _POWERS and isinstance(inputs[0], int | float | np.number) and not inputs[0] > 0:
            codes = recorder.fixed(inputs[0]), *map(recorder.operand, inputs[1:])  # only a positive base has a log
        else:
            codes = tuple(map(recorder.operand, inputs))
        return recorder.noted((do_ufunc, (ufunc, method), codes, _named(recorder.fixed, keywords)))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function is np.shape or function is np.ndim:
            return getattr(self, function.__name__)
        return self._noted(do_function, function.__name__, args, keywords)

    def _member(self, name: str) -> Any:
        bound = functools.partial(self._apply, do_member, name, self)
        return bound if callable(getattr(np.ndarray, name)) else bound()

    def _apply(self, do: Callable[..., Any], name: str, /, *args: Any, **keywords: Any) -> Any:
        return self._noted(do, name, args, keywords)

    def _noted(self, do: Callable[..., Any], name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        recorder = self.recorder
        if not (places := _OPERANDS.get(name)):
            codes = tuple([recorder.fixed(arg) for arg in args])
            return recorder.noted((do, name, codes, _named(recorder.fixed, keywords)))
        operand = recorder.operands if name in _JOINS else recorder.operand

        def code(place: int | str, value: Any) -> Code:
            return operand(value) if place in places else recorder.fixed(value)

        named = tuple([(key, code(key, value)) for key, value in keywords.items()])
        return recorder.noted((do, name, tuple(map(code, range(len(args)), args)), named))


def called(
    recorder: NoteTaker, name: str, function: Callable[..., Any], operands: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Note a function of traced arrays as one operation. It must read nothing but its arguments.

    Those are operands, and a keyword may also be a list of them.
    """
    codes = tuple(map(recorder.operand, operands))
    return recorder.noted((do_call, (name, function), codes, _named(recorder.operands, keywords)))


def _named(code_of: Callable[[Any], Code], keywords: Mapping[str, Any]) -> tuple[tuple[str, Code], ...]:
    return tuple([(name, code_of(value)) for name, value in keywords.items()]) if keywords else ()
