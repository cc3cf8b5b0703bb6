"""The lines that RNNL_VERBOSE asks for, on standard error."""

import os
import sys
from collections.abc import Container

# For the shortest calls: to ask ``os.environ`` for a missing name takes a fifth as long as a small step.
ENVIRONMENT: Container[object] = getattr(os.environ, "_data", os.environ)
VARIABLE = "RNNL_VERBOSE" if ENVIRONMENT is os.environ else os.environ.encodekey("RNNL_VERBOSE")


def level() -> int:
    text = os.environ.get("RNNL_VERBOSE", "").strip()
    return int(text) if text.isdecimal() else 0


def report(event: str, implementation: str, problem: str, outcome: float | str) -> None:
    """``outcome`` is the seconds taken, or a reason."""
    text = outcome if isinstance(outcome, str) else f"{outcome * 1e3:.4f} ms"
    if sys.stderr:
        sys.stderr.write(f"rnnl_verbose,{event},{implementation},{problem},{text}\n")
