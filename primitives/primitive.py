"""Primitive: a compiled primitive descriptor. To execute it is to check the arguments, and call its plan's entry."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial

from rnnl.base.errors import instance, mismatch
from rnnl.descriptors.rnn_desc import problem_of, problem_string
from rnnl.engines.contract.plan import Entry, Run
from rnnl.engines.memory.engine import Stream, same_device
from rnnl.engines.memory.memory import Handle, Memory, address_of, with_loan
from rnnl.primitives import verbose
from rnnl.primitives.arguments import ArgumentCheck
from rnnl.primitives.binding import following, snapshots_at
from rnnl.primitives.own_memory import WithOwnMemory
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.quick_check import QuickCheck


class Primitive:
    """Compiles the kernels of ``pd``, or loads them from the cache. Any number of threads may execute it at once."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        start = time.perf_counter()
        self._pd = instance("pd", pd, PrimitiveDesc)
        self._engine = pd.engine
        self._full_check = ArgumentCheck(pd)
        self._quick_check = QuickCheck(pd, self._full_check)
        if pd._entry is None:
            pd._entry = _new_entry(pd)
        self._entry = pd._entry
        if verbose.level():
            verbose.report("create:kernels", pd.impl_info, problem_string(pd.desc), time.perf_counter() - start)

    @property
    def pd(self) -> PrimitiveDesc:
        return self._pd

    def execute(self, stream: Stream, args: Mapping[str, object]) -> None:
        """Check ``args``, which maps each of ``pd.args`` to a Memory or an array, and run."""
        if type(stream) is not Stream or stream.engine is not self._engine:
            self._check_stream(stream)
        if verbose.VARIABLE not in verbose.ENVIRONMENT:  # the usual call: nothing to report, and plainly right
            held = self._quick_check.held(args)
            if held and (accepted := self._quick_check.accepted(held)):
                steps, batch, addresses = accepted
                self._entry.run(stream, steps, batch, addresses)
                return
        self._checked_run(stream, args)()

    def bind(self, stream: Stream, args: Mapping[str, object]) -> Callable[[], None]:
        """Check ``args`` once, and return a function that runs on those buffers and keeps them alive.

        It follows a Memory to its new bytes after ``set_data_handle``, and checks those at its next call.
        """
        self._check_stream(stream)
        checked, _ = self._full_check.checked(args)
        memories = {}
        for name, memory in checked.items():
            given = args[name]
            memories[name] = given if isinstance(given, Memory) else with_loan(memory, given)
        is_quiet = not verbose.level()

        def bind(snapshots: Mapping[str, Memory]) -> Run:
            return self._checked_run(stream, snapshots, is_bound=True)

        # Handles that have changed once tend to change at every call, so they get no working state of their own.
        def rebind(handles: list[Handle]) -> Run:
            if is_quiet and (accepted := self._quick_check.accepted(handles)):
                steps, batch, addresses = accepted
                return partial(self._entry.run, stream, steps, batch, addresses, handles)
            return self._checked_run(stream, snapshots_at(memories, handles))

        return following(memories, bind, rebind)

    def _checked_run(self, stream: Stream, args: Mapping[str, object], is_bound: bool = False) -> Run:
        """A run on ``args``, after the full check. A bound one has working state of its own, and starts sooner."""
        memories, extent = self._full_check.checked(args)
        addresses = [address_of(memory) for memory in memories.values()]
        call = (stream, extent.steps, extent.batch, addresses, memories)
        run = self._entry.bind(*call) if is_bound else partial(self._entry.run, *call)
        return verbose.timed(run, self._pd._plan, stream, extent.steps, extent.batch)

    def __deepcopy__(self, memo: object) -> Primitive:
        return self

    def __repr__(self) -> str:
        return f"<Primitive {self._pd.impl_info} {problem_string(self._pd.desc)}>"

    def _check_stream(self, stream: Stream) -> None:
        if not same_device(instance("stream", stream, Stream).engine, self._engine):
            raise mismatch("stream", f"one on {self._pd.engine}", stream)


def _new_entry(pd: PrimitiveDesc) -> Entry:
    """An entry that takes the addresses of ``pd.args``.

    The plan also takes the arrays that a user's step captured. Those are no arguments, so the entry supplies them.
    """
    plan = pd._plan
    problem = problem_of(pd.desc)
    if not problem.trace or not problem.trace.captured:
        return plan.entry()
    captured = problem.trace.captured
    layouts = [plan.layouts[name] for name in captured]
    return WithOwnMemory(plan.entry, pd.engine, layouts, len(problem.tensors), list(captured.values()))
