"""A thin layer over llvmlite, so that the kernels of both back ends read as arithmetic.

Floats are f32. Integers are signed, so ``>>`` keeps the sign, as in Python; of two widths, the result has the wider.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()

Type = Any


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def suffix(kind: Type) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + str(element_of(kind).intrinsic_name)


def _operator(integer: str, real: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        return self.function.emit(real if self._real else integer, *self._operands(other))

    return apply


def _relation(symbol: str) -> Callable[[Value, Value | float], Value]:
    """The method for a comparison. With NaN, only != holds."""

    def apply(self: Value, other: Value | float) -> Value:
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return self.function.emit(real if self._real else "icmp_signed", symbol, *self._operands(other))

    return apply


class Value:
    """A pointer, a number, a truth value, or a vector of them. Python numbers mix in as constants of its type."""

    def __init__(self, function: Emitter, raw: Any, factors: tuple[Value, Value] | None = None) -> None:
        self.function = function
        self.raw = raw
        self.type = raw.type
        self._build = function.builder
        self._real = isinstance(element_of(raw.type), ir.FloatType)
        # Adding to a product fuses the two here, not in the compiler, so that every kernel rounds a cell alike.
        self._factors = factors

    _plus, _minus, _times = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")  # integers round towards 0
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # only of counts, which are never negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _relation("<"), _relation("<="), _relation(">"), _relation(">=")
    equals, differs = _relation("=="), _relation("!=")

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def __add__(self, other: Value | float) -> Value:
        if isinstance(self.type, ir.PointerType):
            offset = other.raw if isinstance(other, Value) else I64(other)
            return self._new(self._build.gep(self.raw, [offset], source_etype=I8))
        other = self.like(other)
        for product, term in ((other, self), (self, other)):
            if product._factors:
                return self.function.intrinsic(self.function.multiply_add, *product._factors, term)
        return self._plus(other)

    def __sub__(self, other: Value | float) -> Value:
        other = self.like(other)
        return self + -other if self._factors or other._factors else self._minus(other)

    def __neg__(self) -> Value:
        if self._factors:
            return -self._factors[0] * self._factors[1]
        return self.function.negated(self) if self._real else self.function.emit("neg", self)

    def __mul__(self, other: Value | float) -> Value:
        product = self._times(other)
        return Value(self.function, product.raw, (self, self.like(other))) if self._real else product

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def select(self, then: Value, otherwise: Value | float) -> Value:
        return self.function.emit("select", self, then, then.like(otherwise))

    def at_least(self, limit: Value | float) -> Value:
        """The larger of the two. NaN passes through, here and in ``at_most`` and ``clamp``."""
        return (self < limit).select(self.like(limit), self)

    def at_most(self, limit: Value | float) -> Value:
        return (self > limit).select(self.like(limit), self)

    def clamp(self, low: Value | float, high: Value | float) -> Value:
        return self.at_least(low).at_most(high)

    def unfused(self) -> Value:
        """The same value, which a later addition will not fuse with."""
        return self._new(self.raw)

    def cast(self, operation: str, element: Type) -> Value:
        """An LLVM conversion, lane by lane."""
        kind = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return self.function.emit(operation, self, kind)

    def bits_as(self, kind: Type) -> Value:
        return self.function.emit("bitcast", self, kind)

    # Vectors and pointers are the CPU's: a GPU's thread has scalars, and addresses that are integers.

    def splat(self, lanes: int) -> Value:
        empty = ir.Constant(vector(self.type, lanes), ir.Undefined)
        return self.function.emit("insert_element", empty, self, I32(0)).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.function.emit("shuffle_vector", self, other or self, order)

    def pinned(self, in_order: bool = False) -> Value:
        """The same address, in a register of its own: LLVM would rather derive it from another in every turn."""
        return self._new(self._build.asm(ir.FunctionType(PTR, [PTR]), "", "=r,0", [self.raw], side_effect=in_order))

    def in_order(self, registers: str) -> Value:
        """The same vector, made before whatever is emitted next. Left to itself, LLVM regroups sums of integers
        until they no longer fit the registers. ``registers`` is the target's letter for those of vectors."""
        kind = ir.FunctionType(self.type, [self.type])
        return self._new(self._build.asm(kind, "", f"={registers},0", [self.raw], side_effect=True))

    def load(self, kind: Type) -> Value:
        """The value at this address. Callers' buffers may have any alignment, so none is assumed."""
        return self._new(self._build.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        self._build.store(value.raw, self.raw, align=1)

    def prefetch(self, locality: int) -> None:
        """Fetch this address into the first-level cache with locality 3, into the second with 2."""
        options = [self.function.constant(I32, number) for number in (0, locality, 1)]
        self.function.call("llvm.prefetch.p0", VOID, self, *options)

    def _new(self, raw: Any) -> Value:
        return Value(self.function, raw)

    def _operands(self, other: Value | float) -> list[Value]:
        pair = [self, self.like(other)]
        if pair[1].type == self.type:
            return pair
        wider = max((element_of(value.type) for value in pair), key=lambda kind: kind.width)
        return [value.cast("sext", wider) for value in pair]


class Variable:
    """A value that changes in a loop or a branch. The compiler keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        builder = initial.function.builder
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


class Emitter:
    """A function under construction, with its calls and control flow. Each back end extends it."""

    multiply_add = "fmuladd"  # fused wherever the target can
    converts_f16 = False  # without an instruction for it, LLVM would call a library that we lack

    def __init__(self, module: Any, name: str, parameters: Sequence[Type]) -> None:
        self.module = module
        self.raw = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self._continue_at(self.raw.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.raw.args]

    def finish(self) -> None:
        self.builder.ret_void()

    def emit(self, instruction: str, *operands: Any) -> Value:
        raws = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        return Value(self, getattr(self.builder, instruction)(*raws))

    def negated(self, x: Value) -> Value:
        return self.emit("fneg", x)

    def constant(self, kind: Type, number: float | Sequence[float]) -> Value:
        def scalar(value: float) -> Any:
            return element_of(kind)(float(value) if isinstance(element_of(kind), ir.FloatType) else value)

        if isinstance(number, Sequence):
            return Value(self, ir.Constant(kind, [scalar(value) for value in number]))
        return self.constant(kind, [number] * kind.count) if kind != element_of(kind) else Value(self, scalar(number))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.emit("call", callee, [argument.raw for argument in arguments])

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An LLVM intrinsic whose result has the type of its first argument."""
        kind = arguments[0].type
        return self.call(f"llvm.{name}.{suffix(kind)}", kind, *arguments)

    @contextmanager
    def loop(self, start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(stop.like(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.raw.append_basic_block() for _ in range(3))
        self._continue_at(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self._close_loop(self.builder.branch(test))
        self.builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """The contexts of the two branches."""
        return self.builder.if_else(condition.raw)  # type: ignore[no-any-return]

    def _close_loop(self, branch: Any) -> None:
        """A back end may leave hints on a loop's branch back."""

    def _continue_at(self, block: Any) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(block)
