"""The lines that RNNL_VERBOSE asks for, on standard error."""

import os
import sys
import time
from collections.abc import Container

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.plan import Entry, Plan, Run
from rnnl.engines.memory.engine import Stream

# The shortest calls ask ``VARIABLE in ENVIRONMENT``: to ask ``os.environ`` takes a fifth as long as a small step.
ENVIRONMENT: Container[object] = getattr(os.environ, "_data", os.environ)
VARIABLE = "RNNL_VERBOSE" if ENVIRONMENT is os.environ else os.environ.encodekey("RNNL_VERBOSE")


def level() -> int:
    text = os.environ.get("RNNL_VERBOSE", "").strip()
    return int(text) if text.isdecimal() else 0


def new_entry(plan: Plan, shares_scratchpads: bool = False) -> Entry:
    """``plan.entry``, with a line for the time that its kernels took to compile or load."""
    start = time.perf_counter()
    entry = plan.entry(shares_scratchpads)
    if level():
        report("create:kernels", plan.name, problem_string(plan.desc), time.perf_counter() - start)
    return entry


def timed(run: Run, plan: Plan, stream: Stream, steps: int, batch: int) -> Run:
    """A run that also waits for its work and reports its time, if RNNL_VERBOSE asks for that now."""
    if not level():
        return run
    problem = problem_string(plan.desc, Extent(steps, batch))

    def run_and_report() -> None:
        start = time.perf_counter()
        run()
        stream.wait()
        report("exec", plan.name, problem, time.perf_counter() - start)

    return run_and_report


def report_copy(implementation: str, layout: MemoryDesc, start: float) -> None:
    """Write the line of a reorder or a dropout that began at ``start``, if RNNL_VERBOSE asks for it."""
    if level():
        report("exec", implementation, str(layout).replace(", ", " "), time.perf_counter() - start)


def report(event: str, implementation: str, problem: str, outcome: float | str) -> None:
    """Write one line. ``outcome`` is the seconds taken, or a reason."""
    text = outcome if isinstance(outcome, str) else f"{outcome * 1e3:.4f} ms"
    if sys.stderr:
        sys.stderr.write(f"rnnl_verbose,{event},{implementation},{problem},{text}\n")
