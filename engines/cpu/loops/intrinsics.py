"""The operations on raw addresses that Python lacks, for native functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rnnl.engines.cpu.abi.signatures import fields_of, is_nested
from rnnl.engines.cpu.loops.lowering import numba_type

R = TypeVar("R")

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_I8 = ir.IntType(8)


def _operation(count: int, emit: Callable[..., Any]) -> Callable[..., int]:
    """An intrinsic on ``count`` integers, or on any number if that is negative. It gives 0 if ``emit`` gives None."""

    def typer(context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            items = [builder.extract_value(values[0], position) for position in range(len(arguments))]
            words = [_word(builder, item) for item in items]
            return emit(builder, *words) or _I64(0)

        packed = types.StarArgTuple.from_types([types.unliteral(argument) for argument in arguments])
        return (types.int64(packed), generate) if count in (-1, len(arguments)) else None

    return cast(Callable[..., int], intrinsic(typer))


def _word(builder: Any, value: Any) -> Any:
    return builder.ptrtoint(value, _I64) if isinstance(value.type, ir.PointerType) else builder.zext(value, _I64)


def _at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _call(builder: Any, address: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(_I64, [_I64] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def _stack(builder: Any, kind: Any) -> Any:
    with builder.goto_entry_block():
        return builder.alloca(kind)


def _publish(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _at(builder, address), "release", 8)


def _swap(builder: Any, address: Any, old: Any, new: Any) -> Any:
    return builder.zext(builder.extract_value(builder.cmpxchg(_at(builder, address), old, new, "seq_cst"), 1), _I64)


def _prefetch(builder: Any, address: Any, writing: int = 0) -> None:
    pointer = builder.inttoptr(address, ir.PointerType())
    _llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(writing), _I32(3), _I32(1))


def _instruction(count: int, name: str) -> Callable[..., int]:
    """One of those in ``instructions``."""
    return _operation(count, lambda builder, *words: _llvm(builder, f"rnnl.{name}", _I64, *words))


call_c = _operation(-1, _call)  # a C function at an address, on integers
address_of = _operation(1, lambda builder, address: address)
read = _operation(1, lambda builder, address: builder.load(_at(builder, address), align=1))
write = _operation(2, lambda builder, address, value: _store(builder, address, value))
write_byte = _operation(2, lambda builder, address, value: _store(builder, address, builder.trunc(value, _I8)))
read_length = _operation(1, lambda builder, address: builder.sext(_load(builder, address, _I32), _I64))
read_byte = _operation(1, lambda builder, address: builder.zext(_load(builder, address, _I8), _I64))
observe = _operation(1, lambda builder, address: builder.load_atomic(_at(builder, address), "acquire", 8))
publish = _operation(2, _publish)
compare_and_swap = _operation(3, _swap)
increment = _operation(1, lambda builder, address: builder.atomic_rmw("add", _at(builder, address), _I64(1), "release"))
prefetch = _operation(1, _prefetch)
prefetch_to_write = _operation(1, lambda builder, address: _prefetch(builder, address, 1))
pause = _instruction(0, "pause")
refetch_code = _instruction(0, "refetch_code")
float_mode = _instruction(1, "float_mode")  # of a truth value: whether it flushes denormals to zero
set_float_mode = _instruction(1, "set_float_mode")  # gives the old one
two_words = _operation(0, lambda builder: builder.ptrtoint(_stack(builder, ir.ArrayType(_I64, 2)), _I64))
four_words = _operation(0, lambda builder: builder.ptrtoint(_stack(builder, ir.ArrayType(_I64, 4)), _I64))


def _read_real(context: Any, address: Any) -> Any:
    return types.float64(types.int64), lambda context, builder, _, values: _load(builder, values[0], ir.DoubleType())


def _write_real(context: Any, address: Any, value: Any) -> Any:
    return types.none(types.int64, types.float64), lambda context, builder, _, values: _store(builder, *values)


read_real = cast(Callable[[int], float], intrinsic(_read_real))
write_real = cast(Callable[[int, float], None], intrinsic(_write_real))


def _flattened(builder: Any, signature: Any, value: Any) -> Iterator[Any]:
    for position, field in enumerate(fields_of(signature)):
        item = builder.extract_value(value, position)
        yield from _flattened(builder, field, item) if is_nested(field) else [_word(builder, item)]


def _check(signature: Any, given: Any) -> None:
    for name, field, kind in zip(signature._fields, fields_of(signature), given.types):
        if is_nested(field):
            fits = getattr(kind, "instance_class", None) is field
        elif isinstance(field, type) and field is not int:
            fits = kind == numba_type(field)
        else:  # a record may stand for its address
            fits = isinstance(kind, (types.Integer, types.Boolean) if field is int else (types.Integer, types.Record))
        if not fits:
            raise TypeError(f"{signature.__name__}.{name} must be {field}, not {kind}")
        if is_nested(field):
            _check(field, kind)


def _call_kernel(context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, values[0], *_flattened(builder, arguments.instance_class, values[1]))

    _check(arguments.instance_class, arguments)
    return types.int64(types.int64, arguments), generate


call = cast(Callable[[int, tuple[object, ...]], int], intrinsic(_call_kernel))  # a kernel, on one of ``signatures``


def record_at(kind: type[R]) -> Callable[[int], R]:
    """An intrinsic that reads an address as a record of this kind."""
    record = numba_type(cast(type, kind))

    def typer(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(record))

        return record(types.int64), generate

    return cast(Callable[[int], R], intrinsic(typer))
