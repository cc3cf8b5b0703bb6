"""ObjectFile: modules of IR and records, which LLVM makes one ELF object of. No linker is needed.

Records refer to its parts by symbols, as they do to kernels in this process. Here a symbol has no address.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence

from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import LINE_PAIR
from rnnl.engines.cpu.abi.fields import Record
from rnnl.engines.cpu.abi.images import Image
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.system import cache_files
from rnnl.hosts import calls

X86_64, ARM64 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


class ObjectFile:
    def __init__(self, triple: str) -> None:
        self.triple = triple
        self._modules: dict[str, str] = {}  # each defines one symbol
        self._declarations: dict[str, str] = {}
        self._compiled: dict[str, Symbol] = {}
        self._public: set[str] = set()

    def kernel(self, name: str, features: Sequence[str], emit: Callable[[], str]) -> Symbol:
        """As ``jit.load``. Kernels that come out the same are stored once."""
        name = f"{name} {features}"
        if name not in self._compiled:

            def optimized() -> bytes:
                return jit.optimized(emit(), features, self.triple, jit.ENTRY).encode()

            key = jit.key_of(f"IR of {name}", self.triple)
            source = cache_files.cached(f"rnnl_{key.hex()[:32]}", key, optimized).decode()
            own = f' "target-features"="{jit.feature_names(features, self.triple)}" {{'
            source = re.sub(r"^(define .*) \{$", lambda line: line[1] + own, source, flags=re.MULTILINE)
            self._compiled[name] = self.function(source)
        return self._compiled[name]

    def loop(self, name: kernels.Loop) -> Symbol:
        return self.kernel(f"loop {name}", (), lambda: self._lowered(f"{kernels.LOOPS}.{name}", "enter"))

    def native(self, module: str, name: str) -> Symbol:
        """A native function of a module in ``hosts``."""
        return self.kernel(calls.name_of(module, name), (), lambda: self._lowered(f"rnnl.hosts.{module}", name))

    def function(self, source: str) -> Symbol:
        """The entry of a module of IR, which is compiled as it is."""
        name = _name_of(source.encode())
        return self._define(name, source.replace(f"@{jit.ENTRY}(", f"@{name}("), f"declare i64 @{name}()")

    def of_libc(self, name: str) -> Symbol:
        self._declarations[name] = f"declare i64 @{name}()"
        return Symbol(name, 0)

    def constant(self, content: bytes, public_name: str = "") -> Symbol:
        name = public_name or _name_of(content)
        self._public.add(public_name)
        text = "\\" + content.hex("\\") if content else ""
        return self._data(name, f'constant [{len(content)} x i8] c"{text}"')

    def variable(self, name: str, size: int) -> Symbol:
        """Bytes that start as zeros."""
        return self._data(_name_of(f"variable {name}".encode()), f"global [{size} x i8] zeroinitializer")

    def records(self, root: Record, is_written: bool) -> Symbol:
        """The image of a symbolic record, whose pointers and symbols the program's loader fills in."""
        image, name = Image(root), f"rnnl.records.{len(self._modules)}"
        words = list(map(str, image.words().tolist()))
        for number in set(image.pointers):
            words[number] = f"ptrtoint (ptr getelementptr (i8, ptr @{name}, i64 {words[number]}) to i64)"
        for offset, symbol in image.symbols:
            words[offset // 8] = f"ptrtoint (ptr @{symbol.name} to i64)"
        kind = "global" if is_written else "constant"
        definition = f"{kind} [{len(words)} x i64] [i64 {', i64 '.join(words)}]"
        return self._data(name, definition, [symbol for _, symbol in image.symbols])

    def publish(self, name: str, result: str, parameters: Sequence[str], function: Symbol, first: Symbol) -> None:
        """Gives C a function that calls a native one with ``first`` and then its own arguments, of types i32 or i64."""
        given = ", ".join(f"{kind} %given{number}" for number, kind in enumerate(parameters))
        lines = [self._declared([function, first]), f"define {result} @{name}({given}) nounwind {{"]
        lines += [f"%word{number} = {_cast(kind, f'%given{number}', 'i64')}" for number, kind in enumerate(parameters)]
        words = "".join(f", i64 %word{number}" for number in range(len(parameters)))
        lines.append(f"%result = call i64 @{function.name}(ptr @{first.name}{words})")
        lines += [f"%narrow = {_cast('i64', '%result', result)}", f"ret {result} %narrow }}"]
        self._modules[name] = "\n".join(lines)
        self._public.add(name)

    def content(self) -> bytes:
        return jit.object_file(self._modules.values(), self._public, self.triple)

    def _lowered(self, module: str, name: str) -> str:
        return kernels.lowered(module, name, self.triple == X86_64)

    def _data(self, name: str, definition: str, used: Sequence[Symbol] = ()) -> Symbol:
        source = f"{self._declared(used)}\n@{name} = {definition}, align {LINE_PAIR}"
        return self._define(name, source, f"@{name} = external global i8")

    def _define(self, name: str, source: str, declaration: str) -> Symbol:
        self._modules[name], self._declarations[name] = source, declaration
        return Symbol(name, 0)

    def _declared(self, symbols: Sequence[Symbol]) -> str:
        """A symbol of this process is a KeyError here, and so never gets into a file."""
        return "\n".join(self._declarations[name] for name in dict.fromkeys(symbol.name for symbol in symbols))


def _name_of(content: bytes) -> str:
    return f"rnnl.{hashlib.blake2b(content, digest_size=12).hexdigest()}"


def _cast(kind: str, value: str, to: str) -> str:
    return f"{'bitcast' if kind == to else 'sext' if to == 'i64' else 'trunc'} {kind} {value} to {to}"
