"""Values of 32 lanes as LLVM vectors, with Python's operators, and the compiler of functions over them."""

import functools

import llvmlite.binding as llvm
from llvmlite import ir

I32, I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}


def bits_of(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfstu"))


def vector(kind):
    return ir.VectorType(_FLOATS[bits_of(kind)] if kind[0] == "f" else ir.IntType(bits_of(kind)), 32)


def _operator(unsigned, signed=None, floating=None):
    def apply(self, other):
        name = {"s": signed, "f": floating}.get(self.kind[0]) or unsigned
        return self.new(getattr(self.builder, name)(self.value, self.like(other).value))

    return apply


class Lanes:
    """`kind` is "pred", or f, s, u or b and a number of bits."""

    def __init__(self, builder, value, kind):
        self.builder, self.value, self.kind, self.bits = builder, value, kind, bits_of(kind)

    __add__, __sub__, __mul__ = (_operator(name, floating="f" + name) for name in ("add", "sub", "mul"))
    __truediv__, __mod__ = _operator("udiv", "sdiv", "fdiv"), _operator("urem", "srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr", "ashr")

    def __invert__(self):
        return self ^ -1

    def new(self, value, kind=None):
        return Lanes(self.builder, value, kind or self.kind)

    def like(self, other):
        """A number for all lanes, or a list with one for each, in this kind."""
        if isinstance(other, Lanes):
            return other
        return self.new(ir.Constant(vector(self.kind), other if isinstance(other, list) else [other] * 32))

    def compare(self, relation, other, unordered=False):
        b = self.builder
        floating = b.fcmp_unordered if unordered else b.fcmp_ordered
        compare = {"f": floating, "s": b.icmp_signed}.get(self.kind[0], b.icmp_unsigned)
        return self.new(compare(relation, self.value, self.like(other).value), "pred")

    def is_nan(self):
        return self.compare("!=", self, unordered=True)

    def unless(self, condition, other):
        return self.new(self.builder.select(condition.value, self.like(other).value, self.value))

    def view(self, kind):
        return self.new(self.builder.bitcast(self.value, vector(kind)), kind)

    def to(self, kind):
        """C's conversion, except that floats saturate on their way to integers."""
        grows, signed = bits_of(kind) > self.bits, self.kind[0] == "s"
        if self.kind[0] == "f" and kind[0] != "f":
            return self.call("fptosi.sat" if kind[0] == "s" else "fptoui.sat", result=kind)
        if self.kind[0] == "f":
            name = "fpext" if grows else "fptrunc"
        elif kind[0] == "f":
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if grows else "trunc"
        return self.new(getattr(self.builder, name)(self.value, vector(kind)), kind)

    def call(self, intrinsic, *others, result=None, flags=()):
        kinds = [result, self.kind] if result else [self.kind]
        name = ".".join(["llvm", intrinsic] + [f"v32{'f' if k[0] == 'f' else 'i'}{bits_of(k)}" for k in kinds])
        args = [self.value, *(self.like(other).value for other in others), *flags]
        module, signature = self.builder.module, ir.FunctionType(vector(kinds[0]), [arg.type for arg in args])
        return self.new(
            self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), args), result
        )

    def min(self, other):
        return self.call({"f": "minimumnum", "s": "smin"}.get(self.kind[0], "umin"), other)

    def max(self, other):
        return self.call({"f": "maximumnum", "s": "smax"}.get(self.kind[0], "umax"), other)

    def gather(self, sources):
        b, result = self.builder, self.value
        for lane in map(I32, range(32)):
            result = b.insert_element(
                result, b.extract_element(self.value, b.extract_element(sources.value, lane)), lane
            )
        return self.new(result)

    def ballot(self):
        """A predicate's 32 bits, in every lane."""
        b, zeros = self.builder, ir.Constant(vector("u32"), None)
        first = b.insert_element(zeros, b.bitcast(self.value, I32), I32(0))
        return self.new(b.shuffle_vector(first, zeros, zeros), "u32")


class Operands:
    """The registers of one instruction, inside a new function (registers, operands, active lanes) of the module.

    `storage` has the kind that each is stored as: "pred", "u32" or "u64".
    """

    def __init__(self, module, name, storage):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), name)
        self.builder, self.storage = ir.IRBuilder(function.append_basic_block()), storage
        self._registers, self._offsets, active = function.args
        self.active = Lanes(self.builder, self.builder.bitcast(self.builder.trunc(active, I32), vector("pred")), "pred")

    def _pointer(self, i):
        b = self.builder
        offset = b.load(b.inttoptr(b.add(self._offsets, I64(8 * i)), I64.as_pointer()))
        stored = I32 if self.storage[i] == "pred" else vector(self.storage[i])
        return b.inttoptr(b.add(self._registers, offset), stored.as_pointer())

    def get(self, i, kind):
        stored = self.builder.bitcast(self.builder.load(self._pointer(i), align=4), vector(self.storage[i]))
        return Lanes(self.builder, stored, self.storage[i]).to(f"u{bits_of(kind)}").view(kind)

    def put(self, i, lanes):
        integer = lanes.view(f"u{lanes.bits}") if lanes.kind[0] == "f" else lanes
        value, b = integer.to(self.storage[i]), self.builder
        with b.if_else(b.icmp_signed("==", b.bitcast(self.active.value, I32), I32(-1)), likely=True) as (whole, part):
            with whole:  # a masked store would stall the next instruction's load
                self._store(i, value.value)
            with part:
                self._store(i, self.get(i, self.storage[i]).unless(self.active, value).value)

    def _store(self, i, value):
        self.builder.store(
            self.builder.bitcast(value, I32) if self.storage[i] == "pred" else value, self._pointer(i), 4
        )


@functools.cache
def _engine():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def compile_function(name, storage, emit):
    """The address of a function whose body is `emit(operands)`."""
    module = ir.Module()
    operands = Operands(module, name, storage)
    emit(operands)
    operands.builder.ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    _engine().add_module(parsed)
    _engine().finalize_object()
    return _engine().get_function_address(name)
