"""Reorders that quantize, dequantize and pack."""

import numpy as np
import pytest
from helpers import formats, harness
from helpers.problems import make

import rnnl


def plain(engine, dims, data_type):
    tag = {3: "tnc", 4: "ldnc", 5: "ldigo"}[len(dims)]
    return rnnl.Memory(rnnl.MemoryDesc(dims, data_type, tag), engine)


def packed(engine, problem, name):
    pd = rnnl.PrimitiveDesc(harness.describe(problem), engine, formats.attributes(problem))
    return rnnl.Memory(pd.arg_desc(name), engine)


def test_data_rounds_to_even_after_the_shift_and_saturates(engine):
    attr = rnnl.PrimitiveAttr()
    attr.set_rnn_data_qparams(2, 10.5)
    q = rnnl.reorder(np.array([[[0, 0.5, 1, -100, 1000]]]), plain(engine, (1, 1, 5), "u8"), attr=attr)
    assert q.numpy().ravel().tolist() == [10, 12, 12, 0, 255]
    back = rnnl.reorder(q, plain(engine, (1, 1, 5), "f32"), attr=attr)
    assert back.numpy().ravel().tolist() == [-0.25, 0.75, 0.75, -5.25, 122.25]


@pytest.mark.parametrize("name", formats.MATRICES)
@pytest.mark.parametrize("data_type", ["u8", "rows"])
def test_packed_weights_use_their_own_scales(data_type, name, engine):
    problem = make("projection", "bidirectional_concat", layers=2, data_type=data_type, seed=1)
    weights = problem.data()[name]
    memory = rnnl.reorder(weights, packed(engine, problem, name))
    real = rnnl.reorder(memory, plain(engine, weights.shape, "f32")).numpy()
    np.testing.assert_allclose(real, formats.Format(problem).stored(name, weights), rtol=1e-6)

    integers = rnnl.reorder(memory, plain(engine, weights.shape, "s8")).numpy()
    by_attr = rnnl.reorder(weights, plain(engine, weights.shape, "s8"), attr=formats.attributes(problem), arg=name)
    np.testing.assert_array_equal(integers, by_attr.numpy())
    again = rnnl.reorder(integers, packed(engine, problem, name))
    np.testing.assert_array_equal(rnnl.reorder(again, plain(engine, weights.shape, "f32")).numpy(), real)


def test_other_scales_make_another_descriptor_and_are_refused(engine):
    one, other = (make("lstm", data_type="u8", seed=seed) for seed in (1, 2))
    memory = packed(engine, one, "weights_iter")
    assert memory.desc == packed(engine, one, "weights_iter").desc != packed(engine, other, "weights_iter").desc
    with pytest.raises(rnnl.InvalidArguments, match="attr"):
        rnnl.reorder(one.data()["weights_iter"], memory, attr=formats.attributes(other))
    with pytest.raises(rnnl.Unimplemented, match="packed for another"):
        rnnl.PrimitiveDesc(harness.describe(other, weights_iter=memory.desc), engine, formats.attributes(other))


def test_arg_is_needed_only_where_tensors_of_one_rank_and_type_differ(engine):
    problem = make("projection", data_type="s8", seed=1)
    attr, values = formats.attributes(problem), problem.data()["weights_projection"]
    with pytest.raises(rnnl.InvalidArguments, match=r"arg.*src_iter.*weights_projection"):
        rnnl.reorder(values, plain(engine, values.shape, "s8"), attr=attr)
    with pytest.raises(rnnl.InvalidArguments, match="scales for bias"):
        rnnl.reorder(values, plain(engine, values.shape, "s8"), attr=attr, arg="bias")
    assert rnnl.reorder(values, plain(engine, values.shape, "u8"), attr=attr).numpy().any()


def test_wide_integers_are_real_values(engine):
    attr = rnnl.PrimitiveAttr()
    attr.set_rnn_data_qparams(10, 100)
    assert rnnl.reorder([[[1, 0, 2]]], plain(engine, (1, 1, 3), "u8"), attr=attr).numpy().tolist() == [
        [[110, 100, 120]]
    ]
    with pytest.raises(rnnl.InvalidArguments, match="arg"):
        rnnl.reorder([[[1, 0, 2]]], plain(engine, (1, 1, 3), "u8"), attr=attr, arg="src_iter")
