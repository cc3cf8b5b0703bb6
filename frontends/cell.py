"""Cell: one step written in NumPy, which runs on the tuned kernels, forward and backward."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnl.base import nests
from rnnl.base.errors import Unimplemented, instance, integer, mismatch
from rnnl.base.nests import Nest
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.summary import summary
from rnnl.cells.recording.lost_gradients import unknown_gradients
from rnnl.cells.recording.programs import trace_of
from rnnl.cells.recording.purity import likeness_of
from rnnl.cells.recording.records import Match, TraceCache, UserStep
from rnnl.cells.tracing.stopping import MOST_STEPS, with_until
from rnnl.cells.tracing.trace import Example, Leaf, Trace
from rnnl.descriptors.cell_desc import CellDesc, checked_extent, leaving_out, row_shape, with_inferred
from rnnl.descriptors.constructors import checked_prop
from rnnl.descriptors.enums import Direction, PropKind
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.descriptors.rnn_desc import Flags, RnnDesc
from rnnl.descriptors.tensors import VALIDITY
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks
from rnnl.frontends.shared.array_scanner import Arguments, Pullback, scanner_of


class Cell:
    """Wraps ``step(x, state, weights)``, or ``step(x, state, weights, constants)``, which gives (output, new state).

    Each argument and result is an array, or a nest of tuples, lists and dicts of them. All but weights begin with N.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        if not callable(step):
            raise mismatch("step", "a function of (x, state, weights)", type(step).__name__)
        self._step: Callable[..., Any] = step._step if isinstance(step, Cell) else step
        self._name: str = getattr(step, "__name__", type(step).__name__)
        self._traces = TraceCache()
        functools.update_wrapper(self, step, updated=())

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """One step, in plain NumPy."""
        return self._step(*args, **keywords)

    def scan(
        self,
        x: Nest,
        state: Nest,
        weights: Nest,
        *,
        constants: Nest = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reverse: bool = False,
        engine: Engine | str | None = None,
    ) -> tuple[Nest, Nest]:
        """The outputs of all the steps of ``x``, which is (T, N, ...), and the final state."""
        given = Arguments(x, state, weights, constants, lengths, mask, resets, reverse, engine)
        match = self._traces.proven(given.signature) or self._recorded(given)
        return scanner_of(self._name, match.cached, given).scan(given, match.captured)

    def vjp(
        self,
        x: Nest,
        state: Nest,
        weights: Nest,
        *,
        constants: Nest = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reverse: bool = False,
        engine: Engine | str | None = None,
    ) -> tuple[tuple[Nest, Nest], Pullback]:
        """What ``scan`` gives, and a function from the gradients of those two to the gradients of the arguments."""
        given = Arguments(x, state, weights, constants, lengths, mask, resets, reverse, engine)
        unknown: Collection[str] = ()
        match = self._traces.proven(given.signature) or self._recorded(given)
        if match.record.has_outside_values:
            unknown = unknown_gradients(self._name, self._step_for(given), match, is_lent=False)
        return scanner_of(self._name, match.cached, given).vjp(given, match.captured, unknown)

    def generate(
        self,
        x: Nest,
        state: Nest,
        weights: Nest,
        *,
        steps: int | None = None,
        constants: Nest = None,
        until: Callable[[Nest, Nest], Any] | None = None,
        engine: Engine | str | None = None,
    ) -> tuple[Nest, Nest, Array]:
        """What ``scan`` gives, and each row's length. ``x`` may be None, and then ``steps`` gives T.

        A row ends with the step at which ``until(output, new state)`` is true. Its later outputs are zeros.
        """
        if steps is not None:
            steps = integer("steps", steps, 0, MOST_STEPS)
        given = Arguments(x, state, weights, constants, None, None, None, False, engine, steps=steps)
        if until is None:
            match = self._traces.proven(given.signature) or self._recorded(given)
            y, state = scanner_of(self._name, match.cached, given).scan(given, match.captured)
            return y, state, np.full(given.extent[1], given.extent[0], np.int64)
        if not callable(until):
            raise mismatch("until", "a function of (output, state)", type(until).__name__)
        key = given.signature, likeness_of(until)
        if not (found := self._traces.proven(key)):
            step = self._step_for(given)._replace(run=with_until(self._step, until), until=(until,))
            found = self._traces.match_and_prove(step, key)
        return scanner_of(self._name, found.cached.stopping, given).generate(given, found.captured)

    def export(
        self,
        stem: str | os.PathLike[str],
        x: Nest,
        state: Nest,
        weights: Nest,
        *,
        constants: Nest = None,
        reverse: bool = False,
        targets: Iterable[str] | None = None,
    ) -> None:
        """Write ``STEM.h`` and ``STEM.o``, with which a C program runs ``scan`` with these weights.

        Only the shapes after T and N, and the types, are taken from the other arguments. See ``Model.export``.
        """
        given = Arguments(x, state, weights, constants, None, None, None, reverse, Engine("cpu", threads=1))
        program_of = forks.imported("rnnl.frontends.shared.cell_export").program_of
        write = forks.imported("rnnl.frontends.model.export").write
        write(stem, lambda: program_of(self._name, self._recorded(given), given), targets)

    def forward_desc(
        self,
        prop_kind: PropKind | str,
        direction: Direction | str,
        *,
        src_layer: Nest,
        src_iter: Nest,
        weights: Nest,
        constants: Nest = None,
        seq_lengths: MemoryDesc | None = None,
        mask: MemoryDesc | None = None,
        resets: MemoryDesc | None = None,
        flags: Flags = None,
        without: Collection[str] = (),
    ) -> RnnDesc:
        """Describe a forward pass by nests of MemoryDesc. The outputs are inferred, but for any in ``without``."""
        given = {"src_layer": src_layer, "src_iter": src_iter, "weights": weights, "constants": constants}
        validity = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        return self._describe(checked_prop(prop_kind, "forward"), direction, given, validity, flags, without)

    def backward_desc(
        self,
        prop_kind: PropKind | str,
        direction: Direction | str,
        *,
        src_layer: Nest,
        src_iter: Nest,
        weights: Nest,
        constants: Nest = None,
        seq_lengths: MemoryDesc | None = None,
        mask: MemoryDesc | None = None,
        resets: MemoryDesc | None = None,
        flags: Flags = None,
        without: Collection[str] = (),
    ) -> RnnDesc:
        """Describe the backward pass by the same arguments. Every ``diff_`` tensor is inferred too."""
        given = {"src_layer": src_layer, "src_iter": src_iter, "weights": weights, "constants": constants}
        validity = {"seq_lengths": seq_lengths, "mask": mask, "resets": resets}
        return self._describe(checked_prop(prop_kind, "backward"), direction, given, validity, flags, without)

    def __repr__(self) -> str:
        return f"<Cell {self._name}>"

    def __str__(self) -> str:
        programs = self._traces.traces()
        lines = [f"Cell {self._name}{'' if programs else ', not traced yet'}"]
        for program in programs:
            leaves, trace = program.example.leaves, program.trace
            lines.append("  for " + ", ".join(f"{name} {dtype} {shape}" for name, shape, dtype in leaves))
            lines += [f"    {line}" for line in summary(passes_of(trace.graph), len(trace.preludes))]
        return "\n".join(lines)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken the step's name, and is then pickled by that."""
        name = getattr(self, "__qualname__", "")
        found: object = functools.reduce(
            lambda it, part: getattr(it, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else (Cell, (self._step,))

    def _recorded(self, given: Arguments) -> Match:
        return self._traces.match_and_prove(self._step_for(given), given.signature)

    def _step_for(self, given: Arguments) -> UserStep:
        example = given.signature.example
        weights = {name: array for name, array in given.named().items() if name.startswith("weights")}
        return UserStep(self._step, self._step, example, lambda: example, weights, given.extent[0])

    def _fixed_trace(self, example: Example) -> Trace:
        """For a descriptor. All numbers are compiled in, so that it does not depend on the cell's earlier calls."""
        program, run, _ = self._traces.match(UserStep(self._step, self._step, example, lambda: example, {}, 0))
        if program.numbers:
            program = trace_of(run, set(range(len(run.recorder.numbers))))
        if program.trace.range_checks:
            raise Unimplemented(
                f"{program.trace.range_checks[0].place}: arithmetic on integers, or an index, that may leave "
                "its range cannot be compiled into a descriptor, which has no way to report it; use floats, or scan"
            )
        return program.fixed_trace(run)

    def _describe(
        self,
        prop: PropKind,
        direction: Any,
        given: Mapping[str, Nest],
        validity: Mapping[str, Any],
        flags: Flags,
        without: Collection[str],
    ) -> CellDesc:
        if (direction := Direction(direction)).startswith("bidirectional"):
            raise mismatch("direction", "left2right or right2left", direction)
        parts = [nests.flattened(name, nest) for name, nest in given.items() if name != "constants" or nest is not None]
        leaves = {name: leaf for _, found in parts for name, leaf in found.items()}
        leaves |= {
            name: desc for name, desc in validity.items() if desc is not None and instance(name, desc, MemoryDesc)
        }
        tensors = {name: instance(name, desc, MemoryDesc) for name, desc in leaves.items()}
        extent = checked_extent(tensors)
        seen = [
            Leaf(name, row_shape(name, desc), dtype_of(type_of(desc)))
            for name, desc in tensors.items()
            if name not in VALIDITY
        ]
        trace = self._fixed_trace(Example(tuple(form for form, _ in parts), tuple(seen)))
        tensors, data_type = with_inferred(tensors, trace, extent, prop == "backward"), type_of(tensors[seen[0].name])
        desc = leaving_out(CellDesc(self._name, trace, prop, direction, tensors, extent, data_type, flags), without)
        method = self.backward_desc if prop == "backward" else self.forward_desc
        keywords = {name: nests.rebuilt(form, tensors) for name, (form, _) in zip(given, parts)}
        options = {**validity, "flags": desc.flags, "without": tuple(sorted(tensors.keys() - desc.tensors.keys()))}
        return desc.changed(origin=functools.partial(method, prop, direction, **keywords, **options))
