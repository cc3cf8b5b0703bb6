"""A Watch on the functions of the user's that a Keras layer calls, on any back end.

Each call that such a function makes into Keras or its back end is one operation. What a back end does in native code,
unseen, leaves a tensor that the watch does not know, and refuses.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from rnnl.engines.runtime import forks
from rnnl.frontends.models import operations, user_code
from rnnl.frontends.models.keras_parts import Keras, lineage, parts_of
from rnnl.frontends.models.watch import Note, Watch

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "@": "matmul", "/": "div", "[]": "getitem"}
_INSTRUCTIONS = {"BINARY_SUBSCR": "getitem", "BINARY_SLICE": "getitem", "UNARY_NEGATIVE": "neg"}
_NATIVE_READS = {"shape", "size", "item", "tolist", "any", "all", "max", "min", "sum"}


class KerasWatch(Watch):
    def __init__(self, keras: Keras, layer: Any) -> None:
        super().__init__(keras.is_tensor, keras.is_variable)
        self._keras = keras
        self._parts = set(map(id, parts_of(layer)))
        self._handed_back: list[Any] = []  # the tensors that the user's functions have returned to Keras

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._keras.backend == "torch":  # its tensors' operators are native
                observer = forks.imported("rnnl.frontends.models.torch_watch").Observer
                stack.enter_context(observer(self, is_direct_only=True))
            stack.enter_context(self.tracing())
            yield

    def first_operation(self) -> str:
        """Raise Objection, or return the first operation of the user's that reached Keras, if there is one."""
        return self.verdict(self._handed_back)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        caller = frame.f_back
        is_from_user = caller is not None and caller.f_trace is not None and user_code.is_users(caller)
        if user_code.is_users(frame):
            if not is_from_user:
                self.mark([tensor for tensor in self.tensors(_arguments(frame)) if not self._is_old(tensor)], Note())
            return super()._on_call(frame, event, argument)
        if caller is None or not is_from_user or user_code.module_of(frame).startswith(("rnnl.", "torch.")):
            return None
        name = _name(frame, caller)
        arguments = _arguments(frame)
        frame.f_trace_lines = False

        def on_event(frame: FrameType, event: str, result: Any) -> Any:
            if event == "return":
                self._on_operation(name, arguments, result, caller)
            return on_event

        return on_event

    def _is_old(self, tensor: Any) -> bool:
        return self.knows(tensor) or self._keras.is_variable(tensor)

    def _on_operation(self, name: str, arguments: Sequence[Any], result: Any, frame: FrameType) -> None:
        owner = arguments[0] if arguments else None
        made = self.tensors(result)
        if id(owner) in self._parts:  # the plain layer's own method
            self._handed_back += self.tensors(arguments) if made else []
            self.mark([tensor for tensor in made if not self._is_old(tensor)], self.note_of(arguments))
        elif name == "assign" or name.startswith("assign_"):
            self.mark(owner, self.note_of(arguments))
        elif ("Layer" in lineage(owner) or name == "map_structure") and all(map(self._is_old, made)):
            return  # it passes its input on, as Dropout does in inference, or it calls user code that was watched
        elif made:
            name = type(owner).__name__ if "Layer" in lineage(owner) else name
            new = [tensor for tensor in made if not self._keras.is_variable(tensor)]
            self.mark(new, self.applied(name, arguments, made, frame))
        elif result is not None and self.note_of(arguments) and not operations.DESCRIBING.fullmatch(name):
            self.read(name, frame)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        caller = frame.f_back
        if caller is None or not user_code.is_users(caller):
            self._handed_back += self.tensors(result)

    def _after_line(self, frame: FrameType, line: int) -> None:
        if self._keras.backend in ("jax", "numpy"):  # their arrays answer natively
            names = {str(step.argval) for step in user_code.instructions(frame.f_code, line) if "LOAD" in step.opname}
            for name in names & _NATIVE_READS:
                self.read(name, frame, line)
        super()._after_line(frame, line)


def _arguments(frame: FrameType) -> list[Any]:
    """Those of a function that has just been called, in the order of its parameters."""
    names, more, keywords, values = inspect.getargvalues(frame)
    return [*map(values.get, names), *values.get(more or "", ()), *values.get(keywords or "", {}).values()]


def _name(frame: FrameType, caller: FrameType) -> str:
    """That of the operation as the user wrote it, and not that of a wrapper around it."""
    steps = user_code.instructions(caller.f_code, caller.f_lineno)
    step = next((step for step in reversed(steps) if step.offset <= caller.f_lasti), None)
    if step and step.opname == "BINARY_OP":
        return _OPERATORS.get(step.argrepr.removesuffix("="), step.argrepr)
    if step and step.opname == "COMPARE_OP":
        return step.argrepr
    if step and step.opname in _INSTRUCTIONS:
        return _INSTRUCTIONS[step.opname]
    wrapped = (frame.f_locals.get(name) for name in frame.f_code.co_freevars)
    name: str = next((each.__name__ for each in wrapped if inspect.isfunction(each)), frame.f_code.co_name)
    return name.strip("_").removesuffix("_v2")
