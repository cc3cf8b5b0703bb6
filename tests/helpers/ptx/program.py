"""Translates one entry of a PTX module into the table that the scheduler runs."""

import re
import struct

import numpy as np

from . import machine as m
from .arithmetic import TYPE, function_for
from .lanes import bits_of

_VARIABLE = re.compile(
    r"(\.extern\s+)?\.(global|const|shared|local)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+([\w$]+)(?:\[(\d*)\])?\s*(?:=([^;]*))?;"
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+)\s*:(?!:)|\.loc\s[^\n]*|([^;]+);)")
_SPACES = {"global": m.GLOBAL, "const": m.GLOBAL, "local": m.GLOBAL, "shared": m.SHARED, "shared::cta": m.SHARED}
_HINTS = re.compile(r"nc|volatile|weak|relaxed|c[agsv]|lu|w[bt]|cta|gpu|sys|L[12]::(?!cache_hint)\w+|v[24]")
_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.([fs]32)\.(\w+)\.(\w+)\.\2")
_LDMATRIX = {"sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "b16"}


class Fault(Exception):
    """A kernel or a launch did something illegal, or something whose result a GPU leaves undefined."""


def _literal(text, kind):
    """The bits of a number in an instruction of this type."""
    if text[:2] in ("0f", "0F") or (text[:2] in ("0d", "0D") and kind != "f32"):
        return int(text[2:], 16)
    if text[:2] in ("0d", "0D"):
        return float_bits(struct.unpack(">d", bytes.fromhex(text[2:]))[0], kind)
    return float_bits(float(text), kind) if "." in text else int(text.rstrip("U"), 0)


def float_bits(value, kind):
    return int(np.array(value, f"f{bits_of(kind) // 8}").view(f"u{bits_of(kind) // 8}"))


class Program:
    """`place(data)` puts the module's global and constant arrays on the device, and returns the address."""

    def __init__(self, ptx, entry_name, place):
        ptx = re.sub(r"//[^\n]*|/\*.*?\*/", lambda comment: "\n" * comment[0].count("\n"), ptx, flags=re.S)
        entries = {entry[1]: entry for entry in re.finditer(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)\{", ptx)}
        if entry_name is None and len(entries) == 1:
            (entry_name,) = entries
        if entry_name not in entries:
            raise Fault(f"cannot choose the entry {entry_name!r} among {list(entries)}")
        entry, depth = entries[entry_name], 1
        for brace in re.compile("[{}]").finditer(ptx, entry.end()):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                break
        body = ptx[entry.end() : brace.start()]
        self.name, self.target = entry_name, int(re.search(r"\.target\s+sm_(\d+)", ptx)[1])
        self.bounds = {k: list(map(int, v.split(","))) for k, v in re.findall(r"\.(\w+ntid)\s+([\d, ]+)", entry[3])}

        self._size, self._registers, self._families, self._constants, self._symbols = 0, {}, {}, {}, {"WARP_SZ": 32}
        self._registers = {name: self._reserve("u32") for name in m.SPECIAL}
        self._registers["_"] = self._reserve("u64")
        self.params = []  # (type, register)
        for kind, name in re.findall(r"\.param\s+\.(\w+)[^,]*?([\w$]+)\s*(?:,|$)", entry[2] or ""):
            self._registers[name] = self._reserve("u64")
            self.params.append((kind, self._registers[name][0]))
        self.shared, self.local_bytes = [], 0  # (start, end) of each static array; the dynamic one comes before them
        for variable in _VARIABLE.finditer(ptx):
            if variable[5] in body:
                self._declare(*variable.groups(), place)

        self._rows, self.lines, self._labels, self._jumps, self._tables = [], [], {}, [], {}
        self._translate(body, ptx.count("\n", 0, entry.end()) + 1)
        self.code = np.array(self._rows, np.int64)
        self.registers = np.full(self._size, 0xFF, np.uint8)  # NaN in every format, until written
        for (value, _), (offset, storage) in self._constants.items():
            lanes = np.full(
                32, -(value & 1) if storage == "pred" else value % 2**64, "i4" if storage == "pred" else "u8"
            )
            lanes = lanes.astype("u8" if storage == "u64" else "u4").view("u1")
            self.registers[offset : offset + lanes.size] = lanes

    def _declare(self, extern, space, alignment, kind, name, count, initial, place):
        size = bits_of(kind) // 8
        nbytes = size * int(count or 1)
        if space == "local":
            self._symbols[name] = (m.LOCAL_SEGMENT << 32) + self.local_bytes
            self.local_bytes += -(-nbytes // 16) * 16
        elif space == "shared" and extern:
            self._symbols[name] = m.FIRST_SHARED << 20
        elif space == "shared":
            start = int(alignment or size)  # no better aligned than it asks to be
            self.shared.append((start, start + nbytes))
            self._symbols[name] = (m.FIRST_SHARED + len(self.shared) << 20) + start
        else:
            values = [_literal(text, kind) % 256**size for text in re.findall(r"[^\s,{}]+", initial or "")]
            self._symbols[name] = place(np.array(values, f"u{size}").tobytes().ljust(nbytes, b"\0"))

    def _translate(self, body, line):
        position, label = 0, None
        for match in _STATEMENT.finditer(body):
            if match[1]:
                label = match[1]
                self._labels[label] = len(self._rows)
            elif text := " ".join((match[2] or "").split()):
                line, position = line + body.count("\n", position, match.start(2)), match.start(2)
                self._where = f"line {line} `{text}`"
                try:
                    self._statement(text, label)
                except (NotImplementedError, LookupError, ValueError) as error:
                    advice = "; inline the function" if text.startswith(("call", "st.param")) else ""
                    raise Fault(f"unknown instruction in {self.name}, {self._where}{advice}") from error
        self._where = "the end"
        self._emit(m.EXIT)
        for row, label in self._jumps:
            row[m.TARGET] = self._labels[label]

    def _reserve(self, storage):
        offset = self._size
        self._size += 256 if storage == "u64" else 128
        return offset, storage

    def _operand(self, text, kind="u32"):
        """(offset, storage) of a register, or of a constant of this type."""
        if text in self._registers:
            return self._registers[text]
        if family := self._families.get(text.rstrip("0123456789")):
            self._registers[text] = self._reserve(family)
            return self._registers[text]
        if text[0] == "!":
            self._compute("not.pred", [negated := self._reserve("pred")], [self._operand(text[1:])])
            return negated
        symbol, _, offset = text.partition("+")
        value = self._symbols[symbol] + int(offset or 0) if symbol in self._symbols else _literal(text, kind)
        key = value, _storage(kind)
        if key not in self._constants:
            self._constants[key] = self._reserve(key[1])
        return self._constants[key]

    def _tagged(self, text, kind="u64"):
        offset, storage = self._operand(text, kind)
        return offset + (storage == "u64")

    def _address(self, text):
        base, _, offset = text.strip("[]").replace(" ", "").partition("+")
        return [self._tagged(base), int(offset or "0", 0)]

    def _emit(self, kind, operands=(), target=0, members=None):
        mask = m.NO_REGISTER if members is None else self._operand(members)[0]
        row = [kind, m.NO_REGISTER, 0, mask, target, *operands]
        self._rows.append(row + [0] * (m.ROW - len(row)))
        self.lines.append(self._where)
        return self._rows[-1]

    def _compute(self, opcode, results, sources, members=None):
        offsets, storage = zip(*results, *sources)
        self._emit(m.COMPUTE, offsets, function_for(opcode, storage, len(results)), members)

    def _statement(self, text, label):
        if declaration := re.match(r"\.reg ?\.(\w+) (.*)", text):
            for name, family in re.findall(r"([^\s,<]+)(<\d+>)?", declaration[2]):
                if family:
                    self._families[name] = _storage(declaration[1])
                else:
                    self._registers[name] = self._reserve(_storage(declaration[1]))
        elif text.startswith(".branchtargets"):
            self._tables[label] = re.findall(r"[^\s,]+", text)[1:]
        elif text[0] != ".":
            negated, guard, opcode, rest = re.match(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)", text).groups()
            groups = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^\s,]+", rest.replace(" | ", "|"))
            first = len(self._rows)
            self._instruction(opcode, [[g] if g[0] == "[" else re.findall(r"[^\s,{}|]+", g) for g in groups])
            if guard:
                self._guard(first, self._operand(guard)[0], m.WHOLE_WARP if negated else 0)

    def _guard(self, first, predicate, flip):
        row = self._rows[first]
        if len(self._rows) > first + 1 or row[m.MEMBERS] != m.NO_REGISTER or row[m.KIND] == m.BARRIER:
            row, flip = self._emit(m.BRANCH, target=len(self._rows) + 1), flip ^ m.WHOLE_WARP  # the others jump over it
            self._rows.insert(first, self._rows.pop())
        row[m.GUARD], row[m.GUARD_FLIP] = predicate, flip

    def _instruction(self, opcode, groups):
        name, *parts = opcode.split(".")
        flat = [text for group in groups for text in group]
        kinds = [part for part in parts if TYPE.fullmatch(part)]
        if name == "bra":
            self._jumps.append((self._emit(m.BRANCH), flat[0]))
        elif name == "brx":
            self._emit(m.INDEXED_BRANCH, [self._operand(flat[0])[0]], len(self._tables[flat[1]]))
            self._jumps += [(self._emit(m.BRANCH), label) for label in self._tables[flat[1]]]
        elif name in ("ret", "exit", "trap"):
            self._emit(m.TRAP if name == "trap" else m.EXIT)
        elif opcode == "bar.warp.sync":
            self._emit(m.WARP_BARRIER, members=flat[0])
        elif re.fullmatch(r"bar(rier)?(\.cta)?\.sync(\.aligned)?", opcode) and len(flat) == 1:
            self._emit(m.BARRIER)
        elif name in ("membar", "prefetch") or re.fullmatch(r"fence\.(sc|acq_rel)\.\w+", opcode):
            self._compute("mov.u32", [self._operand("_")], [self._operand("0")])  # orders nothing between threads
        elif name == "mma":
            self._mma(opcode, *groups)
        elif opcode.startswith("cp.async."):
            self._copy(parts[1:], flat)
        elif name == "ld" and parts[0] == "param":
            self._compute(f"mov.{kinds[0]}", [self._operand(flat[0])], [self._registers[flat[1].strip("[]")]])
        elif name in ("ld", "ldu", "st", "atom", "red", "ldmatrix") and "param" not in parts:
            self._access(name, parts, kinds[0], flat)
        elif name == "cvta":
            shift = (m.SHARED_WINDOW << 32) * (_SPACES[parts[-2]] == m.SHARED) * (-1 if "to" in parts else 1)
            self._instruction(f"add.{kinds[0]}", [*groups, [str(shift)]])
        else:
            kind = "u64" if "wide" in parts and name == "mad" else "u32" if name == "vote" else kinds[-1]
            sources = [self._operand(text, kind) for text in flat[len(groups[0]) :]]
            if name == "selp" and sources[2][1] != "pred":
                sources[2] = self._operand(flat[3], "pred")
            self._compute(opcode, list(map(self._operand, groups[0])), sources, flat[-1] if "sync" in parts else None)

    def _access(self, name, parts, kind, flat):
        (address,) = [text for text in flat if text[0] == "["]
        values = [self._tagged(text, kind) for text in flat if text[0] != "["]
        space = next((_SPACES[part] for part in parts if part in _SPACES), m.GENERIC)
        rest = {part for part in parts if part not in _SPACES and part != kind and not _HINTS.fullmatch(part)}
        head, size, signed = [space, *self._address(address)], bits_of(kind) // 8, kind[0] == "s"
        if name == "ldmatrix" and rest <= _LDMATRIX:
            self._emit(m.LOAD_MATRIX, [*head, 16, len(values), "trans" in rest, *values], members="-1")
        elif name in ("atom", "red") and len(rest) == 1 and "f" not in kind:  # float sums would depend on the order
            values = [self._tagged("_")] * (name == "red") + values
            self._emit(m.ATOMIC, [*head, size, m.ATOMICS.index(*rest), signed, *values])
        elif name in ("ld", "ldu", "st") and not rest:
            variant = m.SIGNED * signed | m.NON_COHERENT * ("nc" in parts or name == "ldu")
            self._emit(m.STORE if name == "st" else m.LOAD, [*head, size, len(values), variant, *values])
        else:
            raise NotImplementedError

    def _copy(self, parts, flat):
        if parts[0] in ("commit_group", "wait_all"):
            self._emit(m.COMMIT)
        if parts[0] in ("wait_group", "wait_all"):
            self._emit(m.WAIT, [m.SHARED, 0, 0, 0, int(flat[0], 0) if flat else 0])
        elif parts[0] != "commit_group":
            size, taken = int(flat[2], 0), self._operand(flat[-1])
            if size not in {"ca": (4, 8, 16), "cg": (16,)}[parts[0]] or taken[1] != "u32":
                raise NotImplementedError
            self._emit(m.COPY, [m.SHARED, *self._address(flat[0]), size, 0, 0, *self._address(flat[1]), taken[0]])

    def _mma(self, opcode, d, a, b, c):
        if not (match := _MMA.fullmatch(opcode)):
            raise NotImplementedError
        if int(match[1]) * bits_of(match[3]) != 128 * len(b) or [len(d), len(c), len(a)] != [4, 4, 2 * len(b)]:
            raise NotImplementedError
        registers = [self._operand(text, match[2])[0] for text in d + c + b + a]
        self._emit(m.MMA, [*map(m.MMA_TYPES.index, match.group(3, 4)), len(b), *registers], members="-1")


def _storage(kind):
    return "pred" if kind == "pred" else "u64" if bits_of(kind) == 64 else "u32"
