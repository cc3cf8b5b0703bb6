"""Runs a traced cell over nests of NumPy arrays, on primitives that serve every T and N."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rnnl.cells import nests
from rnnl.cells.errors import mismatch
from rnnl.cells.nests import Nest
from rnnl.cells.tracing.integers import CHECKS, check_given, raise_failure
from rnnl.cells.tracing.programs import Program
from rnnl.cells.tracing.trace import target_of
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.cell_desc import CellDesc, dense, matrices_of, with_inferred
from rnnl.descriptors.enums import DataType, Direction, PropKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.tensors import VALIDITY, Extent, is_sequence, is_weight
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.engines.runtime.engine import Stream
from rnnl.frontends.arguments import checked_engine, checked_validity, real_array
from rnnl.frontends.own_cells.array_pass import ArrayPass, skipped_axes
from rnnl.frontends.own_cells.signatures import signature_of
from rnnl.primitives.primitive_desc import PrimitiveDesc

Pullback = Callable[..., tuple[Nest, ...]]

_KEPT_SCANNERS = 16  # of each program
_NARROW = {"float16": DataType.f16, "bfloat16": DataType.bf16}
_ANY_EXTENT = Extent(RUNTIME_DIM, RUNTIME_DIM)


class Arguments:
    """Those of one call, checked. Calls of a program with equal keys run on the same primitives."""

    def __init__(
        self,
        x: Nest,
        state: Nest,
        weights: Nest,
        constants: Nest,
        lengths: Any,
        mask: Any,
        resets: Any,
        reverse: bool,
        engine: Any,
        *,
        repeats: bool = False,
        checkpoint_interval: int = 0,
        keeps_wide_states: bool = False,
    ) -> None:
        self.signature, arrays = signature_of(x, state, weights, constants)
        self.forms, self.shapes, self.extent = self.signature.forms, self.signature.shapes, self.signature.extent
        self.arrays = dict(zip(self.shapes, arrays))
        self.validity = checked_validity(lengths, mask, resets, self.extent)
        self.reverse, self.engine = bool(reverse), checked_engine(engine)
        self.flags, self.checkpoint_interval = ("masked_output_repeat",) * repeats, checkpoint_interval
        self.keeps_wide_states = keeps_wide_states
        settings = (*self.validity, self.reverse, self.engine, os.environ.get("RNNL_MAX_CPU_ISA"))
        # A program has seen the nests and the shapes already.
        self.key = (self.signature.layouts, *settings, repeats, checkpoint_interval, keeps_wide_states)


class Scanner:
    def __init__(self, name: str, program: Program, given: Arguments) -> None:
        trace = program.trace
        self._name, self._trace, self._engine, self._stream = name, trace, given.engine, Stream(given.engine)
        self._direction = Direction.right2left if given.reverse else Direction.left2right
        self._forms = given.forms
        self._targets = {name: target_of(name) for name in nests.names(given.forms[1])}
        self._flags, self._attr = given.flags, PrimitiveAttr()
        self._attr.set_checkpoint_interval(given.checkpoint_interval)
        self._passes: dict[tuple[str, ...], ArrayPass] = {}

        # As in NumPy, a product is narrow only if both its factors are.
        seen = {name: array.dtype for name, array in given.arrays.items()}
        seen |= {leaf.name: leaf.dtype for leaf in program.example.leaves if leaf.name in self._targets}
        types = {name: _NARROW.get(dtype.name, DataType.f32) for name, dtype in seen.items()}
        arrays = given.arrays | {name: trace.captured[name] for name in program.arrays}
        self._integers = [name for name, array in arrays.items() if array.dtype.kind in "iu" and array.itemsize > 2]
        factors = matrices_of(trace) | {window.tensor for prelude in trace.preludes for window in prelude.inputs}
        narrow = {kind for name, kind in types.items() if name in factors or name.startswith("src_layer")}
        self._type = narrow.pop() if len(narrow) == 1 else DataType.f32
        self._tensors = {
            name: _described(name, given.shapes[name], kind if kind == self._type else DataType.f32, given.arrays[name])
            for name, kind in types.items()
        }
        for name in given.validity:
            self._tensors[name] = MemoryDesc(_ANY_EXTENT[name == "seq_lengths" : 2], VALIDITY[name])
        # What the caller gets for each result.
        self._shapes = given.shapes | trace.output_shapes | {target_of(name): it for name, it in given.shapes.items()}
        self._skipped = {name: skipped_axes(name) for name in self._shapes}
        self._outputs = {
            name: DataType.f32 if dtype.kind in "iu" or name == CHECKS else self._type
            for name, dtype in trace.output_types.items()
        }
        self._dtypes = {name: dtype_of(kind) for name, kind in (types | self._outputs).items()}
        for name, target in self._targets.items():  # a state that the step makes wider is rounded at the end alone
            self._dtypes[name] = dtype_of(_NARROW.get(given.arrays[name].dtype.name, DataType.f32))
            self._dtypes[target] = dtype_of(types[name]) if given.keeps_wide_states else self._dtypes[name]

    def scan(self, given: Arguments, captured: dict[str, Array]) -> tuple[Nest, Nest]:
        """``captured`` has this call's values of the trace's captured tensors."""
        inputs = given.arrays | given.validity | captured
        return self._nested(self._forward("forward_inference", inputs, given.extent, {}), given.extent)

    def vjp(
        self, given: Arguments, captured: dict[str, Array], unknown: Collection[str]
    ) -> tuple[tuple[Nest, Nest], Pullback]:
        """The pullback has copies of the arguments, and gives None for the weights that are named in ``unknown``."""
        inputs = {name: array.copy("K") for name, array in given.arrays.items()} | given.validity | captured
        extent, kept = given.extent, dict[str, Any]()
        outputs = self._forward("forward_training", inputs, extent, kept)

        def pullback(d_outputs: Nest = None, d_state: Nest = None) -> tuple[Nest, ...]:
            """The gradients of x, the state, the weights and any constants. What has None contributes nothing."""
            found = nests.matched("the outputs' gradient", self._trace.output_form, d_outputs)
            found |= {
                target_of(n): it for n, it in nests.matched("the state's gradient", self._forms[1], d_state).items()
            }
            incoming = {}
            for name, seed in found.items():
                shape = self._shape(name, extent)
                gradient = real_array(f"the gradient of {name}", seed)
                if gradient.shape != shape:
                    raise mismatch(f"the gradient of {name}", f"shape {shape}", gradient.shape)
                incoming[f"diff_{name}"] = gradient
            results = self._prepared("backward", *found)(incoming, extent, dict(kept))
            gradients = {name: self._returned(name, results[f"diff_{name}"], extent) for name in given.shapes}
            return tuple(nests.rebuilt(form, gradients | dict.fromkeys(unknown)) for form in self._forms)

        return self._nested(outputs, extent), pullback

    def _forward(
        self, prop: str, inputs: dict[str, Array], extent: tuple[int, ...], args: dict[str, Any]
    ) -> dict[str, Array]:
        for name in self._integers:
            array = inputs[name]
            check_given(name, array.dtype, int(array.min(initial=0)), int(array.max(initial=0)))
        results = self._prepared(prop)(inputs, extent, args)
        if self._trace.range_checks:
            raise_failure(self._trace.range_checks, results.pop(CHECKS).max(initial=0))
        return results

    def _shape(self, name: str, extent: tuple[int, ...]) -> tuple[int, ...]:
        return extent[self._skipped[name] :] + self._shapes[name]

    def _returned(self, name: str, array: Array, extent: tuple[int, ...]) -> Array:
        return array.reshape(self._shape(name, extent)).astype(self._dtypes[name], copy=False)

    def _nested(self, outputs: Mapping[str, Array], extent: tuple[int, ...]) -> tuple[Nest, Nest]:
        results = {name: self._returned(name, array, extent) for name, array in outputs.items()}
        states = {name: results[target] for name, target in self._targets.items()}
        return nests.rebuilt(self._trace.output_form, results), nests.rebuilt(self._forms[1], states)

    def _prepared(self, prop: str, *seeded: str) -> ArrayPass:
        """``seeded`` has the results whose gradients a backward pass gets."""
        key = prop, *seeded
        if key not in self._passes:
            backward = prop == "backward"
            tensors = with_inferred(self._tensors, self._trace, _ANY_EXTENT, backward, self._outputs)
            for name in {*self._outputs, *self._targets.values()}.difference(seeded):
                tensors.pop(f"diff_{name}", None)
            flags = self._flags + ("diff_weights_overwrite",) * backward
            hint = self._prepared("forward_training").pd if backward else None
            desc = CellDesc(
                self._name, self._trace, PropKind(prop), self._direction, tensors, _ANY_EXTENT, self._type, flags
            )
            pd = PrimitiveDesc(desc.with_captured(), self._engine, self._attr, hint=hint)
            self._passes[key] = ArrayPass(pd, self._stream)
        return self._passes[key]


def scanner_of(name: str, program: Program, given: Arguments) -> Scanner:
    scanners: dict[object, Scanner] = program.kept.setdefault(Scanner, {})
    if not (scanner := scanners.get(given.key)):
        if len(scanners) >= _KEPT_SCANNERS:
            scanners.clear()
        scanner = scanners[given.key] = Scanner(name, program, given)
    return scanner


def _described(name: str, shape: tuple[int, ...], data_type: DataType, array: Array) -> MemoryDesc:
    if not is_weight(name):
        return MemoryDesc((*_ANY_EXTENT[not is_sequence(name) : 2], math.prod(shape)), data_type)
    if len(shape) == 2 and array.flags.fnc:  # a transpose needs no copy
        return MemoryDesc(shape, data_type, strides=(1, shape[0]))
    return dense(shape or (1,), data_type)
