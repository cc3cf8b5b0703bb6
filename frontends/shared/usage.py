"""The count of the layers and loops that rnnl has met in other people's programs."""

from __future__ import annotations

import itertools
from typing import NamedTuple

_Key = tuple[str, str, str | None]


class Row(NamedTuple):
    framework: str
    what: str
    calls: int
    reason: str | None  # why it did not run on rnnl


class Usage(list[Row]):
    """Rows that print as a table."""

    def __str__(self) -> str:
        if not self:
            return "rnnl has met no recurrent layer or loop"
        lines = [("framework", "what", "calls", "on rnnl")]
        lines += [
            (row.framework, row.what, str(row.calls), f"no: {row.reason}" if row.reason else "yes") for row in self
        ]
        first, second, third, _ = (max(map(len, column)) for column in zip(*lines))
        return "\n".join(f"{a:<{first}}  {b:<{second}}  {c:>{third}}  {d}" for a, b, c, d in lines)


# Threads lose no step of an itertools.count, and it needs no lock, which a fork could strand.
_COUNTERS: dict[_Key, itertools.count[int]] = {}


def count(framework: str, what: str, reason: str | None) -> None:
    """Notes one forward call. ``reason`` is None if it ran on rnnl, and otherwise says why not."""
    key = framework, what, reason
    next(_COUNTERS.get(key) or _COUNTERS.setdefault(key, itertools.count()))


def usage() -> Usage:
    """A row for each kind of layer or loop that ``enable`` or the compile back end has met since the process began.

    Its attributes are ``framework``, ``what``, ``calls`` and ``reason``, which is None if it ran on rnnl.
    """
    rows = [Row(name, what, _value(counter), reason) for (name, what, reason), counter in _COUNTERS.copy().items()]
    return Usage(row for row in rows if row.calls)


def _value(counter: itertools.count[int]) -> int:
    return int(repr(counter).removeprefix("count(").removesuffix(")"))  # the only way to read one without a step
