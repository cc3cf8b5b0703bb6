"""A DataWatch on the functions of the user's that a Keras layer calls, on any back end.

Each call that such a function makes into Keras or its back end is one operation. What a back end does in native code,
unseen, leaves a tensor that the watch does not know, and refuses.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from rnnl.engines.system import forks
from rnnl.frontends.importers.keras.parts import Keras, is_keras, lineage, parts_of
from rnnl.frontends.importers.proof import operations, user_code
from rnnl.frontends.importers.proof.watch import DataWatch, Note

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "@": "matmul", "/": "div", "[]": "getitem"}
_INSTRUCTIONS = {"BINARY_SUBSCR": "getitem", "BINARY_SLICE": "getitem", "UNARY_NEGATIVE": "neg"}
_WRAPPED = ("fn", "fun", "func", "dispatch_target")  # what the frameworks' decorators call their function
_OF_LISTS = ("iter", "getitem", "len")
_NATIVE_READS = {"shape", "size", "item", "tolist", "any", "all", "max", "min", "sum"}  # on JAX and NumPy


class KerasWatch(DataWatch):
    def __init__(self, keras: Keras, layer: Any) -> None:
        super().__init__(keras.is_tensor, keras.is_variable)
        self._keras = keras
        self._parts = set(map(id, parts_of(layer)))
        self._returned: list[Any] = []  # the tensors that the user's functions have returned to Keras

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._keras.backend == "torch":  # its tensors' operators are native
                observer = forks.imported("rnnl.frontends.importers.torch.observer").WatchMode
                stack.enter_context(observer(self, is_direct_only=True))
            stack.enter_context(self._keras.uncompiled())
            stack.enter_context(self.tracing())
            yield

    def first_operation(self) -> str:
        """Raise Objection, or return the first operation of the user's that reached Keras, if there is one."""
        return self.verdict(self._returned)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        caller = frame.f_back
        is_from_user = caller is not None and caller.f_trace is not None and user_code.is_users(caller)
        if user_code.is_users(frame):
            if not is_from_user:
                self.mark(
                    [tensor for tensor in self.tensors(_arguments(frame)) if not self._is_known_or_variable(tensor)],
                    Note(),
                )
            return super()._on_call(frame, event, argument)
        if caller is None or not is_from_user or user_code.module_of(frame).startswith(("rnnl.", "torch.")):
            return None
        name = _name(frame, caller)
        arguments = _arguments(frame)
        for tensor in self.tensors(arguments):  # now, or a function of the user's further in would take it for Keras'
            self.mark(tensor, self.note_of(tensor))
        frame.f_trace_lines = False

        def on_event(frame: FrameType, event: str, result: Any) -> Any:
            if event == "return":
                self._on_operation(name, arguments, result, caller)
            return on_event

        return on_event

    def _is_known_or_variable(self, tensor: Any) -> bool:
        return self.knows(tensor) or self._keras.is_variable(tensor)

    def _on_operation(self, name: str, arguments: Sequence[Any], result: Any, frame: FrameType) -> None:
        owner = arguments[0] if arguments else None
        made = self.tensors(result)
        if id(owner) in self._parts:  # the plain layer's own method
            if made:
                self._returned += self.tensors(arguments)
            self.mark([tensor for tensor in made if not self._is_known_or_variable(tensor)], self.note_of(arguments))
        elif name == "assign" or name.startswith("assign_"):
            self.mark(owner, self.note_of(arguments))
        elif _may_pass_on(name, owner) and all(map(self._is_known_or_variable, made)):
            return
        elif made:
            if "Layer" in lineage(owner):  # Keras 2's dropout copies its input in inference
                name = "identity" if is_keras(type(owner)) and "Dropout" in lineage(owner) else type(owner).__name__
            new = [tensor for tensor in made if not self._keras.is_variable(tensor)]
            note = self.applied(name, arguments, made, frame)
            self.mark(new, note)
            if note and not note.is_provable and self._keras.backend != "torch":  # native code may read it unseen
                self.read(name, frame)
        elif result is not None and self.note_of(arguments) and not operations.DESCRIBING.fullmatch(name):
            self.read(name, frame)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        caller = frame.f_back
        if caller is None or not user_code.is_users(caller):
            self._returned += self.tensors(result)

    def _after_line(self, frame: FrameType, line: int) -> None:
        for name in user_code.names(frame.f_code, line):
            is_native = self._keras.backend in ("jax", "numpy") and name in _NATIVE_READS
            if (is_native or _is_numpy(frame.f_globals.get(name))) and self._holds_data(frame):
                self.read(name, frame, line)
        super()._after_line(frame, line)

    def _holds_data(self, frame: FrameType) -> bool:
        return self.note_of(list(filter(self.knows, self.tensors(list(frame.f_locals.values()))))) is not None


def _is_numpy(value: Any) -> bool:
    """Whether a value is NumPy or a function of it, which reads a tensor's memory with no call that could be seen."""
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] == "numpy"


def _may_pass_on(name: str, owner: Any) -> bool:
    """Whether known tensors in a result are only passed on: by a list, by Dropout in inference, or by watched code."""
    return "Layer" in lineage(owner) or name == "map_structure" or (name in _OF_LISTS and isinstance(owner, Sequence))


def _arguments(frame: FrameType) -> list[Any]:
    """The arguments of a function that has just been called, in the order of its parameters."""
    names, more, keywords, values = inspect.getargvalues(frame)
    return [*map(values.get, names), *values.get(more or "", ()), *values.get(keywords or "", {}).values()]


def _name(frame: FrameType, caller: FrameType) -> str:
    """The name of the operation as the user wrote it, and not that of a wrapper around it."""
    steps = user_code.instructions(caller.f_code, caller.f_lineno)
    step = next((step for step in reversed(steps) if step.offset <= caller.f_lasti), None)
    if step and step.opname == "BINARY_OP":
        return _OPERATORS.get(step.argrepr.removesuffix("="), step.argrepr)
    if step and step.opname == "COMPARE_OP":
        return str(step.argrepr)
    if step and step.opname in _INSTRUCTIONS:
        return _INSTRUCTIONS[step.opname]
    name = frame.f_code.co_name
    closure: Mapping[str, Any] = {variable: frame.f_locals.get(variable) for variable in frame.f_code.co_freevars}
    while function := next(filter(inspect.isfunction, map(closure.get, _WRAPPED)), None):
        name = function.__name__
        closure = inspect.getclosurevars(function).nonlocals
    return name.strip("_").removesuffix("_v2")
