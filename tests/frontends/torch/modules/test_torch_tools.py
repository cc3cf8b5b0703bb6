"""The modules under PyTorch's compilers, tracers and ways of differentiating."""

import contextlib
import copy
import io
from pathlib import Path

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.twins import passes
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.profiler import ProfilerActivity, profile

import rnnl
from rnnl.frontends.torch import convert, quantize

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*deprecated", "ignore:Anomaly")
needs_one_graph = needs_release("torch", (2, 13))
T, N, C, H = 5, 3, 4, 6
X = torch.randn(T, N, C, generator=torch.Generator().manual_seed(1))
RESETS = torch.eye(T, N).flip(0)
MODULES = {
    "lstm": lambda: nn.LSTM(C, H, 2, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(C, H, batch_first=True),
    "cell": lambda: nn.LSTMCell(C, H),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


class Steps(Net):
    def forward(self, x):
        return self.rnn(x[1], self.rnn(x[0]))[0]


class WithResets(Net):
    def forward(self, x):
        return self.rnn(x, resets=x[..., 0] > 0.5)[0]


def twins(kind):
    theirs = (Steps if kind == "cell" else Net)(MODULES[kind]())
    return convert(copy.deepcopy(theirs)), theirs


def assert_same(measure, *models):
    torch.testing.assert_close(*map(measure, models), atol=1e-4, rtol=0)


def leaf():
    return X.clone().requires_grad_()


def trained(model, run=None, x=X):
    y = (model if run is None else run)(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def penalized(model):
    (dx,) = torch.autograd.grad(model(x := leaf()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])


def batched(model):
    y = model(x := leaf())
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def mapped_backward(model):
    y = model(x := leaf())
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy))(torch.stack([y, y.cos()]).detach())


@contextlib.contextmanager
def without_onednn():
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before


def tangent(model):
    with forward_ad.dual_level(), without_onednn():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(X, X.cos()))).tangent


def exported(model, strict):
    program = torch.export.export(model, (X,), strict=strict)
    assert not any("rnnl" in str(node.target) for node in program.graph.nodes)
    return program.module()(-X)


def scripted(model):
    classes = [type(each) for each in model.modules()]
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    assert [type(each) for each in model.modules()] == classes
    return torch.jit.load(io.BytesIO(file.getvalue()))(X), copy.deepcopy(model)(X)


TOOLS = {
    "make_fx": lambda model: make_fx(model)(X)(-X),
    "make_fx before dispatch": lambda model: make_fx(model, pre_dispatch=True)(X)(-X),
    "symbolic_trace": lambda model: torch.fx.symbolic_trace(model)(X),
    "jit.trace": lambda model: torch.jit.trace(model, X)(-X),
    "jit.script": scripted,
    "export": lambda model: exported(model, False),
    "strict export": lambda model: exported(model, True),
    "func.grad": lambda model: torch.func.grad(lambda x: model(x).sum())(X),
    "forward mode": tangent,
    "vectorized jacobian": lambda model: torch.autograd.functional.jacobian(model, X, vectorize=True),
    "batched gradients": batched,
    "vmap of backward": mapped_backward,
    "gradient without storage": lambda model: torch.autograd.grad(model(x := leaf()).sgn().sum(), x),
    "second order": penalized,
}


def tools_but(*names):
    return [pytest.param(it, marks=[needs_one_graph] * (it == "strict export")) for it in TOOLS if it not in names]


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("tool", tools_but())
def test_a_tool_gives_what_it_gives_with_torch_nn(tool, kind, recwarn):
    assert_same(TOOLS[tool], *twins(kind))
    files = [Path(it.filename) for it in recwarn if it.category is torch.jit.TracerWarning]
    assert all(file.is_relative_to(Path(torch.__file__).parent) for file in files)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", tools_but("jit.script"))
def test_resets_under_a_tool(tool):
    """In float64 they run on PyTorch's operators, which test_torch_resets.py checks."""

    class Wide(WithResets):
        def forward(self, x):
            return super().forward(x.double()).float()

    model = WithResets(convert(MODULES["lstm"]()))
    found, expected = TOOLS[tool](model), TOOLS[tool](Wide(copy.deepcopy(model.rnn).double()))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_dtype=False)
    if tool in ("make_fx", "jit.trace", "export", "strict export"):
        torch.testing.assert_close(found, model(-X))


def test_a_script_takes_every_form_of_call():
    class Forms(Net):
        def forward(self, x: torch.Tensor, packed: PackedSequence):
            y, state = self.rnn(x)
            z, last = self.rnn(packed, state)
            return y, z.data, last, self.rnn(x[0])

    packed = pack_sequence([X[:2, 0], X[:, 1], X[:3, 2]], enforce_sorted=False)
    for rnn in (MODULES["lstm"](), nn.RNN(C, H, nonlinearity="relu", bias=False)):
        script = torch.jit.script(convert(Forms(copy.deepcopy(rnn))))
        assert_same(lambda model: model(X, packed), script, Forms(rnn))
        with pytest.raises(torch.jit.Error, match="hx: expected shape"):
            script(X[:, :2], packed)
    for cell in (nn.GRUCell(C, H), nn.RNNCell(C, H, False, "relu")):
        assert_same(lambda model: model(X[0]), torch.jit.script(convert(copy.deepcopy(cell))), cell)


def test_a_packed_sequence_in_anomaly_mode_and_to_second_order():
    class Packing(Net):
        def forward(self, x):
            return self.rnn(pack_sequence([x[:2, 0], x[:, 1], x[:1, 2]], enforce_sorted=False))[0].data

    theirs = Packing(MODULES["lstm"]())
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        with torch.autograd.detect_anomaly():
            for measure in (trained, penalized):
                assert_same(measure, convert(copy.deepcopy(theirs)), theirs)
    finally:
        torch.use_deterministic_algorithms(False)
    ours = convert(copy.deepcopy(theirs))
    assert_same(batched, ours, theirs)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(trained(ours, torch.compile(ours, backend="aot_eager")), trained(theirs))


@torch.no_grad()
def test_the_memory_of_a_skewed_packed_sequence_follows_its_steps():
    sizes = torch.tensor([256] * 8 + [1] * 1992)
    module, packed = convert(nn.LSTM(16, 16)), PackedSequence(torch.randn(int(sizes.sum()), 16), sizes)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        module(packed)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in record.events())
    assert packed.data.nbytes < allocated < 10 * packed.data.nbytes  # padding alone would be 127 times


def one_graph(model, **options):
    def run(x):
        with torch._dynamo.config.patch(allow_rnn=True):
            return compiled(x)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", **options)
    return run


@pytest.mark.parametrize("kind", [*MODULES, "resets"])
@needs_one_graph
def test_compile_keeps_the_kernels_in_one_graph(kind):
    ours, theirs = [WithResets(convert(MODULES["lstm"]()))] * 2 if kind == "resets" else twins(kind)
    run, inputs = one_graph(ours, dynamic=True), (X, torch.randn(7, 2, C))
    expected = [trained(theirs, x=x) for x in inputs]
    with passes() as seen:
        torch.testing.assert_close([trained(ours, run, x) for x in inputs], expected)
        with torch.no_grad():
            torch.testing.assert_close(run(X), expected[0][0])
            ours.rnn.freeze()
            torch.testing.assert_close(run(X), expected[0][0])
            next(ours.parameters()).add_(1)
            changed = run(X)
    assert [name for name, _ in seen][:: 1 + (kind == "cell")] == ["train", "backward"] * 2 + ["infer"] * 3
    ours.rnn.unfreeze()
    torch.testing.assert_close(changed, ours(X))


@needs_one_graph
@torch.no_grad()
def test_a_compiled_frozen_cell_uses_the_weights_that_the_graph_gives_it():
    def run(model):
        before = model(X)
        model.rnn.weight_hh.mul_(-1)
        halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
        return before, model(X), torch.func.functional_call(model, halved, X)

    ours, theirs = twins("cell")
    ours.rnn.freeze()
    compiled = one_graph(lambda _: run(ours))
    for _ in range(2):
        torch.testing.assert_close(compiled(X), run(theirs))
    compiled, packed = one_graph(ours), ours.rnn.freeze()._packed
    torch.testing.assert_close(compiled(X), theirs(X))
    assert ours.rnn._packed is packed


@needs_one_graph
def test_a_compiled_optimizer_is_followed_and_compiles_no_more():
    ours, theirs = twins("cell")
    optimizer, graphs = torch.optim.SGD(ours.parameters(), 0.1), []
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    ours.rnn.freeze()
    counts = []
    for _ in range(4):
        ours(X).sum().backward()
        step()
        counts.append(len(graphs))
        theirs.load_state_dict(ours.state_dict())
        with torch.no_grad():
            assert_same(lambda model: model(X), ours, theirs)
    assert counts[0] == counts[-1]


@needs_one_graph
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_compile_with_autocast_and_dropout(kind):
    model = convert(Net(kind(C, H, 2, dropout=0.5)))
    results = []
    for run in (model, one_graph(model)):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            results.append(trained(model, run))
    torch.testing.assert_close(*results)


@needs_one_graph
def test_compile_without_the_switch_runs_the_module_between_graphs():
    ours, theirs = twins("lstm")
    with passes() as seen:
        torch.testing.assert_close(torch.compile(trained, backend="aot_eager")(ours), trained(theirs))
    assert [name for name, _ in seen] == ["train", "backward"]


@pytest.mark.parametrize("kind", ["gru", "cell"])
@needs_one_graph
@pytest.mark.filterwarnings("ignore:.*too short")
def test_int8_compiles_to_one_graph_and_is_refused_by_name_elsewhere(kind):
    small = quantize(twins(kind)[1], [X])
    with passes() as seen:
        torch.testing.assert_close(y := one_graph(small)(leaf()), small(X))
    assert len(seen) == 2 * (1 + (kind == "cell"))
    with pytest.raises(rnnl.Unimplemented, match="int8 module has no gradient"):
        y.sum().backward()
    torch.testing.assert_close(torch.fx.symbolic_trace(small)(X), y)
    for tool in ("make_fx", "jit.trace", "jit.script", "export", "strict export", "func.grad", "second order"):
        with pytest.raises(RuntimeError, match="int8 module"):
            TOOLS[tool](small)


@pytest.mark.parametrize("trains", [True, False])
def test_opcheck(trains):
    module = convert(MODULES["lstm"]())
    form, states = module._form(), [torch.randn(4, N, width, requires_grad=True) for width in (2, H)]
    arguments = leaf(), states, list(module.parameters()), RESETS.bool(), form.mode, list(form[1:]), trains
    torch.library.opcheck(torch.ops.rnnl.recurrence.default, arguments)
    with pytest.raises(rnnl.InvalidArguments, match="expected shape"):
        torch.ops.rnnl.recurrence(X[:, :2], *arguments[1:])


def test_opcheck_of_packed_weights():
    cell = convert(MODULES["cell"](), freeze=True)
    weights = [parameter.detach() for parameter in cell.parameters()]
    arguments = X[0], [], weights, cell._packed.token, None, "LSTM", list(cell._form()[1:]), False
    torch.library.opcheck(torch.ops.rnnl.packed_recurrence.default, arguments)


def test_a_meta_module():
    assert convert(nn.GRU(C, H, device="meta"))(X.to("meta"))[0].shape == (T, N, H)
