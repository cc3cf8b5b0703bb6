"""Primitive: a compiled primitive descriptor, ready to execute."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial

from rnnl.base.errors import instance, mismatch
from rnnl.descriptors.cell_desc import CellDesc
from rnnl.descriptors.rnn_desc import problem_string
from rnnl.engines.contract.plan import Entry
from rnnl.engines.memory.engine import Stream, same_device
from rnnl.engines.memory.memory import address_of, loan_of
from rnnl.primitives import verbose
from rnnl.primitives.arguments import Signature
from rnnl.primitives.own_memory import WithOwnMemory
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.usual_arguments import UsualArguments


class Primitive:
    """Compiles the kernels of ``pd``, or loads them from the cache. Any number of threads may execute it at once."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        start = time.perf_counter()
        self._pd = instance("pd", pd, PrimitiveDesc)
        self._signature = Signature(pd)
        self._usual = UsualArguments(pd, self._signature)
        self._entry = pd._entry = pd._entry or self._new_entry()
        if verbose.level():
            verbose.report("create:kernels", pd.impl_info, problem_string(pd.desc), time.perf_counter() - start)

    @property
    def pd(self) -> PrimitiveDesc:
        return self._pd

    def execute(self, stream: Stream, args: Mapping[str, object]) -> None:
        """Check ``args``, which maps each of ``pd.args`` to a Memory or an array, and run."""
        self._check_stream(stream)
        if verbose.VARIABLE not in verbose.ENVIRONMENT and (call := self._usual.addresses(args)):
            self._entry.run(stream, *call)
            return
        memories, (steps, batch, *_) = self._signature.check(args)
        run = partial(self._entry.run, stream, steps, batch, [*map(address_of, memories.values())], memories)
        verbose.timed(run, self._pd._plan, stream, steps, batch)()

    def bind(self, stream: Stream, args: Mapping[str, object]) -> Callable[[], None]:
        """Check ``args`` once, and return a function that runs on those buffers and keeps them alive."""
        self._check_stream(stream)
        memories, (steps, batch, *_) = self._signature.check(args)
        loans = {name: loan_of(args[name]) for name in memories}
        addresses = [*map(address_of, memories.values())]
        run = self._entry.bind(stream, steps, batch, addresses, (memories, loans))
        run = verbose.timed(run, self._pd._plan, stream, steps, batch)
        watches = {name: loan.watch for name, loan in loans.items() if loan.watch}

        def check_and_run() -> None:
            for name, watch in watches.items():
                watch.check(name)
            run()

        return check_and_run if watches else run

    def __deepcopy__(self, memo: object) -> Primitive:
        return self

    def __repr__(self) -> str:
        return f"<Primitive {self._pd.impl_info} {problem_string(self._pd.desc)}>"

    def _check_stream(self, stream: Stream) -> None:
        engine = instance("stream", stream, Stream).engine
        if engine is not self._pd._engine and not same_device(engine, self._pd.engine):
            raise mismatch("stream", f"one on {self._pd.engine}", stream)

    def _new_entry(self) -> Entry:
        """It takes the addresses of ``pd.args``. The arrays that a user's step captured are no arguments."""
        pd, plan = self._pd, self._pd._plan
        if not isinstance(pd.desc, CellDesc) or not (captured := pd.desc.trace.captured):
            return plan.entry()
        layouts = [plan.layouts[name] for name in captured]
        return WithOwnMemory(plan.entry, pd.engine, layouts, len(pd.desc.tensors), list(captured.values()))
