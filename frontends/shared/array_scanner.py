"""Runs a traced cell over nests of NumPy arrays, on primitives that serve every T and N."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import empty

from rnnl.base import nests
from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.base.nests import Nest
from rnnl.cells.recording.programs import CachedTrace
from rnnl.cells.tracing.integers import CHECKS, LARGEST, check_given, failure_of
from rnnl.cells.tracing.stopping import LENGTHS, check_counted
from rnnl.cells.tracing.trace import Trace, target_of
from rnnl.descriptors.cell_desc import matrices_of
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import gradient_name, is_sequence, is_weight
from rnnl.engines.memory.buffers import Array, addresses_of, dtype_of
from rnnl.engines.memory.engine import Stream
from rnnl.frontends.shared.arguments import checked_engine, checked_validity, extremes, real_array, valid_steps
from rnnl.frontends.shared.scanner import Options, Pass, Scanner, Tensor, leading_dims
from rnnl.frontends.shared.signatures import Signature, signature_of
from rnnl.frontends.shared.staging import Staging, host_stream
from rnnl.primitives.verbose import ENVIRONMENT

Pullback = Callable[..., tuple[Nest, ...]]

_KEPT_SCANNERS = 16  # of each program
_KEPT_EXTENTS = 64
_HIGHEST_ISA = "RNNL_MAX_CPU_ISA"
_HIGHEST_ISA_KEY = _HIGHEST_ISA if ENVIRONMENT is os.environ else os.environ.encodekey(_HIGHEST_ISA)
_NARROW = {"float16": DataType.f16, "bfloat16": DataType.bf16}


class Arguments:
    """Those of one call, checked. Calls with equal keys differ only in T, N and the values."""

    __slots__ = ("arrays", "engine", "extent", "key", "signature", "validity")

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
        steps: int | None = None,
    ) -> None:
        self.signature, self.extent, self.arrays = signature_of(x, state, weights, constants, steps=steps)
        self.validity: dict[str, Array] = {}
        if lengths is not None or mask is not None or resets is not None:
            self.validity = checked_validity(lengths, mask, resets, self.extent)
        self.engine = engine = checked_engine(engine)
        highest_isa = os.environ.get(_HIGHEST_ISA) if _HIGHEST_ISA_KEY in ENVIRONMENT else None
        # Plain values, which are much quicker to make and to compare than Options. ``options`` reads them.
        self.key: tuple[Any, ...] = (
            self.signature,
            engine.kind,
            engine.index,
            engine.threads,
            bool(reverse),
            repeats,
            checkpoint_interval,
            highest_isa,
            keeps_wide_states,
            tuple(self.validity),
        )

    def options(self) -> tuple[Options, bool]:
        """The Scanner's options, and whether a state that the step makes wider is returned so."""
        reverse, repeats, checkpoint_interval, highest_isa, keeps_wide_states, validity = self.key[4:]
        flags = ("masked_output_repeat",) if repeats else ()
        return Options(self.engine, reverse, validity, flags, checkpoint_interval, highest_isa), keeps_wide_states

    def named(self) -> dict[str, Array]:
        """The arrays by their names."""
        return {leaf.name: array for leaf, array in zip(self.signature.example.leaves, self.arrays)}


class _Stored(NamedTuple):
    """How the Scanner wants a tensor, and the type in which the caller gets it or its gradient."""

    skipped: int  # how many of (T, N) it lacks
    shape: tuple[int, ...]  # after those
    dtype: np.dtype[Any]
    order: Any  # "C" or "F"
    returned: np.dtype[Any]


class _Launch:
    """A pass, for callers that list its addresses in the order of ``names``."""

    def __init__(self, scan: Pass, names: Sequence[str]) -> None:
        self.run = scan.chain.run
        self.in_order = operator.itemgetter(*map(names.index, scan.args))
        self.workspace_size = functools.lru_cache(_KEPT_EXTENTS)(scan.workspace_size)


class ArrayScanner:
    """Brings arrays into the types and layouts of a Scanner, and its results into those that the caller gets.

    It serves the calls that have one key, and works out beforehand all that follows from that. Its inputs are the
    arguments, the captured tensors and the validity, in that order.
    """

    def __init__(self, name: str, program: CachedTrace, given: Arguments) -> None:
        trace = self._trace = program.trace
        self._forms = given.signature.example.forms
        self._options, keeps_wide_states = given.options()
        self._host_stream = host_stream(given.engine)
        self._scanner, self._stored = scanner_for(name, program, given.signature, keeps_wide_states)
        names = [leaf.name for leaf in given.signature.example.leaves]
        self._inputs = [*names, *trace.captured, *given.validity]

        arrays = given.named() | {name: trace.captured[name] for name in program.arrays}
        self._wide_integers = {  # by their positions among the inputs
            self._inputs.index(name): name
            for name, array in arrays.items()
            if array.dtype.kind in "iu" and array.itemsize > 2
        }
        self._converted = [  # the positions of the inputs that may not be as the Scanner wants them
            position
            for position, name in enumerate([*names, *trace.captured])
            if name in trace.captured or not _fits(arrays[name], self._stored[name])
        ]

        results = self._scanner.results
        self._results = [self._stored[name] for name in results]
        self._casts_results = any(stored.returned != stored.dtype for stored in self._results)
        self._outputs_from = nests.builder(trace.output_form, results)
        states = {target_of(name): name for name in nests.names(self._forms[1])}
        self._state_from = nests.builder(self._forms[1], [states.get(name, name) for name in results])

        learned = self._learned = tuple(name for name in self._scanner.learned if not _is_whole(arrays[name].dtype))
        self._gradients = [self._stored[name] for name in learned]
        # None follows the gradients, for each argument that has none.
        order = [*learned, *(name for name in names if name not in learned)]
        self._nones = [None] * (len(order) - len(learned))
        self._gradients_from = [nests.builder(form, order) for form in self._forms]
        self._launches: dict[Hashable, _Launch] = {}  # by whether it is training, or by the seeds of a backward pass

    def scan(self, given: Arguments, captured: dict[str, Array]) -> tuple[Nest, Nest]:
        """``captured`` has this call's values of the trace's captured tensors."""
        results = _allocated(self._results, given.extent)
        self._infer(given, captured, results)
        return self._nested(given, captured, results)

    def generate(self, given: Arguments, captured: dict[str, Array]) -> tuple[Nest, Nest, Array]:
        """For a trace that is ``stopping``. Nothing is touched past the longest row, so a large T takes no time."""
        steps, batch = given.extent
        results = _allocated(self._results, given.extent, np.zeros)
        self._infer(given, captured, results)
        lengths = results[self._scanner.results.index(LENGTHS)].astype(np.int64)
        longest = extremes(lengths)[1] if batch else 0
        check_counted(longest, steps)
        self._check(given, captured, results, {"seq_lengths": lengths}, longest)
        for position, (skipped, _, dtype, _, returned) in enumerate(self._results):
            if returned != dtype:
                made, written = results[position], slice(batch if skipped else longest)
                results[position] = np.zeros(made.shape, returned)
                results[position][written] = made[written]
        return self._outputs_from(results), self._state_from(results), lengths

    def vjp(
        self, given: Arguments, captured: dict[str, Array], unknown: Collection[str]
    ) -> tuple[tuple[Nest, Nest], Pullback]:
        """The pullback has copies of the arguments, and gives None for the weights that are named in ``unknown``."""
        inputs = self._prepared(given.arrays, captured, given.validity)
        for position, array in enumerate(given.arrays):
            if inputs[position] is array:  # any other is a copy already
                inputs[position] = array.copy("K")
        launch = self._launches.get(True) or self._new_forward(True)
        steps, batch = extent = given.extent
        forward = Staging(self._host_stream or Stream(self._options.engine))
        kept = [*forward.all_given(inputs), forward.spare(launch.workspace_size(steps, batch))]
        results = _allocated(self._results, extent)
        leaving = Staging(forward.stream)  # which a pullback must not keep
        launch.run(forward.stream, steps, batch, launch.in_order(kept + leaving.all_results(results)))
        leaving.finish()

        def pullback(d_outputs: Nest = None, d_state: Nest = None) -> tuple[Nest, ...]:
            """The gradients of x, the state, the weights and any constants. What has None contributes nothing."""
            seeds = self._seeds(d_outputs, d_state, extent)
            gradients = _allocated(self._gradients, extent)
            if gradients:
                launch = self._launches.get(tuple(seeds)) or self._new_backward(tuple(seeds))
                staging = Staging(forward.stream)  # the forward pass's still holds all that ``kept`` points to
                addresses = kept + staging.all_given([*seeds.values()]) + staging.all_results(gradients)
                launch.run(staging.stream, steps, batch, launch.in_order(addresses))
                staging.finish()
            returned: list[Any] = [*_returned(gradients, self._gradients), *self._nones]
            for name in unknown:
                if name in self._learned:
                    returned[self._learned.index(name)] = None
            return tuple([build(returned) for build in self._gradients_from])

        return self._nested(given, captured, results), pullback

    def _infer(self, given: Arguments, captured: dict[str, Array], results: list[Array]) -> None:
        inputs = self._prepared(given.arrays, captured, given.validity)
        launch = self._launches.get(False) or self._new_forward(False)
        steps, batch = given.extent
        if self._host_stream:
            launch.run(self._host_stream, steps, batch, launch.in_order(addresses_of(inputs + results)))
        else:
            staging = Staging(Stream(self._options.engine))
            addresses = staging.all_given(inputs) + staging.all_results(results)
            launch.run(staging.stream, steps, batch, launch.in_order(addresses))
            staging.finish()

    def _prepared(self, arrays: list[Array], captured: dict[str, Array], validity: dict[str, Array]) -> list[Array]:
        """All the inputs, as the Scanner wants them."""
        inputs = arrays.copy()
        if captured:
            inputs += [captured[name] for name in self._trace.captured]
        for position in self._converted:
            inputs[position] = _in_layout(inputs[position], self._stored[self._inputs[position]])
        if validity:
            inputs += validity.values()
        return inputs

    def _nested(self, given: Arguments, captured: dict[str, Array], results: list[Array]) -> tuple[Nest, Nest]:
        """The outputs and the final state, checked."""
        if self._trace.range_checks or self._wide_integers:
            self._check(given, captured, results, given.validity, given.extent[0])
        if self._casts_results:
            results = _returned(results, self._results)
        return self._outputs_from(results), self._state_from(results)

    def _check(
        self, given: Arguments, captured: dict[str, Array], results: list[Array], validity: dict[str, Array], steps: int
    ) -> None:
        """Raises if an index or an integer was out of range, at any of the first ``steps`` steps that is valid."""
        possible, failure = self._trace.range_checks, None
        if possible and np.count_nonzero(failed := results[self._scanner.results.index(CHECKS)][:steps]):
            failure = failure_of(possible, failed.max())
        if isinstance(failure, InvalidArguments):  # an index is out of bounds, however it was rounded
            raise failure
        for position, name in self._wide_integers.items():
            array = captured[name] if name in captured else given.arrays[position]
            array = array[:steps] if is_sequence(name) else array
            smallest, largest = extremes(array.ravel()) if array.size else (0, 0)
            if max(-smallest, largest) > LARGEST:
                used = array[valid_steps(validity, steps, given.extent[1])] if is_sequence(name) else array
                check_given(name, array.dtype, int(used.min(initial=0)), int(used.max(initial=0)))
        if failure:  # only now, as it may just follow from an argument that is too large
            raise failure

    def _seeds(self, d_outputs: Nest, d_state: Nest, extent: tuple[int, int]) -> dict[str, Array]:
        """The gradients of the results that have one, checked."""
        seeds = nests.matched("the outputs' gradient", self._trace.output_form, d_outputs)
        for name, given in nests.matched("the state's gradient", self._forms[1], d_state).items():
            seeds[target_of(name)] = given
        for name, given in seeds.items():
            stored = self._stored[name]
            seed, shape = real_array(f"the gradient of {name}", given), extent[stored.skipped :] + stored.shape
            if seed.shape != shape:
                raise mismatch(f"the gradient of {name}", f"shape {shape}", seed.shape)
            seeds[name] = _in_layout(seed, stored)
        return {name: seed for name, seed in seeds.items() if not _is_whole(self._stored[name].returned)}

    def _new_forward(self, is_training: bool) -> _Launch:
        names = [*self._inputs, *(["workspace"] if is_training else []), *self._scanner.results]
        launch = self._launches[is_training] = _Launch(self._scanner.forward(self._options, is_training), names)
        return launch

    def _new_backward(self, seeded: tuple[str, ...]) -> _Launch:
        names = [*self._inputs, "workspace", *map(gradient_name, (*seeded, *self._learned))]
        if len(self._launches) >= _KEPT_SCANNERS:
            self._launches.clear()
        launch = self._launches[seeded] = _Launch(self._scanner.backward(self._options, seeded, self._learned), names)
        return launch


def scanner_of(name: str, program: CachedTrace, given: Arguments) -> ArrayScanner:
    """The scanner for the calls of a program that are like this one."""
    scanners: dict[object, ArrayScanner] = program.kept.get(ArrayScanner) or program.kept.setdefault(ArrayScanner, {})
    if not (scanner := scanners.get(given.key)):
        if len(scanners) >= 4 * _KEPT_SCANNERS:
            scanners.clear()
        scanner = scanners[given.key] = ArrayScanner(name, program, given)
    return scanner


def scanner_for(
    name: str, program: CachedTrace, signature: Signature, keeps_wide_states: bool
) -> tuple[Scanner, dict[str, _Stored]]:
    """The Scanner for arrays of these types and layouts, and how it stores each tensor."""
    trace = program.trace
    shapes = {leaf.name: leaf.shape for leaf in signature.example.leaves}
    storages = dict(zip(shapes, signature.storages))
    targets = {name: target_of(name) for name in nests.names(signature.example.forms[1])}
    transposed = {
        name for name in shapes if is_weight(name) and len(shapes[name]) == 2 and storages[name].is_transposed
    }

    # A state that the step makes wider is carried in that type.
    own = {name: _data_type(storage.dtype) for name, storage in storages.items()}
    types = own | {leaf.name: _data_type(leaf.dtype) for leaf in program.example.leaves if leaf.name in targets}
    data_type = _type_of_products(trace, types)
    for output, dtype in trace.output_types.items():
        types[output] = DataType.f32 if _is_whole(dtype) or output == CHECKS else data_type
    shapes |= trace.output_shapes
    tensors = {name: Tensor(shape, types[name], name in transposed) for name, shape in shapes.items()}
    scanners: dict[object, Scanner] = program.kept.setdefault(Scanner, {})
    if len(scanners) >= _KEPT_SCANNERS:
        scanners.clear()
    key = tuple(tensors.items())
    scanner = scanners.get(key) or scanners.setdefault(key, Scanner(name, trace, data_type, tensors))

    # The types of the results, and of the gradients. Integers and truth values get theirs back.
    returned = {name: dtype_of(kind) for name, kind in (types | own).items()}
    returned |= {output: dtype for output, dtype in trace.output_types.items() if _is_whole(dtype)}
    carried = {leaf.name: leaf.dtype for leaf in program.example.leaves}
    for state, target in targets.items():
        shapes[target] = shapes[state]
        real = dtype_of(types[state] if keeps_wide_states else own[state])
        returned[target] = carried[state] if _is_whole(carried[state]) else real
    return scanner, {
        name: _Stored(
            2 - len(leading_dims(name, 1, 1)),
            shapes.get(name, ()),
            dtype_of(stored_type),
            "F" if name in transposed else "C",
            returned.get(name, dtype_of(stored_type)),
        )
        for name, stored_type in scanner.types.items()
    }


def _is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def _fits(array: Array, stored: _Stored) -> bool:
    return array.dtype == stored.dtype and array.flags[stored.order]


def _in_layout(array: Array, stored: _Stored) -> Array:
    if type(array) is np.ndarray and _fits(array, stored):
        return array
    if array.dtype.kind != "f" and stored.dtype.char == "f":  # which cannot overflow
        return np.asarray(array, stored.dtype, stored.order)
    with np.errstate(all="ignore"):
        return np.asarray(array, stored.dtype, stored.order)


def _allocated(tensors: Sequence[_Stored], extent: tuple[int, int], new: Callable[..., Array] = empty) -> list[Array]:
    return [new(extent[skipped:] + shape, dtype, order) for skipped, shape, dtype, order, _ in tensors]


def _returned(arrays: Sequence[Array], tensors: Sequence[_Stored]) -> list[Array]:
    return [array if it.returned is it.dtype else array.astype(it.returned) for array, it in zip(arrays, tensors)]


def _data_type(dtype: np.dtype[Any]) -> DataType:
    return _NARROW.get(dtype.name, DataType.f32)


def _type_of_products(trace: Trace, types: Mapping[str, DataType]) -> DataType:
    """As in NumPy, a product is narrow only if both its factors are. Without any x, the states stand for the rows."""
    factors = matrices_of(trace) | {window.tensor for prelude in trace.preludes for window in prelude.inputs}
    of_rows = [*filter(is_sequence, types)] or [name for name in types if not is_weight(name)]
    found = {data_type for name, data_type in types.items() if name in factors or name in of_rows}
    return found.pop() if len(found) == 1 else DataType.f32
