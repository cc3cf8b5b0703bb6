"""Each engine's implementations, best first."""

from rnnl.engines import reference
from rnnl.engines.cpu import plan as cpu
from rnnl.engines.engine import Engine
from rnnl.engines.plan import Implementation


def implementations(engine: Engine) -> tuple[Implementation, ...]:
    if engine.kind == "gpu":
        from rnnl.engines.cuda import plan  # only now, as it imports llvmlite

        return plan.IMPLEMENTATIONS
    return (*cpu.implementations(), reference.IMPLEMENTATION)
