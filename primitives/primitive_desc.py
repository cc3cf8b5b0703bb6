"""PrimitiveDesc: a descriptor, matched with the first implementation on an engine that accepts it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from rnnl.base.errors import Unimplemented, instance, integer, mismatch
from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen, thawed
from rnnl.descriptors.cell_desc import has_axes, with_captured
from rnnl.descriptors.enums import Query
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc, problem_of, problem_string
from rnnl.descriptors.tensors import TENSORS, Extent, Role, gradient_name, with_gradients
from rnnl.engines.contract.plan import Entry, Implementation, Plan, argument_names
from rnnl.engines.memory.engine import Engine
from rnnl.primitives import cache, verbose
from rnnl.primitives.implementations import implementations
from rnnl.primitives.preludes import plan_with_preludes

_BUILT_IN_ARGUMENTS = (*with_gradients(list(TENSORS)), "workspace", "scratchpad")

_SOURCES = (Role.src_layer, Role.src_iter, Role.src_iter_c, Role.constants)
_MATRICES = (Role.weights_layer, Role.weights_iter, Role.weights_projection)
_WEIGHTS = (*_MATRICES, Role.weights_peephole, Role.bias, Role.bias_iter, Role.weights)
_RESULTS = (Role.dst_layer, Role.dst_iter, Role.dst_iter_c)
_TENSOR_QUERIES = {  # the roles whose tensors a query's index counts, and whether it asks for the gradient
    Query.src_md: (_SOURCES, False),
    Query.weights_md: (_WEIGHTS, False),
    Query.dst_md: (_RESULTS, False),
    Query.diff_src_md: (_SOURCES, True),
    Query.diff_weights_md: (_WEIGHTS, True),
    Query.diff_dst_md: (_RESULTS, True),
}
_OPAQUE_QUERIES = {Query.workspace_md: "workspace", Query.scratchpad_md: "scratchpad"}


class PrimitiveDesc:
    """Picks the first implementation that takes ``desc``, resolves format ``any`` and answers queries.

    ``hint`` is the forward primitive descriptor, for a backward one. Nothing is compiled here.
    """

    _plan: Plan
    _layouts: dict[str, MemoryDesc]  # of the tensors, as the caller passes them
    _later: Sequence[Implementation]  # the candidates after the plan's, for ``next_impl``
    _entry: Entry | None  # the first Primitive makes it, and later ones share it and its scratchpads

    def __init__(
        self, desc: RnnDesc, engine: Engine, attr: PrimitiveAttr | None = None, *, hint: PrimitiveDesc | None = None
    ) -> None:
        self._desc = instance("desc", desc, RnnDesc)
        self._engine = instance("engine", engine, Engine)
        self._attr = Attributes() if attr is None else frozen(instance("attr", attr, PrimitiveAttr))
        self._problem = problem_of(desc)
        self._args = argument_names(desc, self._attr)
        self._hinted_tape: str | None = None  # the format of the workspace that a backward plan must read
        if hint is not None:
            self._follow(instance("hint", hint, PrimitiveDesc))
        reasons: list[str] = []
        if not self._choose(implementations(engine), reasons):
            raise Unimplemented(f"no implementation takes {problem_string(desc)}:\n  " + "\n  ".join(reasons))

    @property
    def desc(self) -> RnnDesc:
        return self._desc

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def attr(self) -> PrimitiveAttr:
        """A copy of the attributes."""
        return thawed(self._attr)

    @property
    def impl_info(self) -> str:
        return self._plan.name

    @property
    def args(self) -> tuple[str, ...]:
        """The names that an execution needs."""
        return self._args

    def arg_desc(self, name: str, *, steps: int | None = None, batch: int | None = None) -> MemoryDesc:
        """The resolved descriptor of an argument, zero if it is absent. ``steps`` and ``batch`` fill runtime dims."""
        if not isinstance(name, str) or (name not in self._args and name not in _BUILT_IN_ARGUMENTS):
            known = self._args if self._problem.trace else _BUILT_IN_ARGUMENTS
            raise mismatch("name", "one of " + ", ".join(known), repr(name))
        return self._layout(name, self._extent(steps, batch))

    def query(self, what: Query | str, index: int = 0, *, steps: int | None = None, batch: int | None = None) -> Any:
        """Answer as oneDNN does; a tensor that is absent, or an index past the end, gives the zero descriptor."""
        what = Query(what)
        index = integer("index", index)
        if what in _TENSOR_QUERIES or what in _OPAQUE_QUERIES:
            names = self._queried(what)
            extent = self._extent(steps, batch)
            return self._layout(names[index], extent) if index < len(names) else MemoryDesc()
        if what == Query.memory_consumption:
            return 0 if "scratchpad" in self._args else self._opaque_size("scratchpad", self._extent(steps, batch))
        return self.impl_info if what == Query.impl_info else getattr(self._desc, what)

    def next_impl(self) -> PrimitiveDesc | None:
        """The primitive descriptor of the next implementation that takes the problem, if there is one."""
        following = PrimitiveDesc.__new__(PrimitiveDesc)
        vars(following).update(vars(self))
        return following if following._choose(self._later, reasons=[]) else None

    def __deepcopy__(self, memo: object = None) -> PrimitiveDesc:
        return self  # it never changes, and its working state is full of addresses

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PrimitiveDesc or a Primitive belongs to one process: pickle pd.desc and pd.attr instead")

    def __repr__(self) -> str:
        return f"<PrimitiveDesc {self.impl_info} {problem_string(self._desc)}>"

    def _choose(self, candidates: Sequence[Implementation], reasons: list[str]) -> bool:
        """Whether a candidate accepts. The first that does is taken, and those before it add to ``reasons``."""
        start = time.perf_counter()
        verbosity = verbose.level()
        desc = with_captured(self._desc)
        key = repr((desc, self._attr, self._engine))
        has_preludes = self._problem.trace and self._problem.trace.preludes
        for position, candidate in enumerate(candidates):
            make = partial(plan_with_preludes, candidates[position:]) if has_preludes else candidate.plan
            plan, was_cached = cache.cached_plan(candidate.name + key, partial(make, desc, self._attr, self._engine))
            if isinstance(plan, Plan) and plan.tape_format and self._hinted_tape not in (None, plan.tape_format):
                plan = "it cannot read the workspace of the hint's implementation"
            if isinstance(plan, Plan):
                self._plan = plan
                self._layouts = plan.layouts | self._layouts_with_axes()
                self._later = candidates[position + 1 :]
                self._entry = None
                if verbosity:
                    event = "create:cache_hit" if was_cached else "create:cache_miss"
                    verbose.report(event, plan.name, problem_string(self._desc), time.perf_counter() - start)
                return True
            reasons.append(f"{candidate.name}: {plan}")
            if verbosity > 1:
                verbose.report("decline", candidate.name, problem_string(self._desc), plan)
        return False

    def _layouts_with_axes(self) -> dict[str, MemoryDesc]:
        """The layouts of the tensors whose axes after N the plan takes as one."""
        tensors = self._problem.tensors.values() if self._problem.trace else ()
        return {tensor.name: tensor.plain_layout() for tensor in tensors if has_axes(tensor.name, tensor.layout)}

    def _follow(self, hint: PrimitiveDesc) -> None:
        """Take the checkpoint interval and the format of the workspace from the forward pass, which must be ours."""
        if self._desc.prop_kind != "backward":
            raise mismatch("hint", "None, as only a backward descriptor takes one", hint)
        if not _is_training_pass_of(hint.desc, self._desc):
            expected = f"the forward_training descriptor of {problem_string(self._desc)}"
            raise mismatch("hint", expected, problem_string(hint.desc))
        tensors, of_hint = self._problem.tensors, hint._problem.tensors
        for name in ("src_iter", "src_iter_c", "dst_layer"):
            if name in tensors and name not in of_hint:
                raise mismatch(name, "none, as the hint's forward pass leaves it out", tensors[name].layout)
            if name in of_hint and name not in tensors and name != "dst_layer":
                raise mismatch(name, "a MemoryDesc, as the hint's forward pass has one", "none")
        interval = hint._attr.checkpoint_interval
        if self._attr.checkpoint_interval not in (0, interval):
            raise mismatch("attr", f"the hint's checkpoint interval, {interval}", self._attr.checkpoint_interval)
        self._attr = replace(self._attr, checkpoint_interval=interval)
        self._hinted_tape = hint._plan.tape_format

    def _queried(self, what: Query) -> list[str]:
        """The names of the arguments that a query's index counts through."""
        if what in _OPAQUE_QUERIES:
            return [_OPAQUE_QUERIES[what]]
        roles, wants_gradient = _TENSOR_QUERIES[what]
        tensors = self._problem.tensors.values()
        names = [tensor.name for tensor in tensors if tensor.role in roles and not tensor.is_gradient]
        return [gradient_name(name) for name in names] if wants_gradient else names

    def _extent(self, steps: int | None, batch: int | None) -> Extent:
        """The descriptor's extent, with the T and N that the user gave, which may only fill runtime dims."""
        extent = self._problem.extent
        return extent._replace(steps=_filled("steps", extent.steps, steps), batch=_filled("batch", extent.batch, batch))

    def _layout(self, name: str, extent: Extent) -> MemoryDesc:
        """The descriptor of an argument at this T and N, or the zero descriptor if there is no such argument."""
        if name in self._problem.windows:
            return self._problem.windows[name]
        if name in self._problem.tensors:
            return self._problem.tensors[name].layout_at(self._layouts[name], extent)
        return MemoryDesc((self._opaque_size(name, extent),), "u8", "x") if name in self._args else MemoryDesc()

    def _opaque_size(self, name: str, extent: Extent) -> int:
        """The bytes of the workspace or the scratchpad, or RUNTIME_DIM while T or N is unknown."""
        if RUNTIME_DIM in extent:
            return RUNTIME_DIM
        return self._plan.workspace_size(extent) if name == "workspace" else self._plan.scratchpad_size(extent)


def _filled(name: str, described: int, given: int | None) -> int:
    if given is None:
        return described
    value = integer(name, given)
    if described not in (RUNTIME_DIM, value):
        raise mismatch(name, f"{described}, as in the descriptor", value)
    return value


def _is_training_pass_of(forward: RnnDesc, backward: RnnDesc) -> bool:
    """Whether two descriptors go together. Either may leave T or N to run time: the workspace's stamp settles those."""
    first, second = problem_of(forward), problem_of(backward)
    return (
        forward.prop_kind == "forward_training"
        and forward.direction == backward.direction
        and first.graph.digest == second.graph.digest
        and first.data_type == second.data_type
        and all(one == other or RUNTIME_DIM in (one, other) for one, other in zip(first.extent, second.extent))
    )
