"""Checks of an execution's arguments. Kernels work on raw addresses, so whatever passes here must be safe."""

from __future__ import annotations

from collections.abc import Mapping

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import extent_of, graph_of, is_output
from rnnl.descriptors.tensors import Extent
from rnnl.engines.memory.engine import same_device
from rnnl.engines.memory.memory import Memory, address_of, array_of, borrow, wrap
from rnnl.primitives import overlap
from rnnl.primitives.primitive_desc import PrimitiveDesc

_OPAQUE = ("workspace", "scratchpad")


class Signature:
    """What one primitive expects."""

    def __init__(self, pd: PrimitiveDesc) -> None:
        self._pd, self._engine = pd, pd.engine
        self._names = frozenset(pd.args)
        self._outputs = frozenset(name for name in pd.args if is_output(pd.desc, name))
        self._described, self._leading = extent_of(pd.desc), next(iter(pd.desc.tensors.items()))
        states = graph_of(pd.desc).states if pd.desc.prop_kind == "forward_inference" else ()
        self.in_place = [{state.source, state.target} for state in states]
        self.has_passed = False  # so the outputs' layouts are known not to overlap themselves

    def check(self, args: Mapping[str, object]) -> tuple[dict[str, Memory], Extent]:
        """The arguments as Memory objects, and the extent of this call."""
        if not isinstance(args, Mapping):
            raise mismatch("args", "a mapping from names to Memory objects or arrays", type(args).__name__)
        if args.keys() != self._names:
            args = self._without_absent(args)
        extent = self._extent(args)
        memories = {name: self._memory(name, self._pd._layout(name, extent), args[name]) for name in self._pd.args}
        for name in self._outputs:
            overlap.check_writable(name, array_of(memories[name]), check_strides=not self.has_passed)
        self._check_apart(memories)
        self.has_passed = True
        return memories, extent

    def _without_absent(self, args: Mapping[str, object]) -> Mapping[str, object]:
        given = {name: value for name, value in args.items() if not self._stands_for_absent(name, value)}
        problems = [f"{name} is missing" for name in self._pd.args if name not in given]
        problems += [f"{name} is unknown" for name in given if name not in self._names]
        if problems:
            raise InvalidArguments(f"args: {', '.join(problems)}; expected exactly {', '.join(self._pd.args)}")
        return given

    def _stands_for_absent(self, name: str, value: object) -> bool:
        empty = value is None or (isinstance(value, Memory) and not value.desc)
        return empty and not self._pd.arg_desc(name)

    def _extent(self, args: Mapping[str, object]) -> Extent:
        extent = self._described
        if RUNTIME_DIM not in extent:
            return extent
        (name, expected), source = self._leading, args[self._leading[0]]
        dims = source.desc.dims if isinstance(source, Memory) else borrow(name, self._engine, source).shape
        if len(dims) != 3 or any(want not in (RUNTIME_DIM, have) for want, have in zip(expected.dims, dims)):
            raise mismatch(name, f"dims {expected.dims}, which give this call's T and N", dims)
        return Extent(dims[0], dims[1], *extent[2:])

    def _memory(self, name: str, desc: MemoryDesc, value: object) -> Memory:
        if not isinstance(value, Memory):
            return wrap(name, desc, self._engine, value)
        if value._engine is not self._engine and not same_device(value._engine, self._engine):
            raise mismatch(name, f"memory on {self._engine}", f"memory on {value.engine}; reorder it first")
        if value._watch:  # check_unmoved, without the cost of a call
            value._watch.check(name)
        have = value._desc
        if have is desc or have == desc:
            return value
        if name in _OPAQUE and have.data_type == "u8" and len(have.dims) == 1:  # a larger one will do
            return wrap(name, desc, self._engine, array_of(value))
        if (have.dims, have.data_type) == (desc.dims, desc.data_type) and 0 in desc.dims:
            return wrap(name, desc, self._engine, array_of(value))
        raise mismatch(name, desc, f"{have}{'; reorder it first' if have.dims == desc.dims else ''}")

    def _check_apart(self, memories: dict[str, Memory]) -> None:
        spans = sorted([(address_of(memory), memory.desc.size, name) for name, memory in memories.items()])
        for position, (start, size, name) in enumerate(spans):
            for other_start, _, other in spans[position + 1 :]:
                if other_start >= start + size:
                    break
                if name not in self._outputs and other not in self._outputs:
                    continue
                first, second = memories[name], memories[other]
                if start == other_start and {name, other} in self.in_place and first.desc == second.desc:
                    continue
                if overlap.share_a_byte(array_of(first), array_of(second)):
                    output, rest = (name, other) if name in self._outputs else (other, name)
                    raise mismatch(output, "an output with bytes of its own", f"one that overlaps {rest}")
