"""What each thread of a host's team calls."""

from rnnl.engines.cpu.abi.call_records import HostTeam, Launch, Pool
from rnnl.engines.cpu.loops.intrinsics import call_c, record_at
from rnnl.engines.cpu.loops.lowering import native

_host_at, _pool_at = record_at(HostTeam), record_at(Pool)


@native
def enter(launch: Launch) -> int:
    thread = call_c(_host_at(launch.host).thread_number) & 0xFFFFFFFF
    if thread < launch.threads:
        call_c(_pool_at(launch.pool).run, launch, -1 - thread)
    return 0
