"""Numba's type inference and lowering, without its back end.

Left to itself, Numba optimizes each function with all that it calls and makes machine code of it, which takes as
long as everything else. We need only the IR: ``jit`` optimizes the whole once.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import binding
from numba import types
from numba.core import codegen, compiler, compiler_lock, compiler_machinery, typed_passes, untyped_passes
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from rnnl.engines.cpu.loops import instructions
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.isa import X86

F = TypeVar("F", bound=Callable[..., Any])

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    typed_passes.NopythonTypeInference,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("rnnl")
        for step in _PASSES:
            manager.add_pass(step, step.name())
        manager.finalize()
        return [manager]


class _Library(codegen.CodeLibrary):  # type: ignore[misc]
    """Keeps one function's IR as it comes, and the libraries that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.callees: list[Any] = []

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def add_ir_module(self, module: Any) -> None:
        self._source = str(module)

    def get_llvm_str(self) -> str:
        return self._source

    finalize = get_function = get_asm_str = None


class _Record(types.Record):  # type: ignore[misc]
    def __repr__(self) -> str:
        """Numba formats its types all the time, for errors that it then does not raise."""
        return "record"


register_model(_Record)(models.RecordModel)


@functools.cache
def numba_type(annotation: Any) -> Any:
    if issubclass(annotation, ctypes.Structure):
        fields = [
            (name, {"type": numba_type(kind), "offset": getattr(annotation, name).offset})
            for name, kind, *_ in annotation._fields_
        ]
        return _Record(fields, ctypes.sizeof(annotation), True)
    if issubclass(annotation, tuple):
        return types.NamedUniTuple(types.int64, len(annotation.__annotations__), annotation)
    return {bool: types.boolean, ctypes.c_float: types.float32}.get(annotation, types.int64)


@functools.cache
def _typing_context() -> Any:
    """A copy of Numba's that remembers its answers: for every ``+``, Numba tries each of NumPy's meanings first."""
    shared = cpu_target.typing_context
    context, resolve = copy.copy(shared), functools.cache(lambda *call: shared.resolve_function_type(*call, {}))
    context.resolve_function_type = lambda function, arguments, keywords: (
        shared.resolve_function_type(function, arguments, keywords) if keywords else resolve(function, tuple(arguments))
    )
    return context


_lowered: dict[Any, Any] = {}


def native(function: F) -> F:
    """Lower now, for the annotated arguments: integers, records and named tuples of integers.

    The result can be called only from another native function.
    """
    arguments = tuple(numba_type(hint) for name, hint in typing.get_type_hints(function).items() if name != "return")
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    contexts, library = (_typing_context(), cpu_target.target_context), _Library(function.__name__)
    with compiler_lock.global_compiler_lock:
        lowered = compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library, _Pipeline)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([library])
        items = [builder.extract_value(values[0], position) for position in range(len(arguments))]
        # Nothing here raises, so there is no status to check.
        return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, items)[1]

    def typer(context: Any, *given: Any) -> Any:
        return lowered.signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    callee = intrinsic(typer)
    _lowered[callee] = lowered
    return cast(F, callee)


def export(function: Any, x86: bool = X86) -> str:
    """The IR of a native function and all that it calls, with an entry point that C can call."""
    lowered = _lowered[function]
    arguments = ", ".join(
        f"{'i64' if kind == types.int64 else 'ptr'} %a{position}"
        for position, kind in enumerate(lowered.signature.args)
    )
    entry = f"""define i64 @{jit.ENTRY}({arguments}) {{
        %result = alloca i64
        %exception = alloca ptr
        call i32 @"{lowered.fndesc.mangled_name}"(ptr %result, ptr %exception, {arguments})
        %value = load i64, ptr %result
        ret i64 %value
    }}"""
    context, libraries = binding.create_context(), [lowered.library]
    module = binding.parse_assembly(f"{lowered.library.get_llvm_str()}\n{entry}", context)
    for library in libraries:
        for callee in getattr(library, "callees", ()):  # Numba's own libraries hold their callees
            if callee not in libraries:
                libraries.append(callee)
                module.link_in(binding.parse_assembly(callee.get_llvm_str(), context))
    own = binding.parse_assembly(instructions.X86_64 if x86 else instructions.ARM64, context)
    own.triple, own.data_layout = module.triple, module.data_layout
    module.link_in(own)
    return str(module)
