"""What a cell is lowered to. None of it changes a result, but all of it decides the speed."""

import numpy as np
import pytest
from helpers.harness import describe
from helpers.problems import make

import rnnl
from rnnl import ops
from rnnl.cells.compiler.passes import passes_of
from rnnl.descriptors.rnn_desc import graph_of

C, H = 24, 32


def desc_of(step, states=1, **shapes):
    x, h = rnnl.MemoryDesc((5, 3, C), "f32"), rnnl.MemoryDesc((3, H), "f32")
    weights = {name: rnnl.MemoryDesc(dims, "f32") for name, dims in shapes.items()}
    state = h if states == 1 else (h,) * states
    return rnnl.Cell(step).forward_desc("forward_training", "left2right", src_layer=x, src_iter=state, weights=weights)


def lowered(step, states=1, **shapes):
    return passes_of(graph_of(desc_of(step, states, **shapes)))


def products(program, section):
    return [(it.weights.tensor.removeprefix("weights."), it.weights.shape[1:]) for it in program.products(section)]


def outline(program):
    """The phases, the shapes of their products, and the dear operations of their kernels."""

    def dear(stage):
        return sorted(it.op for it in (stage.kernel.code if stage.kernel else ()) if it.op in ("tanh", "logistic"))

    return [
        [[([it.weights.shape for it in stage.products], dear(stage)) for stage in phase.stages] for phase in section]
        for section in (program.before, program.step, program.after)
    ]


@pytest.mark.parametrize(
    ("sums", "shapes"),
    [
        (lambda x, h, w: x @ w["w"] + h @ w["u"], {"w": (C, 4 * H), "u": (H, 4 * H)}),
        (lambda x, h, w: np.concatenate([x, h], -1) @ w["k"], {"k": (C + H, 4 * H)}),
        (lambda x, h, w: x @ w["w"].T + h @ w["u"].T, {"w": (4 * H, C), "u": (4 * H, H)}),
    ],
)
def test_a_users_lstm_has_the_stages_and_the_tape_of_the_built_in_one(sums, shapes):
    def step(x, state, w):
        i, f, g, o = np.split(sums(x, state[0], w) + w["b"], 4, -1)
        c = ops.sigmoid(f) * state[1] + np.tanh(g) / (1 + np.exp(-i))
        h = ops.sigmoid(o) * np.tanh(c)
        return h, (h, c)

    ours, theirs = (
        lowered(step, 2, b=(4 * H,), **shapes),
        passes_of(graph_of(describe(make("lstm", input=C, hidden=H)))),
    )
    for name in ("inference", "training", "backward"):
        assert outline(getattr(ours, name)) == outline(getattr(theirs, name))
    assert ours.training.tape_floats() <= theirs.training.tape_floats()


def test_what_needs_no_state_is_hoisted_and_what_no_state_needs_is_sunk():
    def step(x, h, w):
        h = np.tanh(ops.layer_norm(x @ w["a"]) @ w["b"] + h @ w["u"])
        return ops.softmax(h @ w["out"]), h

    program = lowered(step, a=(C, 8), b=(8, H), u=(H, H), out=(H, 5)).inference
    names = [[name for name, _ in products(program, it)] for it in (program.before, program.step, program.after)]
    assert names == [["a", "b"], ["u"], ["out"]]
    assert [phase.by_rows for phase in program.step] == [False]


def test_work_on_weights_alone_is_done_once_a_call_and_once_if_it_is_written_twice():
    def step(x, h, w):
        h = np.tanh(h @ (w["u"] - w["u"].T)) @ (w["u"] - w["u"].T)
        return h, h

    assert len(desc_of(step, u=(H, H)).trace.preludes) == 1


def test_without_a_recurrent_product_a_step_is_one_kernel_in_which_no_unit_reads_another():
    def step(x, h, w):
        gate, new = np.split(x @ w["w"], 2, -1)
        h = h + ops.sigmoid(gate) * (new - h)
        return h, h

    passes = lowered(step, w=(C, 2 * H))
    for program in (passes.inference, passes.training, passes.backward):
        ((by_rows, (stage,)),) = program.step
        assert not by_rows and not stage.products
        assert not {it.op for it in stage.kernel.code} & {"shift", "broadcast", "sum", "max"}


def test_heads_share_their_kernels_and_their_phases():
    def counts(heads):
        def step(x, h, w):
            z = np.einsum("nhi,hio->nho", h.reshape(-1, heads, H // heads), w["r"])
            h = ops.layer_norm(z + (x @ w["w"]).reshape(z.shape)).reshape(h.shape)
            return h, h

        passes = lowered(step, w=(C, H), r=(heads, H // heads, H // heads))
        return [(len({it.kernel for it in p.stages()}), len(p.step)) for p in (passes.inference, passes.backward)]

    assert counts(16) == counts(2)


def test_units_that_are_moved_one_by_one_are_taped_together():
    assert lowered(lambda x, h, w: (h, np.tanh(h[:, ::-1]))).training.tape_floats() <= 2 * H


def test_interleaved_gates_are_columns_of_the_weights():
    def step(x, h, w):
        z = x @ w["w"] + h @ w["u"]
        h = ops.sigmoid(z[:, ::2]) * np.tanh(z[:, 1::2])
        return h, h

    program = lowered(step, w=(C, 2 * H), u=(H, 2 * H)).inference
    assert [stage.units for stage in program.stages(program.step)] == [H]
