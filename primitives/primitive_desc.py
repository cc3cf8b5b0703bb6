"""PrimitiveDesc: an operation, matched with an implementation on an engine."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from rnnl.base.errors import Unimplemented, instance, integer, mismatch
from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen, thawed
from rnnl.descriptors.cell_desc import CellDesc
from rnnl.descriptors.enums import Query
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc, concrete, extent_of, problem_identity, problem_string
from rnnl.descriptors.tensors import TENSORS, VALIDITY, Extent, role_of
from rnnl.engines.contract.plan import Entry, Plan, opaque_arguments
from rnnl.engines.memory.engine import Engine
from rnnl.primitives import cache, verbose
from rnnl.primitives.implementations import implementations
from rnnl.primitives.preludes import plan_with_preludes

_ARGUMENTS = (*TENSORS, *(f"diff_{name}" for name in TENSORS if name not in VALIDITY), "workspace", "scratchpad")
_INDEXED = {
    "src_md": ("src_layer", "src_iter", "src_iter_c"),
    "weights_md": ("weights_layer", "weights_iter", "weights_peephole", "weights_projection", "bias", "bias_iter"),
    "dst_md": ("dst_layer", "dst_iter", "dst_iter_c"),
    "workspace_md": ("workspace",),
    "scratchpad_md": ("scratchpad",),
}
_ROLES = {
    "src_md": ("src_layer", "src_iter", "constants"),
    "weights_md": ("weights",),
    "dst_md": ("dst_layer", "dst_iter"),
}


class PrimitiveDesc:
    """Picks the first implementation that takes ``desc``, resolves format ``any`` and answers queries.

    ``hint`` is the forward primitive descriptor, for a backward one. Nothing is compiled here.
    """

    _plan: Plan
    _position: int  # of the plan's implementation among the candidates
    _entry: Entry | None  # which all its primitives share, with the scratchpads of earlier executions

    def __init__(
        self, desc: RnnDesc, engine: Engine, attr: PrimitiveAttr | None = None, *, hint: PrimitiveDesc | None = None
    ) -> None:
        self._desc, self._engine = instance("desc", desc, RnnDesc), instance("engine", engine, Engine)
        self._attr = Attributes() if attr is None else frozen(instance("attr", attr, PrimitiveAttr))
        self._hinted_tape: str | None = None
        if hint is not None:
            self._follow(instance("hint", hint, PrimitiveDesc))
        self._candidates = implementations(engine)
        reasons = self._choose(0)
        if reasons is not None:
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
        return (*self._desc.tensors, *opaque_arguments(self._desc, self._attr))

    def arg_desc(self, name: str, *, steps: int | None = None, batch: int | None = None) -> MemoryDesc:
        """The resolved descriptor of an argument, zero if it is absent. ``steps`` and ``batch`` fill runtime dims."""
        if not isinstance(name, str) or name not in (*_ARGUMENTS, *self.args):
            known = self.args if isinstance(self._desc, CellDesc) else _ARGUMENTS
            raise mismatch("name", "one of " + ", ".join(known), repr(name))
        extent = self._extent(steps, batch)
        return self._layout(name, extent) if name in self.args else MemoryDesc()

    def query(self, what: Query | str, index: int = 0, *, steps: int | None = None, batch: int | None = None) -> Any:
        """Answer as oneDNN does; a tensor that is absent, or an index past the end, gives the zero descriptor."""
        what, index = Query(what), integer("index", index)
        if what.endswith("_md"):
            names = _INDEXED[what.removeprefix("diff_")]
            if isinstance(self._desc, CellDesc) and what.removeprefix("diff_") in _ROLES:
                roles = _ROLES[what.removeprefix("diff_")]
                names = tuple(name for name in self.args if role_of(name) in roles and not name.startswith("diff_"))
            elif what.endswith("weights_md"):  # only here do the indices close up
                names = tuple(name for name in names if name in self.args)
            prefix = "diff_" if what.startswith("diff_") else ""
            return self.arg_desc(prefix + names[index], steps=steps, batch=batch) if names[index:] else MemoryDesc()
        if what == "memory_consumption":
            if self._attr.scratchpad_mode == "user":
                return 0
            (size,) = self._layout("scratchpad", self._extent(steps, batch)).dims
            return size
        return self.impl_info if what == "impl_info" else getattr(self._desc, what)

    def next_impl(self) -> PrimitiveDesc | None:
        """The primitive descriptor of the next implementation that takes the problem, if there is one."""
        following = PrimitiveDesc.__new__(PrimitiveDesc)
        vars(following).update(vars(self))
        return following if following._choose(self._position + 1) is None else None

    def __deepcopy__(self, memo: object = None) -> PrimitiveDesc:
        return self  # it never changes, and its working state is full of addresses

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PrimitiveDesc or a Primitive belongs to one process: pickle pd.desc and pd.attr instead")

    def __repr__(self) -> str:
        return f"<PrimitiveDesc {self.impl_info} {problem_string(self._desc)}>"

    def _follow(self, hint: PrimitiveDesc) -> None:
        ours, theirs = self._desc, hint.desc
        if ours.prop_kind != "backward":
            raise mismatch("hint", "None, as only a backward descriptor takes one", hint)
        # Either side may leave T or N to run time; the workspace's stamp settles it then.
        same_extent = all(a == b or RUNTIME_DIM in (a, b) for a, b in zip(extent_of(ours), extent_of(theirs)))
        if (
            theirs.prop_kind != "forward_training"
            or problem_identity(theirs) != problem_identity(ours)
            or not same_extent
        ):
            raise mismatch("hint", f"the forward_training descriptor of {problem_string(ours)}", problem_string(theirs))
        interval = hint._attr.checkpoint_interval
        if self._attr.checkpoint_interval not in (0, interval):
            raise mismatch("attr", f"the hint's checkpoint interval, {interval}", self._attr.checkpoint_interval)
        self._attr = replace(self._attr, checkpoint_interval=interval)
        self._hinted_tape = hint._plan.tape_format

    def _choose(self, first: int) -> list[str] | None:
        """Take the first candidate from ``first`` on that accepts; failing that, return their reasons."""
        start, reasons, level = time.perf_counter(), [], verbose.level()
        desc = self._desc.with_captured() if isinstance(self._desc, CellDesc) else self._desc
        problem = repr((desc, self._attr, self._engine))
        for position, candidate in list(enumerate(self._candidates))[first:]:
            make = partial(candidate.plan, desc, self._attr, self._engine)
            if isinstance(desc, CellDesc) and desc.trace.preludes:
                make = partial(plan_with_preludes, self._candidates[position:], desc, self._attr, self._engine)
            plan, hit = cache.cached_plan(candidate.name + problem, make)
            if isinstance(plan, Plan) and plan.tape_format and self._hinted_tape not in (None, plan.tape_format):
                plan = "it cannot read the workspace of the hint's implementation"
            if isinstance(plan, Plan):
                self._plan, self._position, self._entry = plan, position, None
                if level:
                    event = "create:cache_hit" if hit else "create:cache_miss"
                    verbose.report(event, plan.name, problem_string(self._desc), time.perf_counter() - start)
                return None
            reasons.append(f"{candidate.name}: {plan}")
            if level > 1:
                verbose.report("decline", candidate.name, problem_string(self._desc), plan)
        return reasons

    def _extent(self, steps: int | None, batch: int | None) -> Extent:
        extent = extent_of(self._desc)
        for name, given in (("steps", steps), ("batch", batch)):
            if given is not None:
                value = integer(name, given)
                if getattr(extent, name) not in (RUNTIME_DIM, value):
                    raise mismatch(name, f"{getattr(extent, name)}, as in the descriptor", value)
                extent = extent._replace(**{name: value})
        return extent

    def _layout(self, name: str, extent: Extent) -> MemoryDesc:
        if name in self._plan.layouts:
            return concrete(name, self._plan.layouts[name], extent)
        measure = self._plan.workspace_size if name == "workspace" else self._plan.scratchpad_size
        return MemoryDesc((RUNTIME_DIM if RUNTIME_DIM in extent else measure(extent),), "u8", "x")
