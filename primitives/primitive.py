"""Primitive: a compiled primitive descriptor, ready to execute."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial

from rnnl.cells.errors import instance, mismatch
from rnnl.descriptors.cell_desc import CellDesc
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.descriptors.tensors import Extent
from rnnl.engines.runtime.engine import Stream, same_device
from rnnl.engines.runtime.memory import Memory, loan_of
from rnnl.engines.runtime.plan import Entry, Executor, Run
from rnnl.primitives import verbose
from rnnl.primitives.arguments import Signature
from rnnl.primitives.captured import CapturingExecutor
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.usual_arguments import UsualArguments


class Primitive:
    """Compiles the kernels of ``pd``, or loads them from the cache. Any number of threads may execute it at once."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        start = time.perf_counter()
        self._pd = instance("pd", pd, PrimitiveDesc)
        self._signature = Signature(pd)
        self._usual = UsualArguments(pd, self._signature)
        self._new_executor = pd._plan.compile()
        if isinstance(pd.desc, CellDesc) and (captured := pd.desc.trace.captured):
            self._new_executor = partial(CapturingExecutor, self._new_executor, captured, pd._plan.layouts, pd.engine)
        self._native = pd._native = pd._native or self._native_entry(shares_scratchpads=False)
        if verbose.level():
            verbose.report("create:kernels", pd.impl_info, problem_string(pd.desc), time.perf_counter() - start)

    @property
    def pd(self) -> PrimitiveDesc:
        return self._pd

    def execute(self, stream: Stream, args: Mapping[str, object]) -> None:
        """Check ``args``, which maps each of ``pd.args`` to a Memory or an array, and run."""
        self._check_stream(stream)
        if self._native and verbose.VARIABLE not in verbose.ENVIRONMENT and (call := self._usual.addresses(args)):
            self._native(stream, *call)
        else:
            self._run(stream, *self._signature.check(args))

    def _native_entry(self, shares_scratchpads: bool) -> Entry | None:
        captures = isinstance(self._pd.desc, CellDesc) and self._pd.desc.trace.captured
        return None if captures else self._pd._plan.native_entry(shares_scratchpads)

    def _run(self, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> None:
        idle = self._pd._idle
        try:
            executor = idle.pop()
        except IndexError:
            executor = self._new_executor()
        self._bind(executor, stream, memories, extent)()
        idle.append(executor)

    def bind(self, stream: Stream, args: Mapping[str, object]) -> Callable[[], None]:
        """Check ``args`` once, and return a function that runs on those buffers and keeps them alive."""
        self._check_stream(stream)
        memories, extent = self._signature.check(args)
        loans = {name: loan_of(args[name]) for name in memories}
        watches = [(loan.watch.check, name) for name, loan in loans.items() if loan.watch]

        def another(kept: object = loans) -> Run:
            return self._bind(self._new_executor(), stream, memories, extent)

        # Callers that meet each take working state of their own. A lock would do too, until a fork stranded it.
        idle = [another()]

        def bound() -> None:
            try:
                run = idle.pop()
            except IndexError:
                run = another()
            run()
            idle.append(run)

        def watchful() -> None:
            for check, name in watches:
                check(name)
            bound()

        return watchful if watches else bound

    def __deepcopy__(self, memo: object) -> Primitive:
        return self

    def __repr__(self) -> str:
        return f"<Primitive {self._pd.impl_info} {problem_string(self._pd.desc)}>"

    def _check_stream(self, stream: Stream) -> None:
        engine = instance("stream", stream, Stream).engine
        if engine is not self._pd._engine and not same_device(engine, self._pd.engine):
            raise mismatch("stream", f"one on {self._pd.engine}", stream)

    def _bind(self, executor: Executor, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> Run:
        run = executor.bind(stream, memories, extent)
        if not verbose.level():
            return run
        name, problem = self._pd.impl_info, problem_string(self._pd.desc, extent)

        def timed() -> None:
            start = time.perf_counter()
            run()
            stream.wait()
            verbose.report("exec", name, problem, time.perf_counter() - start)

        return timed
