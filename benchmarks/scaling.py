"""The speed-up on more cores than this machine has, by the partition's own model of work and waits.

Nothing is timed. The model is the one that divides every call among threads, so this shows that the division leaves
enough independent work, not what a given machine will do.
"""

from __future__ import annotations

from pathlib import Path

from contenders import GATES, Case
from race import read_cases

from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cpu.partition import Machine, Partition, Work, partition
from rnnl.engines.runtime.machine import Caches

THREADS = (2, 8, 32, 128)


def divided(case: Case, threads: int) -> Partition:
    gates = GATES[case.cell]
    sizes = Sizes(case.steps, case.batch, case.layers, case.directions, gates, gates, case.input, *[case.hidden] * 4)
    return partition(
        Work(sizes, 2 if case.cell == "gru" else 1, False, 0), Machine(threads, 16, Caches(48 << 10, 1 << 20, 64 << 20))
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
