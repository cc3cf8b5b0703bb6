"""Primitives as nodes of a custom operator of ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rnnl.base.errors import Unimplemented
from rnnl.engines.cpu.implementations import CpuPlan
from rnnl.hosts.onnxruntime.nodes import Nodes, Problem, Tensor
from rnnl.hosts.onnxruntime.operator import DOMAIN, KEY, NAME, operator
from rnnl.primitives.primitive_desc import PrimitiveDesc

__all__ = ["DOMAIN", "KEY", "NAME", "Nodes", "Problem", "Tensor", "operator", "problem_of"]


def problem_of(
    pd: PrimitiveDesc, inputs: Sequence[Tensor], outputs: Sequence[Tensor], weights: Mapping[str, int], owner: object
) -> Problem:
    """The problem of one node. ``pd`` is one layer's inference, with runtime dims and all states, even absent ones."""
    if not isinstance(pd._plan, CpuPlan):
        raise Unimplemented(f"only {pd.impl_info} runs it here, which would be slower")
    return Problem(pd._plan, inputs, outputs, weights, owner)
