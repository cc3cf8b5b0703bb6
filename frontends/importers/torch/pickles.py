"""Rewrites a checkpoint's pickle into what PyTorch's ``weights_only`` loader takes.

That loader knows part of protocol 2, refuses some modules' names even if they are allowed, and puts items only into
plain containers. So every foreign class or function becomes a StandIn, and whatever the pickle does to one becomes a
call of its ``__setstate__``. Nothing is unpickled here: a mistake can make the loader refuse, but not run code.
"""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from rnnl.base.errors import Unimplemented

_SHORT = 256  # a string of up to so many characters may be part of a global's name

# For each instruction that can act on a stand-in, what gathers its operands into one.
_OPERANDS = {
    "BUILD": b"",
    "REDUCE": b"",
    "NEWOBJ": b"",
    "NEWOBJ_EX": pickle.TUPLE2,
    "APPEND": pickle.TUPLE1,
    "APPENDS": pickle.TUPLE,
    "ADDITEMS": pickle.TUPLE,
    "SETITEM": pickle.TUPLE2,
    "SETITEMS": pickle.TUPLE,
}
_UNCHANGED = "MARK STOP NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT TUPLE TUPLE1 TUPLE2 TUPLE3 BINPERSID"


class StandIn(dict[Any, Any]):
    """In place of a pickled object. It holds the object's items, if that was a container, and its state."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __init__(self, name: str) -> None:
        self.name, self._state = name, None

    def __setstate__(self, change: tuple[Any, str]) -> None:
        operand, instruction = change
        if instruction == "BUILD":
            self._state = operand
        elif instruction.startswith("SETITEM"):
            self.update(zip(operand[::2], operand[1::2]))
        elif instruction.startswith("APPEND"):
            self.update(enumerate(operand, len(self)))

    def __getstate__(self) -> Any:
        return self._state


class _Entry(NamedTuple):
    """What is known of a value on the loader's stack."""

    start: int  # its first piece of code
    inert: bool = False  # a stand-in
    text: str | None = None  # a short string, or that which a tuple starts with
    code: bytes | None = None  # if the value is made anew at each use, and not memoized


class Rewriter:
    """``stand_in`` is the name under which the loader knows StandIn. Globals that ``keeps`` accepts stay."""

    def __init__(self, stand_in: str, keeps: Callable[[str], bool]) -> None:
        self._stand_in, self._keeps = stand_in, keeps
        self.replaced: dict[str, None] = {}  # the names of the others, in order

    def rewrite(self, file: IO[bytes]) -> bytes:
        """The next pickle of the file."""
        self._code = [pickle.PROTO + b"\x02"]
        self._stack: list[_Entry] = []
        self._marks: list[int] = []
        memo: dict[int, _Entry] = {}
        for instruction, operand, _ in pickletools.genops(file):
            name = instruction.name
            if name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
                index = len(memo) if operand is None else int(operand)
                memo[index] = self._stack[-1]
                if not memo[index].code:
                    self._code.append(pickle.LONG_BINPUT + index.to_bytes(4, "little"))
            elif name in ("GET", "BINGET", "LONG_BINGET") and isinstance(operand, int):
                self._push(memo[operand].code or pickle.LONG_BINGET + operand.to_bytes(4, "little"), memo[operand])
            elif name not in ("PROTO", "FRAME"):
                self._translate(instruction, operand)
        return b"".join(self._code)

    def _translate(self, instruction: pickletools.OpcodeInfo, argument: Any) -> None:
        name = instruction.name
        if name == "GLOBAL":
            self._push_global(argument.replace(" ", "."))
        elif name == "STACK_GLOBAL":
            module, member = self._pop(instruction)
            del self._code[module.start :]
            self._push_global(f"{module.text}.{member.text}")
        elif name == "EMPTY_SET" or isinstance(argument, bytes | bytearray):
            self._push(self._new_stand_in("set" if argument is None else "bytes"), _Entry(0, inert=True))
        elif argument is not None and name not in ("PERSID", "INST", "EXT1", "EXT2", "EXT4"):
            code = _constant(argument)
            is_short = isinstance(argument, str) and len(argument) <= _SHORT
            self._push(code, _Entry(0, text=argument, code=code) if is_short else _Entry(0))
        elif name in _OPERANDS or name in _UNCHANGED.split() or name == "FROZENSET":
            self._operate(instruction)
        else:
            raise Unimplemented(f"pickle's instruction {name}")

    def _operate(self, instruction: pickletools.OpcodeInfo) -> None:
        name, operands = instruction.name, self._pop(instruction)
        first = operands[0] if operands else _Entry(len(self._code))
        code = pickle.TUPLE if name == "FROZENSET" else instruction.code.encode("latin-1")
        result = _Entry(first.start)
        if name == "MARK":
            self._marks.append(len(self._stack))
        elif name == "TUPLE" and operands[1:]:
            result = _Entry(first.start, text=operands[1].text)
        elif name == "BINPERSID" and first.text == "module":  # how the old format refers to a module's class
            self._code[first.start] = self._new_stand_in("module") + self._code[first.start]
            code, result = _change(name), _Entry(first.start, inert=True)
        elif name in _OPERANDS and first.inert:
            code, result = _OPERANDS[name] + _change(name), _Entry(first.start, inert=True)
        self._code.append(code)
        self._stack.append(result)

    def _pop(self, instruction: pickletools.OpcodeInfo) -> list[_Entry]:
        takes = instruction.stack_before
        if pickletools.markobject in takes:
            bottom = self._marks.pop() - takes.index(pickletools.markobject)
        else:
            bottom = len(self._stack) - len(takes)
        operands, self._stack[bottom:] = self._stack[bottom:], []
        return operands

    def _push(self, code: bytes, entry: _Entry) -> None:
        self._stack.append(entry._replace(start=len(self._code)))
        self._code.append(code)

    def _push_global(self, name: str) -> None:
        if self._keeps(name):
            self._push(_global(name), _Entry(0))
        else:
            self.replaced[name[:_SHORT]] = None
            code = self._new_stand_in(name[:_SHORT])
            self._push(code, _Entry(0, inert=True, code=code))

    def _new_stand_in(self, name: str) -> bytes:
        return _global(self._stand_in) + _constant(name) + pickle.TUPLE1 + pickle.REDUCE


def _global(name: str) -> bytes:
    module, _, member = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{member}\n".encode()


def _constant(value: str | float) -> bytes:
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
    code = pickle.dumps(value, 2)[2:-1]
    return pickle.NONE if code.startswith(pickle.LONG4) else code  # no size or offset has hundreds of digits


def _change(instruction: str) -> bytes:
    return _constant(instruction) + pickle.TUPLE2 + pickle.BUILD
