"""The primitives, and what each of them means.

    forward   (arguments)                       -> results, and in training a workspace
    tangent   (arguments, workspace, tangents)  -> the results' tangents; linear, and only there to be transposed
    backward  (arguments, workspace, seeds)     -> gradients

The workspace only saves time. Each primitive is also a plain function of its other operands, by the loop's reference.
That gives every derivative that the kernels lack, and the program for other devices and for exports.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from rnnl.base.errors import Unimplemented
from rnnl.frontends.shared.recurrence import Recurrence

Names = tuple[str, ...]

FORWARD_MODE = "a forward-mode derivative"


@dataclass(frozen=True)
class Loop:
    """The parameter that all the primitives have. JAX keys its compilations on it."""

    recurrence: Recurrence
    reference: Callable[..., Sequence[Any]]  # gives the recurrence's results of its arguments, in plain JAX
    strict: bool  # a derivative that the kernels lack is refused, and not left to the reference
    on_fallback: Callable[[str], None] | None = field(compare=False)  # is told why the reference is used

    def __repr__(self) -> str:
        return f"<cell {self.recurrence.trace.digest.hex()[:8]}>"

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The recurrence's arguments, and the operands after them."""
        count = len(self.recurrence.arguments)
        return list(operands[:count]), list(operands[count:])

    def like(self, names: Names, operands: Sequence[Any]) -> list[Any]:
        """The types of some arguments or results, in a call with these operands."""
        extent = self.recurrence.extent(operands[0].shape)
        return [_like(operands, self.recurrence.shape(name, *extent), jnp.float32) for name in names]

    def function(self, arguments: Sequence[Any], of: Names, results: Names) -> tuple[Callable[..., Any], list[Any]]:
        """The reference, from some arguments to some results; and those arguments."""
        given = dict(zip(self.recurrence.arguments, arguments))

        def partly(*changed: Any) -> list[Any]:
            made = dict(zip(self.recurrence.results, self.reference(*(given | dict(zip(of, changed))).values())))
            return [made[name] for name in results]

        return partly, [given[name] for name in of]

    def falls_back(self, reason: str) -> None:
        if self.on_fallback:
            self.on_fallback(reason)

    def lacks(self, derivative: str) -> None:
        if self.strict:
            raise Unimplemented(f"{derivative} of scan cannot be compiled; use jax.grad, or else jax.lax.scan")
        self.falls_back(derivative)


def _like(operands: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    """A type on the operands' devices. Under ``shard_map``, it varies from one to the next as they do."""
    first = operands[0] if isinstance(operands[0], ShapedArray) else jax.typeof(operands[0])
    return first.update(shape, dtype, weak_type=False, sharding=first.sharding.update(spec=PartitionSpec()))


def _forward_types(*operands: Any, loop: Loop, results: Names, trains: bool) -> list[Any]:
    if not trains:
        return loop.like(results, operands)
    extent = loop.recurrence.extent(operands[0].shape)
    size = loop.recurrence.training().workspace_size(*extent) if all(isinstance(n, int) for n in extent) else 0
    return [*loop.like(results, operands), _like(operands, (size,), jnp.uint8)]


def _forward(*arguments: Any, loop: Loop, results: Names, trains: bool) -> list[Any]:
    workspace = _forward_types(*arguments, loop=loop, results=(), trains=trains)
    return [*loop.function(arguments, (), results)[0](), *(jnp.zeros(it.shape, it.dtype) for it in workspace)]


def _tangent(*operands: Any, loop: Loop, wanted: Names, results: Names) -> list[Any]:
    arguments, (_, *tangents) = loop.split(operands)
    function, primals = loop.function(arguments, wanted, results)
    return list(jax.jvp(function, primals, tangents)[1])


def _backward(*operands: Any, loop: Loop, seeded: Names, wanted: Names) -> list[Any]:
    arguments, (_, *seeds) = loop.split(operands)
    function, primals = loop.function(arguments, wanted, seeded)
    return list(jax.vjp(function, *primals)[1](seeds))


def _primitive(name: str, types: Callable[..., Any], multiple_results: bool = True) -> Primitive:
    primitive = Primitive(f"rnnl_{name}")
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(types)
    primitive.def_impl(functools.partial(_compiled_and_run, primitive))
    return primitive


def _compiled_and_run(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):  # or it would only come back here
        return _jitted(primitive, **params)(*operands)


@functools.lru_cache(maxsize=512)
def _jitted(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


forward_p = _primitive("forward", _forward_types)
tangent_p = _primitive("tangent", lambda *operands, loop, wanted, results: loop.like(results, operands))
backward_p = _primitive("backward", lambda *operands, loop, seeded, wanted: loop.like(wanted, operands))
# It is 1 if its operand is all false, and otherwise the program fails with a message.
guard_p = _primitive("guard", lambda holds, message: _like([holds], (), jnp.float32), multiple_results=False)

MEANINGS: dict[Primitive, Callable[..., list[Any]]] = {forward_p: _forward, tangent_p: _tangent, backward_p: _backward}


def _without_unused(kept: str, used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """The equation without the results that nobody reads. ``kept`` is the parameter that names them."""
    if not any(used):
        return [False] * len(equation.invars), None
    if equation.params.get("trains"):
        if used[-1]:  # the workspace, which suits only a backward pass for these very results
            return [True] * len(equation.invars), equation
        equation = equation.replace(params=equation.params | {"trains": False})
    names = tuple(name for name, is_used in zip(equation.params[kept], used) if is_used)
    variables = [variable for variable, is_used in zip(equation.outvars, used) if is_used]
    return [True] * len(equation.invars), equation.replace(outvars=variables, params=equation.params | {kept: names})


partial_eval.dce_rules[forward_p] = functools.partial(_without_unused, "results")
partial_eval.dce_rules[backward_p] = functools.partial(_without_unused, "wanted")
