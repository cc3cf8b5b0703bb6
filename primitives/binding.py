"""Bound calls that follow their Memory objects: to new handles, and to an error if a tensor's storage has moved."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rnnl.engines.contract.plan import Run
from rnnl.engines.memory.memory import HANDLES_VERSION, Handle, Memory, assembled


def following(memories: Mapping[str, Memory], bind: Callable[[dict[str, Memory]], Run]) -> Run:
    """A run on whatever bytes ``memories`` point at when it is called. Several threads may call it at once.

    ``bind`` checks snapshots of them, and returns a run that keeps those alive. It is called now, and at the first call
    after each ``set_data_handle``. If it raises then, so does that call, and the next one asks it again.
    """
    names = list(memories)
    followed = list(memories.values())

    def bound(handles: list[Handle]) -> Run:
        snapshots = [assembled(memory._desc, memory._engine, handle) for memory, handle in zip(followed, handles)]
        return _watching(names, handles, bind(dict(zip(names, snapshots))))

    version = HANDLES_VERSION[0]  # read before the handles, so that no change is missed
    handles = [memory._handle for memory in followed]
    latest = (version, handles, bound(handles))  # one tuple, which threads replace whole

    def follow_and_run() -> None:
        nonlocal latest
        version, handles, run = latest
        if version is not HANDLES_VERSION[0]:
            version = HANDLES_VERSION[0]
            current = [memory._handle for memory in followed]
            if current != handles:
                run = bound(current)
            latest = (version, current, run)
        run()

    return follow_and_run


def _watching(names: list[str], handles: list[Handle], run: Run) -> Run:
    """A loan pins borrowed bytes where it can. PyTorch may move a tensor's all the same, so those are watched."""
    watches = [(name, handle.watch) for name, handle in zip(names, handles) if handle.watch]
    if not watches:
        return run

    def check_and_run() -> None:
        for name, watch in watches:
            watch.check(name)
        run()

    return check_and_run
