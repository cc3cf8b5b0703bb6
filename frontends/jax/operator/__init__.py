"""A Recurrence as an operator of JAX, with its derivatives, its batching and its custom calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, reshard

from rnnl.base.errors import mismatch
from rnnl.cells.tracing.integers import CHECKS, failure_of
from rnnl.frontends.jax.operator import batching, derivatives, lowering  # noqa: F401, as they register their rules
from rnnl.frontends.jax.operator.primitives import Loop, forward_p, guard_p
from rnnl.frontends.shared.recurrence import Recurrence


def apply(
    recurrence: Recurrence,
    tensors: Sequence[Any],
    reference: Callable[..., Sequence[Any]],
    on_fallback: Callable[[str], None] | None = None,
    strict: bool = False,
    faults: tuple[Any, str] | None = None,
) -> list[Any]:
    """The recurrence's results for its arguments. See ``Loop`` for the next three.

    ``faults`` has a truth value, and the message of the error that the compiled program raises if it holds.
    """
    tensors = [jnp.asarray(tensor) for tensor in tensors]
    extent = recurrence.extent(tensors[0].shape)
    for name, tensor in zip(recurrence.arguments, tensors, strict=True):
        expected = jnp.dtype(bool if name == "mask" else "float32"), recurrence.shape(name, *extent)
        if (tensor.dtype, tensor.shape) != expected:
            raise mismatch(name, "{} of shape {}".format(*expected), f"{tensor.dtype} of shape {tensor.shape}")
    loop = Loop(recurrence, reference, strict, on_fallback)
    results = forward_p.bind(*_placed_alike(tensors), loop=loop, results=recurrence.results, trains=False)

    tests = [faults] if faults else []
    if possible := recurrence.trace.range_checks:
        failed = results[recurrence.results.index(CHECKS)].max(initial=0)
        tests += [(failed == number, str(failure_of(possible, number))) for number in range(1, len(possible) + 1)]
    for holds, message in tests:
        one = guard_p.bind(jnp.asarray(holds), message=f"rnnl: {message}")
        results = [result * one for result in results]  # so that XLA keeps the test
    return list(results)


def _placed_alike(tensors: list[Any]) -> list[Any]:
    """Whole tensors, where their types say how they lie on a mesh. JAX then sums the weights' gradients over it."""
    meshes = [jax.typeof(tensor).sharding.mesh for tensor in tensors]
    if any(mesh.explicit_axes for mesh in meshes):
        tensors = [reshard(tensor, PartitionSpec()) for tensor in tensors]
    if any(mesh.manual_axes for mesh in meshes):
        varying = jnp.stack([tensor.ravel()[:0].any() for tensor in tensors]).any()
        tensors = [jax.lax.select(varying, tensor, tensor) for tensor in tensors]  # which only changes their types
    return tensors
