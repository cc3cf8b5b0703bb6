"""Which running code is the user's own, and what its lines do."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

_FRAMEWORKS = ("rnnl", "numpy", "torch", "keras", "tf_keras", "tensorflow", "jax", "jaxlib")
_THEIR_HELPERS = ("optree", "ml_dtypes", "absl", "wrapt", "google", "typing_extensions")
_LIBRARIES = frozenset((*_FRAMEWORKS, *_THEIR_HELPERS, *sys.stdlib_module_names)) - {"__main__"}
_IMPORTERS = "rnnl.frontends.importers."
LOGGERS = ("print", "warn", "warning", "debug", "info", "error", "critical", "log")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES or module.startswith("namedtuple_")


def is_users(frame: FrameType) -> bool:
    return not is_library(module_of(frame))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and those around it, from the inside out, up to the importer's own."""
    while frame is not None and not module_of(frame).startswith(_IMPORTERS):
        yield frame
        frame = frame.f_back


def place(frame: FrameType, line: int | None = None) -> str:
    """The file, the number and the text of the line that a frame is at, for a message."""
    file = frame.f_code.co_filename
    line = line or frame.f_lineno
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f" (`{text}`)" if text else "")


def branches(code: CodeType, line: int) -> bool:
    """Whether the line chooses a way by a value. A test for None is left out, as no number can decide one."""
    # From Python 3.14 on, a subscript is a BINARY_OP.
    steps = ["BINARY_SUBSCR" if step.argrepr == "[]" else step.opname for step in instructions(code, line)]
    if ("COMPARE_OP", "BINARY_SUBSCR") in itertools.pairwise(steps):  # as in (a, b)[size > 512]
        return True
    return any("JUMP" in step and step.endswith(("TRUE", "FALSE", "OR_POP")) for step in steps)


def compares(code: CodeType, line: int) -> bool:
    return any(step.opname == "COMPARE_OP" for step in instructions(code, line))


def loops(code: CodeType, line: int) -> bool:
    return any(step.opname == "FOR_ITER" for step in instructions(code, line))


def names(code: CodeType, line: int) -> set[str]:
    """The names of the globals and attributes that the line loads."""
    kinds = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    return {step.argval for step in instructions(code, line) if step.opname in kinds}


@functools.lru_cache(256)
def instructions(code: CodeType, line: int) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.positions and step.positions.lineno == line]


def only_checks(code: CodeType, line: int) -> bool:
    """Whether the line belongs to an ``assert``, or to an ``if`` that does nothing but raise or log."""
    return line in _checking_lines(source_of(code))


def source_of(code: CodeType) -> str:
    """The text of the whole file, or an empty one if it cannot be found."""
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(16)
def nodes_of(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:  # a notebook's magic, or a file that was edited since
        return []


@functools.lru_cache(16)
def _checking_lines(source: str) -> set[int]:
    nodes = nodes_of(source)
    lines: set[int] = set()
    for node in nodes:
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_reports(node)):
            lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    for node in nodes:
        if isinstance(node, ast.Try) and node.handlers:  # there, to raise is to branch
            lines.difference_update(range(node.lineno, node.handlers[0].lineno))
    return lines


def _only_reports(branch: ast.If) -> bool:
    def logs(statement: ast.stmt) -> bool:
        call = statement.value if isinstance(statement, ast.Expr) else None
        return isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in LOGGERS

    *others, last = branch.body
    return all(map(logs, others)) and (isinstance(last, ast.Raise) or (logs(last) and not branch.orelse))
