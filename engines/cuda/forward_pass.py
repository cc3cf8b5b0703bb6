"""The launches of a forward pass, for one T and N.

Copies bring the arguments into padded buffers, in which each direction has its steps in its own order, and take the
results out again. So the other kernels know of no strides, directions or conversions. With checkpoints the sequence
goes through those buffers a segment at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rnnl.cells.errors import Unimplemented
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, type_of, with_dims
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cells import Stage, constants_of
from rnnl.engines.cuda.compiler import Recipe
from rnnl.engines.cuda.kernels import forward, product, schedule
from rnnl.engines.cuda.kernels.copy import AS_IS, DEQUANTIZE, QUANTIZE, CopyJob
from rnnl.engines.cuda.kernels.forward import Compensation, ForwardJob, Products, StageJob
from rnnl.engines.cuda.kernels.fragments import COLUMNS, UNITS
from rnnl.engines.cuda.program import MAX_COUNT, Call, Program, move
from rnnl.engines.cuda.tensor import ABSENT, CHUNK, Arena, Tensor, ceil_div, round_up
from rnnl.engines.cuda.tiles import Tiles
from rnnl.engines.runtime import precision
from rnnl.engines.runtime.contents import STAMP_BYTES, stamp_of

SCRATCHPAD, WORKSPACE, STATUS = "scratchpad", "workspace", "status"
TAPE_FORMAT = "gpu"
F32, S8, U8 = DataType.f32, DataType.s8, DataType.u8


class Problem(NamedTuple):
    desc: RnnDesc
    attr: Attributes
    layouts: Mapping[str, MemoryDesc]
    tiles: Mapping[str, Tiles]
    stages: tuple[Stage, ...]
    products: Products
    persistent: bool
    processors: int

    def padded(self, count: int) -> int:
        return round_up(count, self.tiles["weights_iter"].multiple)


class ForwardPass:
    """Making one lays out the buffers, and ``build`` lists the launches."""

    def __init__(self, problem: Problem, sizes: Sizes) -> None:
        self.problem, self.sizes, self.program = problem, sizes, Program(problem.processors)
        desc, stages, padded = problem.desc, problem.stages, problem.padded
        steps, batch, layers, directions = sizes[:4]
        interval = 0 if desc.prop_kind == "forward_inference" else problem.attr.checkpoint_interval
        self.span = span = min(interval or steps, steps)
        self.segment_count = ceil_div(steps, span) if span else 1
        self.recomputes = bool(interval)
        self.taped = desc.prop_kind == "backward" or (desc.prop_kind == "forward_training" and not interval)
        self.scheme, self.type = precision.scheme_of(desc, problem.attr), precision.state_type(desc)
        self.args = {
            name: Tensor.of(name, with_dims(layout, sizes.dims(name)) if RUNTIME_DIM in layout.dims else layout)
            for name, layout in problem.layouts.items()
            if layout.format_kind == "blocked"
        }
        self.scratch, self.workspace = scratch, workspace = Arena(SCRATCHPAD), Arena(WORKSPACE)
        self.stamp = workspace.take(U8, STAMP_BYTES)
        kept = workspace if self.taped and not interval else scratch

        def history(data_type: DataType, count: int, *row: int) -> Tensor:
            """Only a backward pass looks back; otherwise every step uses one place."""
            tensor = kept.take(data_type, layers, directions, count if self.taped else 1, batch, *row)
            return tensor if self.taped else tensor.repeated(2, count)

        self.hidden = hidden = padded(sizes.hidden)
        self.h = kept.take(self.type, layers, directions, span + 1, batch, padded(max(sizes.initial, sizes.state)))
        self.c = history(F32, span + 1, hidden * stages[0].writes_c)
        self.between = history(self.type, span, hidden * (len(stages) - 1))
        self.tapes = [history(F32, span, len(stage.sums) * self.taped, self.units(stage)) for stage in stages]
        self.states = {"": self.h} | ({"_c": self.c} if stages[0].reads_c else {})
        self.checkpoints = {
            suffix: workspace.take(state.type, self.segment_count - 1, *state[:, :, 0].shape)
            for suffix, state in self.states.items()
        }

        self.runs_forward = desc.prop_kind != "backward" or self.recomputes
        self.x = scratch.take(self.type, directions, span, batch, padded(sizes.input))
        self.inputs = scratch.take(F32, directions, span, batch, sizes.gates * hidden * self.runs_forward)
        self.attention = scratch.take(F32, directions, span, batch, int("attention" in self.args))
        self.bias = scratch.take(F32, layers, directions, sizes.bias_rows, hidden)
        self.peephole = scratch.take(F32, layers, directions, 3 * stages[0].peephole, hidden)
        self.validity = self.args.get("seq_lengths") or self.args.get("mask")
        self.levels = (
            scratch.take(U8, directions, steps, batch)
            if self.validity
            else self.program.uniform(schedule.VALID, U8, directions, steps, batch)
        )
        self.weights = {
            name: tiles.place(
                scratch if name in self.args else Arena(name), sizes.dims(name), type_of(desc.tensors[name])
            )
            for name, tiles in problem.tiles.items()
        }
        # Dynamic int8 quantizes the rows of x, and those of a step's operand, into these.
        dynamic, widest = self.scheme == "dynamic", max(hidden, self.h.shape[-1])
        self._rows = [
            (scratch.take(S8, directions, rows * dynamic, width), scratch.take(F32, directions, rows * dynamic))
            for rows, width in ((span * batch, self.x.shape[-1]), (batch, widest))
        ]
        merges_integers = self.scheme == "static" and desc.direction == "bidirectional_sum"
        self._merged = scratch.take(self.type, steps, batch, sizes.state * merges_integers)

    def build(self) -> Program:
        program, sums = self.program, self.problem.desc.direction == "bidirectional_sum"
        staged = self.start()
        output = self._merged if self._merged.shape[-1] else self.args["dst_layer"]
        if sums and self.segment_count > 1:
            staged.append(move(output))
        for index in range(self.segment_count):
            steps = self.segment(index)
            if index:
                for suffix, state in self.states.items():
                    staged.append(move(self.checkpoints[suffix][index - 1], state[:, :, self.span]))
                staged.append(move(self.h[:, :, 0], self.h[:, :, self.span]))
            program.copy(*staged, *self.segment_inputs(steps), *([] if index else self.initial_states()))
            staged = []
            self.run_layers(steps)
            finals = self._final_states(len(steps)) if index == self.segment_count - 1 else []
            outputs = [self._output(output, steps, direction) for direction in range(self.sizes.directions)]
            program.copy(*finals, *outputs[: 1 if sums else 2])
            program.copy(*outputs[1:] if sums else ())
        if output is self._merged:
            program.copy(move(self.args["dst_layer"], output, conversion=self._decoding("dst_layer", terms=2)))
        return program

    def start(self) -> list[CopyJob]:
        """Launch the checks, and return the copies that bring in the parameters."""
        (desc, attr, *_), sizes, args = self.problem, self.sizes, self.args
        if sizes.directions * max(sizes.steps, 1) * max(sizes.batch, 1) > MAX_COUNT:
            raise Unimplemented(f"the GPU kernels take at most {MAX_COUNT} steps in all, over rows and directions")
        stamping = {"forward_training": schedule.WRITE, "backward": schedule.COMPARE}.get(desc.prop_kind, 0)
        if self.validity or stamping:
            stamp = self.program.constant(np.frombuffer(stamp_of(desc, attr, TAPE_FORMAT, sizes), np.uint8), U8)
            kind = schedule.MASK if "mask" in args else schedule.LENGTHS if self.validity else schedule.NEITHER
            job = schedule.ScheduleJob(
                self.validity or ABSENT,
                self.levels,
                self.stamp if stamping else ABSENT,
                stamp,
                Tensor(STATUS, 0, U8, (), ()),
                kind,
                stamping,
                sizes.steps,
                sizes.batch,
                sizes.directions,
                first_reversed=int(desc.direction != "right2left"),
            )
            self.program.launch(Recipe(schedule.schedule), (1, 1, 1), job)
        packs = [job for name, forms in self.weights.items() if name in args for job in forms.packed_from(args[name])]
        return [*packs, move(self.bias, args.get("bias")), move(self.peephole, args.get("weights_peephole"))]

    def segment(self, index: int) -> range:
        return range(self.sizes.steps)[index * self.span :][: self.span]

    def units(self, stage: Stage) -> int:
        return self.problem.padded(stage.units(self.sizes))

    def in_order(self, tensor: Tensor, direction: int, steps: range) -> Tensor:
        """Those steps of a (T, N, C) tensor, as the direction counts them."""
        backwards = direction or self.problem.desc.direction == "right2left"
        return tensor[:: -1 if backwards else 1][steps.start : steps.stop]

    def masked(self, dst: Tensor, src: Tensor, direction: int, steps: range, repeats: bool = False) -> CopyJob:
        """A copy that takes a real zero for each step that is not valid, or has no earlier output to repeat."""
        least = (schedule.BETWEEN if repeats else schedule.VALID) if self.validity else 0
        levels = self.levels[direction, steps.start : steps.stop, :, None]
        return move(dst, src, levels=levels, least=least, fill=precision.zero_state(*self.problem[:2]))

    def own_channels(self, output: Tensor, direction: int) -> Tensor:
        first = direction * self.sizes.state if self.problem.desc.direction == "bidirectional_concat" else 0
        return output[:, :, first : first + self.sizes.state]

    def segment_inputs(self, steps: range) -> list[CopyJob]:
        return [
            self.masked(
                buffer[direction, : len(steps)], self.in_order(self.args[name], direction, steps), direction, steps
            )
            for name, buffer in (("src_layer", self.x), ("attention", self.attention))
            for direction in range(self.sizes.directions * (name in self.args))
        ]

    def initial_states(self) -> list[CopyJob]:
        jobs = []
        for suffix, state in self.states.items():
            given = self.args.get(f"src_iter{suffix}")
            quantizes = state.type in precision.RANGES and (not given or given.type == F32)
            conversion = (QUANTIZE if quantizes else AS_IS, *precision.data_qparams(self.problem.attr))
            jobs.append(move(state[:, :, 0], given, conversion=conversion))
        return jobs

    def layer_input(self, layer: int, steps: range) -> Tensor:
        """As (D, rows, channels)."""
        source = self.h[layer - 1, :, 1:, :, : self.x.shape[-1]] if layer else self.x
        return source[:, : len(steps)].merged(1)

    def operand(self, layer: int, index: int) -> Tensor:
        return self.between[layer] if index else self.h[layer, :, :, :, : self.problem.padded(self.sizes.initial)]

    def stage_job(self, layer: int, index: int, steps: range, weights: Tensor, operand: Tensor) -> StageJob:
        stage = self.problem.stages[index]
        return StageJob(
            weights,
            operand,
            self.h[layer],
            self.c[layer, :, 0 if stage.writes_c else 1 :],
            self.tapes[index][layer],
            self.peephole[layer],
            self.attention,
            self.levels[:, steps.start :],
            operand.shape[-1] * operand.type.itemsize // CHUNK,
            len(steps),
            self.sizes.batch,
            stage.units(self.sizes),
            constants_of(*self.problem[:2]),
        )

    def step_grid(self, stage: Stage) -> tuple[int, int, int]:
        return ceil_div(self.sizes.batch, COLUMNS), self.units(stage) // UNITS, self.sizes.directions

    def run_layers(self, steps: range) -> None:
        program, (*_, stages, products, persistent, _) = self.program, self.problem
        for layer in range(self.sizes.layers if steps and self.sizes.batch else 0):
            early: list[Call] = []
            x, of_input = self._as_operand("weights_layer", layer, self.layer_input(layer, steps)[:, None], early)
            program.repeat(early, range(1))
            inputs = self.inputs[:, : len(steps)].merged(1)[:, None]
            program.multiply(products.input, inputs, self.weights["weights_layer"].forward[layer, :, 0], x[:, 0])
            if early:
                of_input = of_input._replace(row_units=of_input.row_units[:, 0].split(self.sizes.batch))

            calls: list[Call] = []
            jobs = []
            for index, stage in enumerate(stages):
                last = index == len(stages) - 1
                operand, of_recurrent = self._as_operand(stage.matrix, layer, self.operand(layer, index), calls)
                job = ForwardJob(
                    self.stage_job(layer, index, steps, self.weights[stage.matrix].forward[layer], operand),
                    self.inputs.split(self.hidden),
                    self.bias[layer],
                    self.h[layer, :, 1:] if last else self.between[layer],
                    self.c[layer, :, 1:],
                    of_input,
                    of_recurrent,
                    keeps_h=self.sizes.initial == self.sizes.state,
                    blank=precision.zero_state(*self.problem[:2]),
                )
                jobs.append(job)
                if not persistent:
                    recipe = Recipe(forward.forward_step, (stage, last, products, self.taped))
                    calls.append(program.prepare(recipe, self.step_grid(stage), job))
            if persistent:
                blocks = ceil_div(self.sizes.batch, forward.persistent_columns(products.recurrent))
                recipe = Recipe(forward.persistent, (stages, products.recurrent, self.hidden))
                program.launch(recipe, (blocks, 1, self.sizes.directions), *jobs)
            else:
                program.repeat(calls, range(len(steps)))

    def _as_operand(self, matrix: str, layer: int, rows: Tensor, calls: list[Call]) -> tuple[Tensor, Compensation]:
        """(D, T, N, C) as its product with ``matrix`` takes it. If that needs a launch, it is added to ``calls``."""
        scales, totals = self.problem.tiles[matrix].scales, self.weights[matrix].totals[layer]
        if not scales:
            return rows, Compensation(ABSENT, ABSENT, ABSENT)
        dims = self.sizes.dims(matrix)
        own = np.broadcast_to(scales.array, dims)[layer, :, 0].reshape(dims[1], -1, dims[-1])
        weight_units = self.program.constant(np.pad(1 / own, [(0, 0), (0, 0), (0, totals.shape[-1] - dims[-1])]))
        directions, steps, count, width = rows.shape
        if self.scheme == "static":
            unit = 1 / precision.data_qparams(self.problem.attr).scale
            return rows, Compensation(weight_units, totals, self.program.uniform(unit, F32, directions, steps, count))
        integers, row_units = self._rows[matrix != "weights_layer"]
        grid = (ceil_div(count, product.ROWS_A_BLOCK), directions, 1)
        job = product.QuantizeJob(integers, row_units, rows, count, width)
        calls.append(self.program.prepare(Recipe(product.quantize_rows), grid, job))
        return integers[:, None, :count, :width], Compensation(weight_units, totals, row_units[:, None])

    def _output(self, output: Tensor, steps: range, direction: int) -> CopyJob:
        desc, target = self.problem.desc, self.in_order(self.own_channels(output, direction), direction, steps)
        job = self.masked(target, self.h[-1, direction, 1:], direction, steps, "masked_output_repeat" in desc.flags)
        adds = desc.direction == "bidirectional_sum" and (direction > 0 or self.segment_count > 1)
        conversion, scale, shift = self._decoding(output.buffer)
        return job._replace(adds=adds, conversion=conversion, scale=scale, shift=shift)

    def _final_states(self, slot: int) -> Sequence[CopyJob]:
        return [
            move(self.args[name], state[:, :, slot], conversion=self._decoding(name))
            for suffix, state in self.states.items()
            if (name := f"dst_iter{suffix}") in self.args
        ]

    def _decoding(self, name: str, terms: int = 1) -> tuple[int, float, float]:
        scale, shift = precision.data_qparams(self.problem.attr)
        decodes = self.scheme == "static" and name in precision.STATES and self.args[name].type == F32
        return DEQUANTIZE if decodes else AS_IS, scale, terms * shift
