"""From an object file to code that runs: on this system, and with the formats of the others."""

import ctypes
import mmap
import platform
import re
import sys
import threading
from pathlib import Path

import pytest
from helpers import oracle
from helpers.harness import assert_close, infer
from helpers.problems import make
from helpers.processes import assert_passes_alone
from llvmlite import binding

import rnnl
from rnnl.engines.cpu.abi import pool
from rnnl.engines.cpu.target import elf, jit
from rnnl.engines.system.base import address

LINUX = "x86_64-unknown-linux-gnu"
on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="runs its code")

# All that a linker has to mend: constants, a table of addresses, a call of the C library, and a frame of many pages.
SOURCE = """
@steps = constant [2 x ptr] [ptr @halve, ptr @triple]
define double @halve(double %x) { %y = fmul double %x, 0.5  ret double %y }
define double @triple(double %x) { %y = fmul double %x, 3.0  ret double %y }
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
define double @entry(i64 %step, i64 %count, double %x) {
    %frame = alloca [200000 x i8], align 64
    call void @llvm.memset.p0.i64(ptr %frame, i8 7, i64 %count, i1 true)
    %byte = load volatile i8, ptr %frame
    %seven = uitofp i8 %byte to double
    %place = getelementptr ptr, ptr @steps, i64 %step
    %function = load ptr, ptr %place
    %y = call double %function(double %x)
    %sum = fadd double %y, %seven
    ret double %sum
}"""


def assert_runs(entry):
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64, ctypes.c_double)(entry)
    assert [function(step, 200_000, 10) for step in (0, 1)] == [12, 37]


def loaded(name="a test of loading"):
    return jit.load(name, (), lambda: SOURCE).address


def compiled(triple, source=SOURCE):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = jit._machine((), triple)
    return bytes(machine.emit_object(jit._optimized(source, machine, jit.ENTRY)))


def run_on_a_new_stack():
    """Windows grows a stack only page by page."""
    entry, done = loaded(), []
    thread = threading.Thread(target=lambda: done.append(assert_runs(entry)))
    thread.start()
    thread.join()
    assert done


def test_a_kernel_with_constants_tables_and_a_large_frame():
    assert_passes_alone(run_on_a_new_stack)


@on_x86_linux
def test_our_linker_makes_one_block_that_runs_anywhere():
    block = elf.Block(compiled(LINUX), lambda name: address(ctypes.CDLL(None)[name]))
    for _ in range(2):
        pages = mmap.mmap(-1, block.size, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        base = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        pages[:] = block.at(base)
        assert_runs(base + block.offsets[jit.ENTRY])


def test_a_kernel_for_windows_probes_its_stack():
    asked = []
    elf.Block(compiled(jit.WINDOWS), lambda name: asked.append(name) or 1 << 40)
    assert sorted(asked) == ["__chkstk", "memset"]


def test_what_our_linker_cannot_do_is_named():
    with pytest.raises(rnnl.Unimplemented, match="calls __chkstk, which the system lacks"):
        elf.Block(compiled(jit.WINDOWS), lambda _: None)
    counter = "@n = global i64 1  define i64 @entry() { %n = atomicrmw add ptr @n, i64 1 seq_cst  ret i64 %n }"
    with pytest.raises(rnnl.Unimplemented, match="variables of its own"):
        elf.Block(compiled(jit.WINDOWS, counter), lambda _: None)


def load_among_holes(isa):
    """Free addresses are left only in holes of 64 KB, one of them 10 GB below the rest of the free space."""
    kernel32, pointer, size = ctypes.CDLL("kernel32"), ctypes.c_void_p, ctypes.c_size_t
    kernel32.VirtualAlloc.restype = pointer

    def reserve(count):
        return kernel32.VirtualAlloc(None, size(count), 0x2000, 1)

    assert_runs(loaded())
    wall, holes = reserve(10 << 30), []
    while (hole := reserve(64 << 10)) < wall:
        holes.append(hole)
    assert len(holes) >= 8
    for number in range(8):
        assert kernel32.VirtualFree(pointer(holes[number]), size(0), 0x8000)
        assert_runs(loaded(f"a test of loading, {number}"))
    entries = [loaded(f"a test of loading, {number}") for number in range(8, 16)]
    assert max(entries) - min(jit._addresses.values()) > 10 << 30
    for entry in entries:
        assert_runs(entry)
    assert kernel32.VirtualFree(pointer(holes[-1]), size(0), 0x8000)
    problem = make("lstm", steps=10, batch=16, input=64, hidden=192)
    assert_close(infer(problem, isa, threads=2), oracle.forward(problem, problem.data()))
    assert pool.workers().record.workers == 1


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere JITLink keeps an object together")
def test_kernels_load_in_a_fragmented_address_space(best_isa):
    assert_passes_alone(load_among_holes, best_isa)


def load_as_on_macos():
    """Mach-O for x86-64 has Linux's calling convention, so it runs here. JITLink takes it only on a real Mac."""
    jit._triple = lambda: "x86_64-apple-darwin"
    linker = binding.create_lljit_compiler(jit._machine(()), use_jit_link=False)
    jit._linker, linker._owned = lambda: linker, True
    assert_runs(loaded())
    (file,) = jit.cache_files.cache_folder().iterdir()
    assert file.read_bytes()[32:36] == b"\xcf\xfa\xed\xfe" and f"_{file.name}\0".encode() in file.read_bytes()


@on_x86_linux
def test_a_mach_o_kernel_is_found_by_its_prefixed_name(tmp_path):
    assert_passes_alone(load_as_on_macos, RNNL_CACHE_DIR=tmp_path)


@on_x86_linux
def test_no_kernel_lies_on_a_writable_page():
    """Apple's processors let no page be written and run at once, except with MAP_JIT."""
    entry, ranges = loaded(), re.findall(r"^(\w+)-(\w+) (\S+)", Path("/proc/self/maps").read_text(), re.M)
    assert [rights for first, end, rights in ranges if int(first, 16) <= entry < int(end, 16)] == ["r-xp"]
