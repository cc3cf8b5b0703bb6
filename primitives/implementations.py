"""Each engine's implementations, best first."""

from rnnl.engines.cpu import plan as cpu
from rnnl.engines.reference import plan as reference
from rnnl.engines.runtime import forks
from rnnl.engines.runtime.engine import Engine
from rnnl.engines.runtime.plan import Implementation


def implementations(engine: Engine) -> tuple[Implementation, ...]:
    if engine.kind == "gpu":
        return tuple(forks.imported("rnnl.engines.cuda.plan").IMPLEMENTATIONS)  # only now, as it imports llvmlite
    return (*cpu.implementations(), reference.IMPLEMENTATION)
