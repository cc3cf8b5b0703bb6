"""From PyTorch's parameters to a primitive's weights, and from their gradients back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from rnnl.cells.builtin import CELLS
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.torch import tensors
from rnnl.frontends.torch.plans import CELL_KINDS, Plan, Stack
from rnnl.frontends.torch.tensors import Slot
from rnnl.primitives.reorder import reorder

Weights = dict[str, Tensor]  # by the primitive's names


class Source(NamedTuple):
    """The weights of one pass."""

    plain: Weights
    packed: dict[str, Memory]  # the matrices, if the module is frozen


@lru_cache(maxsize=256)
def parameter_shapes(stack: Stack) -> list[tuple[int, ...]]:
    """In PyTorch's order."""
    rows = CELLS[CELL_KINDS[stack.mode]].gates * stack.hidden
    rest = [(rows,)] * (2 * stack.bias) + [(stack.projection, stack.hidden)] * bool(stack.projection)
    layers = [[(rows, stack.input_of(layer)), (rows, stack.state), *rest] for layer in range(stack.layers)]
    return [shape for shapes in layers for shape in shapes * stack.directions]


def from_parameters(stack: Stack, parameters: Sequence[Tensor]) -> list[Source]:
    """For each layer and direction. Gradients must not be recorded."""
    count = 2 + 2 * stack.bias + bool(stack.projection)
    return [Source(_weights(stack, parameters[i : i + count]), {}) for i in range(0, len(parameters), count)]


def _weights(stack: Stack, parameters: Sequence[Tensor]) -> Weights:
    weights = {"weights_layer": tensors.dense(parameters[0]), "weights_iter": tensors.dense(parameters[1])}
    if stack.projection:
        weights["weights_projection"] = tensors.dense(parameters[-1])
    if stack.bias:
        first, second = parameters[2].float(), parameters[3]
        bias = first + second
        if stack.mode == "GRU":  # the candidate's two biases stay apart, as the reset gate acts on the second
            start = 2 * stack.hidden
            bias = torch.cat((bias[:start], first[start:], second[start:]))
        weights["bias"] = bias
    return weights


def to_parameters(stack: Stack, gradients: Weights) -> list[Tensor]:
    """The gradients of the parameters of one layer and direction."""
    result = [gradients["weights_layer"], gradients["weights_iter"]]
    if stack.bias:
        bias, hidden = gradients["bias"].to(result[0].dtype), stack.hidden
        if stack.mode == "GRU":
            result += [bias[: 3 * hidden].clone(), torch.cat((bias[: 2 * hidden], bias[3 * hidden :]))]
        else:
            result += [bias, bias.clone()]
    if stack.projection:
        result.append(gradients["weights_projection"])
    return result


def pack(plan: Plan, sources: Sequence[Source]) -> list[Source]:
    """A copy of the weights for each pass of the plan."""
    result, stream = [], tensors.stream_for(plan.engine)
    for each in plan.passes:
        rows = [source.plain for source in sources[each.row : each.row + each.part.layers * each.part.directions]]
        stacked = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        matrices = {}
        for name, desc in each.packed.items():
            plain = MemoryDesc(desc.dims, desc.data_type, "ldoi" if name == "weights_projection" else "ldgoi")
            source = stacked.pop(name)
            memory = Slot(name, plain, plan.engine).memory(source)
            matrices[name] = reorder(memory, Memory(desc, plan.engine), stream=stream)
        result.append(Source(stacked, matrices))
    stream.wait()  # later calls may come on other streams
    return result
