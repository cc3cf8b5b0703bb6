"""The targets of an export, and the questions by which an object learns whether a processor is one of them."""

from __future__ import annotations

from collections.abc import Iterable

from rnnl.base.errors import mismatch
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.target import isa as instruction_sets
from rnnl.engines.cpu.target.isa import Isa
from rnnl.engines.system import arm_features
from rnnl.hosts.objects.file import ARM64, X86_64, ObjectFile
from rnnl.hosts.objects.records import Question

# Without an assembler, which llvmlite has only for the host, CPUID is machine code:
# push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store eax, ebx, ecx and edx at r8; pop rbx; ret
_CPUID_CODE = bytes.fromhex("53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3")
_CPUID = f"""
define internal void @cpuid(i64, i64, ptr) naked prologue [{len(_CPUID_CODE)} x i8] c"\\{_CPUID_CODE.hex(chr(92))}" {{
    unreachable
}}
; The second argument is four times the subleaf, plus the number of the register.
define i64 @entry(i64 %leaf, i64 %which) nounwind {{
    %registers = alloca [4 x i32]
    %subleaf = lshr i64 %which, 2
    call void @cpuid(i64 %leaf, i64 %subleaf, ptr %registers)
    %number = and i64 %which, 3
    %place = getelementptr i32, ptr %registers, i64 %number
    %bits = load i32, ptr %place
    %answer = zext i32 %bits to i64
    ret i64 %answer
}}"""
_SAVED_REGISTERS = """define i64 @entry() nounwind "target-features"="+xsave" {
    %answer = call i64 @llvm.x86.xgetbv(i32 0)
    ret i64 %answer
}"""
_GRANTS_AMX = f"""declare i64 @syscall(i64, ...)
define i64 @entry() nounwind {{
    %status = call i64 (i64, ...) @syscall(i64 {", i64 ".join(map(str, instruction_sets.AMX_REQUEST))})
    %granted = icmp eq i64 %status, 0
    %answer = zext i1 %granted to i64
    ret i64 %answer
}}"""

_EAX, _EBX, _ECX, _EDX = range(4)
_X86_FEATURES = {  # the leaf, the subleaf, the register and the bit
    "avx": (1, 0, _ECX, 28),
    "f16c": (1, 0, _ECX, 29),
    "fma": (1, 0, _ECX, 12),
    "osxsave": (1, 0, _ECX, 27),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "amx-bf16": (7, 0, _EDX, 22),
    "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
    "sse4a": (0x80000001, 0, _ECX, 6),
}
_REGISTERS = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000}  # that the system must save


def targets_named(names: Iterable[str] | None) -> tuple[str, list[Isa]]:
    """The triple of some instruction sets, and those sets, best first. By default they are all the host's kind."""
    host = "x86" if instruction_sets.X86 else "arm"
    known = [isa.name for isa in instruction_sets.ALL]
    if names is None:
        names = [isa.name for isa in instruction_sets.ALL if isa.emitter == host]
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not given or not all(isinstance(name, str) and name in known for name in given):
        raise mismatch("targets", f"names among {', '.join(reversed(known))}", repr(given))
    targets = [isa for isa in instruction_sets.ALL if isa.name in given]
    kinds = {str(isa.emitter) for isa in targets} - {"portable"} or {host}
    if len(kinds) > 1:
        raise mismatch("targets", "instruction sets of one architecture, x86-64 or Arm64", repr(given))
    return X86_64 if kinds == {"x86"} else ARM64, targets


def needs_of(file: ObjectFile, isa: Isa) -> list[Question]:
    if file.triple == ARM64:
        places = [arm_features.place_on_linux(name) for name in isa.features if name != "neon"]
        return [new(Question, ask=file.of_libc("getauxval"), first=entry, mask=1 << bit) for entry, bit in places]
    if not isa.features:
        return []
    saved = sum(bits for name, bits in _REGISTERS.items() if name in isa.features)
    needs = _of_cpuid(file, ("osxsave", *isa.features))  # first, as without those the next is an illegal instruction
    needs.append(new(Question, ask=file.function(_SAVED_REGISTERS), mask=saved))
    return [*needs, new(Question, ask=file.function(_GRANTS_AMX), mask=1)] if isa.amx else needs


def foresight(file: ObjectFile) -> list[Question]:
    """What holds where ``isa.lookahead`` is 0."""
    return _of_cpuid(file, ["sse4a"]) if file.triple == X86_64 else []


def _of_cpuid(file: ObjectFile, features: Iterable[str]) -> list[Question]:
    """One question for each register, as CPUID takes very long in a virtual machine."""
    masks: dict[tuple[int, int], int] = {}
    for leaf, subleaf, register, bit in map(_X86_FEATURES.__getitem__, features):
        key = leaf, 4 * subleaf + register
        masks[key] = masks.get(key, 0) | 1 << bit
    ask = file.function(_CPUID)
    return [new(Question, ask=ask, first=leaf, second=which, mask=mask) for (leaf, which), mask in masks.items()]
