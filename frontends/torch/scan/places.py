"""Where the user's step is, and what the user called there, for refusals."""

from __future__ import annotations

import contextvars
import inspect
import re
import sys
from types import FrameType
from typing import Any

from torch import fx, nn

from rnnl.base.errors import Unimplemented
from rnnl.cells.tracing.tracer import is_in_library

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "rnnl"}
_PLUMBING = ("rnnl", "torch.overrides", "torch._", "torch.utils._", "torch.fx", "torch.autograd.function")
_SPOKEN = {"__getitem__": "indexing", "__setitem__": "assignment"}

# Each is what cannot be compiled, and what to write instead.
BATCH_AS_NUMBER = "the batch size as a number", "give x.shape[0] only to view, expand or zeros, and do not use len(x)"
FROM_THE_BATCH = "a number or a shape computed from the batch size", "give it, or a multiple, only to shapes"
READS_A_VALUE = "branching on a value, or taking it out of its tensor,", "use torch.where, and keep values in tensors"
DRAWS = (
    "a random draw of this kind, or one that all rows share, as by dropout of weights,",
    "use dropout, rand_like or randn_like on a value of the rows, or rnnl.ops.categorical with such a draw",
)
CARRY_IT = "carry what changes in the state, and return what you want to keep as an output"
WRITES = "a write into a parameter, a buffer, x, the state or a constant, or with out=,", CARRY_IT
MIXES_IN_TRAINING = "batch normalization in training, which mixes rows,", "use LayerNorm, or eval()"
LAZY = "a lazy module", "call the cell once first"
HIDDEN = "TorchScript, or other code that bypasses PyTorch's Python functions,", "use the original Python code"
UNKNOWN = "this operation", "write it with those in the manual's table, or compute it outside and pass it in with x"

# While a graph of Dynamo's runs in the step's place: the user's line that its present node came from.
line_of_graph = contextvars.ContextVar[str]("line_of_graph", default="")


def refusal(place: str, what: str, instead: str) -> Unimplemented:
    return Unimplemented(f"{place}: {what} cannot be compiled; {instead}")


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def is_of_library(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", None)).partition(".")[0] in _LIBRARIES


def name_of(function: Any) -> str:
    """The name of a function of PyTorch's, or of the attribute that it gets or sets."""
    name: str = getattr(function, "__name__", str(function))
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def present_place(function: Any = None) -> str:
    """The user's innermost line that is running, and what it calls: "file:line: name"."""
    name = "" if function is None else name_of(function)
    if line_of_graph.get():
        return _joined(line_of_graph.get(), name)
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        package = str(frame.f_globals.get("__name__"))
        if package.startswith("torch") and not package.startswith(_PLUMBING) and "self" not in frame.f_locals:
            name = frame.f_code.co_name
        frame = frame.f_back
    module = present_module()
    if module:
        name = type(module).__name__
    return _joined(f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the step", name)


def _joined(line: str, name: str) -> str:
    return f"{line}: {_SPOKEN.get(name, name.removeprefix('__').removesuffix('__'))}" if name else line


def present_module() -> nn.Module | None:
    """The innermost module that the user's innermost line has called, if it is inside one."""
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame):
        owner = frame.f_locals.get("self") if frame.f_code.co_name in ("forward", "_call_impl") else None
        if isinstance(owner, nn.Module):
            return owner
        frame = frame.f_back
    return None


def line_of(node: fx.Node) -> str:
    """The user's innermost line among those that Dynamo was reading, or nothing."""
    lines = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return next((f"{file}:{line}" for file, line in reversed(lines) if not is_in_library(file)), "")


def place_of(step: Any) -> str:
    """The first line of a step, or of its ``forward``."""
    step = inspect.unwrap(step)
    code = getattr(getattr(step, "forward", step), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(step).__name__
