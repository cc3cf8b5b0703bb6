"""What XLA compiles for each primitive: on the CPU a custom call, and elsewhere or in an export the reference."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rnnl.descriptors.tensors import gradient_name
from rnnl.engines.system import forks
from rnnl.frontends.jax.operator.primitives import (
    FORWARD_MODE,
    MEANINGS,
    Loop,
    Names,
    backward_p,
    forward_p,
    guard_p,
    tangent_p,
)
from rnnl.frontends.shared.scanner import Pass
from rnnl.hosts.xla import targets
from rnnl.primitives import verbose

_registered: dict[str, object] = {}  # the targets' names, with what their fixed addresses lie in


def _target(description: object, handler: Callable[[], int], owner: object = None) -> str:
    """The name of a registered target. It means the same in every process, so JAX's cache on disk stays valid."""
    name = f"rnnl_{hashlib.blake2b(repr(description).encode(), digest_size=16).hexdigest()}"
    with forks.undisturbed():
        if name not in _registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(handler())), platform="cpu")
            _registered[name] = owner
    return name


def _call(loop: Loop, scan: Pass, operands: dict[str, Any], results: dict[str, Any]) -> list[Any]:
    """The custom call of one pass. ``results`` has their types."""
    recurrence, names, reports = loop.recurrence, [*operands, *results], bool(verbose.level())
    arguments = scan.plan, recurrence.engine, names, recurrence.captured

    def handler() -> int:
        return (None if reports else targets.native(*arguments)) or targets.through_python(*arguments)

    captured = [np.asarray(array, np.float32).tobytes() for array in recurrence.trace.captured.values()]
    plan = scan.plan.desc, scan.plan.name, scan.plan.tape_format, recurrence.engine
    name = _target((plan, names, captured, reports), handler, recurrence)
    hidden = [jax.ShapeDtypeStruct((layout.size,), jnp.uint8) for layout in scan.plan.linked().hidden]
    extent = np.array(recurrence.extent(next(iter(operands.values())).shape), np.int64)
    return list(jax.ffi.ffi_call(name, [*results.values(), *hidden])(*operands.values(), extent=extent)[: len(results)])


def _forward(*arguments: Any, types: Sequence[Any], loop: Loop, results: Names, trains: bool) -> list[Any]:
    scan = loop.recurrence.training() if trains else loop.recurrence.inference(results)
    operands = dict(zip(loop.recurrence.arguments, arguments))
    return _call(loop, scan, operands, dict(zip((*results, "workspace"), types)))


def _backward(*operands: Any, types: Sequence[Any], loop: Loop, seeded: Names, wanted: Names) -> list[Any]:
    names = (*loop.recurrence.arguments, "workspace", *map(gradient_name, seeded))
    scan = loop.recurrence.backward(seeded, wanted)
    return _call(loop, scan, dict(zip(names, operands)), dict(zip(map(gradient_name, wanted), types)))


def _is_export(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def _on_cpu(primitive: Primitive, call: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    if _is_export(context):
        return _by_reference(primitive, context, *operands, **params)
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in context.avals_out]
    return mlir.lower_fun(functools.partial(call, types=types))(context, *operands, **params)


def _by_reference(primitive: Primitive, context: Any, *operands: Any, **params: Any) -> Any:
    if primitive is tangent_p:
        params["loop"].lacks(FORWARD_MODE)
    elif primitive is forward_p:
        params["loop"].falls_back("an export" if _is_export(context) else "another device than the CPU")
    return mlir.lower_fun(MEANINGS[primitive])(context, *operands, **params)


def _guard(on_cpu: bool, context: Any, holds: Any, *, message: str) -> Any:
    def failure() -> Any:
        if not on_cpu or _is_export(context):  # where nothing can raise
            return jnp.float32(jnp.nan)
        name = _target(message, functools.partial(targets.failing, message))
        return jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((), jnp.float32))(extent=np.zeros(2, np.int64))

    return mlir.lower_fun(lambda it: jax.lax.cond(it.any(), failure, lambda: jnp.float32(1)), False)(context, holds)


for _primitive in MEANINGS:
    mlir.register_lowering(_primitive, functools.partial(_by_reference, _primitive))
mlir.register_lowering(forward_p, functools.partial(_on_cpu, forward_p, _forward), platform="cpu")
mlir.register_lowering(backward_p, functools.partial(_on_cpu, backward_p, _backward), platform="cpu")
mlir.register_lowering(guard_p, functools.partial(_guard, False))
mlir.register_lowering(guard_p, functools.partial(_guard, True), platform="cpu")
