"""Choosing an implementation, queries, the primitive cache and RNNL_VERBOSE."""

import pickle

import pytest
from helpers.harness import REFERENCE, Setup, candidates, describe, infer, inference_call, primitive_desc
from helpers.problems import VARIANTS, make

import rnnl
from rnnl import RUNTIME_DIM, InvalidArguments, MemoryDesc, PrimitiveDesc

PROPS = ("forward_inference", "forward_training", "backward")
ARM_ISAS = ("neon", "neon_dot", "neon_i8mm", "neon_bf16")
ISAS = ("generic", *ARM_ISAS, "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")


def names(pd):
    return [each.impl_info for each in candidates(pd)]


@pytest.mark.parametrize("prop", PROPS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tuned_kernel_comes_first_and_the_reference_last(isa, engine, variant, prop):
    pd = PrimitiveDesc(describe(make(variant), prop), engine)
    found = names(pd)
    assert found[0] == pd.impl_info == f"cpu:{isa}"
    assert ["ref" in name for name in found] == [False] * (len(found) - 1) + [True]
    assert len(set(found)) == len(found) > 1


@pytest.mark.parametrize("cap", ISAS)
def test_nothing_above_the_cap_is_named(monkeypatch, engine, cap):
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", cap)
    *tuned, _ = names(PrimitiveDesc(describe(make("lstm")), engine))
    ranks = [ISAS.index(name.removeprefix("cpu:")) for name in tuned]
    assert ranks == sorted(ranks, reverse=True)
    assert ranks[0] <= ISAS.index(cap)
    assert tuned[-1] == "cpu:generic"


def test_an_unknown_cap_is_refused(monkeypatch, engine):
    monkeypatch.setenv("RNNL_MAX_CPU_ISA", "sse9")
    with pytest.raises(InvalidArguments, match=r"RNNL_MAX_CPU_ISA.*avx2.*sse9"):
        PrimitiveDesc(describe(make("lstm")), engine)


def test_unimplemented_gives_each_candidates_reason(engine):
    desc = describe(make("lstm"), src_layer=MemoryDesc((5, 3, 7), "s32"))
    with pytest.raises(rnnl.Unimplemented) as error:
        PrimitiveDesc(desc, engine)
    for name in names(PrimitiveDesc(describe(make("lstm")), engine)):
        assert any(f"{name}:" in line and "s32" in line for line in str(error.value).splitlines())


def test_quantization_attributes_do_not_apply_to_f32(engine):
    attr = rnnl.PrimitiveAttr()
    attr.set_rnn_data_qparams(64, 128)
    with pytest.raises(rnnl.Unimplemented):
        PrimitiveDesc(describe(make("lstm")), engine, attr)


@pytest.mark.parametrize("name", ["desc", "engine", "attr", "hint"])
def test_arguments_of_the_wrong_class_are_named(engine, name):
    with pytest.raises(InvalidArguments, match=f"{name}.*str"):
        PrimitiveDesc(**{"desc": describe(make("gru"), "backward"), "engine": engine} | {name: "cpu"})


@pytest.mark.parametrize("prop", PROPS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_is_resolved_and_explicit_layouts_are_kept(isa, variant, prop):
    problem = make(variant, validity="seq_lengths")
    pd = primitive_desc(problem, prop, Setup(isa, user_scratchpad=False))
    dims = problem.dims(prop == "backward")
    assert set(pd.args) == dims.keys() | (set() if prop == "forward_inference" else {"workspace"})
    plain = describe(problem, prop, Setup(isa, layout="plain")).tensors
    for name in dims:
        if name in ("weights_layer", "weights_iter", "weights_projection"):
            assert (pd.arg_desc(name).format_kind, pd.arg_desc(name).dims) == ("rnn_packed", dims[name])
        else:
            assert pd.arg_desc(name) == plain[name]
    explicit = primitive_desc(problem, prop, Setup(isa, layout="padded"))
    assert {name: explicit.arg_desc(name) for name in dims} == explicit.desc.tensors


def test_a_packed_descriptor_is_a_value_and_can_be_asked_for(isa, engine):
    packed = primitive_desc(make("lstm"), "forward_inference", Setup(isa)).arg_desc("weights_iter")
    assert packed != MemoryDesc(packed.dims, "f32", "ldigo")
    assert {pickle.loads(pickle.dumps(packed))} == {packed}
    assert "packed" in repr(packed)
    pd = PrimitiveDesc(describe(make("lstm", steps=50, batch=1), weights_iter=packed), engine)
    assert (pd.impl_info, pd.arg_desc("weights_iter")) == (f"cpu:{isa}", packed)


@pytest.mark.parametrize(
    ("variant", "weights"),
    [
        ("lstm", ["bias"]),
        ("augru", ["bias"]),
        ("peephole", ["weights_peephole", "bias"]),
        ("projection", ["weights_projection", "bias"]),
        ("peephole_projection", ["weights_peephole", "weights_projection", "bias"]),
    ],
)
@pytest.mark.parametrize("prop", PROPS)
def test_indexed_queries(engine, variant, weights, prop):
    pd = PrimitiveDesc(describe(make(variant), prop), engine)
    table = {
        "src_md": ["src_layer", "src_iter", "src_iter_c"],
        "weights_md": ["weights_layer", "weights_iter", *weights],
        "dst_md": ["dst_layer", "dst_iter", "dst_iter_c"],
    }
    for what, tensors in table.items():
        for prefix in ("", "diff_"):
            answers = [pd.query(prefix + what, index) for index in range(len(tensors) + 1)]
            assert answers == [*(pd.arg_desc(prefix + name) for name in tensors), MemoryDesc()]
            assert bool(answers[0]) == (not prefix or prop == "backward")
    assert bool(pd.query("workspace_md")) == (prop != "forward_inference")
    assert not pd.query("workspace_md", 1)


def test_absent_tensors_give_the_zero_descriptor_and_shift_no_index(engine):
    pd = PrimitiveDesc(describe(make("lstm", src_iter=False, bias=False)), engine)
    absent = [pd.query("src_md", 1), pd.query("src_md", 2), pd.query("weights_md", 2)]
    absent += [pd.arg_desc(name) for name in ("src_iter", "attention", "diff_src_layer", "workspace", "scratchpad")]
    assert set(absent) == {MemoryDesc()}
    assert pd.query("dst_md", 2).dims == (1, 1, 3, 19)


def test_plain_queries(engine):
    pd = PrimitiveDesc(describe(make("lbr_gru", "right2left"), "forward_training"), engine)
    answers = [pd.query(what) for what in ("impl_info", "prop_kind", "cell_kind", rnnl.Query.direction)]
    assert answers == [pd.impl_info, "forward_training", "lbr_gru", "right2left"]
    assert pd.impl_info in repr(pd)


def test_bad_queries_are_refused(engine):
    pd = PrimitiveDesc(describe(make("gru")), engine)
    with pytest.raises(InvalidArguments, match=r"src_md.*colour"):
        pd.query("colour")
    with pytest.raises(InvalidArguments, match="index"):
        pd.query("src_md", -1)
    with pytest.raises(InvalidArguments, match=r"src_layer.*input"):
        pd.arg_desc("input")
    with pytest.raises(InvalidArguments, match=r"steps.*5.*6"):
        pd.arg_desc("src_layer", steps=6)


def test_runtime_dims_become_concrete(isa):
    setup = Setup(isa, runtime_dims=True, layouts={"src_layer": "other"})
    pd = primitive_desc(make("gru"), "forward_training", setup)
    assert pd.arg_desc("src_layer").dims == (RUNTIME_DIM, RUNTIME_DIM, 7)
    assert pd.arg_desc("src_layer", steps=9, batch=2) == MemoryDesc((9, 2, 7), "f32", "ntc")
    assert pd.arg_desc("weights_iter") == pd.arg_desc("weights_iter", steps=9, batch=2)
    assert pd.arg_desc("workspace", steps=9, batch=2).size > 0
    for name in ("dst_layer", "workspace", "scratchpad"):
        with pytest.raises(InvalidArguments):
            rnnl.Memory(pd.arg_desc(name), pd.engine)


@pytest.mark.parametrize("prop", PROPS)
def test_the_scratchpad_belongs_to_the_library_or_to_the_user(isa, prop):
    library, user = (primitive_desc(make("lstm"), prop, Setup(isa, user_scratchpad=mode)) for mode in (False, True))
    assert set(user.args) - set(library.args) == {"scratchpad"}
    assert not library.query("scratchpad_md")
    assert user.query("scratchpad_md") == MemoryDesc((library.query("memory_consumption"),), "u8", "x")
    assert user.query("memory_consumption") == 0


def test_a_primitive_descriptor_keeps_a_frozen_copy_of_the_attributes(engine):
    attr = rnnl.PrimitiveAttr()
    pd = PrimitiveDesc(describe(make("gru")), engine, attr)
    attr.set_scratchpad_mode("user")
    pd.attr.set_scratchpad_mode("user")
    assert all("scratchpad" not in each.args for each in candidates(pd))


def test_a_workspace_too_large_is_refused(isa):
    """Each tensor fits in 63 bits, or in no machine; the workspace is several times as large."""
    for steps in (2**36, 2**54):
        problem = make("lstm", steps=steps, batch=4, input=1, hidden=16)
        with pytest.raises(InvalidArguments):
            pd = primitive_desc(problem, "forward_training", Setup(isa))
            rnnl.Memory(pd.arg_desc("workspace"), pd.engine)


def log_of(capsys):
    captured = capsys.readouterr()
    assert not captured.out
    return captured.err.splitlines()


@pytest.fixture
def small_cache():
    capacity = rnnl.get_primitive_cache_capacity()
    rnnl.set_primitive_cache_capacity(0)
    rnnl.set_primitive_cache_capacity(3)
    yield
    rnnl.set_primitive_cache_capacity(capacity)


@pytest.mark.usefixtures("small_cache")
def test_the_primitive_cache_keeps_the_latest_few(engine, monkeypatch, capsys):
    monkeypatch.setenv("RNNL_VERBOSE", "1")

    def hits(*sequence):
        for steps in sequence:
            PrimitiveDesc(describe(make("gru", steps=steps)), engine)
        return ["cache_hit" in line for line in log_of(capsys)]

    assert rnnl.get_primitive_cache_capacity() == 3
    assert hits(1, 2, 3, 1) == [False, False, False, True]
    assert hits(4, 1, 2) == [False, True, False]
    rnnl.set_primitive_cache_capacity(0)
    assert hits(2, 2) == [False, False]
    with pytest.raises(InvalidArguments, match="capacity"):
        rnnl.set_primitive_cache_capacity(-1)


def test_nothing_is_printed_by_default(best_isa, monkeypatch, capsys):
    monkeypatch.delenv("RNNL_VERBOSE", raising=False)
    infer(make("gru"), best_isa)
    assert log_of(capsys) == []


def test_verbose_has_a_line_for_each_creation_and_execution(best_isa, monkeypatch, capsys):
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    call = inference_call(make("gru"), best_isa, runtime_dims=True)
    created = [line for line in log_of(capsys) if "create" in line]
    call.run()
    call.run(call.bind())
    executed = log_of(capsys)
    assert created
    assert len(executed) == 2
    assert all(f"cpu:{best_isa}" in line and "gru" in line and line.endswith("ms") for line in created + executed)
    assert all("exec" in line and "t5mb3" in line for line in executed)


@pytest.mark.parametrize("level", [1, 2])
def test_verbose_two_adds_why_candidates_declined(engine, monkeypatch, capsys, level):
    monkeypatch.setenv("RNNL_VERBOSE", str(level))
    with pytest.raises(rnnl.Unimplemented):
        PrimitiveDesc(describe(make("gru"), src_layer=MemoryDesc((5, 3, 7), "s32")), engine)
    assert any(f"cpu:{REFERENCE}" in line and "src_layer" in line for line in log_of(capsys)) == (level == 2)
