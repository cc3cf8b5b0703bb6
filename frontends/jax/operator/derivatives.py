"""The rules of differentiation. A gradient runs on the kernels, and any other derivative on the loop's reference.

``jax.custom_vjp`` would be shorter, but it would break forward mode.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from rnnl.frontends.jax.operator.primitives import MEANINGS, Loop, Names, backward_p, forward_p, tangent_p


def _forward_jvp(
    arguments: Sequence[Any], tangents: Sequence[Any], *, loop: Loop, results: Names, trains: bool
) -> tuple[list[Any], list[Any]]:
    given = {name: it for name, it in zip(loop.recurrence.arguments, tangents) if type(it) is not ad.Zero}
    every = loop.recurrence.results
    *values, workspace = forward_p.bind(*arguments, loop=loop, results=every, trains=True)
    changes = tangent_p.bind(*arguments, workspace, *given.values(), loop=loop, wanted=tuple(given), results=results)
    values = [values[every.index(name)] for name in results]
    if trains:
        return [*values, workspace], [*changes, ad.Zero(jax.typeof(workspace).to_tangent_aval())]
    return values, changes


def _tangent_transpose(
    cotangents: Sequence[Any], *operands: Any, loop: Loop, wanted: Names, results: Names
) -> list[Any]:
    arguments, (workspace, *tangents) = loop.split(operands)
    seeds = {name: seed for name, seed in zip(results, cotangents) if type(seed) is not ad.Zero}
    asked = tuple(name for name, tangent in zip(wanted, tangents) if ad.is_undefined_primal(tangent))
    gradients = {}
    if seeds and asked:
        made = backward_p.bind(*arguments, workspace, *seeds.values(), loop=loop, seeded=tuple(seeds), wanted=asked)
        gradients = dict(zip(asked, made))
    return [*[None] * (len(arguments) + 1), *map(gradients.get, wanted)]


def _second_order(
    primitive: Primitive, operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    params["loop"].lacks("a second derivative")
    meaning = functools.partial(MEANINGS[primitive], **params)
    values, changes = jax.jvp(meaning, list(operands), [ad.instantiate_zeros(tangent) for tangent in tangents])
    return values, changes


ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_second_order, tangent_p)
ad.primitive_jvps[backward_p] = functools.partial(_second_order, backward_p)
ad.primitive_transposes[tangent_p] = _tangent_transpose
