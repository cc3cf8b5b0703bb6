"""The targets of custom calls: for each, the address of a handler that XLA can register.

Nothing here is ever freed, as XLA never forgets a handler. A call's one attribute is an int64 array of T and N.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence

from rnnl.engines.contract.plan import Plan
from rnnl.engines.cpu.abi import pool
from rnnl.engines.cpu.abi.images import Image, new
from rnnl.engines.cpu.implementations import template_of
from rnnl.engines.cpu.target import jit
from rnnl.engines.memory.buffers import address_of
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.system.base import address
from rnnl.hosts import calls
from rnnl.hosts.xla.records import Port, Shared, Target
from rnnl.primitives.chain import Chain

_WORD = ctypes.c_ssize_t
_kept: list[object] = []


def native(plan: Plan, engine: Engine, buffers: Sequence[str], fixed: Mapping[str, int]) -> int | None:
    """A handler that runs a plan without Python, or None if the plan has no native entry.

    ``buffers`` names the call's operands and then its results, which the plan's hidden tensors follow. ``fixed`` has
    the addresses of its other arguments.
    """
    links, wiring, hidden = plan.linked()
    template = template_of(links, wiring)
    if template is None:
        return None
    pool.workers().hire(engine.threads)
    embedded = calls.embedded(template, [fixed.get(name, 0) for name in plan.args] + [0] * len(hidden))
    numbers = [None if name in fixed else buffers.index(name) for name in plan.args]
    numbers += range(len(buffers), len(buffers) + len(hidden))
    target = new(Target, call=embedded, complaint=b"rnnl: the workspace is not that of this problem\0")
    pairs = [(number, calls.offset_of_address(embedded, position)) for position, number in enumerate(numbers)]
    target.ports = [new(Port, buffer=number, argument=offset) for number, offset in pairs if number is not None]
    return _handler(target)


def through_python(plan: Plan, engine: Engine, buffers: Sequence[str], fixed: Mapping[str, int]) -> int:
    """As ``native``, for any plan. It is slower, but can write the lines of RNNL_VERBOSE."""
    chain, stream = Chain.of(plan), Stream(engine)
    address_of_buffer = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(
        calls.compiled("xla.handler", "address_of_buffer").address
    )

    def run(frame: int, steps: int, batch: int) -> None:
        addresses = [fixed.get(name) or address_of_buffer(frame, buffers.index(name)) for name in plan.args]
        chain.run(stream, steps, batch, addresses)

    callback = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)(functools.partial(_message_of, run))
    return _handler(new(Target, python=address(callback)), callback)


def failing(message: str) -> int:
    return _handler(new(Target, complaint=message.encode() + b"\0"))


def _message_of(run: Callable[[int, int, int], None], frame: int, steps: int, batch: int) -> int:
    """0, or the address of the message of what the run raised, which would otherwise be lost."""
    try:
        run(frame, steps, batch)
    except BaseException as error:
        _kept.append(message := ctypes.create_string_buffer(f"rnnl: {error!r}".encode()))
        return ctypes.addressof(message)
    return 0


def _handler(target: Target, owner: object = None) -> int:
    target.shared = _shared()
    words = Image(target).copy()
    _kept.append((words, owner))
    return jit.closure(calls.compiled("xla.handler", "handle"), address_of(words))


@functools.cache
def _shared() -> int:
    _kept.append(words := Image(new(Shared, allocator=calls.allocator(), no_memory=b"rnnl: out of memory\0")).copy())
    return address_of(words)
