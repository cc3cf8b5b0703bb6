"""Branches in a user's code that may follow a read of the data, as the read cannot change a result through them."""

from __future__ import annotations

import ast
import functools
import re
from types import CodeType, FrameType

from rnnl.frontends.importers.proof import user_code

_FORM_TEST = re.compile(
    r"\w+\.training|(torch\.)?is_tensor\(\w+\)|isinstance\(\w+, [\w.]*(Tensor|PackedSequence|tuple)\)"
)
_READERS = re.compile(
    r"isinstance|is_tensor|type|len|enumerate|zip|range|float|int|bool|str|list|tuple|dict|get|\w+Error|getLogger"
    r"|item|tolist|numpy|detach|cpu|clone|copy|size|dim|numel|abs|mean|std|var|norm|sum|a?min|a?max|any|all"
    r"|isnan|isinf|isfinite"
)
_COLLECTORS = ("append", "extend", "add", "setdefault")
_WRITING_KEYWORDS = ("out", "key", None)  # a key is a function, and None stands for **keywords


def tests_the_form(code: CodeType, line: int) -> bool:
    """Whether the line is an ``if`` that asks only for the training mode, or for the class of an argument."""
    return line in _form_testing_lines(user_code.source_of(code))


@functools.lru_cache(16)
def _form_testing_lines(source: str) -> set[int]:
    branches = (node for node in user_code.nodes_of(source) if isinstance(node, ast.If))
    return {node.lineno for node in branches if node.body[0].lineno > node.lineno and _is_form_test(node.test)}


def _is_form_test(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(map(_is_form_test, test.values))
    return bool(_FORM_TEST.fullmatch(ast.unparse(test).removeprefix("not ")))


def is_recording_hook(frame: FrameType) -> bool:
    """Whether a framework called the function, which returns nothing and writes only to records outside the call."""
    if frame.f_back is None or user_code.is_users(frame.f_back):
        return False
    code = frame.f_code
    records = _records_of(code)
    if records is None or records & {*code.co_varnames, *code.co_cellvars}:
        return False
    values = (frame.f_locals.get(name, frame.f_globals.get(name)) for name in records)
    return all(isinstance(value, dict | list | set) for value in values)


@functools.lru_cache(256)
def _records_of(code: CodeType) -> set[str] | None:
    """The names of the containers that a function writes to. None if it may have any other effect."""
    for node in user_code.nodes_of(user_code.source_of(code)):
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (code.co_name, code.co_firstlineno):
            records = {_written_by(part) for statement in node.body for part in ast.walk(statement)}
            return None if None in records else set(filter(None, records))
    return None


def _written_by(node: ast.AST) -> str | None:
    """The name of the container that a node writes to, "" if it has no effect, and None if it may have another."""
    match node:
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            return name
        case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
            return None
        case ast.AugAssign(target=ast.Name()) | ast.Return(value=ast.expr()) | ast.Yield() | ast.YieldFrom():
            return None
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _COLLECTORS:
            return re.split(r"[.\[]", ast.unparse(owner))[0]
        case ast.Call(func=function, keywords=keywords):
            name = ast.unparse(function).rpartition(".")[2]
            only_reads = _READERS.fullmatch(name) or name in user_code.LOGGERS
            return "" if only_reads and not any(keyword.arg in _WRITING_KEYWORDS for keyword in keywords) else None
    return ""
