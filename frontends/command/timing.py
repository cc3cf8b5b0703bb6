"""Times a call, for both forms of ``rnnl bench``."""

import time
from collections.abc import Callable


def times_of(call: Callable[[], object], seconds: float) -> list[float]:
    """The seconds that each call took, of as many as fit into ``seconds``, and at least one."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
