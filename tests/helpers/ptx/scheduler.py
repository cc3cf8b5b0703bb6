"""Runs a grid: block by block, and within a block each warp in turn up to the next barrier.

The lanes of a warp that are furthest behind run first, so diverged lanes meet at the first instruction they share.
"""

import hashlib
from pathlib import Path

import numba
from llvmlite import ir
from numba.extending import intrinsic

from . import machine as m
from .machine import i64, native, u32
from .matrix import mma
from .memory import atomic, copy_async, load_matrix, load_or_store

EXITED = 1 << 40  # in place of a lane's program counter


@intrinsic
def _compute(typing, function, registers, operands, active):
    def codegen(context, builder, signature, args):
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.void(*[numba.int64] * 4), codegen


@native
def _park(counters, lanes, pc):
    for lane in range(32):
        if lanes >> lane & 1:
            counters[lane] = pc


@native
def _hindmost(counters, waiting):
    """The lowest counter of the lanes that can run, all lanes that are there, and the next counter above it."""
    pc, lanes, ahead = EXITED, 0, EXITED
    for lane in range(32):
        if not waiting >> lane & 1:
            pc = min(pc, counters[lane])
    for lane in range(32):
        if counters[lane] == pc:
            lanes |= 1 << lane
        elif counters[lane] > pc:
            ahead = min(ahead, counters[lane])
    return pc, lanes, ahead


@native
def _members(row, registers, lanes):
    """All lanes that these lanes name at a .sync instruction, or -1 if one of them leaves itself out."""
    members = 0
    for lane in range(32):
        if lanes >> lane & 1:
            named = numba.int64(u32(registers + row[m.MEMBERS])[lane])
            members |= named if named >> lane & 1 else -1
    return members


@native
def _run_warp(state, code, registers, counters, first_thread):
    """Runs until every lane has exited or stands at a block's barrier."""
    waiting = unmatched = 0
    while True:
        pc, lanes, ahead = _hindmost(counters, waiting)
        if pc == EXITED:
            for lane in range(32):
                if unmatched >> lane & 1:
                    state[m.PC], state[m.THREAD] = counters[lane], first_thread + lane
                    return m.PARTIAL_WARP
            return m.OK
        waiting, unmatched = waiting & ~lanes, unmatched & ~lanes
        fresh = True
        while pc < ahead and lanes:
            at, gathered, fresh = code + pc * m.ROW * 8, fresh, False
            row, active = i64(at), lanes
            kind = row[m.KIND]
            if row[m.GUARD] != m.NO_REGISTER:
                active &= u32(registers + row[m.GUARD])[0] ^ row[m.GUARD_FLIP]
            if not active:
                pc += 1
                continue
            if row[m.MEMBERS] != m.NO_REGISTER and _members(row, registers, lanes) != lanes:
                if gathered:  # or else the missing lanes may be waiting right here
                    waiting, unmatched = waiting | lanes, unmatched | lanes
                break
            if kind == m.COMPUTE:
                _compute(row[m.TARGET], registers, at + m.OPERANDS * 8, active)
                pc += 1
                continue
            state[m.PC], state[m.THREAD], fault = pc, first_thread, m.OK
            if kind in (m.LOAD, m.STORE):
                fault = load_or_store(state, row, registers, first_thread, active)
            elif kind == m.BRANCH:
                state[m.STEPS_LEFT] -= max(0, pc + 1 - row[m.TARGET])
                if state[m.STEPS_LEFT] < 0:
                    return m.RUNAWAY
                if active == lanes:
                    pc = row[m.TARGET]
                    continue
                _park(counters, active, row[m.TARGET])
                lanes, pc = lanes & ~active, pc + 1
                break
            elif kind == m.INDEXED_BRANCH:  # into the plain branches that follow it
                for lane in range(32):
                    if active >> lane & 1:
                        index = u32(registers + row[m.OPERANDS])[lane]
                        if index >= row[m.TARGET]:
                            return m.TRAPPED
                        counters[lane] = pc + 1 + index
                lanes = 0
            elif kind == m.EXIT:
                _park(counters, active, numba.int64(EXITED))
                lanes &= ~active
            elif kind == m.BARRIER:
                waiting |= lanes
                break
            elif kind == m.WARP_BARRIER:
                if lanes == m.WHOLE_WARP:  # one over part of a warp orders nothing here, which errs on the safe side
                    state[m.WARP_TIME] = state[m.CLOCK] = state[m.CLOCK] + m.TICK
            elif kind == m.MMA:
                state[m.MMAS] += 1
                mma(state, row, registers)
            elif kind == m.LOAD_MATRIX:
                fault = load_matrix(state, row, registers, first_thread)
            elif kind == m.ATOMIC:
                fault = atomic(state, row, registers, first_thread, active)
            elif kind == m.TRAP:
                fault = m.TRAPPED
            else:
                fault = copy_async(state, row, registers, first_thread, active)
            if fault:
                return fault
            pc += 1
        _park(counters, lanes, pc)


@native
def _run_block(state, code, registers, file_bytes, counters, threads):
    pc, warps = 0, (threads + 31) >> 5
    for thread in range(threads):
        i64(state[m.COPIES])[thread * m.COPY_QUEUE] = 0
    while True:
        for thread in range(32 * warps):
            i64(counters)[thread] = pc if thread < threads else EXITED
        for warp in range(warps):
            state[m.WARP_TIME] = 0
            fault = _run_warp(state, code, registers + warp * file_bytes, i64(counters + warp * 256), 32 * warp)
            if fault:
                return fault
        pc = i64(counters)[0]
        for thread in range(threads):
            if i64(counters)[thread] != pc:
                state[m.PC], state[m.THREAD] = min(pc, i64(counters)[thread]), thread
                return m.DIVERGENT
        if pc == EXITED:
            return m.OK
        state[m.BARRIER_TIME] = state[m.CLOCK] = state[m.CLOCK] + m.TICK
        pc += 1


def _compile(sources):
    @numba.njit(cache=True, nogil=True, **m.OPTIONS)
    def run_grid(state_address, code, registers, file_bytes, counters, threads, grid, step_limit):
        len(sources)  # Numba's cache watches only this file, but its key includes the closure
        state = i64(state_address)
        state[m.LAUNCH_TIME] = state[m.CLOCK] + m.TICK
        for block in range(grid[0] * grid[1] * grid[2]):
            state[m.BLOCK_TIME] = state[m.BARRIER_TIME] = state[m.CLOCK] = state[m.CLOCK] + m.TICK
            state[m.BLOCK], state[m.STEPS_LEFT] = block, step_limit
            index = (block % grid[0], block // grid[0] % grid[1], block // (grid[0] * grid[1]))
            for warp in range((threads + 31) >> 5):
                for i in range(3 * 32):
                    u32(registers + warp * file_bytes)[i] = index[i >> 5]
            fault = _run_block(state, code, registers, file_bytes, counters, threads)
            if fault:
                return fault
        return m.OK

    return run_grid


_SOURCES = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("machine", "matrix", "memory"))
run_grid = _compile(tuple(hashlib.sha256(_SOURCES).digest()[:8]))
