"""Tracer: the graph that one call of a step has built so far. StepCall: how a call refuses what cannot be compiled."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeGuard

import numpy as np

from rnnl.base.errors import Error, InvalidArguments, Unimplemented
from rnnl.cells.graph import Builder, Graph
from rnnl.cells.patterns import Pattern
from rnnl.cells.tracing.integers import RangeCheck
from rnnl.cells.windows import Window

MAX_OPERATIONS = 10_000
MAX_WIDTH = 2**24  # the units of a row
CAPTURED, DERIVED = "captured", "derived"  # how the names of the tensors begin that the user does not pass
_CALLERS_OF_STEPS = ("rnnl.cells.tracing.trace", "rnnl.cells.recording.records")


class Oversized(Unimplemented):
    """A step is past a limit, so it may be too much to run in plain NumPy too."""


class Prelude(NamedTuple):
    """Work on weights alone, done once a call: a graph without states, over the rows of some windows."""

    graph: Graph
    inputs: tuple[Window, ...]  # each (rows, width), as is the output
    output: Window


def place_in_step() -> str:
    """The innermost line of the step that is running, outside installed libraries unless the step is in one."""
    frame: FrameType | None = sys._getframe()
    places: list[str] = []
    while frame and not (places and frame.f_globals.get("__name__") in _CALLERS_OF_STEPS):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("rnnl", "numpy", "functools"):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return min(places, key=is_in_library, default="the step")


def is_in_library(path: str) -> bool:
    """Whether a file belongs to Python itself, or to an installed package."""
    return path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class BatchSize:
    """``shape[0]``. One trace serves every N, so it has no value, and can only go back into a shape."""

    def __init__(self, call: StepCall) -> None:
        self._call = call

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._call.refuse("the batch size as a number", "give shape[0] only to reshape, or use zeros_like")

    def __eq__(self, other: object) -> bool:
        return self is other or self._refuse()

    def __repr__(self) -> str:
        return "N"

    __index__ = __int__ = __float__ = __bool__ = __neg__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refuse
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __hash__ = __pos__ = __abs__ = __round__ = __xor__ = __rxor__ = __invert__ = bit_length = _refuse


class StepCall:
    """One call of a step, as far as it can end in an error that names the user's line."""

    refusal: Error | None = None  # kept, as NumPy or the step itself may swallow it
    is_open = True
    place = ""  # for messages, if the step only replays code that is the user's
    operation = ""  # the function that the user called, such as "mean", while its parts are traced
    _batch: BatchSize | None = None

    @property
    def batch(self) -> BatchSize:
        """The one object that stands for the batch size in this call."""
        if self._batch is None:
            self._batch = BatchSize(self)
        return self._batch

    def refuse(self, what: str, instead: str) -> NoReturn:
        self.fail(Unimplemented(f"{self._located(what)} cannot be compiled; {instead}"))

    def refuse_size(self, what: str, instead: str) -> NoReturn:
        self.fail(Oversized(f"{self._located(what)}, which is too large, cannot be compiled; {instead}"))

    def reject(self, what: str) -> NoReturn:
        """Refuse what NumPy would not do either."""
        self.fail(InvalidArguments(self._located(what)))

    def mixes_rows(self, what: str) -> NoReturn:
        self.refuse(f"{what}, which mixes or picks rows of the batch,", "work along the last axes only")

    def refuse_kept_value(self) -> NoReturn:
        self.refuse("a value kept from an earlier call of the step", "carry it in the state")

    def fail(self, error: Error) -> NoReturn:
        self.refusal = self.refusal or error
        raise error

    def _located(self, what: str) -> str:
        operation = "" if self.operation in what else f"{self.operation}: "
        return f"{self.place or place_in_step()}: {operation}{what}"


class NumPyFunctions(Protocol):
    """What traced arrays hand NumPy's calls to. The module ``functions``, which is built on them, implements it."""

    def call(self, tracer: Tracer, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any: ...
    def call_ufunc(
        self, tracer: Tracer, ufunc: np.ufunc, how: str, inputs: Sequence[Any], keywords: dict[str, Any]
    ) -> Any: ...
    def method(self, value: Any, name: str) -> Any: ...
    def getitem(self, value: Any, key: Any) -> Any: ...
    def assign(self, target: Any, value: Any, key: Any = None) -> Any: ...


class Tracer(StepCall):
    """One call of a step on traced arrays: its graph so far, and the work on weights that goes before it."""

    def __init__(self, functions: NumPyFunctions, unrolls: bool = False) -> None:
        """With ``unrolls`` it makes no view and no fold, but slices for each line of a value that has axes."""
        self.functions = functions
        self.unrolls = unrolls
        self.most_runs = 1  # of any view or fold
        self.most_heads = 1  # of any product with weights
        self.spreads_a_matrix = False  # a matrix of weights multiplies so many that it was taken as any other value
        self.has_memory = False  # a constant has several axes, and the length of one may differ in the next call
        self.has_constants = False  # so any size may be that length
        self.relies_on_order = False  # a change in place went through a reshape that merged axes
        self.builder = Builder()
        self.captured: dict[str, np.ndarray[Any, Any]] = {}
        self.derived: dict[str, tuple[int, ...]] = {}
        self.preludes: list[Prelude] = []
        self.range_checks: list[RangeCheck] = []
        self.copies: dict[object, Window] = {}  # of expressions that have been computed already
        self.operations_at = Counter[str]()  # by place
        self.ranges: dict[int, np.ndarray[Any, Any]] = {}  # np.arange by length, which all values share
        self.positions: dict[int, Window] = {}  # the same, as captured tensors
        self.given_elements = 0  # of the weights and the captured arrays
        self._operations = 0

    def count(self, operations: int = 1) -> None:
        """Count operations, and refuse a step that has too many, or that has ended."""
        self._operations += operations
        self.operations_at[self.place] += operations
        if not self.is_open:
            self.refuse_kept_value()
        if max(self._operations, len(self.builder.nodes)) > MAX_OPERATIONS:
            self.refuse_size(f"a step of more than {MAX_OPERATIONS} operations", "divide it into cells")

    def indices(self, dims: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The indices of an array of these dims, for a loop that traces at least one operation at each."""
        if math.prod(dims) > MAX_OPERATIONS:
            self.count(math.prod(dims))
        return itertools.product(*map(range, dims))

    def check_width(self, units: int) -> None:
        if units > MAX_WIDTH:
            self.refuse_size(f"an array of more than {MAX_WIDTH} units a row", "divide it")

    def takes(self, pattern: Pattern | None) -> TypeGuard[Pattern]:
        """Whether to make a view or a fold by this pattern, and not slices."""
        if self.unrolls or pattern is None or pattern.runs == 1:
            return False
        self.most_runs = max(self.most_runs, pattern.runs)
        return True

    def capture(self, array: np.ndarray[Any, Any], prefix: str = CAPTURED) -> Window:
        """The window on an array from outside the step, which becomes a tensor without a gradient."""
        name = next((name for name, known in self.captured.items() if known is array), None)
        if name is None:
            name = f"{prefix}.{len(self.captured)}"
            self.captured[name] = array
            # An axis that is only broadcast holds one element.
            self.given_elements += math.prod(dim for dim, stride in zip(array.shape, array.strides) if stride)
        return whole(name, array.shape)

    def derive(self, shape: tuple[int, ...]) -> Window:
        """The window on a new tensor, which preludes must fill."""
        name = f"{DERIVED}.{len(self.derived)}"
        self.derived[name] = shape or (1,)
        return whole(name, shape)


def whole(name: str, shape: tuple[int, ...]) -> Window:
    """The window on all of a tensor. A single number is a tensor with one axis."""
    return Window.whole(name, shape) if shape else Window.whole(name, (1,))[0]
