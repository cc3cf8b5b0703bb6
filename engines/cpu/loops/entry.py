"""The entry: a whole call from its addresses, T and N, without Python.

It evaluates the records' sizes if T or N has changed, and puts the addresses in. It checks the lengths and the
workspace's stamp, ranks the rows, and runs the launches. Whatever it needs from Python it asks for by its status,
before anything is written.
"""

import ctypes

from rnnl.engines.contract import formulas
from rnnl.engines.contract.contents import BY_BATCH, BY_STEP, MIXERS
from rnnl.engines.cpu.abi.call_records import (
    BAD_LENGTH,
    COMPARES_STAMP,
    DONE,
    NEEDS_SCRATCHPAD,
    NEEDS_TABLES,
    NEEDS_THREADS,
    STALE_WORKSPACE,
    UNFINISHED,
    WRITES_STAMP,
    Arguments,
    CallRecord,
    Launch,
    Pool,
)
from rnnl.engines.cpu.abi.records import Job
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call_c,
    read,
    read_byte,
    read_length,
    read_real,
    record_at,
    write,
    write_byte,
    write_real,
)
from rnnl.engines.cpu.loops.lowering import native

_LAUNCH_BYTES, _ARGUMENT_BYTES = ctypes.sizeof(Launch), ctypes.sizeof(Arguments)
_FIRST_MIXER, _SECOND_MIXER = MIXERS
_arguments_at, _job_at, _launch_at, _pool_at = record_at(Arguments), record_at(Job), record_at(Launch), record_at(Pool)


@native
def _change(address: int, value: int) -> None:
    """Writes a word only if it differs, as one that is only read stays in the other threads' caches."""
    if read(address) != value:
        write(address, value)


@native
def evaluate_sizes(call: CallRecord, steps: int, batch: int) -> None:
    """Runs the code of the formulas, and writes each size into its word."""
    registers = call.registers
    result = call.results
    write_real(registers, float(steps))
    write_real(registers + 8, float(batch))
    for address in range(call.code.first, call.code.end, 32):
        op = read(address)
        a = read_real(registers + read(address + 8))
        b = read_real(registers + read(address + 16))
        if op == formulas.ADD:
            value = a + b
        elif op == formulas.SUBTRACT:
            value = a - b
        elif op == formulas.MULTIPLY:
            value = a * b
        elif op == formulas.DIVIDE:
            value = a / b
        elif op == formulas.DIVIDE_DOWN:
            value = float(int(a / b))
        elif op == formulas.LEAST:
            value = a if a < b else b
        elif op == formulas.MOST:
            value = b if a < b else a
        elif op == formulas.LESS:
            value = 1.0 if a < b else 0.0
        else:
            value = b if a != 0 else read_real(registers + read(address + 24))
        write_real(result, value)
        result += 8
    for address in range(call.sizes.first, call.sizes.end, 16):
        _change(address_of(call) + read(address), int(read_real(registers + read(address + 8))))
    call.steps, call.batch = steps, batch


@native
def _mixed(position: int) -> int:
    """The weight of a position in the digest, exactly as in ``contents.digest``."""
    mixed = (position + 1) * _FIRST_MIXER
    mixed = (mixed ^ (mixed >> 32)) * _SECOND_MIXER
    return mixed ^ (mixed >> 32)


@native
def _rank(call: CallRecord, job: Job) -> int:
    """Ranks the rows longest first, by a counting sort. Returns DONE or BAD_LENGTH.

    It reads each element of the lengths or the mask once, and adds it to the digest. The tables are, in words:

        rows by rank | lengths by rank | starts by rank | lengths by row | a count for each length | valid times
    """
    ranking, given = job.ranking, call.validity
    steps, rows = call.steps, call.ranked
    lengths = call.tables + 3 * rows * 8
    counts = call.tables + 4 * rows * 8
    times = counts + ((steps + 1) * 8 if rows > 0 else 0)
    longest = 0
    for row in range(rows):
        length = 0 if call.masked else read_length(given.address + row * given.by_row)
        for time in range(steps if call.masked else 0):
            if read_byte(given.address + time * given.by_step + row * given.by_row):
                write(times + (row * steps + length) * 8, time)
                call.digest += _mixed(2 * (time * rows + row))
                length += 1
        if not 0 <= length <= steps:
            call.detail, call.row = length, row
            return BAD_LENGTH
        call.digest += 0 if call.masked else length * _mixed(2 * row)
        write(lengths + row * 8, length)
        longest = max(longest, length)
    possible_lengths = longest + 1 if rows > 0 else 0
    for length in range(possible_lengths):
        write(counts + length * 8, 0)
    for row in range(rows):
        count = counts + read(lengths + row * 8) * 8
        write(count, read(count) + 1)
    rank = rows
    for length in range(possible_lengths):  # each count becomes the rank of the first such row
        rank -= read(counts + length * 8)
        write(counts + length * 8, rank)
    ranking.rows = call.tables
    ranking.lengths = call.tables + rows * 8
    ranking.starts = call.tables + 2 * rows * 8
    for row in range(rows):
        length = read(lengths + row * 8)
        rank = read(counts + length * 8)
        write(counts + length * 8, rank + 1)
        write(ranking.rows + rank * 8, row)
        write(ranking.lengths + rank * 8, length)
        write(ranking.starts + rank * 8, row * steps)
    ranking.times = times if call.masked else 0
    ranking.chunks = max(1, (longest + job.chunk - 1) // job.chunk)
    _launch_at(call.main).phases = ranking.chunks * call.phases_by_chunk + call.other_phases
    return DONE


@native
def _copy_resets(call: CallRecord, job: Job) -> None:
    """Copies the resets to the end of the tables as dense bytes, and adds them to the digest."""
    given = call.resets
    copy = call.tables + call.tables_needed - call.steps * job.batch
    job.ranking.resets = copy
    for time in range(call.steps if job.batch > 0 else 0):
        for row in range(job.batch):
            flag = read_byte(given.address + time * given.by_step + row * given.by_row) != 0
            write_byte(copy + time * job.batch + row, flag)
            call.digest += flag * _mixed(2 * (time * job.batch + row) + 1)


@native
def _stamp_word(call: CallRecord, word: int) -> int:
    """One of the four words of this call's stamp. Word 1 takes in T and N, and word 3 is the digest."""
    if word == 3:
        return call.digest
    return read(call.stamp + word * 8) + (call.steps * BY_STEP + call.batch * BY_BATCH if word == 1 else 0)


@native
def _host_of(call: CallRecord, given: Arguments) -> int:
    """The team of another library's threads, or 0 for rnnl's own. A forked child has lost the former."""
    return 0 if _pool_at(call.pool).forked else given.host


@native
def lacks(call: CallRecord, given: Arguments) -> int:
    """The status that asks for what is missing, or DONE."""
    if call.scratchpad_needed > given.scratchpad_size:
        return NEEDS_SCRATCHPAD
    if call.tables_needed > call.tables_size:
        return NEEDS_TABLES
    if call.threads > _pool_at(call.pool).hired and not _host_of(call, given):
        return NEEDS_THREADS
    return DONE


@native
def relocate(call: CallRecord, given: Arguments) -> None:
    """Writes each address that lies in an argument into its word."""
    for address in range(call.relocations.first, call.relocations.end, 24):
        base = read(address_of(given) + _ARGUMENT_BYTES + read(address + 8))
        _change(address_of(call) + read(address), base + int(read_real(call.registers + read(address + 16))))


@native
def _prepare(call: CallRecord, given: Arguments) -> int:
    """Readies the records for these arguments. Returns DONE if the launches may run, and otherwise why not."""
    if given.steps != call.steps or given.batch != call.batch:
        evaluate_sizes(call, given.steps, given.batch)
    status = lacks(call, given)
    if status:
        return status
    relocate(call, given)
    host = _host_of(call, given)
    for address in range(call.launches.first, call.launches.end, _LAUNCH_BYTES):
        launch = _launch_at(address)
        if launch.host != host:
            launch.host = host
    call.digest = read(call.stamp + 24)
    call.next = call.launches.first
    if call.validity.by_row >= 0 and _rank(call, _job_at(call.job)):
        return BAD_LENGTH
    if call.resets.by_row >= 0:
        _copy_resets(call, _job_at(call.job))
    if call.stamping == COMPARES_STAMP:
        for word in range(4):
            if read(call.workspace + word * 8) != _stamp_word(call, word):
                call.detail = word
                return STALE_WORKSPACE
    if call.stamping == WRITES_STAMP:
        write(call.workspace, 0)  # an interrupted pass leaves no stamp
    return DONE


@native
def enter(call: CallRecord, arguments: int) -> int:
    """Runs a call, and returns its status. With 0 for ``arguments``, it goes on with one that was UNFINISHED."""
    resumes = arguments == 0
    if not resumes:
        status = _prepare(call, _arguments_at(arguments))
        if status:
            return status
    while call.next < call.launches.end:
        launch = _launch_at(call.next)
        # ``run`` is ``enter`` of threads.py. For each task, that calls ``launch.task``: ``enter`` of forward.py, say.
        if launch.phases and call_c(_pool_at(call.pool).run, launch, resumes):
            return UNFINISHED
        call.next += _LAUNCH_BYTES
        resumes = False
    if call.stamping == WRITES_STAMP:
        for word in range(4):
            write(call.workspace + word * 8, _stamp_word(call, word))
    return DONE
