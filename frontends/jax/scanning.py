"""``scan``. JAX's own checks the arguments and traces the step, and its equation is then replaced by ours."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from rnnl.base.errors import Unimplemented
from rnnl.cells.tracing.integers import LARGEST
from rnnl.frontends.jax.operator import apply
from rnnl.frontends.jax.operator.primitives import forward_p
from rnnl.frontends.jax.steps import internals
from rnnl.frontends.jax.steps.division import Division
from rnnl.frontends.jax.steps.equations import Program, Value
from rnnl.frontends.jax.steps.loop import Loop, MixedRows

Step = Callable[[Any, Any], tuple[Any, Any]]

_KEPT_LOOPS = 128
_TOO_LARGE = (
    "an integer that the step uses is past ±2**24, up to which rnnl computes exactly; make it smaller or a float"
)
_loops: dict[Hashable, Loop] = {}  # from the one that has waited longest
_lock = threading.Lock()


class _Caller(NamedTuple):
    is_layer: bool  # it has stock code to go back to, so it takes no risk at run time
    on_fallback: Callable[[str], None] | None = None


def scan(
    f: Step, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False, unroll: int | bool = 1
) -> tuple[Any, Any]:
    """``jax.lax.scan``, with the loop on rnnl's kernels. ``unroll`` changes nothing there.

    A step that cannot be compiled raises ``rnnl.Unimplemented``. On a device other than the CPU, and under
    ``jax.disable_jit``, it is ``jax.lax.scan`` itself.
    """
    stock: Callable[[], tuple[Any, Any]] = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
    if jax.default_backend() != "cpu" or internals.is_jit_disabled():
        return stock()
    return _replaced(stock, _Caller(is_layer=False))


def scan_layer(
    f: Step,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    on_fallback: Callable[[str], None] | None = None,
) -> tuple[Any, Any]:
    """``scan`` for another library's layer, whose states have the batch first.

    It raises ``Unimplemented`` now for whatever might fail later, and for a step that mixes rows. Derivatives that the
    kernels lack are JAX's, and ``on_fallback`` is told of them.
    """
    with jax.disable_jit(False):
        return _replaced(functools.partial(lax.scan, f, init, xs, length, reverse), _Caller(True, on_fallback))


def _replaced(stock: Callable[[], Any], caller: _Caller) -> tuple[Any, Any]:
    closed, types = jax.make_jaxpr(stock, return_shape=True)()
    arrays = dict(zip(closed.jaxpr.constvars, closed.consts))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else arrays[atom]

    for equation in closed.jaxpr.eqns:  # the scan, and any promotion of a carry
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name == "scan":
            results = _scanned(equation, operands, caller)
        else:
            results = internals.bound(equation, operands)
        arrays.update(zip(equation.outvars, results))
    leaves = [_typed(read(atom), atom.aval) for atom in closed.jaxpr.outvars]
    carry, ys = jax.tree.unflatten(jax.tree.structure(types), leaves)
    return carry, ys


def _typed(array: Any, aval: Any) -> Any:
    array = jnp.asarray(array)
    if jax.typeof(array).weak_type == aval.weak_type:
        return array
    return internals.with_weak_type(array) if aval.weak_type else lax.convert_element_type(array, aval.dtype)


def _scanned(equation: Any, operands: Sequence[Any], caller: _Caller) -> list[Any]:
    step, constants, count, length, reverse = internals.scan_parts(equation)
    if isinstance(length, int) and length == 0:
        return internals.bound(equation, operands)
    if not all(isinstance(size, int) for aval in step.in_avals for size in aval.shape) or not isinstance(length, int):
        if caller.on_fallback:
            caller.on_fallback("symbolic shapes")
        return internals.bound(equation, operands)  # only an export has those, and it needs no rnnl

    program = Program()
    varying = [Value(aval.shape, aval.dtype, varies=True) for aval in step.in_avals[constants:]]
    results = program.inlined(step, [*map(program.constant, operands[:constants]), *varying])
    carries, ys = varying[:count], results[count:]
    division = Division(program, dict(zip(carries, results)), ys)
    looped = (program.producers[value] for value in division.looped if value in program.producers)
    if not caller.is_layer and any(internals.uses(it.source, forward_p) for it in looped):
        return internals.bound(equation, operands)  # a loop over layers or chunks, and the kernels run the one inside
    division, own, loop = _divided(division, ys, reverse, caller)
    if division.missing_gradient:
        closed_over = [value for value in program.arrays if value.is_float]
        guarded = _without_gradient(division.missing_gradient, [program.arrays[value] for value in closed_over])
        program.arrays.update(zip(closed_over, guarded))

    arguments = own.arguments if own else []
    wanted = [value for value in (*arguments, *ys) if value not in division.looped and value not in division.late]
    arrays = dict(zip(varying, operands[constants:]))
    ahead, last = division.by_jax(wanted, division.counters, arrays, length, reverse)
    if loop:
        given = [arrays[value] if value in division.states else ahead[value] for value in arguments]
        made = _run(loop, given, length, caller)
        outputs = dict(zip(division.outputs, made))
        ahead |= outputs
        last |= dict(zip(division.states, made[len(division.outputs) :]))
        if division.late:
            wanted, others = [y for y in ys if y in division.late], [it for it in carries if it not in division.states]
            after, sums = division.by_jax(wanted, others, arrays | outputs, length, reverse)
            ahead, last = after | ahead, sums | last
    stacked = [ahead[y] if y.varies else jnp.broadcast_to(ahead[y], (length, *y.shape)) for y in ys]
    return [*(last[carry] for carry in carries), *stacked]


def _divided(
    division: Division, ys: Sequence[Value], reverse: bool, caller: _Caller
) -> tuple[Division, Loop | None, Loop | None]:
    """This division, or one that keeps the rows apart; its loop, if it has states; and the same loop, traced."""
    own = Loop(division, reverse) if division.states else None
    if caller.is_layer and (refusal := division.missing_gradient or (own and own.missing_gradient)):
        raise Unimplemented(refusal)
    try:
        return division, own, own and _traced(own, caller)
    except MixedRows as mixed:
        rows, error = mixed.args
    if caller.is_layer or division.late:
        raise error
    division = Division(division.program, division.following, ys, rows)
    if not division.late:
        raise error
    return _divided(division, ys, reverse, caller)


def _traced(loop: Loop, caller: _Caller) -> Loop:
    """An equal loop that has its recurrence. JAX compiles again for each new one."""
    with _lock:
        known = _loops.pop(loop.key, None)
        if known is None:
            loop.trace()
        _loops[loop.key] = loop = known or loop
        if len(_loops) > _KEPT_LOOPS:
            del _loops[next(iter(_loops))]
    if caller.is_layer:
        if not loop.has_leading_batch():
            raise Unimplemented("a step that mixes rows, or whose states do not have the batch first")
        if loop.recurrence.trace.range_checks or any(map(_may_be_too_large, loop.arguments)):
            raise Unimplemented("a step that computes with integers of any size")
    return loop


def _may_be_too_large(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.integer) and value.dtype.itemsize > 2)


def _run(loop: Loop, arrays: Sequence[Any], length: int, caller: _Caller) -> list[Any]:
    integers = [jnp.asarray(array) for array, value in zip(arrays, loop.arguments) if _may_be_too_large(value)]
    tests = [((it > LARGEST) | (it < max(-LARGEST, np.iinfo(it.dtype).min))).any() for it in integers]
    faults = (functools.reduce(jnp.logical_or, tests), _TOO_LARGE) if tests else None
    tensors = loop.tensors(arrays, length)
    if loop.missing_gradient:
        tensors = _without_gradient(loop.missing_gradient, tensors)
    return loop.arrays(apply(loop.recurrence, tensors, loop.reference, caller.on_fallback, not caller.is_layer, faults))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(refusal: str, tensors: list[Any]) -> list[Any]:
    return tensors


def _refuse_gradient(refusal: str, primals: Any, tangents: Any) -> NoReturn:
    raise Unimplemented(refusal)


_without_gradient.defjvp(_refuse_gradient)
