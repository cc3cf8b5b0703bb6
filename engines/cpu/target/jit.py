"""From LLVM IR to an address that can be called, by way of a cache of object files.

A file's key covers what the kernel computes, these sources, the target and LLVM's version.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.engines import system
from rnnl.engines.cpu.target import elf
from rnnl.engines.system import cache_files, forks
from rnnl.engines.system.windows import Windows

ENTRY = "entry"  # the function that a module exports
AS_WRITTEN = "; as written\n"  # begins a source that needs no optimizing, which is half of the time to compile
WINDOWS = "x86_64-pc-windows-msvc-elf"  # its calling convention and stack probes, in a file that ``elf`` can link

_addresses: dict[str, int] = {}
_libraries = itertools.count()


class Symbol(NamedTuple):
    """Something that a kernel may call or read. Its name means the same in every process, and its address only here."""

    name: str
    address: int


def load(name: str, features: Sequence[str], emit: Callable[[], str]) -> Symbol:
    """The symbol of a kernel. ``name`` says everything that ``emit`` depends on, besides the sources."""
    known = f"{name} {features}"
    if known not in _addresses:
        with forks.undisturbed():
            if known not in _addresses:
                _addresses[known] = _link(known, features, emit)
    return Symbol(known, _addresses[known])


@functools.cache
def host_features() -> frozenset[str]:
    with forks.undisturbed():
        try:
            return frozenset(name for name, present in _llvm().get_host_cpu_features().items() if present)
        except RuntimeError:  # LLVM cannot tell on every system
            return frozenset()


def closure(function: Symbol, word: int) -> int:
    """The address of a new function of one argument, which calls ``function`` with that and ``word``."""
    return unshared(f"""define i64 @{ENTRY}(i64 %given) {{
        %result = tail call i64 inttoptr (i64 {function.address} to ptr)(i64 %given, i64 {word})
        ret i64 %result
    }}""")


def unshared(source: str) -> int:
    """The address of a small module's entry. It is not cached, so it may hold addresses of this process."""
    with forks.undisturbed():
        machine = _machine(())
        return _placed(bytes(machine.emit_object(_optimized(AS_WRITTEN + source, machine, "unshared"))), "unshared")


def assembly(source: str, features: Sequence[str], triple: str | None = None) -> str:
    """What ``load`` would compile, as text. The host need not be able to run it."""
    with forks.undisturbed():
        machine = _machine(features, triple)
        return str(machine.emit_assembly(_optimized(source, machine, ENTRY)))


def optimized(source: str, features: Sequence[str], triple: str, symbol: str) -> str:
    """The IR that ``load`` would make machine code of, on any architecture. Its entry is named ``symbol``."""
    with forks.undisturbed():
        return str(_optimized(source, _foreign_machine(features, triple), symbol))


def object_file(sources: Iterable[str], public: Container[str], triple: str) -> bytes:
    """One object of several modules, as they are. Only the names in ``public`` can be linked to."""
    with forks.undisturbed():
        llvm, machine = _llvm(), _foreign_machine((), triple)
        context = llvm.create_context()
        whole = llvm.parse_assembly("", context)
        whole.triple, whole.data_layout = machine.triple, str(machine.target_data)
        for source in sources:
            module = llvm.parse_assembly(source, context)
            module.triple, module.data_layout = whole.triple, whole.data_layout
            whole.link_in(module)
        for value in (*whole.functions, *whole.global_variables):
            if not value.is_declaration and value.name not in public:
                value.linkage = "internal"
        whole.verify()
        return bytes(machine.emit_object(whole))


def _foreign_machine(features: Sequence[str], triple: str) -> Any:
    _llvm().initialize_all_targets()
    _llvm().initialize_all_asmprinters()
    try:
        return _machine(features, triple)
    except RuntimeError as error:
        raise Unimplemented(f"this build of llvmlite cannot compile for {triple}: {error}") from None


def key_of(name: str, triple: str) -> bytes:
    """The key in the cache of something that is compiled."""
    return hashlib.sha256(f"{name} {_sources()} {triple} {_llvm().llvm_version_info}".encode()).digest()


def _link(name: str, features: Sequence[str], emit: Callable[[], str]) -> int:
    key = key_of(name, _triple())
    symbol = f"rnnl_{key.hex()[:32]}"

    def compiled() -> bytes:
        machine = _machine(features)
        return bytes(machine.emit_object(_optimized(emit(), machine, symbol)))

    return _placed(cache_files.cached(symbol, key, compiled), symbol)


def _placed(code: bytes, symbol: str) -> int:
    """The address of a function of an object file, once that is in memory."""
    if isinstance(host := system.host, Windows):
        block = elf.Block(code, host.compiler_helper)
        return host.place_code(block.size, block.at) + block.offsets[symbol]
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(symbol)
    library = builder.link(_linker(), f"kernel {next(_libraries)}")
    address = int(library[symbol])
    library.detach()  # the code must outlive the pool's threads, which outlive the interpreter
    return address


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object's sections together. MCJIT either scatters them or, at some sizes, aborts."""
    linker = _llvm().create_lljit_compiler(use_jit_link=True)
    linker._owned = True  # never to be disposed of, for the same reason
    return linker


@functools.cache
def _sources() -> str:
    engines = Path(__file__).parents[2]
    return digest_of(*[engines / room for room in ("system", "memory", "contract", "codegen", "cpu")])


@functools.cache
def digest_of(*folders: Path) -> str:
    """A hash of all the code in some folders."""
    paths = [path for folder in folders for path in folder.glob("**/*")]
    files = sorted([path for path in paths if path.suffix == ".py"] or [p for p in paths if p.suffix == ".pyc"])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding


def _triple() -> str:
    triple = str(_llvm().get_process_triple())
    if not isinstance(system.host, Windows):
        return triple
    if not triple.startswith("x86_64"):
        raise Unimplemented(f"on Windows, rnnl has kernels for an x86-64 Python alone, and this one is for {triple}")
    return WINDOWS


def feature_names(features: Sequence[str], triple: str) -> str:
    """The features as LLVM takes them. Its baseline lacks prefetchw, yet every x86-64 runs that or ignores it."""
    return ",".join(f"+{feature}" for feature in (*features, *["prfchw"] * triple.startswith("x86_64")))


def _machine(features: Sequence[str], triple: str | None = None) -> Any:
    """A target with these features alone: given the host's, an AVX2 kernel could use AVX-512's registers."""
    triple = triple or _triple()
    target, names = _llvm().Target.from_triple(triple), feature_names(features, triple)
    return target.create_target_machine(features=names, opt=3, reloc="pic", codemodel="small")


def _optimized(source: str, machine: Any, symbol: str) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == ENTRY:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    (_tidying() if source.startswith(AS_WRITTEN) else passes.getModulePassManager()).run(module, passes)
    # Cached code runs in processes that never load Numba, so it cannot call Numba's helpers.
    foreign = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    assert not foreign, f"a kernel must stand alone, but this one calls {foreign}"
    return module


def _tidying() -> Any:
    """Variables become registers, and loops test at their end."""
    manager = _llvm().create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    manager.add_loop_rotate_pass()
    manager.add_simplify_cfg_pass()
    return manager
