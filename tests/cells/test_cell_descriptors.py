"""A user's cell as a primitive: from PrimitiveDesc on, all is as for a built-in one."""

import pickle

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, check_step, drawn

import rnnl
from rnnl import MemoryDesc

T, N = 7, 3
SHAPES = {"kernel": (9, 10), "bias": (10,), "u": (5, 5)}
MASK = np.tri(5)


@rnnl.Cell
def gated(x, state, w, constant):
    h, c = state
    gate, new = np.split(np.concatenate([x, h], -1) @ w["kernel"] + w["bias"], 2, -1)
    c = rnnl.ops.sigmoid(gate) * c + new + constant @ (w["u"] * MASK)
    return (np.tanh(c), c), (np.tanh(c), c)


def described(prop, steps=T, batch=N, kernel=None, cell=gated, direction="left2right", **keywords):
    state = MemoryDesc((batch, 5), "f32", "nc")
    weights = {name: MemoryDesc(dims, "f32", "io" if dims[1:] else "x") for name, dims in SHAPES.items()}
    given = {
        "src_layer": MemoryDesc((steps, batch, 4), "f32", "tnc"),
        "src_iter": (state, state),
        "weights": weights | {"kernel": kernel or MemoryDesc((9, 10), "f32", "any")},
        "constants": state,
    }
    return (cell.backward_desc if prop == "backward" else cell.forward_desc)(prop, direction, **given | keywords)


def named(x, state, w, constant, prefix=""):
    arrays = {"src_layer": x, "src_iter.0": state[0], "src_iter.1": state[1], "constants": constant}
    return {prefix + name: it for name, it in (arrays | {f"weights.{key}": w[key] for key in w}).items()}


def results_named(y, state, prefix=""):
    return {f"{prefix}dst_{role}.{n}": nest[n] for role, nest in (("layer", y), ("iter", state)) for n in (0, 1)}


def memories(pd, arrays):
    args = {name: rnnl.Memory(pd.arg_desc(name, steps=T, batch=N), pd.engine) for name in pd.args}
    for name in args.keys() & arrays.keys():
        rnnl.reorder(arrays[name], args[name])
    return args


def run(pd, args):
    rnnl.Primitive(pd).execute(rnnl.Stream(pd.engine), args)
    return args


def assert_holds(args, wanted):
    assert_near({name: args[name].numpy() for name in wanted}, wanted)


@pytest.fixture(scope="module")
def arguments():
    return drawn((T, N, 4), [(N, 5)] * 2, SHAPES, (N, 5))


def test_the_scan_that_the_other_tests_compare_with_is_right(arguments):
    check_step(gated, *arguments)


@pytest.mark.parametrize(
    ("options", "checkpoint", "scratchpad"),
    [
        ({}, 0, "library"),
        ({"kernel": MemoryDesc((9, 10), "f32", strides=(1, 12)), "direction": "right2left"}, 3, "library"),
        ({"steps": rnnl.RUNTIME_DIM, "batch": rnnl.RUNTIME_DIM}, 2, "user"),
        ({"src_layer": MemoryDesc((T, N, 4), "f32", "ntc"), "flags": "diff_weights_overwrite"}, 0, "user"),
        ({"resets": MemoryDesc((T, N), "u8", "nt"), "seq_lengths": MemoryDesc((N,), "s32", "x")}, 2, "library"),
    ],
)
def test_training_equals_vjp_and_adds_to_the_weights_gradients(engine, arguments, options, checkpoint, scratchpad):
    validity = {"resets": np.arange(T * N).reshape(T, N) % 4 == 1, "seq_lengths": np.array([7, 0, 4])}
    keywords = {"resets": validity["resets"], "lengths": validity["seq_lengths"]} if "resets" in options else {}
    results, pullback = gated.vjp(*arguments[:3], constants=arguments[3], reverse="direction" in options, **keywords)
    attr = rnnl.PrimitiveAttr()
    attr.set_checkpoint_interval(checkpoint)
    attr.set_scratchpad_mode(scratchpad)
    forward = rnnl.PrimitiveDesc(described("forward_training", **options | {"flags": None}), engine, attr)
    backward = rnnl.PrimitiveDesc(described("backward", **options), engine, attr, hint=forward)
    assert "ref" not in forward.impl_info + backward.impl_info

    data = named(*arguments) | validity
    ran = run(forward, memories(forward, data))
    assert_holds(ran, results_named(*results))
    data |= results_named(*results) | results_named(*results, "diff_")
    args = run(backward, memories(backward, data) | {"workspace": ran["workspace"]})
    assert_holds(args, wanted := named(*pullback(*results), "diff_"))
    twice = {name: 2 * it for name, it in wanted.items() if "weights" in name and "flags" not in options}
    assert_holds(run(backward, args), wanted | twice)


def test_a_bound_call_streams_with_its_states_in_place_and_sees_edits(engine, arguments):
    pd = rnnl.PrimitiveDesc(described("forward_inference"), engine)
    args, (x, state, w, constant) = memories(pd, named(*arguments)), arguments
    args |= {f"dst_iter.{n}": args[f"src_iter.{n}"] for n in (0, 1)}
    bound = rnnl.Primitive(pd).bind(rnnl.Stream(engine), args)
    for scale in (1, -1):
        rnnl.reorder(w["u"] * scale, args["weights.u"])
        bound()
        y, state = gated.scan(x, state, w | {"u": w["u"] * scale}, constants=constant)
        assert_holds(args, results_named(y, state))


def test_queries_name_arguments_by_their_paths(engine, arguments):
    pd = rnnl.PrimitiveDesc(described("backward"), engine)
    tensors = {*named(*arguments), *results_named([0, 0], [0, 0])}
    assert set(pd.args) == {*tensors, *(f"diff_{name}" for name in tensors), "workspace"}
    assert pd.query("dst_md", 1) == pd.arg_desc("dst_layer.1") == MemoryDesc((T, N, 5), "f32", "tnc")
    assert pd.query("diff_weights_md") == MemoryDesc((9, 10), "f32", "io") != pd.query("weights_md")
    assert pd.query("weights_md", 3) == MemoryDesc() and pd.query("workspace_md").size > 0
    assert [pd.query(it) for it in ("prop_kind", "direction")] == ["backward", "left2right"]
    assert pd.query("cell_kind") is None and "gated" in repr(pd)
    packed = memories(pd, named(*arguments))["weights.kernel"]
    assert_near(
        rnnl.reorder(packed, rnnl.Memory(pd.query("diff_weights_md"), engine)).numpy(), arguments[2]["kernel"], 0
    )
    with pytest.raises(rnnl.InvalidArguments, match=r"weights\.kernel"):
        pd.arg_desc("weights.kernels")


def test_a_cell_that_differs_only_in_its_work_on_weights_has_another_stamp(engine, arguments):
    cells = [rnnl.Cell(lambda x, s, w, c, f=f: gated(x, s, w | {"u": f(w["u"])}, c)) for f in (np.abs, np.negative)]
    forward = rnnl.PrimitiveDesc(described("forward_training", cell=cells[0]), engine)
    backward = rnnl.PrimitiveDesc(described("backward", cell=cells[1]), engine)
    workspace = run(forward, memories(forward, named(*arguments)))["workspace"]
    with pytest.raises(rnnl.InvalidArguments, match="another cell"):
        run(backward, memories(backward, {}) | {"workspace": workspace})
    with pytest.raises(rnnl.InvalidArguments, match="hint"):
        rnnl.PrimitiveDesc(backward.desc, engine, hint=forward)


def test_a_descriptor_is_a_value():
    desc = described("backward", mask=MemoryDesc((T, N), "u8", "tn"))
    assert len({desc, pickle.loads(pickle.dumps(desc)), described("backward")}) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"direction": "bidirectional_sum"}, "left2right or right2left"),
        ({"constants": MemoryDesc((N + 1, 5), "f32")}, "constants"),
        ({"src_layer": np.ones((T, N, 4))}, "MemoryDesc"),
        ({"resets": MemoryDesc((T, N), "f32", "tn")}, "resets"),
        ({"kernel": MemoryDesc((8, 10), "f32")}, "lengths differ"),
    ],
)
def test_bad_descriptors_are_named(change, message):
    with pytest.raises(rnnl.InvalidArguments, match=message):
        described("forward_inference", **change)


def test_a_matrix_must_be_of_the_inputs_type(engine):
    with pytest.raises(rnnl.Unimplemented, match=r"weights\.kernel is s8"):
        rnnl.PrimitiveDesc(described("forward_inference", kernel=MemoryDesc((9, 10), "s8")), engine)


@pytest.mark.parametrize("without", [["diff_weights"], ["diff_src_layer", "diff_weights.kernel", "dst_layer.1"]])
def test_results_and_gradients_may_be_left_out(engine, without):
    rng = np.random.default_rng(0)
    hint = rnnl.PrimitiveDesc(described("forward_training", kernel=MemoryDesc((9, 10), "f32", "io")), engine)
    args = {name: rnnl.Memory(hint.arg_desc(name), engine) for name in hint.args}
    for name in hint.args[:-1]:
        args[name].numpy()[...] = rng.normal(size=args[name].desc.dims) / 2
    rnnl.Primitive(hint).execute(rnnl.Stream(engine), args)

    def gradients(absent):
        desc = pickle.loads(pickle.dumps(described("backward", kernel=hint.arg_desc("weights.kernel"), without=absent)))
        pd = rnnl.PrimitiveDesc(desc, engine, hint=hint)
        own = {name: args.get(name) or rnnl.Memory(pd.arg_desc(name), engine) for name in pd.args}
        own["diff_dst_layer.0"].numpy()[...] = 1
        rnnl.Primitive(pd).execute(rnnl.Stream(engine), own)
        return {name: memory.numpy() for name, memory in own.items() if name.startswith("diff_")}

    whole, rest = gradients([]), gradients(without)
    assert rest.keys() == {name for name in whole if not name.startswith((*without, *(f"diff_{it}" for it in without)))}
    for name, gradient in rest.items():
        assert_near(gradient, whole[name])


@pytest.mark.parametrize("without", [["src_layer"], ["dst_lay"], ["dst_layer", "dst_iter"]])
def test_what_cannot_be_left_out(without):
    with pytest.raises(rnnl.InvalidArguments, match=r"^without:"):
        described("forward_inference", without=without)


@rnnl.Cell
def outer(x, state, w):
    key, decay = x
    state = decay[:, None, None, None] * state + key[..., None] * w
    return state.sum(2), state


def with_axes(prop, steps=T, batch=N, state=None):
    x = MemoryDesc((steps, batch, 2, 3), "f32"), MemoryDesc((steps, batch), "f32", "nt")
    state = state or MemoryDesc((batch, 2, 3, 5), "f32")
    describe = outer.backward_desc if prop == "backward" else outer.forward_desc
    return describe(prop, "left2right", src_layer=x, src_iter=state, weights=MemoryDesc((5,), "f32"))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"steps": rnnl.RUNTIME_DIM, "batch": rnnl.RUNTIME_DIM},
        {"state": MemoryDesc((N, 2, 3, 5), "f32", strides=(100, 30, 10, 2))},
        {"state": MemoryDesc((N, 4, 3, 5), "f32", "ldnc").submemory_desc((N, 2, 3, 5), (0, 1, 0, 0))},
    ],
    ids=["dense", "runtime", "strided", "window"],
)
def test_tensors_with_axes(keywords):
    x, state, w, dy = drawn([(T, N, 2, 3), (T, N)], (N, 2, 3, 5), (5,), (T, N, 2, 5))
    check_step(outer, x, state, w)
    (y, final), pullback = outer.vjp(x, state, w)
    dx, d_state, dw = pullback(dy)
    forward = rnnl.PrimitiveDesc(with_axes("forward_training", **keywords), rnnl.Engine("cpu"))
    backward = rnnl.PrimitiveDesc(with_axes("backward", **keywords), forward.engine, hint=forward)
    given = {"src_layer.0": x[0], "src_layer.1": x[1], "src_iter": state, "weights": w, "diff_dst_layer": dy}
    args, primitive = memories(forward, given), rnnl.Primitive(forward)
    for _ in range(2):  # the second call takes the quick check
        primitive.execute(rnnl.Stream(forward.engine), args)
    assert_holds(args, {"dst_layer": y, "dst_iter": final})
    args = run(backward, memories(backward, given) | {"workspace": args["workspace"]})
    assert_holds(args, {"diff_src_layer.0": dx[0], "diff_src_layer.1": dx[1], "diff_src_iter": d_state})
    assert_holds(args, {"diff_weights": dw})


def test_axes_that_cannot_be_taken_as_one_are_refused():
    with pytest.raises(rnnl.InvalidArguments, match=r"src_iter: .* taken as one"):
        with_axes("forward_inference", state=MemoryDesc((N, 2, 3, 5), "f32", "ldoi"))


def test_a_narrow_descriptor_does_not_round_an_index():
    cell, x = rnnl.Cell(lambda x, h, w: (x.argmax(-1), h)), np.eye(2100, dtype="f2")[None, -N:]
    desc = cell.forward_desc(
        "forward_inference", "left2right", src_layer=MemoryDesc(x.shape, "f16"), src_iter=None, weights=None
    )
    y = np.empty((1, N, 1), "f4")
    run(rnnl.PrimitiveDesc(desc, rnnl.Engine("cpu")), {"src_layer": x, "dst_layer": y})
    assert y.ravel().tolist() == list(range(2100 - N, 2100))
