"""Recording: what one call of a step has built so far, and how it refuses what cannot be compiled."""

from __future__ import annotations

import sys
import sysconfig
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rnnl.cells.errors import Error, InvalidArguments, Unimplemented
from rnnl.cells.graph import Builder, Graph
from rnnl.cells.tracing.integers import RangeCheck
from rnnl.cells.windows import Window

MAX_OPERATIONS = 10_000
CAPTURED, DERIVED = "captured", "derived"  # how the names of the tensors begin that the user does not pass


class Prelude(NamedTuple):
    """Work on weights alone, done once a call: a graph without states, over the rows of some windows."""

    graph: Graph
    inputs: tuple[Window, ...]  # each (rows, width), as is the output
    output: Window


def place_in_step() -> str:
    """The innermost line of the step that is running, outside installed libraries unless the step is in one."""
    frame: FrameType | None = sys._getframe()
    places: list[str] = []
    while frame and not (places and frame.f_globals.get("__name__") == "rnnl.cells.tracing.trace"):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("rnnl", "numpy", "functools"):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return min(places, key=lambda place: place.startswith(libraries), default="the step")


class BatchSize:
    """``shape[0]``. One trace serves every N, so it has no value, and can only go back into a shape."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._recording.refuse("the batch size as a number", "give shape[0] only to reshape, or use zeros_like")

    def __eq__(self, other: object) -> bool:
        return self is other or self._refuse()

    def __repr__(self) -> str:
        return "N"

    __index__ = __int__ = __float__ = __bool__ = __neg__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refuse
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __hash__ = __pos__ = __abs__ = __round__ = __xor__ = __rxor__ = __invert__ = bit_length = _refuse


class Recording:
    def __init__(self) -> None:
        self.builder, self.batch = Builder(), BatchSize(self)
        self.captured: dict[str, np.ndarray[Any, Any]] = {}
        self.contents: dict[str, np.ndarray[Any, Any]] = {}  # copies of those, as the step used them
        self.derived: dict[str, tuple[int, ...]] = {}
        self.preludes: list[Prelude] = []
        self.range_checks: list[RangeCheck] = []
        self.copies: dict[object, Window] = {}  # of expressions that have been computed already
        self.refusal: Error | None = None  # kept, as NumPy or the step itself may swallow it
        self.is_open = True
        self.place = ""  # for messages, if the step only replays code that is the user's
        self._operations = 0

    def refuse(self, what: str, instead: str) -> NoReturn:
        self._fail(Unimplemented(f"{self.place or place_in_step()}: {what} cannot be compiled; {instead}"))

    def reject(self, what: str) -> NoReturn:
        """For what NumPy would not do either."""
        self._fail(InvalidArguments(f"{self.place or place_in_step()}: {what}"))

    def mixes_rows(self, what: str) -> NoReturn:
        self.refuse(f"{what}, which mixes or picks rows of the batch,", "work along the last axes only")

    def count(self, operations: int = 1) -> None:
        self._operations += operations
        if not self.is_open:
            self.refuse("a value kept from an earlier call of the step", "carry it in the state")
        if max(self._operations, len(self.builder.nodes)) > MAX_OPERATIONS:
            self.refuse(f"a step of more than {MAX_OPERATIONS} operations, which is too large,", "divide it into cells")

    def capture(self, array: np.ndarray[Any, Any]) -> Window:
        """An array that the step itself changes between two uses counts as two."""
        uses = (name for name, known in self.captured.items() if known is array)
        name = next((name for name in uses if are_equal(self.contents[name], array)), None)
        if name is None:
            name = f"{CAPTURED}.{len(self.captured)}"
            self.captured[name], self.contents[name] = array, array.copy()
        return whole(name, array.shape)

    def lasting(self, name: str) -> np.ndarray[Any, Any]:
        """The captured array itself, so that later edits count, unless the step changed it after using it."""
        return self.captured[name] if are_equal(self.captured[name], self.contents[name]) else self.contents[name]

    def derive(self, shape: tuple[int, ...]) -> Window:
        name = f"{DERIVED}.{len(self.derived)}"
        self.derived[name] = shape or (1,)
        return whole(name, shape)

    def _fail(self, error: Error) -> NoReturn:
        self.refusal = self.refusal or error
        raise error


def are_equal(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def whole(name: str, shape: tuple[int, ...]) -> Window:
    """A tensor has at least one axis."""
    return Window.whole(name, shape) if shape else Window.whole(name, (1,))[0]
