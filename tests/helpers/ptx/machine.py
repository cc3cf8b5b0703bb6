"""The tables that the Python side fills and the native side reads, and raw access to them."""

import numba
import numpy as np
from numba.extending import intrinsic

# An instruction is a row of int64. Registers are named by their byte offset in the warp's register file, where each
# holds 32 lanes of 4 or 8 bytes, or, for a predicate, one bit a lane. Constants are registers too.
KIND, GUARD, GUARD_FLIP, MEMBERS, TARGET, OPERANDS = range(6)
ROW = 24
COMPUTE, BRANCH, INDEXED_BRANCH, EXIT, TRAP, BARRIER, WARP_BARRIER, MMA = range(8)
LOAD, STORE, ATOMIC, LOAD_MATRIX, COPY, COMMIT, WAIT = range(8, 15)
NO_REGISTER = -1
WHOLE_WARP = 0xFFFFFFFF
SPECIAL = [f"%{name}.{axis}" for name in ("ctaid", "tid", "ntid", "nctaid") for axis in "xyz"]
SPECIAL += ["%laneid", "%warpid", "%dynamic_smem_size"]

# The operands of a memory instruction. Its registers are given as offset + 1 where they have 8 bytes a lane.
SPACE, BASE, OFFSET, SIZE, COUNT, VARIANT, VALUES = range(OPERANDS, OPERANDS + 7)
GENERIC, GLOBAL, SHARED = range(3)
SIGNED, NON_COHERENT = 1, 2  # the bits of a load's VARIANT
ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
MMA_TYPES = ("bf16", "f16", "tf32", "s8", "u8")

# Every allocation is a segment, a row of a table. The upper half of a generic address is the row, so gigabytes of red
# zone lie between allocations. Shared arrays have their row in bits 20 and up.
DATA, START, END, SHADOW, LOADED, STORED, SEGMENT_ROW = range(7)
SHARED_WINDOW, LOCAL_SEGMENT, FIRST_SHARED, FIRST_GLOBAL = 1, 2, 16, 256

# The state of a launch. The five times are readings of the clock, which ticks at each of these events.
CLOCK, LAUNCH_TIME, BLOCK_TIME, BARRIER_TIME, WARP_TIME = range(5)
SEGMENTS, SEGMENT_COUNT, COPIES, SCRATCH, STEPS_LEFT, PC, BLOCK, THREAD, ADDRESS, RIVAL, MMAS, STATE_SIZE = range(5, 17)
TICK = 1 << 16
COPY_QUEUE = 256  # int64 for each thread's cp.async in flight

FAULTS = (
    None,
    "out-of-bounds or freed global access",
    "out-of-bounds shared access",
    "misaligned access",
    "read of unwritten shared memory",
    "race",
    "word that one launch both writes and loads with ld.global.nc",
    "race with a cp.async that was not waited for",
    "too many cp.async in flight",
    "divergent barrier",
    "partial warp at a .sync instruction",
    "runaway loop",
    "trap",
)
OK, BAD_GLOBAL, BAD_SHARED, MISALIGNED, UNWRITTEN, RACE, NOT_CONSTANT, IN_FLIGHT, QUEUE_FULL = range(9)
DIVERGENT, PARTIAL_WARP, RUNAWAY, TRAPPED = range(9, 13)

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
native = numba.njit(no_cpython_wrapper=True, **OPTIONS)
inlined = numba.njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)


def _pointer_to(element):
    pointer = numba.types.CPointer(element)

    def codegen(context, builder, signature, args):
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return intrinsic(lambda typing, address: (pointer(numba.int64), codegen))


u8, u16, u32, i32, i64, f32, f64 = (
    _pointer_to(numba.from_dtype(np.dtype(code))) for code in ("u1", "u2", "u4", "i4", "i8", "f4", "f8")
)
