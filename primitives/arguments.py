"""The full check of an execution's arguments. Kernels work on raw addresses, so whatever passes here must be safe.

It takes every kind of argument, and words every refusal. ``quick_check.py`` accepts the usual ones sooner, by the same
rules for T and N (``extent_from``) and for overlaps (``collisions``).
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import itemgetter

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, parents_of, same_layout
from rnnl.descriptors.rnn_desc import problem_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.memory.engine import same_device
from rnnl.engines.memory.memory import (
    Memory,
    address_of,
    array_of,
    borrow,
    check_unmoved,
    snapshot,
    wrap,
)
from rnnl.primitives import overlap
from rnnl.primitives.primitive_desc import PrimitiveDesc

Span = tuple[int, int, str]  # the address of an argument's first byte, the bytes from there to its end, and its name

_START = itemgetter(0)
_OPAQUE = ("workspace", "scratchpad")


class ArgumentCheck:
    """What one primitive expects of its arguments."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        problem = problem_of(pd.desc)
        self._pd = pd
        self._engine = pd.engine
        self._described = problem.extent
        self._outputs = problem.outputs.intersection(pd.args)
        self._leading = next(iter(problem.tensors.values()))  # the input whose dims give a call's T and N
        self.names = frozenset(pd.args)
        self.has_passed = False  # once it has, the outputs' layouts are known not to overlap themselves

        # In inference, a final state may replace the initial one, or a part of it that begins so many bytes later.
        self._in_place: dict[tuple[str, str], range] = {}
        layouts = pd._plan.layouts
        pairs = {(state.source, state.target) for state in problem.graph.states}
        if not problem.trace:  # with SIC != DIC, the graph has these as two states
            pairs.add(("src_iter", "dst_iter"))
        for source, target in pairs if pd.desc.prop_kind == "forward_inference" else ():
            if source in layouts and target in layouts:
                distances = overlap.in_place_distances(layouts[source], layouts[target])
                self._in_place[source, target] = distances
                self._in_place[target, source] = distances[:1]  # at one address, either may sort first

    def checked(self, args: Mapping[str, object]) -> tuple[dict[str, Memory], Extent]:
        """The arguments as Memory objects, in the order of ``pd.args``, and the extent of this call."""
        if not isinstance(args, Mapping):
            raise mismatch("args", "a mapping from names to Memory objects or arrays", type(args).__name__)
        if args.keys() != self.names:
            args = self._without_absent(args)
        extent = self._extent(args)
        memories = {name: self._memory(name, self._pd._layout(name, extent), args[name]) for name in self._pd.args}
        for name in self._outputs:
            overlap.check_writable(name, array_of(memories[name]), check_strides=not self.has_passed)
        self._check_apart(memories)
        self.has_passed = True
        return memories, extent

    def extent_from(self, dims: tuple[int, ...]) -> Extent | None:
        """The extent of a call whose first input has these dims, or None if they contradict the descriptor."""
        steps, batch, layers, directions = self._described
        if len(dims) < 2 or steps not in (RUNTIME_DIM, dims[0]) or batch not in (RUNTIME_DIM, dims[1]):
            return None
        return Extent(dims[0], dims[1], layers, directions)

    def collisions(self, spans: Iterable[Span]) -> list[tuple[str, str]]:
        """The pairs of arguments whose spans meet although one is an output, apart from states updated in place."""
        ordered = sorted(spans, key=_START)
        pairs = []
        covered = 0  # the end of all the earlier spans
        for start, size, name in ordered:
            if start >= covered:
                covered = start + size
                continue
            covered = max(covered, start + size)
            for earlier_start, earlier_size, earlier in ordered:
                if earlier == name:
                    break
                distance = start - earlier_start
                clashes = distance < earlier_size and (name in self._outputs or earlier in self._outputs)
                if clashes and distance not in self._in_place.get((earlier, name), ()):
                    pairs.append((earlier, name))
        return pairs

    def _without_absent(self, args: Mapping[str, object]) -> Mapping[str, object]:
        """The arguments without those that stand for an absent tensor. Raises unless exactly ``pd.args`` remain."""
        given = {name: value for name, value in args.items() if not self._stands_for_absent(name, value)}
        problems = [f"{name} is missing" for name in self._pd.args if name not in given]
        problems += [f"{name} is unknown" for name in given if name not in self.names]
        if problems:
            raise InvalidArguments(f"args: {', '.join(problems)}; expected exactly {', '.join(self._pd.args)}")
        return given

    def _stands_for_absent(self, name: str, value: object) -> bool:
        empty = value is None or (isinstance(value, Memory) and not value.desc)
        return empty and not self._pd.arg_desc(name)

    def _extent(self, args: Mapping[str, object]) -> Extent:
        if RUNTIME_DIM not in self._described:
            return self._described
        name = self._leading.name
        expected = self._leading.layout.dims
        value = args[name]
        dims = value.desc.dims if isinstance(value, Memory) else borrow(name, self._engine, value).shape
        extent = self.extent_from(dims)
        if not extent or dims[2:] != expected[2:]:
            raise mismatch(name, f"dims {expected}, which give this call's T and N", dims)
        return extent

    def _memory(self, name: str, desc: MemoryDesc, value: object) -> Memory:
        """One argument as a Memory of ``desc``, without a copy."""
        if not isinstance(value, Memory):
            return wrap(name, desc, self._engine, value)
        if value._engine is not self._engine and not same_device(value._engine, self._engine):
            raise mismatch(name, f"memory on {self._engine}", f"memory on {value.engine}; reorder it first")
        value = snapshot(value)
        check_unmoved(name, value)
        have = value._desc
        if same_layout(have, desc):
            return value
        if any(same_layout(have, parent.layout) for parent in parents_of(desc)):  # as oneDNN's programs do
            return wrap(name, desc, self._engine, array_of(value))
        if name in _OPAQUE and have.data_type == "u8" and len(have.dims) == 1:  # a larger one will do
            return wrap(name, desc, self._engine, array_of(value))
        if (have.dims, have.data_type) == (desc.dims, desc.data_type) and 0 in desc.dims:
            return wrap(name, desc, self._engine, array_of(value))
        raise mismatch(name, desc, f"{have}{'; reorder it first' if have.dims == desc.dims else ''}")

    def _check_apart(self, memories: dict[str, Memory]) -> None:
        """Refuse an output that shares a byte with another argument. Interleaved views of one buffer share none."""
        spans = [(address_of(memory), memory.desc.size, name) for name, memory in memories.items()]
        for first, second in self.collisions(spans):
            if overlap.share_a_byte(array_of(memories[first]), array_of(memories[second])):
                output, other = (first, second) if first in self._outputs else (second, first)
                raise mismatch(output, "an output with bytes of its own", f"one that overlaps {other}")
