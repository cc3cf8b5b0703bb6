"""The RNN descriptors and their rules."""

import pickle
from dataclasses import replace

import pytest
from helpers.harness import describe, tensor_descs
from helpers.problems import CELLS, VARIANTS, Problem, make

import rnnl
from rnnl import RUNTIME_DIM, InvalidArguments, MemoryDesc

PROPS = ("forward_inference", "forward_training", "backward")


def f32(*dims):
    return MemoryDesc(dims, "f32")


@pytest.mark.parametrize("prop", PROPS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_descriptors_are_frozen_hashable_picklable_and_readable(variant, prop):
    problem = make(variant, "bidirectional_sum", validity="mask", repeat=True)
    desc = describe(problem, prop)
    assert isinstance(desc, rnnl.RnnDesc)
    assert (desc.cell_kind, desc.prop_kind, desc.direction) == (problem.cell, prop, problem.direction)
    for twin in (describe(problem, prop), pickle.loads(pickle.dumps(desc)), eval(repr(desc), vars(rnnl).copy())):
        assert (twin, hash(twin)) == (desc, hash(desc))
    with pytest.raises(AttributeError):
        desc.direction = "right2left"


def test_every_option_tells_descriptors_apart():
    base = make("relu")
    changes = [{}, {"alpha": 0.5}, {"activation": "tanh"}, {"direction": "right2left"}, {"steps": 6}, {"bias": False}]
    changes += [{"repeat": True}, {"validity": "mask"}]
    descs = {describe(replace(base, **change), prop) for change in changes for prop in PROPS}
    assert len(descs) == len(changes) * len(PROPS)


def test_flags_of_zero_are_no_flags():
    assert describe(make("lstm"), flags=0) == describe(make("lstm"), flags=())


def test_spellings_of_one_descriptor_are_equal():
    problem = make("gru", bias=False, repeat=True)
    backwards = dict(reversed(tensor_descs(problem).items()))
    spellings = [
        describe(problem, bias=None),
        describe(problem, bias=MemoryDesc()),
        describe(problem, flags="masked_output_repeat"),
        describe(problem, flags={rnnl.RnnFlags.masked_output_repeat}),
        describe(replace(problem, direction="unidirectional_left2right")),
        rnnl.gru_forward_desc("forward_inference", "left2right", flags=("masked_output_repeat",), **backwards),
    ]
    assert set(spellings) == {describe(problem)}
    assert rnnl.Direction("unidirectional_right2left") == "right2left"


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_wrong_dim_is_refused(variant):
    """The sizes are read from src_layer and the weights, so a fault there may be blamed on a neighbour."""
    problem = make(variant, "bidirectional_concat", validity="mask")
    for name, dims in problem.dims(backward=True).items():
        wrong = [(*dims[:axis], dims[axis] + 1, *dims[axis + 1 :]) for axis in range(len(dims))]
        for shape in (*wrong, dims[1:], (*dims, 1)):
            with pytest.raises(InvalidArguments, match=r"expected .* got ") as error:
                describe(problem, "backward", **{name: MemoryDesc(shape, problem.type_of(name))})
            if name not in ("src_layer", "weights_layer", "weights_projection"):
                assert str(error.value).startswith(f"{name}:")
                assert str(shape) in str(error.value)


@pytest.mark.parametrize("cell", ["lbr_gru", "lbr_augru"])
def test_three_bias_rows_for_a_linear_before_reset_cell(cell):
    with pytest.raises(InvalidArguments, match=r"bias.*\(1, 1, 4, 19\).*\(1, 1, 3, 19\)"):
        describe(make(cell), bias=f32(1, 1, 3, 19))


@pytest.mark.parametrize(
    ("problem", "pattern"),
    [
        (Problem("lstm", layers=2), "src_layer.*SLC = DIC"),
        (Problem("lstm", "bidirectional_concat", layers=2, input=38), "src_layer.*SLC = DIC"),
        (Problem("lstm", layers=2, input=19, projection=5), "src_layer.*SLC = DIC"),
        (Problem("lstm", steps=2, initial=4), "weights_iter"),
        (Problem("lstm", steps=0, initial=4), "weights_iter"),
        (Problem("lstm", steps=RUNTIME_DIM, initial=4), "weights_iter"),
        *[(Problem(cell, steps=1, initial=4), "weights_iter") for cell in CELLS[2:]],
        *[(Problem(cell, layers=2, input=19), "L = 1") for cell in CELLS[4:]],
        *[(Problem(cell, way), "direction") for cell in CELLS[4:] for way in ("right2left", "bidirectional_sum")],
        (Problem("gru", hidden=0), "positive"),
        (Problem("gru", input=0), "src_layer.*positive"),
        (Problem("gru", layers=0), "positive"),
        (Problem("gru", input=RUNTIME_DIM), "src_layer.*only T and N"),
        (Problem("gru", peephole=True), "weights_peephole"),
        (Problem("gru", projection=19), "weights_projection"),
        (Problem("gru", "sideways"), "direction.*left2right.*sideways"),
        (Problem("vanilla_rnn", activation="swish"), "activation.*tanh.*swish"),
        (Problem("vanilla_rnn", activation="relu", alpha=float("nan")), "alpha"),
    ],
    ids=str,
)
def test_broken_rules_are_named(problem, pattern):
    with pytest.raises(InvalidArguments, match=pattern):
        describe(problem)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        *[({name: None}, name) for name in ("src_layer", "weights_layer", "weights_iter")],
        (dict.fromkeys(("dst_layer", "dst_iter", "dst_iter_c"), MemoryDesc()), "^dst_layer:"),
        ({"attention": f32(5, 3, 1)}, "attention"),
        ({"diff_src_layer": f32(5, 3, 7)}, "diff_src_layer"),
        ({"weights": f32(1)}, "weights:.*weights_layer"),
        ({"bias": (1, 1, 4, 19)}, "bias.*MemoryDesc.*tuple"),
        ({"seq_lengths": f32(3)}, "seq_lengths.*s32.*f32"),
        ({"seq_lengths": MemoryDesc((4,), "s32")}, "seq_lengths"),
        ({"mask": f32(5, 3)}, "mask.*u8.*f32"),
        ({"seq_lengths": MemoryDesc((3,), "s32"), "mask": MemoryDesc((5, 3), "u8")}, "seq_lengths and mask"),
        ({"dst_layer": f32(RUNTIME_DIM, 3, 19)}, "dst_layer"),
        ({"flags": "fast"}, "diff_weights_overwrite.*fast"),
        ({"flags": 1}, "flags.*by name.*diff_weights_overwrite"),
    ],
    ids=str,
)
def test_bad_keywords_are_named(changes, pattern):
    with pytest.raises(InvalidArguments, match=pattern):
        describe(make("lstm"), **changes)


@pytest.mark.parametrize("cell", ["augru", "lbr_augru"])
def test_attention_is_required(cell):
    with pytest.raises(InvalidArguments, match="attention"):
        describe(make(cell), attention=None)


@pytest.mark.parametrize("variant", ["peephole_projection", "augru"])
def test_backward_pairs_each_tensor_with_its_gradient(variant):
    for name in make(variant).dims(backward=True).keys() - {"diff_src_layer", "diff_dst_layer"}:
        with pytest.raises(InvalidArguments, match=f"^{name}:"):
            describe(make(variant), "backward", **{name: None})


@pytest.mark.parametrize(("side", "prop"), [("forward", "backward"), ("backward", "forward_training")])
def test_the_propagation_kind_must_fit_the_constructor(side, prop):
    with pytest.raises(InvalidArguments, match=f"prop_kind.*{prop}"):
        getattr(rnnl, f"gru_{side}_desc")(prop, "left2right", **tensor_descs(make("gru"), prop))
