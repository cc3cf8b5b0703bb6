"""Loops as people write them: each becomes one primitive, and gives what eager PyTorch gives."""

import pytest
import torch
from helpers.pytorch.compiled import H, N, T, compared
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ROLLED = {}


def rolls(*steps):
    """Registers a loop, with the steps of each primitive that it should become."""
    return lambda function: ROLLED.setdefault(function, steps or (T,)) and function


@rolls()
def indexed(m, x, h):
    outputs = []
    for t in range(len(x)):
        h = m.step(x[t], h)
        outputs.append(h)
    return torch.stack(outputs), h


@rolls()
def batch_first_and_joined(m, x, h):
    x, outputs = x.transpose(0, 1), []
    for t in range(x.size(1)):
        h = m.step(x[:, t, :], h)
        outputs.append(h.unsqueeze(1))
    return torch.cat(outputs, dim=1)


@rolls()
def time_last(m, x, h):
    x, outputs = x.permute(1, 2, 0), []
    for t in range(x.size(-1)):
        h = m.step(x[..., t], h)
        outputs.append(h)
    return torch.stack(outputs, -1)


@rolls()
def from_the_end(m, x, h):
    outputs = []
    for t in range(1, len(x) + 1):
        h = m.step(x[-t], h)
        outputs.insert(0, h)
    return torch.stack(outputs)


@rolls()
def two_directions_at_once(m, x, h):
    g, ahead, behind = -h, [], []
    for t in range(len(x)):
        h, g = m.step(x[t], h), m.cell(x.select(0, len(x) - 1 - t), g)
        ahead.append(h)
        behind.append(g)
    return torch.stack(ahead) + torch.stack(behind[::-1])


@rolls()
def split_and_squeezed(m, x, h):
    for piece in x.split(1):
        h = m.step(piece.squeeze(0), h)
    return h


@rolls(T // 2)
def every_other_step(m, x, h):
    for t in range(1, len(x), 2):
        h = m.step(x[t], h)
    return h


@rolls(T - 2)
def sliding_window(m, x, h):
    for t in range(len(x) - 2):
        h = m.step(x[t : t + 3].sum(0), h)
    return h


@rolls()
def inputs_in_a_list(m, x, h):
    for step in [x[t % 5] * (1 + t) for t in range(len(x))]:
        h = m.step(step, h)
    return h


@rolls()
def assigned(m, x, h):
    out = x.new_zeros(N, T + 1, H)
    for t in reversed(range(len(x))):
        h = m.step(x[t], h)
        out[:, t + 1] = h
    return out


@rolls()
def assigned_in_parts(m, x, h):
    out = x.new_zeros(T, N, 2 * H)
    for t in range(len(x)):
        h = m.step(x[t], h)
        out[t, :, :H] = h
        out[t, :, H:] += 2 * h
    return out


@rolls()
def returned_one_by_one(m, x, h):
    outputs = []
    for step in x:
        h = m.step(step, h)
        outputs.append((h, h.t(), m.v(h)))
    return outputs


@rolls(T - 1)
def first_step_differs(m, x, h):
    outputs = []
    for t, step in enumerate(x):
        h = m.step(step, h) if t else m.v(step)
        outputs.append(h)
    return torch.stack(outputs, 1)


@rolls(T - 1)
def first_state_is_broadcast(m, x, h):
    h = m.gain[None]
    for step in x:
        h = m.step(step, h)
    return h


@rolls()
def initial_state_among_the_outputs(m, x, h):
    states = [h]
    for step in x:
        states.append(m.step(step, states[-1]))
    return torch.stack(states), torch.stack(states[3:-2])


@rolls()
def two_steps_back(m, x, h):
    before = 2 * h
    for step in x:
        before, h = h, m.step(step, h) + 0.5 * before
    return before, h


@rolls(T, T)
def layer_after_layer(m, x, h):
    steps = x.unbind()
    for layer in (m.u, m.v):
        state, outputs = h, []
        for step in steps:
            state = torch.tanh(step + layer(state))
            outputs.append(state)
        steps = outputs
    return torch.stack(steps)


@rolls(3 * T)
def inner_loop(m, x, h):
    for step in x:
        for _ in range(3):
            h = h + 0.3 * (m.step(step, h) - h)
    return h


@rolls()
def layers_one_step_at_a_time(m, x, h):
    state, outputs = (torch.stack([h, -h]), torch.zeros(2, N, H)), []
    for step in x:
        keep = (step[:, 0] > -1).float().view(1, N, 1)
        y, state = m.lstm(step.unsqueeze(0), (keep * state[0], keep * state[1]))
        outputs.append(y)
    return torch.cat(outputs), state


@rolls()
def decoder_that_feeds_on_itself(m, x, h):
    token, h, logits = h.argmax(1, keepdim=True), h[None], []
    for _ in range(T):
        y, h = m.gru(m.table(token), h)
        logits.append(m.v(y))
        token = logits[-1].argmax(-1)
    return torch.cat(logits, 1)


@rolls()
def attention(m, x, h):
    memory = x.transpose(0, 1)
    for _ in range(T):
        weights = (m.w(memory) @ h[:, :, None]).softmax(1)
        h = m.step((weights * memory).sum(1), h)
    return h


@rolls()
def matrix_state(m, x, h):
    state, outputs = torch.zeros(N, 2, H // 2, H // 2), []
    for step in x:
        key, value = m.w(step).view(N, 2, -1), m.v(step).view(N, 2, -1)
        state = 0.9 * state + key[..., None] * value[..., None, :]
        outputs.append(torch.einsum("nhk,nhkv->nhv", key, state).reshape(N, H))
    return torch.stack(outputs)


@rolls()
def batch_on_the_second_axis(m, x, h):
    h = h.t()
    for step in x:
        h = torch.tanh(m.u.weight @ h + step.t())
    return h


@rolls()
def temporaries_in_place(m, x, h):
    outputs = []
    for step in x:
        gates = torch.zeros(N, H)
        gates += m.w(step)
        gates[:, :2] *= 2
        h = gates.add_(m.u(h)).tanh_()
        outputs.append(h)
    return torch.stack(outputs)


@rolls()
def running_total(m, x, h):
    total = torch.zeros(N, H)
    alias = total.view(-1)
    for step in x:
        h = m.step(step, h)
        total += h
    return total, alias


@rolls(T - 1)
def loss_of_all_rows(m, x, h):
    loss = 0
    for step in x:
        h = m.step(step, h)
        loss = loss + functional.mse_loss(m.v(h), step)
    return loss


@rolls()
def lengths(m, x, h):
    ends = torch.tensor([T, 2, 7])
    for t, step in enumerate(x):
        h = torch.where((t < ends).unsqueeze(1), m.step(step, h), h)
    return h


@rolls()
def number_of_the_step(m, x, h):
    for t, step in enumerate(x):
        h = h + (m.step(step, h) - h) / (t + 1)
    return h


@rolls()
def inputs_that_all_rows_share(m, x, h):
    pauses = x[:, 0, 0].sigmoid()
    for t, step in enumerate(x):
        h = pauses[t] * m.step(step + m.many[t, 0], h) + (1 - pauses[t]) * h
    return h


@rolls()
def work_on_weights(m, x, h):
    for step in x:
        h = torch.tanh(step @ m.w.weight.t() + h @ (m.u.weight - m.u.weight.t()) * m.gain.clamp(0.2, 0.8))
    return h


@rolls()
def without_gradients_in_places(m, x, h):
    for step in x:
        with torch.no_grad():
            gate = torch.sigmoid(m.v(h))
        h = gate * m.step(step, h) + 0.1 * h.detach()
    return h


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential, slope):
        ctx.save_for_backward(potential)
        ctx.slope = slope
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient / (1 + ctx.slope * potential.abs()) ** 2, None


@rolls()
def spiking(m, x, h):
    spikes = []
    for step in x:
        h = 0.9 * h + m.w(step)
        spikes.append(Spike.apply(h - 1, 5.0))
        h = h - spikes[-1]
    return torch.stack(spikes), h


@rolls()
def random_draws(m, x, h):
    for step in x:
        h = m.step(functional.dropout(step, 0.3), h) + 0.1 * torch.randn(N, H)
    return h


@rolls()
def output_that_grows(m, x, h):
    out = h[None]
    for step in x:
        h = m.step(step, h)
        out = torch.cat([out, h[None]])
    return out


@rolls()
def head_without_kernels(m, x, h):
    outputs = []
    for step in x:
        h = m.step(step, h)
        outputs.append(m.v(h).sort(1).values)
    return torch.stack(outputs)


@rolls()
def no_batch(m, x, h):
    h, outputs = h[0], []
    for step in x[:, 0]:
        gate, new = torch.cat([m.w.weight @ step, m.u.weight.t() @ h + m.gain]).chunk(2)
        h = torch.lerp(h, new.tanh(), gate.softmax(0))
        outputs.append(h.sum())
    return torch.stack(outputs), h


@rolls()
def a_cell_without_a_batch(m, x, h):
    h = h[0]
    for step in x[:, 0]:
        h = functional.dropout(m.cell(step, h), 0.2)
    return h


@rolls()
def states_in_an_array(m, x, h):
    states = torch.zeros(N, T + 1, H)
    states[:, 0] = h
    for t in range(T):
        states[:, t + 1] = m.step(x[t], states[:, t].clone())
    return states


@rolls()
def layers_in_one_tensor(m, x, h):
    states = torch.stack([h, -h])
    for step in x:
        for layer in range(2):
            states[layer] = step = torch.tanh(step + (m.u, m.v)[layer](states[layer].clone()))
    return states


@rolls()
def greedy_search(m, x, h):
    token, tokens = torch.zeros(N, 1, dtype=torch.long), []
    for _ in range(T):
        h = m.cell(m.table(token).squeeze(), h)
        token = m.v(h).topk(1).indices
        tokens.append(token)
    return torch.cat(tokens, 1), h


@rolls()
def widened_before_and_shrunk_after(m, x, h):
    x = x.transpose(0, 1)
    pause, b, c = functional.softplus(x), m.w(x), m.v(x)
    decay = torch.exp(pause.unsqueeze(-1) * -m.u.weight.abs())
    drive = torch.einsum("ntd,ntk->ntdk", pause * x, b)
    state, states = torch.zeros(N, H, H), []
    for t in range(T):
        state = decay[:, t] * state + drive[:, t]
        states.append(state)
    return (torch.stack(states, 1) @ c.unsqueeze(-1)).squeeze(3)


@rolls()
def returns_from_the_end(m, x, h):
    returns = torch.zeros(T + 1, N, H)
    returns[-1] = h * 1
    for t in reversed(range(T)):
        returns[t] = x[t] + 0.99 * returns[t + 1]
    return returns


@rolls()
def inside_a_checkpoint(m, x, h):
    return checkpoint(lambda x, h: indexed(m, x, h), x, h, use_reentrant=False)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", ROLLED, ids=lambda function: function.__name__)
def test_a_loop_is_rolled_and_gives_the_same(function, trains):
    is_recent = torch.__version__ >= "2.13"  # an earlier Dynamo reads less, so some of these are left
    rows = compared(function, trains=trains, fullgraph=is_recent)
    if is_recent:
        assert rows == [(f"loop of {steps} steps", None) for steps in dict.fromkeys(ROLLED[function])]
