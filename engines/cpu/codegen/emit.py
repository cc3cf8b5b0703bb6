"""A thin layer over llvmlite, so that kernels read as arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from rnnl.engines.cpu import jit

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()

Type = Any


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


class Value:
    """A pointer, an integer, a float, or a vector of numbers. Python numbers mix in as constants of its type."""

    def __init__(self, function: Function, raw: Any, factors: tuple[Value, Value] | None = None) -> None:
        self.function, self.raw, self.type = function, raw, raw.type
        self._build = function.builder
        self._real = isinstance(element_of(raw.type), ir.FloatType)
        # Adding to a product fuses the two here, not in LLVM, so that every kernel rounds a cell alike.
        self._factors = factors

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def _apply(self, integer: str, real: str, other: Value | float) -> Value:
        return self._new(getattr(self._build, real if self._real else integer)(self.raw, self.like(other).raw))

    def _new(self, raw: Any) -> Value:
        return Value(self.function, raw)

    def __add__(self, other: Value | float) -> Value:
        if isinstance(self.type, ir.PointerType):
            offset = other.raw if isinstance(other, Value) else I64(other)
            return self._new(self._build.gep(self.raw, [offset], source_etype=I8))
        other = self.like(other)
        for product, term in ((other, self), (self, other)):
            if product._factors:
                return self.function.intrinsic("fmuladd", *product._factors, term)
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        other = self.like(other)
        return self + -other if self._factors or other._factors else self._apply("sub", "fsub", other)

    def __neg__(self) -> Value:
        if self._factors:
            return -self._factors[0] * self._factors[1]
        return self._new(self._build.fneg(self.raw) if self._real else self._build.neg(self.raw))

    def __mul__(self, other: Value | float) -> Value:
        product = self._apply("mul", "fmul", other)
        return Value(self.function, product.raw, (self, self.like(other))) if self._real else product

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("sdiv", "fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __and__(self, other: Value | int) -> Value:
        return self._apply("and_", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._apply("or_", "", other)

    def __lshift__(self, bits: int) -> Value:
        return self._apply("shl", "", bits)

    def __rshift__(self, bits: int) -> Value:
        return self._apply("ashr", "", bits)

    def _compare(self, relation: str, other: Value | float) -> Value:
        compare = self._build.fcmp_ordered if self._real else self._build.icmp_signed
        return self._new(compare(relation, self.raw, self.like(other).raw))

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def select(self, then: Value, otherwise: Value | float) -> Value:
        return self._new(self._build.select(self.raw, then.raw, then.like(otherwise).raw))

    def clamp(self, low: Value | float, high: Value | float) -> Value:
        """NaN passes through."""
        raised = (self < low).select(self.like(low), self)
        return (raised > high).select(self.like(high), raised)

    def rounded(self) -> Value:
        """The same value, which a later addition will not fuse with."""
        return self._new(self.raw)

    def cast(self, operation: str, element: Type) -> Value:
        """An LLVM conversion, lane by lane."""
        kind = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return self._new(getattr(self._build, operation)(self.raw, kind))

    def bits_as(self, kind: Type) -> Value:
        return self._new(self._build.bitcast(self.raw, kind))

    def splat(self, lanes: int) -> Value:
        empty = ir.Constant(vector(self.type, lanes), ir.Undefined)
        return self._new(self._build.insert_element(empty, self.raw, I32(0))).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self._new(self._build.shuffle_vector(self.raw, (other or self).raw, order))

    def pinned(self, in_order: bool = False) -> Value:
        """The same address, in a register of its own: LLVM would rather derive it from another in every turn."""
        return self._new(self._build.asm(ir.FunctionType(PTR, [PTR]), "", "=r,0", [self.raw], side_effect=in_order))

    def in_order(self) -> Value:
        """The same vector, made before whatever is emitted next. Left to itself, LLVM regroups sums of integers
        until they no longer fit the registers."""
        kind = ir.FunctionType(self.type, [self.type])
        return self._new(self._build.asm(kind, "", "=v,0", [self.raw], side_effect=True))

    def load(self, kind: Type) -> Value:
        """Callers' buffers may have any alignment, so none is assumed."""
        return self._new(self._build.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        self._build.store(value.raw, self.raw, align=1)

    def prefetch(self, locality: int) -> None:
        """Into the first-level cache with locality 3, into the second with 2."""
        options = [self.function.constant(I32, number) for number in (0, locality, 1)]
        self.function.call("llvm.prefetch.p0", VOID, self, *options)


class Variable:
    """A value that changes in a loop; LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, builder = initial.type, initial.function.builder
        with builder.goto_entry_block():
            slot = builder.alloca(initial.type)
        self._slot = Value(initial.function, slot)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Function:
    """A function under construction. ``signature`` has a ``p`` for each pointer and an ``i`` for each integer."""

    def __init__(self, signature: str, module: Any = None, name: str = jit.ENTRY, converts_f16: bool = False) -> None:
        self.converts_f16 = converts_f16  # without an instruction for it, LLVM would call a library that we lack
        self.module = module or ir.Module()
        kind = ir.FunctionType(VOID, [PTR if letter == "p" else I64 for letter in signature])
        self.raw = ir.Function(self.module, kind, name)
        self.raw.attributes.add("nounwind")
        entry, body = self.raw.append_basic_block(), self.raw.append_basic_block()
        self.builder = ir.IRBuilder(entry)
        self.builder.branch(body)
        self.builder.position_at_end(body)
        self.arguments = [Value(self, argument) for argument in self.raw.args]

    def stack(self, size: int) -> Value:
        with self.builder.goto_entry_block():
            place = self.builder.alloca(ir.ArrayType(I8, size))
        place.align = 64
        place.type = PTR
        return Value(self, place)

    def forget_memory(self) -> None:
        self.builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def finish(self) -> None:
        self.builder.ret_void()

    def source(self) -> str:
        self.finish()
        return str(self.module)

    def constant(self, kind: Type, number: float | Sequence[float]) -> Value:
        def scalar(value: float) -> Any:
            return element_of(kind)(float(value) if isinstance(element_of(kind), ir.FloatType) else value)

        if isinstance(number, Sequence):
            return Value(self, ir.Constant(kind, [scalar(value) for value in number]))
        return self.constant(kind, [number] * kind.count) if kind != element_of(kind) else Value(self, scalar(number))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(callee, [argument.raw for argument in arguments]))

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An LLVM intrinsic whose result has the type of its first argument."""
        kind = arguments[0].type
        return self.call(f"llvm.{name}.{suffix(kind)}", kind, *arguments)

    @contextmanager
    def loop(self, start: Value | int, stop: Value, step: int = 1) -> Iterator[Value]:
        counter = Variable(stop.like(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.raw.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """Gives the contexts of the two branches."""
        return self.builder.if_else(condition.raw)  # type: ignore[no-any-return]


def suffix(kind: Type) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + str(element_of(kind).intrinsic_name)
