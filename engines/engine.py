"""Engine and Stream: where primitives run, and in what order."""

from __future__ import annotations

import os
from dataclasses import dataclass

from rnnl.descriptors.enums import EngineKind
from rnnl.descriptors.errors import Unimplemented, instance, integer, mismatch
from rnnl.engines import machine

MAX_THREADS = 1024


@dataclass(frozen=True, init=False, repr=False)
class Engine:
    """A device. ``threads`` is the most that one call may use: by default RNNL_NUM_THREADS, or the usable cores."""

    kind: EngineKind
    index: int
    threads: int

    def __init__(self, kind: EngineKind | str, index: int = 0, *, threads: int | None = None) -> None:
        kind = EngineKind(kind)
        if not self.count(kind):
            raise Unimplemented(f"no {kind} engine: this release of rnnl has no GPU kernels; use Engine('cpu')")
        vars(self).update(
            kind=kind,
            index=integer("index", index, 0, self.count(kind) - 1),
            threads=_default_threads() if threads is None else integer("threads", threads, 1, MAX_THREADS),
        )

    @staticmethod
    def count(kind: EngineKind | str) -> int:
        """How many devices of this kind there are."""
        return int(EngineKind(kind) == "cpu")

    def __repr__(self) -> str:
        return f"Engine({self.kind!r}, {self.index}, threads={self.threads})"


@dataclass(frozen=True, eq=False)
class Stream:
    """A queue of work on an engine. A CPU stream runs each piece at once."""

    engine: Engine

    def __post_init__(self) -> None:
        instance("engine", self.engine, Engine)

    def wait(self) -> None:
        """Return when all the work given to this stream is done."""


def _default_threads() -> int:
    text = os.environ.get("RNNL_NUM_THREADS", "").strip()
    if not text:
        return min(machine.usable_cores(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise mismatch("RNNL_NUM_THREADS", f"an integer from 1 to {MAX_THREADS}", repr(text))
    return int(text)
