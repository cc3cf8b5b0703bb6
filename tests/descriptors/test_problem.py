"""The table of tensors that primitives and engines read, for both kinds of descriptor."""

import numpy as np
import pytest
from helpers import harness
from helpers.problems import make

import rnnl
from rnnl.descriptors.cell_desc import with_captured
from rnnl.descriptors.rnn_desc import problem_of
from rnnl.descriptors.tensors import KINDS, Extent, Role

SCALE = np.linspace(1, 2, 4, dtype=np.float32)


def own_desc(prop, steps=5):
    def step(x, h, weights):
        h = np.tanh(x + h @ weights["u"]) * SCALE
        return h, h

    cell = rnnl.Cell(step)
    describe = cell.backward_desc if prop == "backward" else cell.forward_desc
    tensors = {
        "src_layer": rnnl.MemoryDesc((steps, 3, 4), "f32"),
        "src_iter": rnnl.MemoryDesc((3, 4), "f32"),
        "weights": {"u": rnnl.MemoryDesc((4, 4), "f32")},
    }
    return describe(prop, "left2right", **tensors)


def test_every_role_has_its_axes():
    assert KINDS.keys() == set(Role)


def test_a_gradient_has_the_role_of_its_tensor():
    tensors = problem_of(own_desc("backward")).tensors
    assert tensors["weights.u"][1:3] == (Role.weights, False)
    assert tensors["diff_weights.u"][1:3] == (Role.weights, True)
    assert tensors["diff_weights.u"].is_weight and tensors["diff_dst_layer"].is_sequence


@pytest.mark.parametrize(
    ("prop", "written"),
    [
        ("forward_inference", "dst_layer dst_iter"),
        ("backward", "diff_src_layer diff_src_iter diff_weights_layer diff_weights_iter diff_bias"),
    ],
)
def test_outputs_are_what_a_pass_writes(prop, written):
    problem = problem_of(harness.describe(make("gru"), prop))
    assert problem.outputs & problem.tensors.keys() == set(written.split())


def test_runtime_dims_are_filled_by_axis():
    tensors = problem_of(own_desc("forward_inference", steps=rnnl.RUNTIME_DIM)).tensors
    assert tensors["src_layer"].dims_at(Extent(7, 3)) == (7, 3, 4)


def test_a_changed_descriptor_makes_its_own_problem():
    desc = own_desc("forward_inference")
    before = problem_of(desc)
    added = problem_of(with_captured(desc)).tensors.keys() - before.tensors.keys()
    assert added == {"captured.0"}
    assert problem_of(desc) is before
