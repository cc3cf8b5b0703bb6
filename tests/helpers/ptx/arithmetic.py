"""What each instruction between registers computes. An opcode is compiled when first met, for all kernels."""

import functools
import math
import operator
import re

from llvmlite import ir

from .lanes import bits_of, compile_function

TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f(16|32|64)|bf16|tf32|b?f16x2")
_RELATIONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=", lo="<", ls="<=", hi=">", hs=">=")
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_SIMPLE = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_TO_INTEGER = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos"}
_FALSE = ir.IntType(1)(0)


@functools.cache
def function_for(opcode, storage, results):
    """Raises NotImplementedError for an opcode, or any modifier of it, that is not understood."""

    def emit(operands):
        instruction = _Instruction(opcode, operands, results)
        values = instruction.evaluate()
        if instruction.modifiers:
            raise NotImplementedError
        for i in range(results):
            operands.put(i, values[i] if isinstance(values, list) else values)

    return compile_function("_".join([opcode, *storage, str(results)]), storage, emit)


def _flush(x):
    word = x.view("u32")
    return word.unless((word & 0x7F800000).compare("==", 0), word & 0x80000000).view("f32")


def _widen(stored, kind):
    """A float of any format, from its bits, as f32 or f64."""
    if kind in ("bf16", "tf32"):
        return (stored.to("u32") << 32 - stored.bits).view("f32")
    return stored.view(kind).to("f64" if kind == "f64" else "f32")


def _narrow(exact, kind, rounding):
    """The bits of a float, rounded to a format."""
    unit = 1 << 13 if kind == "tf32" else 1
    if kind in ("bf16", "tf32"):
        word, dropped = exact.to("f32").view("u32"), 16 if kind == "bf16" else 13
        tie = 1 if rounding == "rna" else word >> dropped & 1
        word = (word + ((1 << dropped - 1) - 1) + tie).unless(exact.is_nan(), 0x7FFFFFFF) >> dropped
        nearest = word.to("u16") if kind == "bf16" else word << 13
    else:
        nearest = exact.to(kind).view(f"u{bits_of(kind)}")
    if rounding not in ("rz", "rm", "rp"):
        return nearest
    size, wanted = _widen(nearest, kind).to(exact.kind).call("fabs"), exact.call("fabs")
    inward = nearest.unless(size.compare(">", wanted), nearest - unit)
    outward = nearest.unless(size.compare("<", wanted), nearest + unit)
    return inward if rounding == "rz" else inward.unless(exact.compare("<" if rounding == "rm" else ">", 0), outward)


def _low_bits(like, count):
    return (~(like.like(-1) << count)).unless(count.compare(">=", like.bits), -1)


class _Instruction:
    def __init__(self, opcode, operands, results):
        self.name, *parts = opcode.split(".")
        self.kinds = [part for part in parts if TYPE.fullmatch(part)]
        self.modifiers = set(parts) - set(self.kinds)
        self.operands, self.results, self.sources = operands, results, len(operands.storage) - results
        if not self.kinds:
            raise NotImplementedError
        self.kind, self.flushes = self.kinds[-1], "f32" in self.kinds and self.take("ftz")

    def take(self, *names):
        """The modifier among these that the opcode has, if any, which is from then on understood."""
        found = next((name for name in names if name in self.modifiers), None)
        self.modifiers.discard(found)
        return found

    def raw(self, i, kind=None):
        return self.operands.get(self.results + i, kind or f"u{bits_of(self.kind)}")

    def source(self, i):
        if "f" not in self.kind:
            return self.raw(i, self.kind)
        if self.kind.endswith("x2"):
            raise NotImplementedError
        value = _widen(self.raw(i), self.kind)
        return _flush(value) if self.flushes and self.kind == "f32" else value

    def rounded(self, value, kind, rounding):
        if self.take("sat"):
            value = value.max(0).min(1)
        stored = _narrow(value, kind, rounding)
        return _flush(stored) if self.flushes and kind == "f32" else stored

    def evaluate(self):
        if special := getattr(self, "op_" + self.name, None):
            return special()
        sources = [self.source(i) for i in range(self.sources)]
        return self.floating(*sources) if "f" in self.kind else self.integer(*sources)

    def floating(self, a, b=None, c=None):
        name, rounding = self.name, self.take("rn", "rz", "rm", "rp", "approx", "full")
        if rounding in ("rz", "rm", "rp"):
            if self.kind == "f64":
                raise NotImplementedError
            a, b, c = (x and x.to("f64") for x in (a, b, c))
        if name in _SIMPLE:
            value = _SIMPLE[name](a, b)
        elif name in _FUNCTIONS:
            value = a.call(_FUNCTIONS[name])
        elif name in ("fma", "mad"):
            value = a.call("fma", b, c)
        elif name in ("rcp", "rsqrt"):
            value = a.like(1) / (a if name == "rcp" else a.call("sqrt"))
        elif name in ("min", "max"):
            value = a.call(name + "imum", b) if self.take("NaN") else getattr(a, name)(b)
        elif name == "neg":
            value = a.like(-0.0) - a
        elif name == "copysign":
            value = b.call("copysign", a)
        elif name == "tanh":  # as coarse as the hardware's, so that it cannot pass for the accurate one
            value = _widen(_narrow(a.call("tanh"), "tf32", "rn"), "tf32")
        else:
            raise NotImplementedError
        return self.rounded(value, self.kind, rounding)

    def integer(self, a, b=None, c=None):
        name = self.name
        if name in ("mul", "mad"):
            part, double = self.take("lo", "hi", "wide"), f"{a.kind[0]}{2 * a.bits}"
            product = a * b if part == "lo" else a.to(double) * b.to(double)
            product = (product >> a.bits).to(a.kind) if part == "hi" else product
            return product if name == "mul" else product + self.raw(2, product.kind)
        if name in ("div", "rem"):  # the host would trap on x / 0 and on the lowest number / -1, even in idle lanes
            by_zero, negates = b.compare("==", 0), b.compare("==", -1 if a.kind[0] == "s" else 0)
            b = b.unless(by_zero | negates, 1)
            return ((a / b).unless(negates, a.like(0) - a) if name == "div" else a % b).unless(by_zero, -1)
        if name in ("shl", "shr"):
            count = self.raw(1, "u32")
            capped = count.min(a.bits - 1).to(a.kind)
            shifted = a << capped if name == "shl" else a >> capped
            return shifted if a.kind[0] == "s" else shifted.unless(count.compare(">=", a.bits), 0)
        if name in _SIMPLE or name in _LOGIC:
            return (_SIMPLE | _LOGIC)[name](a, b)
        others = {
            "min": lambda: a.min(b),
            "max": lambda: a.max(b),
            "not": lambda: ~a,
            "cnot": lambda: a.compare("==", 0).to(a.kind),
            "neg": lambda: a.like(0) - a,
            "abs": lambda: a.call("abs", flags=[_FALSE]),
            "popc": lambda: a.call("ctpop"),
            "clz": lambda: a.call("ctlz", flags=[_FALSE]),
            "brev": lambda: a.call("bitreverse"),
        }
        if name not in others:
            raise NotImplementedError
        return others[name]()

    def op_mov(self):
        bits = bits_of(self.kind)
        if self.sources > 1:
            step = bits // self.sources
            parts = [self.raw(i, f"u{step}").to(f"u{bits}") << i * step for i in range(self.sources)]
            return functools.reduce(operator.or_, parts)
        if self.results > 1:
            return [self.raw(0) >> i * bits // self.results for i in range(self.results)]
        return self.raw(0, self.kind if self.kind[0] == "s" else None)

    def op_selp(self):
        return self.raw(1).unless(self.raw(2, "pred"), self.raw(0))

    def op_setp(self):
        a, b = self.source(0), self.source(1)
        name = self.take(*_RELATIONS, *(name + "u" for name in _RELATIONS), "nan", "num")
        if name in ("nan", "num"):
            holds = (a.is_nan() | b.is_nan()) ^ int(name == "num")
        elif name:
            holds = a.compare(_RELATIONS[name[:2]], b, unordered=len(name) == 3)
        else:
            raise NotImplementedError
        logic = self.take(*_LOGIC)
        return [_LOGIC[logic](x, self.raw(2, "pred")) if logic else x for x in (holds, ~holds)]

    def op_testp(self):
        nan, infinite = self.source(0).is_nan(), self.source(0).call("fabs").compare("==", math.inf)
        tests = {"notanumber": nan, "number": ~nan, "infinite": infinite, "finite": ~(nan | infinite)}
        return tests[self.take(*tests)]

    def op_set(self):
        holds = self.op_setp()[0]
        return holds.to("f32") if self.kinds[0] == "f32" else holds.view("s1").to("s32")

    def op_cvt(self):
        if len(self.kinds) != 2:
            raise NotImplementedError
        kind, values = self.kinds[0], [self.source(i) for i in range(self.sources)]
        if mode := self.take(*_TO_INTEGER):
            values = [values[0].call(_TO_INTEGER[mode])]
        if "f" not in kind:
            value = values[0]
            if self.take("sat") and "f" not in self.kind:
                magnitude = 1 << bits_of(kind) - (kind[0] == "s")
                value = value.to("s128").min(magnitude - 1).max(-magnitude if kind[0] == "s" else 0)
            return value.to(kind)
        rounding = self.take("rn", "rna", "rz", "rm", "rp")
        if "f" not in self.kind:
            values = [values[0].to(kind if rounding == "rn" and kind == "f32" else "f64")]
        if self.take("relu"):
            values = [value.call("maximum", 0) for value in values]
        if kind.endswith("x2"):
            upper, lower = (_narrow(value, kind[:-2], rounding).to("u32") for value in values)
            return upper << 16 | lower
        return self.rounded(values[0], kind, rounding)

    def field(self, first):
        return [(self.raw(i, "u32") & 255).to(f"u{bits_of(self.kind)}") for i in (first, first + 1)]

    def op_bfe(self):
        a, (start, length) = self.source(0), self.field(1)
        inside = _low_bits(start, length.min(start.like(a.bits) - start.min(a.bits)))
        value = a >> start.min(a.bits - 1) & inside
        if a.kind[0] != "s":
            return value
        negative = (a >> (start + length - 1).min(a.bits - 1) & 1).compare("!=", 0) & length.compare("!=", 0)
        return value.unless(negative, value | ~inside)

    def op_bfi(self):
        base, (start, length) = self.raw(1), self.field(2)
        inside = _low_bits(base, length) << start
        return (base & ~inside | self.raw(0) << start & inside).unless(start.compare(">=", base.bits), base)

    def op_bfind(self):
        a = self.source(0)
        zeros = (a ^ a >> a.bits - 1 if a.kind[0] == "s" else a).call("ctlz", flags=[_FALSE])
        return (zeros if self.take("shiftamt") else a.like(a.bits - 1) - zeros).unless(zeros.compare("==", a.bits), -1)

    def pair(self):
        return self.raw(1).to("u64") << 32 | self.raw(0).to("u64")

    def op_prmt(self):
        pair, result = self.pair(), self.raw(0).like(0)
        for i in range(4):
            selector = self.raw(2) >> 4 * i
            byte = (pair >> ((selector & 7) * 8).to("u64")).to("u32") & 255
            result |= byte.unless((selector & 8).compare("!=", 0), (byte >> 7) * 255) << 8 * i
        return result

    def op_shf(self):
        count = (self.raw(2).min(32) if self.take("clamp", "wrap") == "clamp" else self.raw(2) & 31).to("u64")
        return (self.pair() << count >> 32 if self.take("l", "r") == "l" else self.pair() >> count).to("u32")

    def op_lop3(self):
        a, b, c, table = map(self.raw, range(4))
        result = a.like(0)
        for i in range(8):
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) & (table >> i & 1) * -1
        return result

    def op_dp4a(self):
        total = self.raw(2)
        for i in range(4):
            a, b = (self.raw(j, self.kinds[j]) << 24 - 8 * i >> 24 for j in range(2))
            total += a * b
        return total

    def op_activemask(self):
        return self.operands.active.ballot()

    def op_vote(self):
        self.take("sync")
        members = self.raw(1, "u32")
        votes = self.raw(0, "pred").ballot() & members
        every, none = votes.compare("==", members), votes.compare("==", 0)
        return {"all": every, "any": ~none, "uni": every | none, "ballot": votes}[
            self.take("all", "any", "uni", "ballot")
        ]

    def op_redux(self):
        self.take("sync")
        self.name, values, members = self.take("add", "min", "max", *_LOGIC), self.source(0), self.raw(1, "u32")
        total, lane = values, members.like(list(range(32)))
        for distance in range(1, 32):
            others = values.new(
                values.builder.shuffle_vector(
                    values.value, values.value, lane.like([i ^ distance for i in range(32)]).value
                )
            )
            total = total.unless((members >> (lane ^ distance) & 1).compare("!=", 0), self.integer(total, others))
        return total

    def op_shfl(self):
        self.take("sync")
        a, b, c, members = (self.raw(i, "s32") for i in range(4))
        lane, b, segment, mode = a.like(list(range(32))), b & 31, c >> 8 & 31, self.take("up", "down", "bfly", "idx")
        bound = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        valid = source.compare(">=" if mode == "up" else "<=", bound)
        source = lane.unless(valid, source)
        return [a.gather(source).unless((members >> source & 1).compare("==", 0), -1), valid]  # poison from outsiders
