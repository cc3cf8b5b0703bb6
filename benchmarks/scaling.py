"""The speed-up on more cores than this machine has, by the partition's own model of work and waits.

Nothing is timed. The model is the one that divides every call among threads, so this shows that the division leaves
enough independent work, not what a given machine will do.
"""

from __future__ import annotations

from pathlib import Path

from race import read_cases
from racing.contenders import Case

from rnnl.cells.builtin import Widths, built_in_graph
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.kinds import CellKind
from rnnl.cells.options import CellOptions
from rnnl.descriptors.tensors import Extent
from rnnl.engines.cpu.plan.partition import Machine, Partition, partition, work_of
from rnnl.engines.system.machine import Caches

THREADS = (2, 8, 32, 128)


def divided(case: Case, threads: int) -> Partition:
    graph = built_in_graph(CellKind(case.cell), CellOptions(), Widths(case.input, *[case.hidden] * 3), frozenset())
    extent = Extent(case.steps, case.batch, case.layers, case.directions)
    return partition(
        work_of(passes_of(graph).inference), extent, Machine(threads, 16, Caches(48 << 10, 1 << 20, 64 << 20))
    )


def main() -> None:
    print("| case |", " | ".join(f"{threads} cores" for threads in THREADS), "|\n| --- |", " ---: |" * len(THREADS))
    for case in read_cases(Path(__file__).with_name("shapes.csv"), []):
        alone, cells = divided(case, 1).spread.nanoseconds, []
        for spread in (divided(case, threads).spread for threads in THREADS):
            cells.append(f"{alone / spread.nanoseconds:.1f}x ({spread.threads // spread.shares}x{spread.shares})")
        print(f"| `{case.name}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
