"""Programs that share or change tensors around a loop, or wire its steps unevenly. Rolling must not show."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.compiled import H, N, T, compared
from torch.nn import functional

PROGRAMS = []


@PROGRAMS.append
def outputs_are_all_one_tensor(m, x, h):
    h, outputs = h.clone(), []
    for step in x:
        h.mul_(0.5).add_(m.w(step).tanh())
        outputs.append(h)
    return torch.stack(outputs)


@PROGRAMS.append
def outputs_are_views_of_one_tensor(m, x, h):
    h, outputs = h.clone(), []
    for step in x:
        h += m.w(step).tanh() - 0.5 * h
        outputs.append(h[None])
    return torch.cat(outputs)


@PROGRAMS.append
def an_output_is_changed_by_the_next_step(m, x, h):
    outputs = []
    for step in x:
        h *= 0.5
        h = h + m.w(step).tanh()
        outputs.append(h)
    return torch.stack(outputs)


@PROGRAMS.append
def an_output_is_changed_before_the_stack(m, x, h):
    states, outputs = [], []
    for step in x:
        h = 0.5 * h + m.w(step).tanh()
        states.append(h)
        outputs.append(h[None])
    states[4].zero_()
    h += 1
    return torch.cat(outputs), torch.stack(states)


@PROGRAMS.append
def one_of_two_stacks_is_changed(m, x, h):
    outputs = []
    for step in x:
        h = 0.5 * h + m.w(step).tanh()
        outputs.append(h)
    first, second = torch.stack(outputs), torch.stack(outputs)
    first += 1
    return first, second, h, outputs[3]


@PROGRAMS.append
def a_value_is_changed_after_it_was_assigned(m, x, h):
    out = torch.zeros(T, N, H)
    for t, step in enumerate(x):
        h = 0.5 * h + m.w(step).tanh()
        out[t] = h
        h *= -1
    return out


@PROGRAMS.append
def assignments_overlap(m, x, h):
    out = torch.zeros(T + 1, N, H)
    for t, step in enumerate(x):
        h = m.step(step, h)
        out[t + 1] = -h
        out[t] = h
    return out


@PROGRAMS.append
def an_assignment_broadcasts(m, x, h):
    out = torch.zeros(T, 2, N, H)
    for t, step in enumerate(x):
        h = m.step(step, h)
        out[t] = h
    return out


@PROGRAMS.append
def the_loop_reads_what_it_assigns(m, x, h):
    out = torch.zeros(T + 1, N, H)
    for t, step in enumerate(x):
        out[t + 1] = m.step(step, out[t].clone())
    return out


@PROGRAMS.append
def the_loop_writes_its_later_inputs(m, x, h):
    x = torch.cat([x, x[:1]])
    steps = [x[t] for t in range(T)]
    for t in range(T):
        h = 0.5 * h + steps[t].clone().tanh()
        x[t + 1] = x[t + 1] + h
    return h, x


@PROGRAMS.append
def the_loop_writes_an_argument(m, x, h):
    for t in range(T):
        h = 0.5 * h + x[t].clone().tanh()
        x[t] = h
    return h


@PROGRAMS.append
def a_total_is_read_under_another_name(m, x, h):
    total = torch.zeros(N, H)
    half = total[:, :1]
    for step in x:
        total += m.w(step)
        h = 0.5 * h + half
    return h


@PROGRAMS.append
def the_source_changes_after_it_was_sliced(m, x, h):
    x = x.repeat(1, 1, 1)
    steps = [x[t] for t in range(T)]
    copies = [step.clone() for step in steps]
    x += 1
    for step, copy in zip(steps, copies):
        h = m.step(step * copy, h)
    return h


@PROGRAMS.append
def a_stack_without_gradients_comes_first(m, x, h):
    outputs = []
    for step in x:
        h = m.step(step, h)
        outputs.append(h)
    with torch.no_grad():
        first, fifth = torch.stack(outputs), outputs[5] * 2
    return first, fifth, torch.stack(outputs), outputs[5] * 2


@PROGRAMS.append
def only_the_last_output_has_a_finite_slope(m, x, h):
    scale = torch.arange(T) == T - 1
    for t, step in enumerate(x):
        h = m.step(step, h)
        y = (h * h * scale[t]).sqrt()
    return y


@PROGRAMS.append
def the_first_outputs_have_no_finite_slope(m, x, h):
    scale, outputs = torch.arange(T) >= 5, []
    for t, step in enumerate(x):
        h = m.step(step, h)
        outputs.append((h * h * scale[t]).sqrt())
    return torch.stack(outputs[5:])


@PROGRAMS.append
def every_step_reads_the_first(m, x, h):
    states = []
    for step in x:
        h = m.step(step, h + (states or [h])[0])
        states.append(h)
    return h


@PROGRAMS.append
def every_step_reads_the_middle(m, x, h):
    states = [h]
    for step in x:
        states.append(m.step(step, states[-1] + states[len(states) // 2]))
    return states[-1]


@PROGRAMS.append
def every_step_reads_all_the_earlier(m, x, h):
    states = [h]
    for step in x:
        states.append(m.step(step, torch.stack(states).mean(0)))
    return states[-1]


@PROGRAMS.append
def the_states_change_places_once(m, x, h):
    g = -h
    for t, step in enumerate(x):
        h, g = m.step(step, h), m.cell(step, g)
        if t == 6:
            h, g = g, h
    return h, g


@PROGRAMS.append
def the_batch_shrinks(m, x, h):
    x, h = x.repeat(1, T, 1), h.repeat(T, 1)
    for t, step in enumerate(x):
        h = m.step(step[: len(h) - 1], h[:-1]) + t
    return h


@PROGRAMS.append
def a_shape_changes_in_place(m, x, h):
    outputs = []
    for step in x:
        h = m.step(step, h)
        outputs.append((2 * h).unsqueeze_(0))
    return torch.cat(outputs)


@PROGRAMS.append
def integers_grow_past_floats(m, x, h):
    count = torch.ones(N, 1, dtype=torch.long)
    for step in x:
        count = count * 7 + (h[:, :1] > 0)
        h = m.step(step, h)
    return count, h


@PROGRAMS.append
def a_slot_is_written_again(m, x, h):
    states = torch.zeros(T + 1, N, H)
    for t in range(T):
        states[t + 1] = m.step(x[t], states[t].clone())
        if t == 6:
            states[t + 1, 0] = 1
    return states


@PROGRAMS.append
def a_slot_rounds_what_it_is_given(m, x, h):
    states = torch.zeros(T + 1, N, H, dtype=torch.int32)
    for t in range(T):
        states[t + 1] = 4 * m.step(x[t], states[t].float())
    return states


@PROGRAMS.append
def a_factor_changes_between_its_use_and_the_loop(m, x, h):
    rates = -m.u.weight.detach().abs()
    decay = torch.exp(x.detach().abs()[..., None] * rates)
    rates += 1
    state = torch.zeros(N, H, H)
    for t in range(T):
        state = decay[t] * state + x[t, :, None]
    return state


@PROGRAMS.append
def a_factor_changes_between_the_loop_and_its_use(m, x, h):
    state, states, factor = torch.zeros(N, H, H), [], m.v(x)
    for t in range(T):
        state = 0.5 * state + x[t, :, None] * h[..., None]
        states.append(state)
    factor += 1
    return torch.stack(states) @ factor[..., None]


def states_of(m, x, h):
    states = []
    for step in x:
        h = torch.tanh(step + m.u(h))
        states.append(h)
    return states


@PROGRAMS.append
def a_value_without_state_is_changed_before_the_stack(m, x, h):
    gates = []
    for step in x:
        gates.append(m.w(step))
        h = torch.tanh(gates[-1] + m.u(h))
    gates[0].zero_()
    return torch.stack(gates), h


@PROGRAMS.append
def a_state_is_detached_before_the_stack(m, x, h):
    states = states_of(m, x, h)
    states[-1].detach_()
    return torch.stack(states)


@PROGRAMS.append
def the_input_and_the_first_state_are_changed_afterwards(m, x, h):
    y, first = m.w(x), h * 1
    state, states = first, []
    for step in y:
        state = torch.tanh(step + 0.5 * state)
        states.append(state)
    y += torch.stack(states)
    first.zero_()
    return y


@PROGRAMS.append
def results_are_detached_in_place(m, x, h):
    h, outputs = h[None], []
    for step in x:
        h = m.step(step, h)
        outputs.append(2 * h)
    return torch.cat(outputs).detach_(), (h * 1), h.detach_()


@PROGRAMS.append
def draws_with_the_batch_second(m, x, h):
    h = torch.stack([h, -h])
    for step in x:
        h = functional.dropout(m.step(step, h), 0.3) + functional.dropout(h, 1.0)
    return h


@PROGRAMS.append
def draws_into_a_transposed_tensor(m, x, h):
    for step in x:
        h = m.step(step, h + torch.randn_like(h.t()).t())
    return h


@PROGRAMS.append
def a_slot_has_another_layout_than_its_value(m, x, h):
    states, outputs = torch.zeros(T + 1, N, H), []
    for t in range(T):
        states[t + 1] = torch.tanh(m.u.weight @ (states[t] + x[t]).t()).t()
        outputs.append((states[t + 1] * 2).view(-1).sort().values)
    return outputs


@PROGRAMS.append
def a_cell_gets_a_transposed_state(m, x, h):
    return functional.dropout(m.cell(x[0], h.t().contiguous().t()))


@PROGRAMS.append
def teacher_forcing_at_two_steps_in_three(m, x, h):
    for t in range(T):
        h = m.step(x[t] if t % 3 else m.v(h), h)
    return h


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_programs_that_share_or_change_memory_or_are_wired_otherwise(program, trains):
    compared(program, trains=trains, fullgraph=True)


def negated(gradient):
    return -gradient


@needs_release("torch", (2, 13))
def test_a_hook_on_a_state_leaves_the_loop():
    def model(m, x, h):
        states = states_of(m, x, h)
        states[4].register_hook(negated)
        return torch.stack(states)

    ((_, why),) = compared(model)
    assert "hook" in why
