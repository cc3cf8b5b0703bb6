"""Each engine's implementations, best first."""

from rnnl.engines.contract.plan import Implementation
from rnnl.engines.cpu import implementations as cpu
from rnnl.engines.memory.engine import Engine
from rnnl.engines.reference import plan as reference
from rnnl.engines.system import forks


def implementations(engine: Engine) -> tuple[Implementation, ...]:
    if engine.kind == "gpu":
        cuda = forks.imported("rnnl.engines.cuda.implementations")  # only now, as it imports llvmlite
        return tuple(cuda.IMPLEMENTATIONS)
    return (*cpu.implementations(), reference.IMPLEMENTATION)
