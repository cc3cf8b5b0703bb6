"""The pretended GPU: its memory, its launch limits, and the wording of faults."""

import functools
import math
import operator
import threading

import numpy as np

from . import machine as m
from .lanes import bits_of
from .memory import SEVERAL_LANES, SEVERAL_WARPS, THREAD_BITS
from .program import Fault, Program, float_bits
from .scheduler import run_grid

POISON = 0xFF  # NaN in every float format
MAX_BLOCK, MAX_GRID, MAX_THREADS = (1024, 1024, 64), (2**31 - 1, 65535, 65535), 1024
MAX_STATIC_SHARED, MAX_SHARED = 48 << 10, {80: 163 << 10, 90: 227 << 10}
MAX_SHARED_ELSEWHERE = 99 << 10


@functools.cache
def _thread_registers(block):
    """[warp, register, lane] of tid and ntid, and of laneid and warpid."""
    thread = np.arange(-(-math.prod(block) // 32) * 32).reshape(-1, 32)
    x, y, z = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
    return np.stack(np.broadcast_arrays(x, y, z, *block), 1), np.stack([thread & 31, thread >> 5], 1)


def _coordinates(index, shape):
    return tuple(map(int, np.unravel_index(index, shape, order="F")))


class Device:
    step_limit = 100_000_000  # instructions in loops, summed over the warps of one block

    def __init__(self):
        self._lock = threading.RLock()
        self._segments, self._arrays = np.zeros((2 * m.FIRST_GLOBAL, m.SEGMENT_ROW), np.int64), {}
        self._next_row = m.FIRST_GLOBAL
        self._copies, self._counters = np.zeros((MAX_THREADS, m.COPY_QUEUE), np.int64), np.zeros(MAX_THREADS, np.int64)
        self._state, self._scratch = np.zeros(m.STATE_SIZE, np.int64), np.zeros(2048)
        self._state[[m.COPIES, m.SCRATCH]] = self._copies.ctypes.data, self._scratch.ctypes.data

    def _map(self, row, start, end, copies=1):
        words = -(-end // 4)
        data, shadow = np.full(end * copies, POISON, np.uint8), np.zeros((5 * words, 2), np.int64)
        self._arrays[row] = data, shadow
        self._segments[row] = data.ctypes.data, start, end, shadow.ctypes.data + 4 * words * 16, 0, 0

    def allocate(self, nbytes):
        if not 0 <= nbytes < 2**31:
            raise Fault(f"cannot allocate {nbytes} bytes")
        with self._lock:
            row, self._next_row = self._next_row, self._next_row + 1  # never reused, so a stale address stays invalid
            if row >= len(self._segments):
                self._segments = np.concatenate([self._segments, np.zeros_like(self._segments)])
            self._map(row, 0, int(nbytes))
        return row << 32

    def free(self, address):
        row, offset = divmod(int(address), 1 << 32)
        with self._lock:
            if offset or row < m.FIRST_GLOBAL or row not in self._arrays:
                raise Fault(f"{address:#x} is freed already, or was never allocated")
            self._segments[row, : m.LOADED] = 0
            del self._arrays[row]

    def counts(self):
        """Since it was made. The bytes are those that warps ask global memory for, whatever a cache would keep."""
        loaded, stored = self._segments[:, [m.LOADED, m.STORED]].sum(0).tolist()
        return {"loaded": loaded, "stored": stored, "mma": int(self._state[m.MMAS])}

    def loaded_from(self, address):
        """The bytes that kernels have loaded from the allocation at an address."""
        return int(self._segments[address >> 32, m.LOADED])

    def _bytes(self, address, nbytes):
        row, offset = divmod(int(address), 1 << 32)
        if row < m.FIRST_GLOBAL or row not in self._arrays or not 0 <= nbytes <= self._arrays[row][0].size - offset:
            raise Fault(f"{m.FAULTS[m.BAD_GLOBAL]}: a copy of {nbytes} bytes at {address:#x}")
        return self._arrays[row][0][offset : offset + nbytes]

    def write(self, address, data):
        data = np.frombuffer(data.tobytes() if isinstance(data, np.ndarray) else bytes(memoryview(data)), np.uint8)
        self._bytes(address, data.size)[:] = data

    def read(self, address, nbytes):
        return self._bytes(address, nbytes).copy()

    def load(self, ptx_text, entry_name=None):
        def place(data):
            self.write(address := self.allocate(len(data)), data)
            return address

        with self._lock:
            return Program(ptx_text, entry_name, place)

    def launch(self, kernel, grid, block, shared_bytes, params):
        grid, block = tuple(map(operator.index, grid)), tuple(map(operator.index, block))
        _check_limits(kernel, grid, block, shared_bytes, params)
        threads, registers = math.prod(block), _registers(kernel, grid, block, shared_bytes, params)
        with self._lock:
            self._segments[: m.FIRST_GLOBAL] = 0
            self._map(m.LOCAL_SEGMENT, 0, kernel.local_bytes, threads)
            for i, (start, end) in enumerate([(0, shared_bytes), *kernel.shared]):
                self._map(m.FIRST_SHARED + i, start, end)
            segments = self._segments
            self._state[[m.SEGMENTS, m.SEGMENT_COUNT]] = segments.ctypes.data, self._next_row
            state, code, files, counters = (
                a.ctypes.data for a in (self._state, kernel.code, registers, self._counters)
            )
            if fault := run_grid(state, code, files, kernel.registers.size, counters, threads, grid, self.step_limit):
                raise Fault(self._describe(fault, kernel, grid, block))

    def _describe(self, fault, kernel, grid, block):
        state, what = self._state.tolist(), m.FAULTS[fault]
        if fault == m.RACE:
            rival = state[m.RIVAL]
            if rival < state[m.BLOCK_TIME]:
                what += " with another block"
            elif rival & (SEVERAL_LANES | SEVERAL_WARPS):
                what += " with several threads"
            else:
                what += f" with thread {_coordinates(rival & THREAD_BITS, block)}"
        if fault <= m.IN_FLIGHT:
            what += f" at {state[m.ADDRESS]:#x}"
        who = f"block {_coordinates(state[m.BLOCK], grid)}, thread {_coordinates(state[m.THREAD], block)}"
        return f"{what}: {kernel.lines[state[m.PC]]}, {who} of {kernel.name[:60]}"


def _check_limits(kernel, grid, block, shared_bytes, params):
    static, threads = sum(end - start for start, end in kernel.shared), math.prod(block)
    required = (*kernel.bounds.get("reqntid", block), 1, 1)[:3]
    room = MAX_SHARED.get(kernel.target, MAX_SHARED_ELSEWHERE) - static
    for legal, what in (
        (len(grid) == 3 and all(0 < n <= most for n, most in zip(grid, MAX_GRID)), f"a grid of {grid}"),
        (len(block) == 3 and all(0 < n <= most for n, most in zip(block, MAX_BLOCK)), f"a block of {block}"),
        (threads <= math.prod(kernel.bounds.get("maxntid", [MAX_THREADS])), f"{threads} threads in a block"),
        (block == required, f"a block of {block} where {required} is required"),
        (static <= MAX_STATIC_SHARED, f"{static} bytes of static shared memory"),
        (0 <= shared_bytes <= room, f"{shared_bytes} bytes of dynamic shared memory"),
        (len(params) == len(kernel.params), f"{len(params)} parameters for {len(kernel.params)}"),
    ):
        if not legal:
            raise Fault(f"illegal launch of {kernel.name}: {what}")


def _registers(kernel, grid, block, shared_bytes, params):
    """The register files of a block's warps. They begin with machine.SPECIAL."""
    position, lane = _thread_registers(block)
    spare = np.empty(len(lane) * kernel.registers.size + 64, np.uint8)
    files = spare[-spare.ctypes.data % 64 :][: spare.size - 64].reshape(len(lane), -1)
    files[:] = kernel.registers
    special = files.view(np.uint32).reshape(len(lane), -1, 32)
    special[:, 3:9], special[:, 9:12], special[:, 12:14] = position, np.array(grid)[:, None], lane
    special[:, 14] = shared_bytes
    words = []
    for (kind, _), value in zip(kernel.params, params):
        if kind[0] == "f":
            value = float_bits(value, kind)
        elif not -(2 ** (bits_of(kind) - 1)) <= operator.index(value) < 2 ** bits_of(kind):
            raise Fault(f"illegal launch of {kernel.name}: {value} does not fit a parameter of type {kind}")
        words.append(int(value) % 2**64)
    if words:
        first = kernel.params[0][1] // 8
        files.view(np.uint64)[:, first : first + 32 * len(words)] = np.array(words, np.uint64).repeat(32)
    return files
