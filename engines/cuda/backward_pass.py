"""The launches of a backward pass: the steps in reverse, then large products for the inputs and the weights.

Nothing is summed with atomics, so gradients are the same in every run.
"""

from __future__ import annotations

from itertools import accumulate

from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cuda.compiler import Recipe
from rnnl.engines.cuda.forward_pass import F32, ForwardPass, Problem
from rnnl.engines.cuda.kernels.backward import BackwardJob, backward_step, planes
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.kernels.product import SIDES
from rnnl.engines.cuda.kernels.schedule import VALID
from rnnl.engines.cuda.program import Program, move
from rnnl.engines.cuda.tensor import CHUNK, Tensor, ceil_div, round_up
from rnnl.engines.cuda.tiles import gradient_type

_CHUNKS_A_PART = 16  # at least, when the depth of a product is split to give every processor work


class BackwardPass(ForwardPass):
    def __init__(self, problem: Problem, sizes: Sizes) -> None:
        super().__init__(problem, sizes)
        _, batch, layers, directions = sizes[:4]
        stages, take, data_type = problem.stages, self.scratch.take, gradient_type(self.type)
        self._kind = "tf32" if problem.products.recurrent == "f16" else problem.products.recurrent
        self._per_chunk = CHUNK // data_type.itemsize
        *self._starts, width = accumulate([0, *(len(planes(stage)) * self.units(stage) for stage in stages)])
        self._dz = take(data_type, directions, self.span, batch, width)
        self._dy = take(F32, directions, self.span, batch, max(self.x.shape[-1], self.h.shape[-1]))
        self._carries = {"": take(F32, *self.h[:, :, 0].shape), "_c": take(F32, *self.c[:, :, 0].shape)}

        # The weights' gradients sum over the rows, so their operands are transposed first.
        depth = round_up(self.span * batch, self._per_chunk)
        self._dz_columns = take(data_type, directions, width, depth)
        self._x_columns = take(data_type, directions, sizes.input, depth)
        self._operand_columns = [
            take(data_type, directions, count, depth) for count in (sizes.initial, sizes.hidden)[: len(stages)]
        ]

        def partial_sums(rows: int, columns: int) -> Tensor:
            blocks = directions * ceil_div(rows, SIDES[0]) * ceil_div(columns, SIDES[0])
            parts = max(1, min(2 * problem.processors // blocks, depth // self._per_chunk // _CHUNKS_A_PART))
            return take(F32, layers, directions, parts, rows, columns)

        self._partials = {
            name: partial_sums(sizes.dims(name)[2], forms.forward.shape[2] * forms.forward.shape[3])
            for name, forms in self.weights.items()
        }
        self._column_sums = partial_sums(1, width)

    def build(self) -> Program:
        program, args, directions = self.program, self.args, range(self.sizes.directions)
        staged = self.start()
        staged += [move(carry, args.get(f"diff_dst_iter{suffix}")) for suffix, carry in self._carries.items()]
        shares_rows = self.segment_count > 1 and len(directions) > 1
        staged += [move(args["diff_src_layer"])] * shares_rows
        repeats = "masked_output_repeat" in self.problem.desc.flags
        for index in reversed(range(self.segment_count)):
            steps = self.segment(index)
            if index:
                staged += [move(h[:, :, 0], self.checkpoints[suffix][index - 1]) for suffix, h in self.states.items()]
            elif self.recomputes:
                staged += self.initial_states()
            for d in directions:
                dy = self.in_order(self.own_channels(args["diff_dst_layer"], d), d, steps)
                staged.append(self.masked(self._dy[d, : len(steps)], dy, d, steps, repeats))
            program.copy(*staged, *self.segment_inputs(steps))
            staged = []
            if self.recomputes:
                self.run_layers(steps)
            for layer in reversed(range(self.sizes.layers)):
                self._step_back(layer, steps)
                self._add_weight_gradients(layer, steps, adds=index < self.segment_count - 1)
            for d in directions:
                dx = self.masked(self.in_order(args["diff_src_layer"], d, steps), self._dy[d], d, steps)
                program.copy(dx._replace(adds=shares_rows or d > 0), *self._attention_gradient(steps))
        program.copy(*self._results())
        return program

    def _columns(self, index: int, role: str, gate: int, count: int = 1) -> slice:
        """Where some of a stage's planes lie in dz."""
        stage = self.problem.stages[index]
        role = "input" if role == "recurrent" and not stage.input_gates_differ else role
        start = self._starts[index] + planes(stage).index((role, gate)) * self.units(stage)
        return slice(start, start + count * self.units(stage))

    def _recurrent(self, layer: int, index: int) -> tuple[Tensor, slice]:
        """A stage's transposed weights, and the columns of dz that they multiply."""
        stage = self.problem.stages[index]
        gates = stage.recurrent_gates
        columns = self._columns(index, "recurrent", gates[0], len(gates))
        return self.weights[stage.matrix].transposed[layer, :, gates[0]], columns

    def _step_back(self, layer: int, steps: range) -> None:
        if not steps:
            return
        program, stages, calls = self.program, self.problem.stages, []
        dh, dc = (carry[layer, :, None] for carry in self._carries.values())
        for index, stage in reversed(list(enumerate(stages))):
            last = index == len(stages) - 1
            weights, columns = self._recurrent(layer, 0 if last else index + 1)
            common = self.stage_job(layer, index, steps, weights, self._dz[:, int(last) :, :, columns])
            dz = self._dz[:, :, :, self._starts[index] :].split(self.units(stage))
            recipe = Recipe(backward_step, (stage, last, self._kind))
            calls.append(program.prepare(recipe, self.step_grid(stage), BackwardJob(common, self._dy, dh, dc, dz)))
        program.repeat(calls, range(len(steps))[::-1])

        weights, columns = self._recurrent(layer, 0)
        same_width = self.sizes.initial == self.sizes.state
        program.multiply(self._kind, dh[:, :, :, : weights.shape[1]], weights, self._dz[:, 0, :, columns], same_width)
        dx = self._dy[:, : len(steps), :, : self.x.shape[-1]].merged(1)[:, None]
        dz = self._dz[:, : len(steps), :, : self.sizes.gates * self.hidden].merged(1)
        program.multiply(self._kind, dx, self.weights["weights_layer"].transposed[layer, :, 0], dz)

    def _add_weight_gradients(self, layer: int, steps: range, adds: bool) -> None:
        program, count = self.program, len(steps)
        depth = round_up(count * self.sizes.batch, self._per_chunk)
        levels = self.levels[:, steps.start : steps.stop].merged(1)[:, None]
        targets = [tensor[:, :, :depth] for tensor in (self._dz_columns, self._x_columns, *self._operand_columns)]
        sources = [self._dz[:, :count].merged(1), self.layer_input(layer, steps)]
        sources += [self.operand(layer, index)[:, :count].merged(1) for index in range(len(self.problem.stages))]
        least = VALID if self.validity else 0  # the state of a row that is not valid may be NaN
        program.copy(*(move(t, s.permuted(0, 2, 1), levels=levels, least=least) for t, s in zip(targets, sources)))

        dz, x, *operands = targets
        program.multiply(self._kind, self._partials["weights_layer"][layer], dz, x, adds)
        for index, (stage, operand) in enumerate(zip(self.problem.stages, operands)):
            _, columns = self._recurrent(layer, index)
            first = stage.recurrent_gates[0] * self.units(stage)
            out = self._partials[stage.matrix][layer, :, :, :, first : first + columns.stop - columns.start]
            program.multiply(self._kind, out, dz[:, columns], operand, adds)
        if self.args.keys() & {"bias", "weights_peephole"}:
            ones = program.uniform(1, dz.type, self.sizes.directions, 1, depth)
            program.multiply(self._kind, self._column_sums[layer], dz, ones, adds)

    def _attention_gradient(self, steps: range) -> list[CopyJob]:
        if "attention" not in self.args:
            return []
        terms = self._dz[0, :, :, self._columns(len(self.problem.stages) - 1, "attention", 0)].permuted(2, 0, 1)
        return [move(self.in_order(self.args["diff_attention"], 0, steps), terms[:, :, :, None], summed=True)]

    def _results(self) -> list[CopyJob]:
        args, sums = self.args, self._column_sums[:, :, :, 0].permuted(2, 0, 1, 3)
        pairs = []  # each parameter's gradient, with its partial sums
        for name, partials in self._partials.items():
            terms = partials.permuted(2, 0, 1, 3, 4)
            pairs.append((args[f"diff_{name}"], terms if name == "weights_projection" else terms.split(self.hidden)))
        for index, stage in enumerate(self.problem.stages):
            for input_gate, recurrent_gate, row in stage.sums:
                if row is not None and "bias" in args:
                    plane = ("recurrent", recurrent_gate or 0) if input_gate is None else ("input", input_gate)
                    pairs.append((args["diff_bias"][:, :, row], sums[:, :, :, self._columns(index, *plane)]))
            if stage.peephole:
                terms = sums[:, :, :, self._columns(index, "peephole", 0, 3)].split(self.hidden)
                pairs.append((args["diff_weights_peephole"], terms))
        adds = "diff_weights_overwrite" not in self.problem.desc.flags
        return [move(gradient, terms, summed=True, adds=adds) for gradient, terms in pairs] + [
            move(args[name], carry)
            for suffix, carry in self._carries.items()
            if (name := f"diff_src_iter{suffix}") in args
        ]
