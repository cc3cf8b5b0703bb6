"""The recurrence as a loop over PyTorch's own cells, for what the kernels cannot do and ``torch.nn`` has no call for.

That is resets in float64, under a tracer or on another device, vmap, and gradients that are batched, are
differentiated again or leave a part of the recurrence out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.support.decompositions import decomposed_cell
from rnnl.frontends.torch.support.tools import is_under_vmap

_CELLS: dict[str, Callable[..., Any]] = {
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
    "GRU": torch.gru_cell,
    "LSTM": torch.lstm_cell,
}


def run(
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
) -> list[Tensor]:
    states = initial or [x.new_zeros(shape) for shape in form.state_shapes_for(x.shape)]
    if form.is_cell:
        rows = [state.reshape(-1, form.hidden) for state in states]
        return [state.view(states[0].shape) for state in _step(form, x.reshape(-1, form.input), rows, parameters)]
    valid = restarts = None
    if lengths is not None:
        valid = (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
        x = x.where(valid, 0)
    if resets is not None:
        restarts = resets[..., None] != 0 if valid is None else (resets[..., None] != 0) & valid
    count = len(form.names)
    finals = []
    for layer in range(form.layers):
        outputs = []
        for direction in range(form.directions):
            row = layer * form.directions + direction
            own = parameters[row * count : (row + 1) * count]
            y, final = _one_direction(form, x, [state[row] for state in states], own, valid, restarts, bool(direction))
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return [x, *[torch.stack(rows) for rows in zip(*finals)]]


def leaves_a_part_out(form: Form, x: Sequence[int], incoming: Sequence[Tensor | None]) -> bool:
    """Whether no result has a gradient, or only the c of a single step with a projection. ``x`` is the input's shape.

    The loss then does not reach the projection, where the kernels would give zeros or NaN and ``torch.nn`` nothing.
    """
    if any(gradient is not None for gradient in incoming[:-1]):
        return False
    return incoming[-1] is None or bool(form.projection and x[0] == 1)


def gradients(
    form: Form,
    given: Sequence[Tensor],
    state_count: int,
    lengths: Tensor | None,
    resets: Tensor | None,
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of ``given``, which is x, the initial states and the parameters."""

    def results_of(x: Tensor, *rest: Tensor) -> list[Tensor]:
        return run(form, x, rest[:state_count], rest[state_count:], lengths, resets)

    return gradients_through(results_of, given, incoming)


def gradients_through(
    function: Callable[..., Sequence[Tensor]], given: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """In a backward pass, the gradients of a function's arguments, by running it again under autograd."""
    if all(gradient is None for gradient in incoming):
        return [None] * len(given)
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(given[0].device.type, enabled=False):
        # Aliases, as the tensors may be tied, and a state may come of the parameters.
        aliases = [tensor.view_as(tensor) for tensor in given]
        results = function(*aliases)
    pairs = [pair for pair in zip(results, incoming) if pair[1] is not None and pair[0].requires_grad]
    if not pairs:
        return [None] * len(given)
    used, seeds = zip(*pairs)
    learned = [alias for alias in aliases if alias.requires_grad]
    found = iter(torch.autograd.grad(used, learned, seeds, create_graph=creates_graph, allow_unused=True))
    return [next(found) if alias.requires_grad else None for alias in aliases]


def _one_direction(
    form: Form,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    valid: Tensor | None,
    restarts: Tensor | None,
    backwards: bool,
) -> tuple[Tensor, list[Tensor]]:
    order = -1 if backwards else 1
    outputs = []
    if form.projection:
        weights = weights[0], functional.pad(weights[1], (0, form.hidden - form.projection)), *weights[2:]
    for time, step in list(enumerate(x.unbind()))[::order]:
        if restarts is not None and not backwards:
            states = [state.masked_fill(restarts[time], 0) for state in states]
        new = _step(form, step, states, weights)
        states = new if valid is None else [after.where(valid[time], before) for after, before in zip(new, states)]
        outputs.append(new[0] if valid is None else new[0].where(valid[time], 0))
        if restarts is not None and backwards and time:
            states = [state.masked_fill(restarts[time], 0) for state in states]
    return torch.stack(outputs[::order]), states


def _step(form: Form, x: Tensor, states: list[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    # vmap runs PyTorch's own cells one member at a time, or refuses them.
    cell = partial(decomposed_cell, form.mode) if is_under_vmap() else _CELLS[form.mode]
    if form.mode != "LSTM":
        return [cell(x, states[0], *weights)]
    if not form.projection:
        return list(cell(x, states, *weights))
    padded = functional.pad(states[0], (0, form.hidden - form.projection))  # the cell wants an h as wide as c
    h, c = cell(x, [padded, states[1]], *weights[:-1])
    return [functional.linear(h, weights[-1]), c]
