"""The primitive cache: the plans of the problems seen last. It holds no buffers."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable

from rnnl.base.errors import integer
from rnnl.engines.contract.plan import Plan

# There is no lock for a fork to strand. With string keys each operation is atomic, and a race only makes a plan twice.
_plans: OrderedDict[str, Plan] = OrderedDict()
_capacity = 1024


def get_primitive_cache_capacity() -> int:
    return _capacity


def set_primitive_cache_capacity(capacity: int) -> None:
    """Keep at most so many plans; 0 turns the cache off. Compiled kernels are shared by all shapes, and stay."""
    global _capacity
    _capacity = integer("capacity", capacity)
    _trim()


def cached_plan(key: str, make: Callable[[], Plan | str]) -> tuple[Plan | str, bool]:
    """The plan, and whether the cache had it."""
    found = _plans.pop(key, None)
    plan = found or make()
    if isinstance(plan, Plan):  # refusals would crowd plans out, the more so the more instruction sets a host has
        _plans[key] = plan
        _trim()
    return plan, found is not None


def _trim() -> None:
    with contextlib.suppress(KeyError):
        while len(_plans) > _capacity:
            _plans.popitem(last=False)
