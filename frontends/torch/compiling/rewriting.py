"""Makes the new graph: the old one's nodes, with one call in place of each chosen loop.

A value of a loop is only made when something asks for it, and then just after that call. So a stack of the steps'
results is the primitive's own output, and the results are never taken apart.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx

from rnnl.frontends.torch.compiling import joins
from rnnl.frontends.torch.compiling.bodies import Ref, Role, is_view
from rnnl.frontends.torch.compiling.choosing import Choice
from rnnl.frontends.torch.compiling.examples import order_of, tensors_in
from rnnl.frontends.torch.compiling.reading import Operation, Reading, Value, name_of, storages_of
from rnnl.frontends.torch.compiling.slices import (
    Timeline,
    is_slice,
    is_whole,
    read_steps,
    timeline_of,
    with_sizes,
    write_steps,
)
from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.internals import _set_grad_enabled


def rewritten(reading: Reading, choices: Sequence[Choice]) -> fx.GraphModule:
    return fx.GraphModule(reading.module, _Rewriter(reading, choices).graph)


class _Site:
    """A loop's part of the new graph."""

    def __init__(self, choice: Choice, follows_gradients: bool) -> None:
        self.loop, self.rolled = choice
        self.body = self.rolled.body
        self.follows_gradients = follows_gradients  # the mode that the loop ends in
        self.end: Any = None  # a node that holds the place, until the graph is complete
        self.results: Any = None
        self.columns: dict[Ref, fx.Node] = {}  # the outputs that have been asked for
        self.apart: dict[Ref, fx.Node] = {}  # those that have been taken apart


class _Rewriter:
    def __init__(self, reading: Reading, choices: Sequence[Choice]) -> None:
        self.graph = fx.Graph()
        self._reading = reading
        self._new: dict[Value, fx.Node] = {}
        self._handed_out: set[int] = set()  # the storages of loops' values that exist as tensors, so may be changed
        nodes = list(reading.position)
        sites = [_Site(choice, reading.modes[choice.loop.steps[-1][-1].node].follows_gradients) for choice in choices]
        self._sites = {nodes[position]: site for site in sites for position in site.loop.span}
        sunk = {node for site in sites if site.body.sunk for node in (site.body.sunk.stack, site.body.sunk.product)}
        for node in (each for each in nodes if each not in sunk):
            if (site := self._sites.get(node)) is None:
                self._new[Value(node)] = self._new.get(Value(node)) or self._joined(node) or self._copy(node)
            elif site.end is None:
                self._add_loop(site)
        for site in sites:
            self.graph.erase_node(site.end)
            site.rolled.body = site.body.giving(site.columns)
        fused = {call.operation.node for site in sites for call in site.body.calls if call.place < 0}
        for node in reversed(nodes):
            copy = self._new.get(Value(node))
            if copy is not None and node.users and not copy.users and (node in fused or is_slice(reading, node)):
                self.graph.erase_node(copy)  # a loop has taken its work over

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def _copy(self, node: fx.Node, site: _Site | None = None) -> fx.Node:
        args, keywords = fx.map_arg((node.args, node.kwargs), self._of_node)
        target = _target_for(node)
        with self._at(site, self._reading.modes[node].follows_gradients):
            return self.graph.create_node(node.op, target, args, keywords, node.name)

    def _of_node(self, node: fx.Node) -> fx.Node:
        return self._of_value(self._reading.value(node) if node in self._sites else Value(node))

    @contextmanager
    def _at(self, site: _Site | None, follows_gradients: bool) -> Iterator[None]:
        """A context in which new nodes go to the end of a loop's part, and run in this mode."""
        if site is None:
            yield
            return
        with self.graph.inserting_before(site.end):
            if follows_gradients != site.follows_gradients:
                self._call(_set_grad_enabled, follows_gradients)
            yield
            if follows_gradients != site.follows_gradients:
                self._call(_set_grad_enabled, site.follows_gradients)

    def _of_value(self, value: Value) -> fx.Node:
        if value not in self._new:
            if site := self._sites.get(value.node):
                self._handed_out |= storages_of(value)
            if site and self._is_computed(site, value) and not is_view(site.loop, value):
                self._new[value] = self._result(site, value)
            elif not value.path:
                self._new[value] = self._copy(value.node, site)
            else:
                whole = self._of_value(Value(value.node, value.path[:-1]))
                with self.graph.inserting_after(whole):
                    self._new[value] = self._call(operator.getitem, whole, value.path[-1])
        return self._new[value]

    def _is_computed(self, site: _Site, value: Value) -> bool:
        """Whether only the primitive has a value. A free one is cheaper to compute again than to take out."""
        spot = site.loop.spots.get(value.node)
        is_kept = spot is not None and spot.place not in site.loop.left and spot.place not in site.loop.free
        return is_kept and isinstance(value.example, Tensor)

    def _result(self, site: _Site, value: Value) -> fx.Node:
        """One step's result, as a tensor of its own with the layout that it had."""
        step, place = site.loop.spots[value.node]
        ref, order = Ref(Role.RESULT, place, value.path), order_of(value.example)
        finals = [state.new for state in site.body.states]
        is_last = step == len(site.loop.steps) - 1
        column = None if is_last and ref in finals else self._column(site, ref)
        with self._at(site, site.body.follows_gradients):
            if column is None:
                return self._call(joins.final_state, site.results, finals.index(ref), order)
            if is_last and ref not in site.apart:
                return self._call(joins.last_step, column, order)
            if ref not in site.apart:
                site.apart[ref] = self._call(joins.steps_apart, column, order)
            return self._call(operator.getitem, site.apart[ref], step)

    def _column(self, site: _Site, ref: Ref) -> fx.Node:
        if ref not in site.columns:
            with self.graph.inserting_after(site.results):
                site.columns[ref] = self._call(joins.output, site.results, len(site.columns))
        return site.columns[ref]

    def _in_column(self, value: Value) -> tuple[_Site, Ref, int] | None:
        """The output of a primitive that has a value's present contents, and the step."""
        site, storages = self._sites.get(value.node), storages_of(value)
        if site is None or value.node not in site.loop.spots:
            return None
        step, place = site.loop.spots[value.node]
        ref = Ref(Role.RESULT, place, value.path)
        changed = storages & self._reading.written
        may_have_changed = any(storage in self._handed_out or site.loop.is_outside(storage) for storage in changed)
        return None if may_have_changed or ref not in site.body.outputs else (site, ref, step)

    def _pieces(self, values: Sequence[Value]) -> list[tuple[fx.Node, range | None]]:
        """The values as runs of steps of the primitives' outputs, and as single tensors, whose range is None."""
        found: list[Any] = []
        for value in values:
            if (spot := self._in_column(value)) is None:
                found.append((self._of_value(value), None))
                continue
            column, step = self._column(*spot[:2]), spot[2]
            steps = found[-1][1] if found and found[-1][0] is column else None
            if steps and step - steps[-1] in ((1, -1) if len(steps) == 1 else (steps.step,)):
                found[-1] = column, range(steps[0], 2 * step - steps[-1], step - steps[-1])
            else:
                found.append((column, range(step, step + 1)))
        return found

    def _join(self, pieces: Sequence[tuple[fx.Node, range | None]], dim: int, stacks: bool, may_share: bool) -> fx.Node:
        plain = [(node, steps and (steps.start, steps.stop, steps.step)) for node, steps in pieces]
        return self._call(joins.joined, plain, dim, stacks, may_share)

    def _joined(self, node: fx.Node) -> fx.Node | None:
        """What replaces a stack or a concatenation of the results of loops."""
        operation = self._reading.operation_of.get(node)
        if operation is None or (join := joins.join_of(operation)) is None:
            return None
        values, dim, stacks = join
        if not any(map(self._in_column, values)):
            return None
        pieces = self._pieces(values)
        is_first = all(len(column.users) == 0 for column, _ in pieces)
        is_steady = not storages_of(Value(node)) & self._reading.written
        return self._join(pieces, dim, stacks, is_first and is_steady)

    def _add_loop(self, site: _Site) -> None:
        body, loop = site.body, site.loop
        if body.sunk:  # its other operand may be a view that the old graph only makes after the loop
            self._of_node(body.sunk.product.all_input_nodes[-1])
        if self._reading.modes[loop.steps[0][0].node].follows_gradients != site.follows_gradients:
            self._call(_set_grad_enabled, site.follows_gradients)
        site.end = self._call(print)
        inputs = [self._sequence(site, steps) for steps in body.inputs]
        initial = [self._of_value(state.initial) for state in body.states]
        fixed = [self._of_value(value) for value in body.fixed]
        with self._at(site, body.follows_gradients):
            site.results = self._call(site.rolled.run, inputs, initial, fixed)
            for number, state in enumerate(body.states):
                if state.new is None:
                    self._call(joins.write_back, initial[number], site.results, number)
        if body.sunk:
            column = self._column(site, body.sunk.output)
            with self._at(site, body.follows_gradients):
                whole = [(column, range(len(loop.steps)))]
                self._new[Value(body.sunk.product)] = self._join(whole, body.sunk.axis, True, True)

        after = [place for place in range(len(loop.columns)) if loop.runs_after(place)]
        after = [place for place in after if not self._has_assigned_all(site, loop.columns[place], after)]
        for step in loop.steps:
            for place in after:
                self._new[Value(step[place].node)] = self._copy(step[place].node, site)

    def _sequence(self, site: _Site, steps: Timeline | Sequence[Any]) -> fx.Node:
        """One tensor of the values or the numbers that the steps read."""
        if isinstance(steps, Timeline):
            return self._on_timeline(site, read_steps, steps)
        leaves: list[Any] = list(steps)
        if not isinstance(leaves[0], Value):
            with self._at(site, site.follows_gradients):
                return self._call(joins.giver_of(leaves))
        pieces = self._pieces(leaves)
        with self._at(site, site.body.follows_gradients):
            return self._join(pieces, 0, True, True)

    def _on_timeline(self, site: _Site, function: Any, timeline: Timeline, *args: Any) -> fx.Node:
        source = self._of_value(timeline.whole.source)
        index = with_sizes(timeline.whole, self._of_value)
        with self._at(site, timeline.follows_gradients):
            if not is_whole(timeline.whole):
                source = self._call(operator.getitem, source, index)
            return self._call(function, source, *args, *timeline.times)

    def _has_assigned_all(self, site: _Site, column: Sequence[Operation], after: Sequence[int]) -> bool:
        """Whether this is ``out[t] = value``, with nothing else to see ``out`` meanwhile, and has been done at once."""
        first = column[0]
        if first.node.target is not operator.setitem or len({operation.form for operation in column}) > 1:
            return False
        timeline = timeline_of(self._reading, [Value(operation.node) for operation in column])
        values = [operation.leaves[-1] for operation in column]
        if not timeline or not all(isinstance(value, Value) and self._in_column(value) for value in values):
            return False
        target, times = timeline.whole.source, timeline.times
        others = [each for place in after for each in site.loop.columns[place] if each not in column]
        is_seen = any(storages_of(target) & storages_of(value) for each in others for value in each.values)
        if is_seen or target.node in site.loop.spots or (times.width or 1) > abs(times.stride):
            return False
        if not joins.fills(timeline, values[0].example):
            return False
        pieces = self._pieces(values)
        with self._at(site, first.modes.follows_gradients):
            stacked = self._join(pieces, 0, True, True)
        self._on_timeline(site, write_steps, timeline, stacked)
        return True


def _target_for(node: fx.Node) -> Any:
    """rnnl's function for a recurrent layer, unless that is a cell whose transposed state would lose its layout."""
    if isinstance(node.target, str) or node.target not in functions.COUNTED:
        return node.target
    is_transposed = name_of(node).endswith("_cell") and any(map(order_of, tensors_in(Value(node).example)))
    return node.target if is_transposed else functions.COUNTED[node.target]
