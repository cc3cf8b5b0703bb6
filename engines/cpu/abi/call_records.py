"""The records of a call: its arguments, its statuses, its launches and the threads that run them.

    CallRecord -> Launch -> a Job or a Transfer, which are in ``records``
        |           '-> Pool, HostTeam
        '-> LinkRecord -> CallRecord

``fields`` explains their annotations.
"""

from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, SizeWord, SymbolWord, record


@record
class Launch(Record):
    """Work for the pool: independent teams, each of which runs phases in order.

    A phase has ``shares * parts`` independent tasks. A share belongs to one thread, unless that one falls behind.
    """

    task: SymbolWord  # the kernel, which takes a TaskCall
    job: AddressWord
    teams: SizeWord
    phases: SizeWord
    shares: SizeWord
    parts: SizeWord
    threads: SizeWord
    long: SizeWord  # it is worth waking threads for
    tasks_between_clocks: SizeWord
    stops: int  # a task that returns 1 has found that its team has nothing left to do
    finishes: SizeWord
    finish: SymbolWord  # what each thread calls as it leaves, if the launch finishes
    progress: AddressWord  # SHARE_BYTES for each share of each team, in which threads count its tasks
    deadline: int
    pool: AddressWord
    host: int  # the HostTeam that runs it instead of the pool, or 0


@record
class Pool(Record):
    """The worker threads of the process, and what they need of the operating system."""

    mailboxes: int
    workers: int
    hired: int  # as many threads as have been asked for, the caller included
    forked: int
    run: int  # the loop of the threads
    last_call: int
    clock: int  # these three are the system's Clock
    clock_id: int
    ticks_per_second: int
    give_way: int  # the system's C functions, as are the next two
    acquire: int
    release: int


@record
class HostTeam(Record):
    """Another library's OpenMP threads."""

    parallel: int  # GOMP_parallel, or a function that is called like it
    thread_number: int
    guest: AddressWord  # what they call


@record
class Flags(Record):
    """The lengths, the mask or the resets."""

    address: AddressWord
    by_step: SizeWord
    by_row: SizeWord  # -1 if there are none


@record
class Arguments(Record):
    """The arguments of the entry. The address of the scratchpad follows, and then that of each tensor."""

    steps: int
    batch: int
    host: int
    scratchpad_size: int


DONE, UNFINISHED, NEEDS_SCRATCHPAD, NEEDS_TABLES, NEEDS_THREADS, BAD_LENGTH, STALE_WORKSPACE = range(7)
WRITES_STAMP, COMPARES_STAMP = 1, 2


@record
class LinkRecord(Record):
    """One call of a chain."""

    entry: SymbolWord  # the function
    call: AddressWord  # its CallRecord
    arguments: AddressWord


@record
class CallRecord(Record):
    """The head of an image. Its tables have offsets from its own address, and offsets among the registers.

    That of a chain has ``links`` in place of launches, and needs the most that any of those does.
    """

    steps: int  # that the sizes were last evaluated for, as is the next
    batch: int
    code: Records  # of (op, three registers)
    sizes: Records  # of (word, register)
    relocations: Records  # of (word, argument, the register of the offset)
    registers: int
    results: int  # the register of the first instruction
    scratchpad_needed: SizeWord
    tables_needed: SizeWord
    tables_size: int
    tables: int
    threads: SizeWord
    pool: AddressWord

    job: AddressWord
    validity: Flags
    masked: int
    ranked: SizeWord  # rows
    resets: Flags
    workspace: AddressWord
    stamping: int
    stamp: AddressWord  # its four words, before T, N and the digest are added
    digest: int
    detail: int  # of a failure, as is the next
    row: int

    links: Records
    launches: Records
    next: int  # the launch or the link to go on with
    main: AddressWord
    phases_by_chunk: SizeWord
    other_phases: SizeWord


LINE_PAIR = 128  # cores fetch cache lines in pairs, so words that different threads write lie this far apart
SHARE_BYTES = 2 * LINE_PAIR
MAILBOX_BYTES = LINE_PAIR
