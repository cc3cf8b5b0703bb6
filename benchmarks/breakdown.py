"""Where the cores' time goes in each case of the race, by sampling with Linux's ``perf``. It needs no counters.

The shares are of all cores for the whole call, so a core that sleeps is waiting. "tiles at" is the limit of
limits.py over the time in the tiles alone.
"""

from __future__ import annotations

import argparse
import bisect
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from race import TOLERANCE, random_cases, read_cases
from racing import contenders
from racing.limits import Limits

from rnnl.engines.cpu.target import jit

HERTZ, SECONDS = 4000, 1.0
LARGEST_KERNEL = 256 << 10
PARTS = {
    "tiles": "tiles",
    "stages": "cells",
    "moves": "moves",
    "operands": "moves",
    "loop threads": "waits",
    "loop": "loop",
}
COLUMNS = ("tiles", "cells", "moves", "loop", "waits", "python")


def part_finder() -> Callable[[int], str]:
    """A kernel's code begins with its entry point."""
    kernels = sorted((address, name) for name, address in jit._addresses.items())

    def part_at(address: int) -> str:
        start, name = kernels[bisect.bisect(kernels, (address + 1,)) - 1]
        if 0 <= address - start < LARGEST_KERNEL:
            return next((part for prefix, part in PARTS.items() if name.startswith(prefix)), "python")
        return "python"

    return part_at


def sample(run: Callable[[], object], cores: int) -> tuple[float, dict[str, float]]:
    """Seconds a call, and each part's share of them."""
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        options = f"record -q -B -N -e cpu-clock -k monotonic -F {HERTZ} -p {os.getpid()} -o".split()
        recorder = subprocess.Popen(["perf", *options, data])
        time.sleep(0.5)
        run()
        start, calls = time.monotonic(), 0
        while (end := time.monotonic()) < start + SECONDS:
            run()
            calls += 1
        recorder.send_signal(signal.SIGINT)
        recorder.wait()
        lines = subprocess.check_output(["perf", "script", "-F", "tid,time,ip", "-i", data], text=True).splitlines()
    part_at, counts = part_finder(), Counter[str]()
    for thread, when, address in map(str.split, lines):
        if start <= float(when.rstrip(":")) <= end:
            part = part_at(int(address, 16))
            counts["waits" if part == "python" and int(thread) != os.getpid() else part] += 1
    total = max(counts.total(), cores * (end - start) * HERTZ)
    counts["waits"] += round(total - counts.total())
    return (end - start) / calls, {part: count / total for part, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="case names or groups; all by default")
    parser.add_argument("--mode", choices=TOLERANCE, default="f32")
    parser.add_argument("--random", type=int, default=0, metavar="COUNT", help="take so many random shapes instead")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    options = parser.parse_args()
    shapes = Path(__file__).with_name("shapes.csv")
    limits, cores = Limits.measure(options.mode), len(os.sched_getaffinity(0))
    print(f"{options.mode:<28}", *(f"{title:>8}" for title in ("µs", "of limit", *COLUMNS, "tiles at")))
    for case in random_cases(options.random, options.seed) or read_cases(shapes, options.only):
        run = contenders.rnnl(case, options.mode, cores).run
        run()
        seconds, shares = sample(run, cores)
        limits = limits.best_with(Limits.measure(options.mode))
        reached = limits.seconds(case, options.mode) / seconds
        figures = (reached, *(shares.get(part, 0) for part in COLUMNS), reached / shares["tiles"])
        print(f"{case.name:<28} {seconds * 1e6:>8.0f}", *(f"{figure:>8.0%}" for figure in figures), flush=True)
    print(limits)


if __name__ == "__main__":
    main()
