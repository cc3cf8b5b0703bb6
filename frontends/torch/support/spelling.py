"""Finds the ways of calling a base class that a class derived from the user's would break, or would not be part of."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Callable, Iterator
from dis import Instruction
from types import CodeType

from torch import nn

STOCK = nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell
_NAMES = [kind.__name__ for kind in STOCK]
_FILLERS = "EXTENDED_ARG", "PUSH_NULL"
_DEEPEST = 5  # a function may be in its own closure


def with_open_super(kind: type) -> set[str]:
    """The methods with ``super(type(self), self)``, ``super(self.__class__, self)``, or a variable in that place."""

    def matches(first: Instruction, second: Instruction, third: Instruction) -> bool:
        reads_class = third.opname == "LOAD_ATTR" and third.argval == "__class__"
        is_open = reads_class or second.argval == "type" or second.opname.startswith("LOAD_FAST")
        return first.opname == "LOAD_GLOBAL" and first.argval == "super" and is_open

    return _methods_with(kind, matches)


def with_stock_call(kind: type) -> set[str]:
    """The methods with ``nn.LSTM.forward`` or ``_VF.lstm``, or their kin."""

    def matches(first: Instruction, second: Instruction, _: Instruction) -> bool:
        is_read = second.opname in ("LOAD_ATTR", "LOAD_METHOD")
        return is_read and (first.argval == "_VF" or (first.argval in _NAMES and second.argval == "forward"))

    return _methods_with(kind, matches)


def _methods_with(kind: type, matches: Callable[[Instruction, Instruction, Instruction], bool]) -> set[str]:
    """The names of the user's methods in which three successive instructions match."""
    found = set()
    for base in kind.__mro__:
        if base.__module__.startswith(("torch.nn.modules.", "rnnl.")):
            continue
        for name, member in vars(base).items():
            for code in _codes(member):
                instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
                if any(map(matches, instructions, instructions[1:], instructions[2:])):
                    found.add(name)
    return found


def _codes(member: object, depth: int = 0) -> Iterator[CodeType]:
    """The code of a member of a class, of the functions that it wraps, and of those that it defines."""
    inner: list[object] = []
    if isinstance(member, CodeType):
        yield member
        inner += member.co_consts
    elif inspect.isfunction(member):
        inner += member.__code__, getattr(member, "__wrapped__", None)
        for cell in member.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                inner.append(cell.cell_contents)
    elif isinstance(member, classmethod | staticmethod):
        inner.append(member.__func__)
    elif isinstance(member, property):
        inner += member.fget, member.fset
    for each in inner if depth < _DEEPEST else ():
        yield from _codes(each, depth + 1)
