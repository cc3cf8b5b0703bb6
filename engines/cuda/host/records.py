"""The records of a call on the host. ``engines/cpu/abi/fields.py`` explains their annotations."""

from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, SizeWord, record


@record
class Order(Record):
    """The launch of a kernel, unless its grid is empty; or, with no threads, the replay of a graph."""

    handle: AddressWord
    x: SizeWord
    y: SizeWord
    z: SizeWord
    threads: int
    job: AddressWord
    step: SizeWord


@record
class Round(Record):
    """Orders that are given ``times`` times over, each time with steps that are ``stride`` further."""

    orders: Records
    times: SizeWord
    stride: int


@record
class GpuCall(Record):
    call: CallRecord  # for its formulas and its relocations
    too_large: SizeWord
    jobs: AddressWord  # what is uploaded
    rounds: Records

    context: int  # these are a ``driver.Launcher``
    push_context: int
    pop_context: int
    launch: int
    replay: int
