"""How threads share a launch.

Threads claim tasks by compare-and-swap, their own share first, so whoever is there can finish the whole launch and
nobody waits for a thread that has not started. A task's result never depends on who ran it.

Arm reorders what x86 does not, so each word that two threads touch at once is read by ``observe`` (acquire), and
written by ``publish`` or ``increment`` (release) or by ``compare_and_swap`` (both). All else is handed over by these:

- a mailbox, from the caller to a worker: the launch, its records, the cleared progress and the inputs;
- a share's DONE, from a task to every later phase: its results, and that it has finished reading;
- a mailbox, from a worker to the caller: that it has left the launch, which may then be changed or freed.

CLAIMED only gives each task to one thread. ATTENDED and ``last_call`` are hints, and any value of theirs is safe.
"""

from rnnl.engines.cpu.abi.call_records import LINE_PAIR, MAILBOX_BYTES, SHARE_BYTES, HostTeam, Launch, Pool
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.signatures import TaskCall
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call,
    call_c,
    compare_and_swap,
    float_mode,
    increment,
    observe,
    pause,
    publish,
    read,
    record_at,
    refetch_code,
    set_float_mode,
    two_words,
)
from rnnl.engines.cpu.loops.lowering import native

# The words of a share. Others watch DONE all the time, and touch CLAIMED only to steal.
_CLAIMED = 0  # how many of its tasks have been begun, over all phases
_DONE = LINE_PAIR  # and how many finished
_ATTENDED = LINE_PAIR + 8  # its own thread seems to be running

# A mailbox holds one of these two, or an order (the launch's address * _MOST_THREADS + the thread's number), or minus
# the order while its worker carries it out. The lock that the worker sleeps on follows.
_IDLE, _ASLEEP = 0, 1
_MOST_THREADS = 1024

_SLICE = 200_000_000  # nanoseconds between returns to Python, which then sees Ctrl-C
_SPIN_TIME = 100_000  # nanoseconds for which an idle worker spins before it sleeps
_SPINS_BEFORE_STEALING = 64
_SPINS_BEFORE_YIELDING = 2048  # the core to the system

_WORKERS, _LAST_CALL = offset_of(Pool.workers), offset_of(Pool.last_call)

_launch_at = record_at(Launch)
_pool_at = record_at(Pool)
_host_at = record_at(HostTeam)


@native
def _now(pool: Pool) -> int:
    """The monotonic clock, in nanoseconds."""
    time = two_words()
    rate = pool.ticks_per_second
    if rate:
        call_c(pool.clock, time)
        return read(time) // rate * 1_000_000_000 + read(time) % rate * 1_000_000_000 // rate
    call_c(pool.clock, pool.clock_id, time)
    return read(time) * 1_000_000_000 + read(time + 8)


@native
def _skip_the_rest(launch: Launch, progress: int) -> None:
    """Marks all of a team's tasks as done. Every task of this phase does the same, so none undoes it."""
    publish(progress + _DONE, launch.phases * launch.parts)  # outside the loop, so every way from a task releases
    for share in range(progress + SHARE_BYTES, progress + launch.shares * SHARE_BYTES, SHARE_BYTES):
        publish(share + _DONE, launch.phases * launch.parts)


@native
def _serve_team(launch: Launch, team: int, thread: int) -> bool:
    """Run phases until the team is finished. False if the deadline came first."""
    pool = _pool_at(launch.pool)
    shares, parts = launch.shares, launch.parts
    own = thread % shares
    progress = launch.progress + team * shares * SHARE_BYTES
    attended = progress + own * SHARE_BYTES + _ATTENDED
    if not compare_and_swap(attended, 0, 1) and parts == 1:
        return True  # two threads taking turns on one share would only move its data back and forth
    countdown = launch.tasks_between_clocks
    # Whoever finished a task of a phase had seen the end of the one before.
    for phase in range(max(0, observe(progress + own * SHARE_BYTES + _DONE) - 1) // parts, launch.phases):
        end = (phase + 1) * parts  # a share's count of tasks after this phase
        again = 0
        if launch.stops and observe(progress + own * SHARE_BYTES + _DONE) == launch.phases * parts:
            break
        if not observe(attended):
            publish(attended, 1)
        for distance in range(shares + 1):  # the own share comes first, and last in case a thief has part of it
            index = own + distance - (shares if own + distance >= shares else 0)
            share = progress + index * SHARE_BYTES
            waited = 0
            while observe(share + _DONE) < end:
                stealing = index != own and observe(share + _ATTENDED) != 0
                ticket = end if stealing and waited < _SPINS_BEFORE_STEALING else observe(share + _CLAIMED)
                if ticket >= end:
                    if distance == 0:
                        break
                    waited += 1
                    pause()
                    if waited > _SPINS_BEFORE_YIELDING:
                        call_c(pool.give_way)
                elif compare_and_swap(share + _CLAIMED, ticket, ticket + 1):
                    if stealing and ticket == end - parts:
                        publish(share + _ATTENDED, 0)  # its thread is not running: do not wait for it again
                    task = index * parts + ticket - (end - parts)
                    if call(launch.task, TaskCall(launch.job, team, phase, task, thread, again)) and launch.stops:
                        _skip_the_rest(launch, progress)
                        return True
                    again = 1
                    if parts == 1:
                        publish(share + _DONE, end)  # a plain store does not wait for the task's own to land
                    else:
                        increment(share + _DONE)
                    countdown -= 1
                    if countdown == 0:
                        if _now(pool) > launch.deadline:
                            return False
                        countdown = launch.tasks_between_clocks
    return True


@native
def _serve(launch: Launch, thread: int) -> None:
    """Works on every team in turn, from the thread's own on, until all are finished or the deadline comes."""
    refetch_code()  # another core may have loaded the task's kernels while this one was spinning
    mode = set_float_mode(float_mode(True))
    running_teams = launch.threads // launch.shares
    first = thread // launch.shares * launch.teams // running_teams
    for turn in range(launch.teams):
        if not _serve_team(launch, (first + turn) % launch.teams, thread):
            break
    if launch.finishes:
        call_c(launch.finish)
    set_float_mode(mode)


@native
def _work(pool: Pool, mailbox: int) -> None:
    """The life of a worker: it spins on its mailbox, then sleeps, and carries out each order that it finds."""
    while True:
        sleep_time = _now(pool) + _SPIN_TIME
        order = observe(mailbox)
        turns = 0
        while order == _IDLE and (turns % 32 != 31 or _now(pool) < sleep_time):
            pause()
            order = observe(mailbox)
            turns += 1
        if order == _IDLE:
            if compare_and_swap(mailbox, _IDLE, _ASLEEP):
                call_c(pool.acquire, read(mailbox + 8), 1)
        elif compare_and_swap(mailbox, order, -order):
            _serve(_launch_at(order // _MOST_THREADS), order % _MOST_THREADS)
            publish(mailbox, _IDLE)


@native
def _run(launch: Launch, resume: int) -> int:
    """1 if the launch is unfinished at its deadline. The caller posts orders, works too, and takes back the unread."""
    pool = _pool_at(launch.pool)
    first_order = address_of(launch) * _MOST_THREADS
    progress_end = launch.progress + launch.teams * launch.shares * SHARE_BYTES
    for share in range(launch.progress, progress_end, SHARE_BYTES):
        publish(share + _ATTENDED, 0)
        if not resume:
            publish(share + _CLAIMED, 0)
            publish(share + _DONE, 0)
    start = _now(pool)
    launch.deadline = start + _SLICE

    # Waking a thread costs more than a short call saves, unless more calls are coming.
    wakes = launch.long or start - observe(launch.pool + _LAST_CALL) < _SPIN_TIME
    thread = 1  # the next to find a worker for
    asked = 0  # workers
    while thread < launch.threads and asked < observe(launch.pool + _WORKERS) and not launch.host:
        mailbox = pool.mailboxes + asked * MAILBOX_BYTES
        asked += 1
        if compare_and_swap(mailbox, _IDLE, first_order + thread):
            thread += 1
        elif wakes and compare_and_swap(mailbox, _ASLEEP, first_order + thread):
            call_c(pool.release, read(mailbox + 8))
            thread += 1

    if launch.host and launch.threads > 1 and wakes:  # always its whole team, as OpenMP would dismiss the others
        host = _host_at(launch.host)
        call_c(host.parallel, host.guest, launch, 0, 0)
    else:
        _serve(launch, 0)

    for mailbox in range(pool.mailboxes, pool.mailboxes + asked * MAILBOX_BYTES, MAILBOX_BYTES):
        order = observe(mailbox)
        waited = 0
        while abs(order) // _MOST_THREADS == first_order // _MOST_THREADS:
            if order > 0 and compare_and_swap(mailbox, order, _IDLE):
                break
            waited += 1
            pause()
            if waited > _SPINS_BEFORE_YIELDING:
                call_c(pool.give_way)
            order = observe(mailbox)
    if launch.threads > 1:
        publish(launch.pool + _LAST_CALL, _now(pool))
    for share in range(launch.progress, progress_end, SHARE_BYTES):
        if observe(share + _DONE) < launch.phases * launch.parts:
            return 1
    return 0


@native
def enter(address: int, role: int) -> int:
    """Runs one thread's part of a launch, or a worker's whole life. ``role`` says which:

    - 0 starts the Launch at ``address``, and 1 resumes it. Both return 1 if it is unfinished, and only when no other
      thread works on it.
    - -1 - n serves that Launch as thread n of a host's team.
    - Any other is a mailbox of the Pool at ``address``, to serve for ever.
    """
    if role < 0:
        _serve(_launch_at(address), -1 - role)
        return 0
    if role > 1:
        _work(_pool_at(address), role)
    return _run(_launch_at(address), role)
