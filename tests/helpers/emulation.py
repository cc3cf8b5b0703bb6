"""Stand-ins for instruction sets that a host may lack: the same records and kernels, with each new instruction
written out in portable IR from its definition by Intel or Arm."""

import dataclasses
import functools

from llvmlite import ir

from rnnl.engines.codegen.values import Emitter
from rnnl.engines.cpu.codegen import arm, formats, x86
from rnnl.engines.cpu.codegen.emit import F32, I8, I16, I32, Value, Variable, suffix, vector
from rnnl.engines.cpu.target import isa


def _out_of_line(instruction):
    """One function for all its uses: a tile has hundreds, and LLVM would take a minute over their copies."""

    @functools.wraps(instruction)
    def call(total, *operands):
        f, types = total.function, [value.type for value in (total, *operands)]
        name = ".".join([instruction.__name__, *map(suffix, types)])
        if name not in f.module.globals:
            body = Emitter(ir.Module(), name, [])
            body.module, body.raw = f.module, ir.Function(f.module, ir.FunctionType(total.type, types), name)
            body.raw.attributes.add("noinline")
            body.builder = ir.IRBuilder(body.raw.append_basic_block())
            body.builder.ret(instruction(*(Value(body, argument) for argument in body.raw.args)).raw)
        return f.call(name, total.type, total, *operands)

    return call


def _dot(total, left, right, count):
    """Each lane of ``total`` gains the sum of ``count`` neighbouring products."""
    products = left * right
    for first in range(count):
        total = total + products.shuffle(range(first, products.type.count, count))
    return total


def _elements(words, element, extension):
    return words.bits_as(vector(element, words.type.count * words.type.element.width // element.width)).cast(
        extension, I32
    )


@_out_of_line
def dot_s16(total, left, right):
    return _dot(total, _elements(left, I16, "sext"), _elements(right, I16, "sext"), 2)


@_out_of_line
def dot_u8_s8(total, left, right):
    return _dot(total, _elements(left, I8, "zext"), _elements(right, I8, "sext"), 4)


@_out_of_line
def dot_bf16(total, left, right):
    return _dot(total, *((_elements(side, I16, "zext") << 16).cast("bitcast", F32) for side in (left, right)), 2)


def to_bf16(values):
    return (formats.rounded(values, "bf16").cast("bitcast", I32) >> 16).cast("trunc", I16)


@_out_of_line
def sdot(total, left, right):
    return _dot(total, _elements(left, I8, "sext"), _elements(right, I8, "sext"), 4)


@_out_of_line
def smull_sadalp(total, left, right):
    return _dot(total, _elements(left, I8, "sext"), _elements(right, I8, "sext"), 2)


@_out_of_line
def smmla(total, left, right):
    """Lane 2i + j gains the product of the left's half i and the right's half j."""
    rows, columns = left.bits_as(total.type), right.bits_as(total.type)
    for word in (0, 1):
        of_i, of_j = ([2 * half + word for half in halves] for halves in ((0, 0, 1, 1), (0, 1, 0, 1)))
        total = sdot(total, rows.shuffle(of_i), columns.shuffle(of_j))
    return total


class MatrixUnit:
    def __init__(self, f):
        self._f, self._registers = f, [f.stack(1024) for _ in range(8)]

    def configure(self, rows):
        self._heights = [*rows, *[rows[0].like(16)] * (8 - len(rows))]

    def release(self):
        pass

    def _rows(self, register):
        return self._f.loop(0, self._heights[register])

    def zero(self, register):
        with self._rows(register) as row:
            (self._registers[register] + row * 64).store(self._f.constant(vector(I32, 16), 0))

    def load(self, register, address, stride, once=False):
        with self._rows(register) as row:
            (self._registers[register] + row * 64).store((address + row * stride).load(vector(I32, 16)))

    def store(self, register, address, stride):
        with self._rows(register) as row:
            (address + row * stride).store((self._registers[register] + row * 64).load(vector(I32, 16)))

    def multiply(self, operand, total, left, right):
        assert len({total, left, right}) == 3
        dot, element = (dot_u8_s8, I32) if operand == "u8" else (dot_bf16, F32)
        with self._rows(total) as row:
            place = self._registers[total] + row * 64
            sums = Variable(place.load(vector(element, 16)))
            with self._rows(right) as k:
                a = (self._registers[left] + row * 64 + k * 4).load(I32).splat(16)
                sums.value = dot(sums.value, a, (self._registers[right] + k * 64).load(vector(I32, 16)))
            place.store(sums.value)


def install(monkeypatch):
    """Make every instruction set available."""
    host = isa.AVX2 if isa.AVX2 in isa.on_host() else isa.GENERIC

    def stand_in(record):
        hosts = {name: getattr(host, name) for name in ("features", "converts_f16", "scales_exponents")}
        return record and dataclasses.replace(record, **hosts, extends=stand_in(record.extends))

    # The real AVX2 and generic sets are left out, or their kernels would be cached with the replacements inside.
    records = tuple(stand_in(record) for record in isa.ALL if record not in (isa.AVX2, isa.GENERIC))
    monkeypatch.setattr(isa, "on_host", lambda: records)
    monkeypatch.setattr(isa, "amx_is_granted", lambda: True)
    for replacement in (dot_s16, dot_u8_s8, dot_bf16, to_bf16, MatrixUnit):
        monkeypatch.setattr(x86, replacement.__name__, replacement)
    for replacement in (sdot, smull_sadalp, smmla, to_bf16):
        monkeypatch.setattr(arm, replacement.__name__, replacement)
    monkeypatch.setattr(arm, "bfdot", dot_bf16)
    monkeypatch.setattr(arm, "in_order", lambda register: register)
