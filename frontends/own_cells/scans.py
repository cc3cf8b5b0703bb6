"""Runs a traced cell over nests of NumPy arrays, on primitives that serve every T and N."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnl.cells import nests
from rnnl.cells.errors import mismatch
from rnnl.cells.nests import Nest
from rnnl.cells.tracing.trace import Example, Leaf, Trace, target_of
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.cell_desc import CellDesc, dense, matrices_of, with_inferred
from rnnl.descriptors.enums import DataType, Direction, PropKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, type_of
from rnnl.descriptors.tensors import VALIDITY, Extent, is_sequence, is_weight
from rnnl.engines.runtime import buffers
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.engines.runtime.engine import Stream, device_of
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.arguments import checked_engine, checked_validity, real_array
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder

Pullback = Callable[..., tuple[Nest, ...]]

_F32 = np.dtype(np.float32)
_NARROW = {"float16": DataType.f16, "bfloat16": DataType.bf16}
_ANY_EXTENT = Extent(RUNTIME_DIM, RUNTIME_DIM)


class Arguments:
    """Those of one call, checked. Calls with equal keys run on the same primitives."""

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
    ) -> None:
        given = {"src_layer": x, "src_iter": state, "weights": weights} | (
            {} if constants is None else {"constants": constants}
        )
        self.forms, self.arrays, self.shapes = [], dict[str, Array](), dict[str, tuple[int, ...]]()
        for (role, nest), spoken, skipped in zip(given.items(), ("x", "state", "weights", "constants"), (2, 1, 0, 1)):
            form, leaves = nests.flattened(role, nest)
            self.forms.append(form)
            if role == "src_layer" and not leaves:
                raise mismatch("x", "at least one array, which gives T and N", "none")
            for name, leaf in leaves.items():
                array = self.arrays[name] = real_array(spoken + name[len(role) :], leaf)
                self.extent = array.shape[:2] if len(self.arrays) == 1 else self.extent  # type: tuple[int, ...]
                self.shapes[name] = array.shape[skipped:]
                if (
                    len(self.extent) < 2
                    or array.shape[:skipped] != self.extent[2 - skipped :]
                    or 0 in self.shapes[name]
                ):
                    axes = ("at least one element", "shape (N, width)", "shape (T, N, width)")[skipped]
                    known = f" with (T, N) = {self.extent}" * (skipped > 0 and len(self.arrays) > 1)
                    raise mismatch(spoken + name[len(role) :], axes + known, f"shape {array.shape}")
        self.validity = checked_validity(lengths, mask, resets, self.extent)
        self.reverse, self.engine = bool(reverse), checked_engine(engine)
        self.flags, self.checkpoint_interval = ("masked_output_repeat",) * repeats, checkpoint_interval
        layouts = [(array.dtype, array.flags.fnc) for array in self.arrays.values()]
        settings = (*self.validity, self.reverse, self.engine, os.environ.get("RNNL_MAX_CPU_ISA"))
        self.key = (*self.forms, *self.shapes.values(), *layouts, *settings, repeats, checkpoint_interval)

    def example(self) -> Example:
        """The step sees float64 as the f32 that it is rounded to."""
        types = {name: _F32 if array.dtype.char in "dg" else array.dtype for name, array in self.arrays.items()}
        return Example(tuple(self.forms), tuple(Leaf(name, shape, types[name]) for name, shape in self.shapes.items()))


class Scanner:
    def __init__(self, name: str, trace: Trace, given: Arguments) -> None:
        self._name, self._trace, self._engine, self._stream = name, trace, given.engine, Stream(given.engine)
        self._direction = Direction.right2left if given.reverse else Direction.left2right
        self._forms, self._in_place = given.forms, device_of(given.engine).is_host
        self._flags, self._attr = given.flags, PrimitiveAttr()
        self._attr.set_checkpoint_interval(given.checkpoint_interval)
        self._passes: dict[str, tuple[Primitive, dict[str, MemoryDesc]]] = {}

        # As in NumPy, a product is narrow only if both its factors are.
        types = {name: _NARROW.get(array.dtype.name, DataType.f32) for name, array in given.arrays.items()}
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
        self._dtypes = {name: dtype_of(kind) for name, kind in types.items()} | dict.fromkeys(
            trace.output_shapes, dtype_of(self._type)
        )
        self._dtypes |= {target_of(name): dtype_of(kind) for name, kind in types.items()}

    def scan(self, given: Arguments) -> tuple[Nest, Nest]:
        inputs = given.arrays | given.validity | self._trace.captured
        return self._nested(self._run("forward_inference", inputs, given.extent, {}), given.extent)

    def vjp(self, given: Arguments) -> tuple[tuple[Nest, Nest], Pullback]:
        """The pullback has copies, so that the caller may go on to change the arguments."""
        inputs = {
            name: array.copy("K") for name, array in (given.arrays | self._trace.captured).items()
        } | given.validity
        extent, kept = given.extent, dict[str, Any]()
        outputs = self._run("forward_training", inputs, extent, kept)

        def pullback(d_outputs: Nest = None, d_state: Nest = None) -> tuple[Nest, ...]:
            """The gradients of x, the state, the weights and any constants. None stands for zeros."""
            found = nests.matched("the outputs' gradient", self._trace.output_form, d_outputs)
            found |= {
                target_of(n): it for n, it in nests.matched("the state's gradient", self._forms[1], d_state).items()
            }
            incoming = {}
            for name in outputs:
                shape = self._shape(name, extent)
                gradient = (
                    real_array(f"the gradient of {name}", found[name]) if name in found else np.zeros(shape, _F32)
                )
                if gradient.shape != shape:
                    raise mismatch(f"the gradient of {name}", f"shape {shape}", gradient.shape)
                incoming[f"diff_{name}"] = gradient
            results = self._run("backward", incoming, extent, dict(kept))
            gradients = {name: self._returned(name, results[f"diff_{name}"], extent) for name in given.shapes}
            return tuple(nests.rebuilt(form, gradients) for form in self._forms)

        return self._nested(outputs, extent), pullback

    def _shape(self, name: str, extent: tuple[int, ...]) -> tuple[int, ...]:
        return (*(() if is_weight(name) else extent if is_sequence(name) else extent[1:]), *self._shapes[name])

    def _returned(self, name: str, array: Array, extent: tuple[int, ...]) -> Array:
        return array.reshape(self._shape(name, extent)).astype(self._dtypes[name], copy=False)

    def _nested(self, outputs: Mapping[str, Array], extent: tuple[int, ...]) -> tuple[Nest, Nest]:
        results = {name: self._returned(name, array, extent) for name, array in outputs.items()}
        states = {name: results[target_of(name)] for name in nests.names(self._forms[1])}
        return nests.rebuilt(self._trace.output_form, results), nests.rebuilt(self._forms[1], states)

    def _prepared(self, prop: str) -> tuple[Primitive, dict[str, MemoryDesc]]:
        if prop not in self._passes:
            backward = prop == "backward"
            tensors = with_inferred(self._tensors, self._trace, _ANY_EXTENT, backward)
            flags = self._flags + ("diff_weights_overwrite",) * backward
            hint = self._prepared("forward_training")[0].pd if backward else None
            desc = CellDesc(
                self._name, self._trace, PropKind(prop), self._direction, tensors, _ANY_EXTENT, self._type, flags
            )
            pd = PrimitiveDesc(desc.with_captured(), self._engine, self._attr, hint=hint)
            self._passes[prop] = Primitive(pd), {name: pd.arg_desc(name) for name in pd.args if name != "workspace"}
        return self._passes[prop]

    def _run(
        self, prop: str, inputs: Mapping[str, Array], extent: tuple[int, ...], args: dict[str, Any]
    ) -> dict[str, Array]:
        """The results. ``args`` has the arguments that are ready, and gets the others."""
        (primitive, layouts), (steps, batch), results = self._prepared(prop), extent, []
        for name in layouts.keys() - args.keys():
            layout, array = layouts[name], inputs.get(name)
            dims, dtype = layout.dims, dtype_of(type_of(layout))
            if RUNTIME_DIM in dims:
                dims = (*(extent if is_sequence(name) else extent[1:]), *[dim for dim in dims if dim != RUNTIME_DIM])
            if not self._in_place:
                args[name] = Memory(primitive.pd.arg_desc(name, steps=steps, batch=batch), self._engine)
                if array is not None:
                    reorder(array.reshape(dims), args[name], stream=self._stream)
            elif array is None:
                args[name] = np.empty(dims, dtype)
            else:
                order: Any = "F" if layout.strides and layout.strides[-1] != 1 else "C"
                with np.errstate(all="ignore"):
                    args[name] = np.asarray(array.reshape(dims), dtype, order)
            results += [name] if array is None else []
        if prop == "forward_training":
            workspace = primitive.pd.arg_desc("workspace", steps=steps, batch=batch)
            args["workspace"] = (
                buffers.allocate("workspace", workspace.size) if self._in_place else Memory(workspace, self._engine)
            )
        primitive.execute(self._stream, args)
        self._stream.wait()
        return {name: args[name] if self._in_place else args[name].numpy() for name in results}


def _described(name: str, shape: tuple[int, ...], data_type: DataType, array: Array) -> MemoryDesc:
    if not is_weight(name):
        return MemoryDesc((*_ANY_EXTENT[not is_sequence(name) : 2], math.prod(shape)), data_type)
    if len(shape) == 2 and array.flags.fnc:  # a transpose needs no copy
        return MemoryDesc(shape, data_type, strides=(1, shape[0]))
    return dense(shape or (1,), data_type)
