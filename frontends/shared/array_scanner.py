"""Runs a traced cell over nests of NumPy arrays, on primitives that serve every T and N."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.cells.recording.programs import CachedTrace
from rnnl.cells.tracing.integers import CHECKS, check_given, raise_failure
from rnnl.cells.tracing.trace import Trace, target_of
from rnnl.descriptors.cell_desc import matrices_of
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import is_sequence, is_weight
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.frontends.shared.arguments import checked_engine, checked_validity, real_array
from rnnl.frontends.shared.scanner import Options, Scanner, Tensor, leading_dims
from rnnl.frontends.shared.signatures import signature_of
from rnnl.frontends.shared.staging import Staging

Pullback = Callable[..., tuple[Nest, ...]]

_KEPT_SCANNERS = 16  # of each program
_NARROW = {"float16": DataType.f16, "bfloat16": DataType.bf16}


class Arguments:
    """Those of one call, checked."""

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
        flags = ("masked_output_repeat",) if repeats else ()
        highest_isa = os.environ.get("RNNL_MAX_CPU_ISA")
        self.options = Options(
            checked_engine(engine), bool(reverse), tuple(self.validity), flags, checkpoint_interval, highest_isa
        )
        self.keeps_wide_states = keeps_wide_states


class ArrayScanner:
    """Brings arrays into the types and layouts of a Scanner, and its results into those that the caller gets."""

    def __init__(self, name: str, program: CachedTrace, given: Arguments) -> None:
        trace = self._trace = program.trace
        self._forms = given.forms
        self._targets = {name: target_of(name) for name in nests.names(given.forms[1])}
        arrays = given.arrays | {name: trace.captured[name] for name in program.arrays}
        self._integers = [name for name, array in arrays.items() if array.dtype.kind in "iu" and array.itemsize > 2]

        # A state that the step makes wider is carried in that type.
        own = {name: _data_type(array.dtype) for name, array in given.arrays.items()}
        types = own | {
            leaf.name: _data_type(leaf.dtype) for leaf in program.example.leaves if leaf.name in self._targets
        }
        data_type = _type_of_products(trace, types)
        for output, dtype in trace.output_types.items():
            types[output] = DataType.f32 if dtype.kind in "iu" or output == CHECKS else data_type
        self._shapes = given.shapes | trace.output_shapes
        transposed = {
            name for name, array in given.arrays.items() if is_weight(name) and array.ndim == 2 and array.flags.fnc
        }
        tensors = {name: Tensor(shape, types[name], name in transposed) for name, shape in self._shapes.items()}
        scanner = self._scanner = Scanner(name, trace, data_type, tensors)
        self._shapes |= {target: given.shapes[name] for name, target in self._targets.items()}

        returned = types | own  # the types of the results, and of the gradients
        for name, target in self._targets.items():
            returned[target] = types[name] if given.keeps_wide_states else own[name]
        self._returned_types = {name: dtype_of(data_type) for name, data_type in returned.items()}
        self._stored = {
            name: _Stored(2 - len(leading_dims(name, 1, 1)), dtype_of(data_type), name in transposed)
            for name, data_type in scanner.types.items()
        }

    def scan(self, given: Arguments, captured: dict[str, Array]) -> tuple[Nest, Nest]:
        """``captured`` has this call's values of the trace's captured tensors."""
        results, _, _ = self._forward(given, given.arrays | captured, False)
        return results

    def vjp(
        self, given: Arguments, captured: dict[str, Array], unknown: Collection[str]
    ) -> tuple[tuple[Nest, Nest], Pullback]:
        """The pullback has copies of the arguments, and gives None for the weights that are named in ``unknown``."""
        copies = {name: array.copy("K") for name, array in given.arrays.items()}
        results, forward, kept = self._forward(given, copies | captured, True)
        extent, options = given.extent, given.options

        def pullback(d_outputs: Nest = None, d_state: Nest = None) -> tuple[Nest, ...]:
            """The gradients of x, the state, the weights and any constants. What has None contributes nothing."""
            seeds = self._seeds(d_outputs, d_state, extent)
            staging = Staging(forward.stream)  # the forward pass's still holds all that ``kept`` has the addresses of
            addresses = kept | {f"diff_{name}": staging.given(seed) for name, seed in seeds.items()}
            gradients = {name: self._empty(name, extent) for name in self._scanner.learned}
            addresses |= {f"diff_{name}": staging.result(gradient) for name, gradient in gradients.items()}
            self._scanner.backward(options, tuple(seeds)).run(staging.stream, *extent, addresses)
            staging.finish()
            returned = self._returned(gradients) | dict.fromkeys(unknown)
            return tuple(nests.rebuilt(form, returned) for form in self._forms)

        return results, pullback

    def _forward(
        self, given: Arguments, inputs: dict[str, Array], is_training: bool
    ) -> tuple[tuple[Nest, Nest], Staging, dict[str, int]]:
        """The outputs and the final state; and what holds the arguments and the workspace, with their addresses."""
        for name in self._integers:
            array = inputs[name]
            check_given(name, array.dtype, int(array.min(initial=0)), int(array.max(initial=0)))
        forward, extent = self._scanner.forward(given.options, is_training), given.extent
        staging = Staging(_stream_of(given.options.engine))
        with np.errstate(all="ignore"):
            addresses = {name: staging.given(self._in_layout(name, array)) for name, array in inputs.items()}
        addresses |= {name: staging.given(flags) for name, flags in given.validity.items()}
        if is_training:
            addresses["workspace"] = staging.spare(forward.workspace_size(*extent))
        leaving = Staging(staging.stream)  # which a pullback must not keep
        results = {name: self._empty(name, extent) for name in self._scanner.results}
        forward.run(staging.stream, *extent, addresses | {name: leaving.result(it) for name, it in results.items()})
        leaving.finish()
        if self._trace.range_checks:
            raise_failure(self._trace.range_checks, results.pop(CHECKS).max(initial=0))
        results = self._returned(results)
        states = {name: results[target] for name, target in self._targets.items()}
        return (
            (nests.rebuilt(self._trace.output_form, results), nests.rebuilt(self._forms[1], states)),
            staging,
            addresses,
        )

    def _seeds(self, d_outputs: Nest, d_state: Nest, extent: tuple[int, int]) -> dict[str, Array]:
        """The gradients of the results that have one, checked."""
        found = nests.matched("the outputs' gradient", self._trace.output_form, d_outputs)
        of_states = nests.matched("the state's gradient", self._forms[1], d_state)
        seeds = {}
        for name, given in (found | {target_of(name): seed for name, seed in of_states.items()}).items():
            seed, shape = real_array(f"the gradient of {name}", given), self._shape(name, extent)
            if seed.shape != shape:
                raise mismatch(f"the gradient of {name}", f"shape {shape}", seed.shape)
            with np.errstate(all="ignore"):
                seeds[name] = self._in_layout(name, seed)
        return seeds

    def _in_layout(self, name: str, array: Array) -> Array:
        stored = self._stored[name]
        return np.asarray(array, stored.dtype, "F" if stored.is_transposed else "C")

    def _empty(self, name: str, extent: tuple[int, int]) -> Array:
        stored = self._stored[name]
        return np.empty(self._shape(name, extent), stored.dtype, "F" if stored.is_transposed else "C")

    def _shape(self, name: str, extent: tuple[int, int]) -> tuple[int, ...]:
        return extent[self._stored[name].skipped :] + self._shapes[name]

    def _returned(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array.astype(self._returned_types[name], copy=False) for name, array in arrays.items()}


class _Stored(NamedTuple):
    """How the Scanner wants a tensor."""

    skipped: int  # how many of (T, N) it lacks
    dtype: np.dtype[Any]
    is_transposed: bool


def scanner_of(name: str, program: CachedTrace, given: Arguments) -> ArrayScanner:
    """A program has seen the nests and the shapes already, so only the arrays' types and layouts matter here."""
    scanners: dict[object, ArrayScanner] = program.kept.setdefault(ArrayScanner, {})
    key = given.signature.layouts, given.keeps_wide_states
    if not (scanner := scanners.get(key)):
        if len(scanners) >= _KEPT_SCANNERS:
            scanners.clear()
        scanner = scanners[key] = ArrayScanner(name, program, given)
    return scanner


def _data_type(dtype: np.dtype[Any]) -> DataType:
    return _NARROW.get(dtype.name, DataType.f32)


def _type_of_products(trace: Trace, types: Mapping[str, DataType]) -> DataType:
    """As in NumPy, a product is narrow only if both its factors are."""
    factors = matrices_of(trace) | {window.tensor for prelude in trace.preludes for window in prelude.inputs}
    found = {data_type for name, data_type in types.items() if name in factors or is_sequence(name)}
    return found.pop() if len(found) == 1 else DataType.f32


def _stream_of(engine: Engine) -> Stream:
    """A GPU's reports errors to whoever waits for it, so callers cannot share one."""
    return _host_stream(engine) if engine.kind == "cpu" else Stream(engine)


_host_stream = functools.lru_cache(maxsize=16)(Stream)
