"""Loads, stores, atomics and asynchronous copies, each checked for bounds, alignment and races.

Every word of memory has a shadow cell of two stamps, its last writer's and its readers'. A stamp is the clock, some
flags and the thread. A word that is accessed in parts is split into four cells, which lie before the shadow's origin.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from . import machine as m
from .machine import i64, inlined, native, u8, u16, u32

THREAD_BITS, SEVERAL_LANES, SEVERAL_WARPS, BY_ATOMIC, PENDING = 1023, 1024, 2048, 4096, 8192
CONSTANT = 16384  # read through the cache that sees no writes, so nothing in the same launch may write it
SPLIT = -1
# Not literals, so that each function is compiled once.
READ, WRITE, UPDATE, START_COPY, FINISH_COPY, READ_CONSTANT = (np.int64(mode) for mode in range(6))
ADD, MIN, MAX, AND, OR, XOR, EXCHANGE, SWAP, INCREMENT, DECREMENT = range(len(m.ATOMICS))


@inlined
def _precedes(state, stamp, thread):
    """Whether synchronization puts the stamped accesses before whatever the thread does now."""
    if stamp < state[m.BARRIER_TIME]:
        return stamp >= state[m.BLOCK_TIME] or stamp < state[m.LAUNCH_TIME]
    difference = (stamp ^ thread) & (THREAD_BITS | SEVERAL_LANES | SEVERAL_WARPS)
    return difference == 0 or (difference & ~(31 | SEVERAL_LANES) == 0 and stamp < state[m.WARP_TIME])


@inlined
def _is_constant(state, readers):
    return readers & CONSTANT != 0 and readers >= state[m.LAUNCH_TIME]


@inlined
def _joined(state, stamp, thread):
    """A stamp that stands for the stamped accesses and one more by the thread."""
    if _is_constant(state, stamp):
        return stamp
    if _precedes(state, stamp, thread):
        return state[m.CLOCK] | thread
    if stamp < state[m.BLOCK_TIME]:
        return stamp
    other_warp = (stamp ^ thread) & (THREAD_BITS - 31 | SEVERAL_WARPS)
    return state[m.CLOCK] | thread | (SEVERAL_WARPS if other_warp else SEVERAL_LANES)


@inlined
def _visit(state, cell, thread, mode, shared):
    writer, readers = cell[0], cell[1]
    if shared and writer < state[m.BLOCK_TIME]:  # left by another block, which had shared memory of its own
        if mode in (READ, UPDATE):
            return m.UNWRITTEN
        writer = readers = cell[1] = 0
    if mode == READ_CONSTANT:
        cell[1] = state[m.CLOCK] | CONSTANT
        return m.OK if writer < state[m.LAUNCH_TIME] else m.NOT_CONSTANT
    if mode != READ and _is_constant(state, readers):
        return m.NOT_CONSTANT
    if writer & PENDING and mode != FINISH_COPY:
        return m.IN_FLIGHT
    if not _precedes(state, writer, thread) and not (mode == UPDATE and writer & BY_ATOMIC):
        state[m.RIVAL] = writer
        return m.RACE
    if mode == READ:
        cell[1] = _joined(state, readers, thread)
    elif not _precedes(state, readers, thread):
        state[m.RIVAL] = readers
        return m.RACE
    elif mode == UPDATE:
        cell[0] = _joined(state, writer, thread) | BY_ATOMIC
    else:
        cell[0] = state[m.CLOCK] | thread | (PENDING if mode == START_COPY else 0)
    return m.OK


@native
def _visit_bytes(state, shadow, first, end, thread, mode, shared):
    word = i64(shadow + (first >> 2) * 16)
    if word[0] != SPLIT:
        for byte in range(first & ~3, (first & ~3) + 4):
            cell = i64(shadow - 16 - byte * 16)
            cell[0], cell[1] = word[0], word[1]
        word[0] = SPLIT
    for byte in range(first, end):
        fault = _visit(state, i64(shadow - 16 - byte * 16), thread, mode, shared)
        if fault:
            return fault
    return m.OK


@inlined
def _locate(state, space, address, size, alignment, thread, mode):
    """The host address of a checked access, or a fault, negated."""
    state[m.THREAD], state[m.ADDRESS] = thread, address
    row, offset = address >> 32, address & 0xFFFFFFFF
    shared = space == m.SHARED or (space == m.GENERIC and row == m.SHARED_WINDOW)
    local = not shared and row == m.LOCAL_SEGMENT
    outside = -m.BAD_SHARED if shared else -m.BAD_GLOBAL
    if shared:
        row, offset = offset >> 20, offset & 0xFFFFF
        if not m.FIRST_SHARED <= row < m.FIRST_GLOBAL:
            return outside
    elif not (local or m.FIRST_GLOBAL <= row < state[m.SEGMENT_COUNT]):
        return outside
    segment = i64(state[m.SEGMENTS] + row * m.SEGMENT_ROW * 8)
    end, shadow = offset + size, segment[m.SHADOW]
    if offset < segment[m.START] or end > segment[m.END]:
        return outside
    if offset & (alignment - 1):
        return -m.MISALIGNED
    host = segment[m.DATA] + offset
    if local:
        return host + thread * segment[m.END]
    while offset < end:
        cell = i64(shadow + (offset >> 2) * 16)
        if end - offset < 4 or cell[0] == SPLIT:
            fault = _visit_bytes(state, shadow, offset, min(end, offset + 4), thread, mode, shared)
        else:
            fault = _visit(state, cell, thread, mode, shared)
        if fault:
            return -fault
        offset += 4
    return host


@native
def _locate_rarely(state, space, address, size, alignment, thread, mode):
    """One copy of `_locate` for the instructions whose speed matters less than the time to compile them."""
    return _locate(state, space, address, size, alignment, thread, mode)


@inlined
def _get(registers, operand, lane):
    return i64(registers + operand - 1)[lane] if operand & 1 else np.int64(u32(registers + operand)[lane])


@inlined
def _put(registers, operand, lane, value):
    if operand & 1:
        i64(registers + operand - 1)[lane] = value
    else:
        u32(registers + operand)[lane] = value


@inlined
def _extend(value, size, signed):
    spare = 64 - 8 * size
    return value << spare >> spare if signed or size == 8 else value & ((1 << 8 * size) - 1)


@inlined
def _peek(host, size):
    if size == 4:
        return np.int64(u32(host)[0])
    return i64(host)[0] if size == 8 else np.int64(u16(host)[0] if size == 2 else u8(host)[0])


@inlined
def _poke(host, size, value):
    if size == 4:
        u32(host)[0] = value
    elif size == 8:
        i64(host)[0] = value
    elif size == 2:
        u16(host)[0] = value
    else:
        u8(host)[0] = value


@native
def _load_words(state, row, registers, first_thread, active):
    """The common load, faster: aligned whole words of one segment, last written before the latest barrier.

    Returns the lanes that need the general path, which also finds the faults.
    """
    base, displacement, count, space = row[m.BASE], row[m.OFFSET], row[m.COUNT], row[m.SPACE]
    times = state[m.CLOCK], state[m.LAUNCH_TIME], state[m.BLOCK_TIME], state[m.BARRIER_TIME], state[m.WARP_TIME]
    shared, first_lane = space == m.SHARED, trailing_zeros(active)
    shift, keep = (20, 0xFFFFFFFF) if shared else (32, -1)
    number = ((_get(registers, base, first_lane) + displacement) & keep) >> shift
    if not (m.FIRST_SHARED <= number < m.FIRST_GLOBAL if shared else m.FIRST_GLOBAL <= number < state[m.SEGMENT_COUNT]):
        return active
    segment = i64(state[m.SEGMENTS] + number * m.SEGMENT_ROW * 8)
    data, start, last, shadow = segment[m.DATA], segment[m.START], segment[m.END] - 4 * count, segment[m.SHADOW]
    oldest, newest = (times[m.BLOCK_TIME], times[m.BARRIER_TIME]) if shared else (0, times[m.LAUNCH_TIME])
    crowded, is_constant = times[m.CLOCK] | SEVERAL_WARPS, row[m.VARIANT] & m.NON_COHERENT
    for lane in range(first_lane, 32):
        if active >> lane & 1:
            offset = ((_get(registers, base, lane) + displacement) & keep) - (number << shift)
            if offset < start or offset > last or offset & (4 * count - 1):
                return active >> lane << lane
            cells = i64(shadow + 4 * offset)
            for i in range(count):
                writer, readers = cells[2 * i], cells[2 * i + 1]
                if not oldest <= writer < newest or writer & PENDING:
                    return active >> lane << lane
                if is_constant:
                    cells[2 * i + 1] = times[m.CLOCK] | CONSTANT
                elif readers < crowded:
                    cells[2 * i + 1] = _joined(times, readers, first_thread + lane)
            for i in range(count):
                u32(registers + row[m.VALUES + i])[lane] = u32(data + offset)[i]
    return 0


@native
def _count(state, row, registers, active, column):
    """Adds the bytes of a warp's global access to their segment's tally. Neighbours with one address count once."""
    last = -1
    for lane in range(32):
        if active >> lane & 1:
            address = _get(registers, row[m.BASE], lane) + row[m.OFFSET]
            if address != last and m.FIRST_GLOBAL <= address >> 32 < state[m.SEGMENT_COUNT]:
                i64(state[m.SEGMENTS] + (address >> 32) * m.SEGMENT_ROW * 8)[column] += row[m.SIZE] * row[m.COUNT]
            last = address


@native
def load_or_store(state, row, registers, first_thread, active):
    size, count, space, base, offset = row[m.SIZE], row[m.COUNT], row[m.SPACE], row[m.BASE], row[m.OFFSET]
    mode = WRITE if row[m.KIND] == m.STORE else READ_CONSTANT if row[m.VARIANT] & m.NON_COHERENT else READ
    signed = row[m.VARIANT] & m.SIGNED
    if space != m.SHARED:
        _count(state, row, registers, active, np.int64(m.STORED if mode == WRITE else m.LOADED))
    if mode != WRITE and size == 4 and not row[m.VALUES] & 1:
        active = _load_words(state, row, registers, first_thread, active)
        if not active:
            return m.OK
    for lane in range(32):
        if active >> lane & 1:
            address = _get(registers, base, lane) + offset
            host = _locate(state, space, address, size * count, size * count, first_thread + lane, mode)
            if host < 0:
                return -host
            for i in range(count):
                if mode == WRITE:
                    _poke(host + i * size, size, _get(registers, row[m.VALUES + i], lane))
                else:
                    value = _peek(host + i * size, size)
                    _put(registers, row[m.VALUES + i], lane, _extend(value, size, True) if signed else value)
    return m.OK


@inlined
def _combine(operation, old, b, c, signed):
    below = old < b if signed else np.uint64(old) < np.uint64(b)
    if operation in (MIN, MAX):
        return old if below == (operation == MIN) else b
    if operation == INCREMENT:
        return old + 1 if below else 0
    if operation == DECREMENT:
        return b if old == 0 or old > b else old - 1
    if operation == SWAP:
        return c if old == b else old
    if operation in (AND, OR, XOR):
        return old & b if operation == AND else old | b if operation == OR else old ^ b
    return old + b if operation == ADD else b


@native
def atomic(state, row, registers, first_thread, active):
    """COUNT is the operation, VARIANT says whether the type is signed, and VALUES are the result and two operands."""
    size, signed = row[m.SIZE], row[m.VARIANT]
    for lane in range(32):
        if active >> lane & 1:
            address = _get(registers, row[m.BASE], lane) + row[m.OFFSET]
            host = _locate_rarely(state, row[m.SPACE], address, size, size, first_thread + lane, UPDATE)
            if host < 0:
                return -host
            old = _extend(_peek(host, size), size, signed)
            b = _extend(_get(registers, row[m.VALUES + 1], lane), size, signed)
            _poke(host, size, _combine(row[m.COUNT], old, b, _get(registers, row[m.VALUES + 2], lane), signed))
            _put(registers, row[m.VALUES], lane, old)
    return m.OK


@native
def load_matrix(state, row, registers, first_thread):
    """Lane 8 i + r names row r of matrix i. VARIANT says whether to transpose."""
    hosts, size = i64(state[m.SCRATCH]), row[m.SIZE]
    for lane in range(8 * row[m.COUNT]):
        address = _get(registers, row[m.BASE], lane) + row[m.OFFSET]
        hosts[lane] = _locate_rarely(state, row[m.SPACE], address, size, size, first_thread + lane, READ)
        if hosts[lane] < 0:
            return -hosts[lane]
    for i in range(row[m.COUNT]):
        halves = u16(registers + row[m.VALUES + i])
        for r in range(8):
            for c in range(8):
                halves[8 * c + r if row[m.VARIANT] else 8 * r + c] = u16(hosts[8 * i + r])[c]
    return m.OK


@native
def copy_async(state, row, registers, first_thread, active):
    """cp.async, commit and wait. The bytes move at once, but nobody may touch them until their thread has waited.

    A thread's queue is its length, then (address, size, commits since) for each copy. VALUES of a copy are the source's
    base and offset, and the bytes to take from there; COUNT of a wait is the number of groups that may stay in flight.
    """
    for lane in range(32):
        if not active >> lane & 1:
            continue
        thread = first_thread + lane
        queue = i64(state[m.COPIES] + thread * m.COPY_QUEUE * 8)
        if row[m.KIND] == m.COPY:
            size, taken, source = row[m.SIZE], _get(registers, row[m.VALUES + 2], lane), 0
            if taken > size:
                return m.BAD_GLOBAL
            if taken:
                address = _get(registers, row[m.VALUES], lane) + row[m.VALUES + 1]
                source = _locate_rarely(state, np.int64(m.GLOBAL), address, taken, size, thread, READ)
                if source < 0:
                    return -source
            address = _get(registers, row[m.BASE], lane) + row[m.OFFSET]
            host = _locate_rarely(state, row[m.SPACE], address, size, size, thread, START_COPY)
            if host < 0:
                return -host
            for i in range(size):
                u8(host)[i] = u8(source)[i] if i < taken else 0
            n = queue[0]
            if n + 3 >= m.COPY_QUEUE:
                return m.QUEUE_FULL
            queue[0], queue[n + 1], queue[n + 2], queue[n + 3] = n + 3, address, size, 0
            continue
        kept = 0
        for n in range(0, queue[0], 3):
            address, size, age = queue[n + 1], queue[n + 2], queue[n + 3] + (row[m.KIND] == m.COMMIT)
            if row[m.KIND] == m.WAIT and age > row[m.COUNT]:
                _locate_rarely(state, row[m.SPACE], address, size, size, thread, FINISH_COPY)
            else:
                queue[kept + 1], queue[kept + 2], queue[kept + 3] = address, size, age
                kept += 3
        queue[0] = kept
    return m.OK
