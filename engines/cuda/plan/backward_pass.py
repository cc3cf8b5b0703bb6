"""The launches of a backward pass: its Program over the layers and steps in reverse, then the weights' gradients.

Nothing is summed with atomics, so gradients are the same in every run.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from rnnl.cells.compiler.program import OuterProduct, Ref, Stack
from rnnl.cells.windows import Window
from rnnl.descriptors.tensors import Extent, gradient_name
from rnnl.engines.contract import formulas
from rnnl.engines.cuda.kernels.copy import SOURCE, CopyJob
from rnnl.engines.cuda.kernels.product import SIDES
from rnnl.engines.cuda.kernels.regions import CHUNK, Region, ceil_div, padded
from rnnl.engines.cuda.kernels.schedule import VALID
from rnnl.engines.cuda.plan.forward_pass import F32, Decisions, ForwardPass
from rnnl.engines.cuda.plan.launches import Launches, Steps, move
from rnnl.engines.cuda.plan.packing import gradient_type
from rnnl.engines.cuda.plan.phases import operand_kind

_CHUNKS_A_PART = 16  # at least, when the depth of a product is split to give every processor work


class BackwardPass(ForwardPass):
    """A backward pass. Its base class finds the tape, and replays from checkpoints."""

    def __init__(self, decisions: Decisions, extent: Extent) -> None:
        super().__init__(decisions, extent)
        program = self.operation.backward
        _, batch, layers, directions = extent
        placed = dict(zip(program.tape, self.tape.values()))
        self._frame, self._phases = self.laid_out(program, placed, backward=True)
        self._initial: list[CopyJob] = []
        if program.stack:
            kept = next(region for number, region in placed.items() if program.buffers[number].kind == "kept")
            self._recall(program.stack, kept)

        # The weights' gradients sum over the rows, so their operands are transposed first.
        self._type = gradient_type(self.operation.data_type)
        depth = padded(self.span * batch, self._type)
        factors = [buffer for outer in program.outers for buffer in (outer.operand, outer.gradient.buffer)]
        self._columns = {
            buffer: self.scratch.take(self._type, directions, self._rows(buffer, 0, 0).shape[-1], depth)
            for buffer in dict.fromkeys(factors)
        }
        self._partials = []
        for outer in program.outers:
            rows = outer.weights.shape[1]
            columns = outer.weights.shape[2] * self._pitch(outer)
            blocks = directions * ceil_div(rows, SIDES[0]) * ceil_div(columns, SIDES[0])
            deep = depth * self._type.itemsize // CHUNK // _CHUNKS_A_PART
            parts = formulas.most(1, formulas.least(2 * decisions.processors // blocks, deep))
            self._partials.append(self.scratch.take(F32, layers, directions, parts, rows, columns))

    def build(self) -> Launches:
        frame = self._frame
        launches = self.launches
        _, _, layers, directions = self.extent
        targets = {link.tensor: self.args[link.tensor] for link in frame.program.outputs if link.tensor in self.args}
        zeroed, rounds = self._weight_gradients()
        staged = [*self.start(), *self.prepared(frame), *self.initial_states(frame, restarts=False)]
        staged += self._initial + zeroed
        staged += [move(target) for target in targets.values() if directions > 1 and self.segment_count > 1]
        if self.operation.interval:
            staged += self.prepared(self.frame)
        for index in reversed(range(self.segment_count)):
            steps = self.segment(index)
            launches.copy(*staged, *self.inputs(frame, steps, layers - 1), *self._resumed(index))
            for layer in range(layers if self.operation.interval else 0):
                self.phases.run(layer, steps, self.persistent)
            for link in frame.program.inputs:
                self.repeat(frame, link, steps, backward=True)
            for layer in reversed(range(layers)):
                self._phases.run(layer, steps, self.persistent)
                self._add_outers(layer, steps, adds=index < self.segment_count - 1)
            finals = [] if index else [*self.final_states(frame, 0, restarts=True), *next(iter(rounds), [])]
            self.deliver(frame, steps, 0, targets, directions > 1, finals)
            staged = []
        for jobs in rounds[1:]:
            launches.copy(*jobs)
        return launches

    def _recall(self, stack: Stack, kept: Region) -> None:
        """Make the frame read each layer's input and previous output where the forward pass left them."""
        frame, forward, layers = self._frame, self.operation.forward, self.extent.layers
        assert forward.stack
        if stack.below is not None:
            for layer in range(1, layers):
                frame.aliases[stack.below, layer] = kept[layer - 1, :, kept.shape[2] - self.span :]
        if previous := stack.previous:
            carried = {(carry.source, carry.buffer) for carry in forward.states}
            if (previous.source, forward.stack.output) not in carried:
                width = frame.program.buffers[previous.buffer].width  # a lone step, from a state of another width
                kept = self.scratch.take(kept.type, layers, self.extent.directions, 1, self.extent.batch, 1, width)
                initial = kept[:, :, 0, :, 0]
                given = self.given_state(previous.source, previous.start, initial)
                self._initial.append(self.tables.ranked(move(initial, given), SOURCE))
            frame.aliases |= {(previous.buffer, layer): kept[layer] for layer in range(layers)}

    def _resumed(self, index: int) -> list[CopyJob]:
        """The copies after which a segment can run forward again."""
        if not self.operation.interval:
            return []
        frame = self.frame
        jobs = self.initial_states(self.frame)
        for position, checkpoints in self.checkpoints.items() if index else ():
            jobs[position] = move(frame.state(frame.program.states[position]), checkpoints[index - 1])
        return [*jobs, *self.inputs(frame, self.segment(index), 0)]

    def _rows(self, buffer: int, layer: int, count: int) -> Region:
        """A buffer as (D, T and N, planes and units). The planes of a gradient keep their padding."""
        traits = self._frame.program.buffers[buffer]
        view = self._frame.view(Ref(buffer), layer)[:, :count].merged(1)
        return view.merged(2) if traits.gradient else view[:, :, 0, : traits.width]

    def _pitch(self, outer: OuterProduct) -> int:
        return padded(outer.weights.shape[3], self._type)

    def _add_outers(self, layer: int, steps: Steps, adds: bool) -> None:
        depth = padded(steps.length * self.extent.batch, self._type)
        levels = self.levels[:, steps.start : steps.stop].merged(1)[:, None]
        least = VALID if self.validity else 0  # the values of a step that is not valid may be NaN
        columns = {buffer: region[:, :, :depth] for buffer, region in self._columns.items()}
        sources = [self._rows(buffer, layer, steps.length).permuted(0, 2, 1) for buffer in columns]
        jobs = [move(*pair, levels=levels, least=least) for pair in zip(columns.values(), sources)]
        live = self.tables.selection(Steps(0, 0) if formulas.is_same(self.extent.batch, 0) else steps)
        self.launches.copy(*(job._replace(selection=live) for job in jobs))
        kind = operand_kind(self.operation, self._type, backward=True)
        for outer, partials in zip(self._frame.program.outers, self._partials):
            gradient = columns[outer.gradient.buffer][:, outer.gradient.plane * self._pitch(outer) :]
            self.launches.multiply(kind, partials[layer], gradient, columns[outer.operand], adds, depth=live)

    def _weight_gradients(self) -> tuple[list[CopyJob], list[list[CopyJob]]]:
        """The copies that zero gradients first, and those that add up their partial sums, in rounds without overlap."""
        program = self._frame.program
        terms = defaultdict[str, list[tuple[Window, Region]]](list)  # by gradient: each window, and its partial sums
        for weights, ref in program.totals:
            terms[gradient_name(weights.tensor)].append((weights, self._frame.plane(ref).permuted(2, 0, 1, 3)))
        for outer, partials in zip(program.outers, self._partials):
            sums = partials.permuted(2, 0, 1, 3, 4).split(self._pitch(outer))
            terms[gradient_name(outer.weights.tensor)].append((outer.weights, sums))
        zeroed = []
        queues = []  # for each gradient, its copies by round
        for name, policy in self.operation.weight_gradients().items():
            gradient = self.args[name]
            if policy.clears:
                zeroed.append(move(gradient))
            jobs = []
            for window, sums in terms[name]:
                target = gradient.through(window[0] if len(window.shape) == 4 else window)
                jobs.append(move(target, sums, summed=True, adds=policy.adds))
            queues.append([[job] for job in jobs] if policy.overlaps else [jobs])
        rounds = itertools.zip_longest(*queues, fillvalue=list[CopyJob]())
        return zeroed, [[job for jobs in together for job in jobs] for together in rounds]
