"""Each engine's implementations, best first."""

from rnnl.engines import reference
from rnnl.engines.cpu import plan as cpu
from rnnl.engines.engine import Engine
from rnnl.engines.plan import Implementation


def implementations(engine: Engine) -> tuple[Implementation, ...]:
    return (*cpu.implementations(), reference.IMPLEMENTATION)
