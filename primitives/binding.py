"""Bound calls that follow their Memory objects: to new handles, and to an error if a tensor's storage has moved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from rnnl.engines.contract.plan import Run
from rnnl.engines.memory.loans import StorageWatch
from rnnl.engines.memory.memory import HANDLES_VERSION, Handle, Memory, assembled


def following(
    memories: Mapping[str, Memory],
    bind: Callable[[dict[str, Memory]], Run],
    rebind: Callable[[list[Handle]], Run] | None = None,
) -> Run:
    """A run on whatever bytes ``memories`` point at when it is called. Several threads may call it at once.

    ``bind`` checks snapshots of them, and returns a run on those. It is called now, and at the first call after each
    ``set_data_handle``. If it raises then, so does that call, and the next one asks it again.
    ``rebind`` takes its place for those later calls, if there is a quicker way. It gets the handles, in order.
    """
    followed = list(memories.values())
    again = rebind or (lambda handles: bind(snapshots_at(memories, handles)))

    version = HANDLES_VERSION[0]  # read before the handles, so that no change is missed
    handles = [memory._handle for memory in followed]
    run = _watching(memories, handles, bind(snapshots_at(memories, handles)))
    latest = (version, handles, run)  # one tuple, which threads replace whole

    def follow_and_run() -> None:
        nonlocal latest
        version, handles, run = latest  # the handles keep the bytes alive during the run
        if version is not HANDLES_VERSION[0]:
            version = HANDLES_VERSION[0]
            current = [memory._handle for memory in followed]
            if current != handles:
                run = _watching(memories, current, again(current))
            latest = (version, current, run)
        run()

    return follow_and_run


def snapshots_at(memories: Mapping[str, Memory], handles: list[Handle]) -> dict[str, Memory]:
    """The memories as they were when they had these handles."""
    pairs = zip(memories.items(), handles)
    return {name: assembled(memory.desc, memory.engine, handle) for (name, memory), handle in pairs}


def _watching(names: Iterable[str], handles: list[Handle], run: Run) -> Run:
    """A loan pins borrowed bytes where it can. PyTorch may move a tensor's all the same, so those are watched."""
    for handle in handles:
        if handle.watch:
            watches = [(name, handle.watch) for name, handle in zip(names, handles) if handle.watch]
            return partial(_check_and_run, watches, run)
    return run


def _check_and_run(watches: list[tuple[str, StorageWatch]], run: Run) -> None:
    for name, watch in watches:
        watch.check(name)
    run()
