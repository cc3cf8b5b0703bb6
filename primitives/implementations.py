"""Each engine's implementations, best first."""

from rnnl.engines.contract.plan import Implementation
from rnnl.engines.cpu import implementations as cpu
from rnnl.engines.memory.engine import Engine
from rnnl.engines.reference import plan as reference
from rnnl.engines.system import forks


def implementations(engine: Engine) -> tuple[Implementation, ...]:
    if engine.kind == "gpu":
        return tuple(
            forks.imported("rnnl.engines.cuda.implementations").IMPLEMENTATIONS
        )  # only now, as it imports llvmlite
    return (*cpu.implementations(), reference.IMPLEMENTATION)
