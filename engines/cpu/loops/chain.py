"""The entry of a chain: several calls in a row, without Python between them.

It answers as the entry of one call does. So it first asks for the most that any link needs: once a link has run, the
chain cannot begin again.
"""

import ctypes

from rnnl.engines.cpu.abi.call_records import DONE, Arguments, CallRecord, LinkRecord
from rnnl.engines.cpu.loops.entry import evaluate_sizes, lacks, relocate
from rnnl.engines.cpu.loops.intrinsics import call_c, record_at
from rnnl.engines.cpu.loops.lowering import native

_LINK_BYTES = ctypes.sizeof(LinkRecord)
_arguments_at, _call_at, _link_at = record_at(Arguments), record_at(CallRecord), record_at(LinkRecord)


@native
def _measure(chain: CallRecord, steps: int, batch: int) -> None:
    """Evaluates the sizes of the chain and of each link. The chain needs the most that any link does."""
    evaluate_sizes(chain, steps, batch)
    chain.scratchpad_needed = chain.tables_needed = chain.threads = 0
    for address in range(chain.links.first, chain.links.end, _LINK_BYTES):
        link = _link_at(address)
        call = _call_at(link.call)
        _arguments_at(link.arguments).scratchpad_size = -1  # so it only measures
        call_c(link.entry, call, link.arguments)
        chain.scratchpad_needed = max(chain.scratchpad_needed, call.scratchpad_needed)
        chain.tables_needed = max(chain.tables_needed, call.tables_needed)
        chain.threads = max(chain.threads, call.threads)
        chain.pool = call.pool


@native
def _prepare(chain: CallRecord, given: Arguments) -> int:
    """Fills in each link's arguments. Returns DONE if the links may run, and otherwise what is missing."""
    if given.steps != chain.steps or given.batch != chain.batch:
        _measure(chain, given.steps, given.batch)
    status = lacks(chain, given)
    if status:
        return status
    relocate(chain, given)
    for address in range(chain.links.first, chain.links.end, _LINK_BYTES):
        link = _link_at(address)
        call, arguments = _call_at(link.call), _arguments_at(link.arguments)
        call.tables, call.tables_size = chain.tables, chain.tables_size
        arguments.host, arguments.scratchpad_size = given.host, given.scratchpad_size
    chain.next = chain.links.first
    return DONE


@native
def enter(chain: CallRecord, arguments: int) -> int:
    """Runs a chain, and returns its status. With 0 for ``arguments``, it goes on with one that was UNFINISHED."""
    resumes = arguments == 0
    if not resumes:
        status = _prepare(chain, _arguments_at(arguments))
        if status:
            return status
    while chain.next < chain.links.end:
        link = _link_at(chain.next)
        call = _call_at(link.call)
        status = call_c(link.entry, call, 0 if resumes else link.arguments)
        if status:
            chain.detail, chain.row = call.detail, call.row
            return status
        chain.next += _LINK_BYTES
        resumes = False
    return DONE
