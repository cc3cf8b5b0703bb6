"""Under the tools that keep it on rnnl's kernels, Scan is right. Those that cannot take it are refused by name."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, Made, N, Spike, T, check, loop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import rnnl
from rnnl.frontends.shared.scanner import Options
from rnnl.frontends.torch import Scan
from rnnl.frontends.torch.scan.program import workspace_bound


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaky():
    return Made(
        lambda self, x, h: torch.tanh(self.lin(h) * self.scale + x + self.shift), scale=1.0, shift=torch.ones(H)
    )


@needs_release("torch", (2, 13))
def test_one_compiled_graph_serves_all_sizes_and_sees_changes():
    graphs = []

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graphs.append(graph) or make_boxed_func(graph))
    scan = Scan(leaky())
    compiled = torch.compile(scan, fullgraph=True, dynamic=True, backend=backend)
    for steps, batch in ((T, N), (7, 4)):
        scan.cell.shift = torch.randn(H)
        x, state, resets = torch.randn(steps, batch, H), torch.randn(batch, H), torch.rand(steps, batch) < 0.3
        check(scan, x, state, run=compiled, resets=resets, lengths=torch.arange(batch))
    assert len(graphs) == 2 and "rnnl.scan" in graphs[0].code and "rnnl.scan_backward" in graphs[1].code
    scan.cell.scale = 0.5
    check(scan, run=compiled)
    with torch.no_grad():
        check(scan, run=compiled)


@needs_release("torch", (2, 13))
def test_two_scans_in_one_graph():
    first, second, state = Scan(nn.LSTMCell(H, H)), Scan(leaky()), (torch.randn(N, H), torch.randn(N, H))

    def model(x, run=lambda scan, *args, **options: scan(*args, **options)):
        y, (h, _) = run(first, x, state)
        return run(second, y, h, reverse=True)[0]

    x = torch.randn(T, N, H)
    wanted = model(x, lambda scan, *args, **options: loop(scan.cell, *args, **options))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), wanted)


@needs_release("torch", (2, 13))
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_changes_inside_a_compiled_function_count(backend):
    scan = Scan(leaky())

    def model(x, h, scale=2.0):
        scan.cell.scale, scan.cell.shift = scale, scan.cell.lin.bias.cos()
        return scan(x, h)

    x, h, compiled = torch.randn(T, N, H), torch.randn(N, H), torch.compile(model, fullgraph=True, backend=backend)
    for scale in (2.0, 0.5, 0.25):
        ours = compiled(x, h, scale)[0]
        scan.cell.shift = scan.cell.lin.bias.cos()
        theirs = loop(scan.cell, x, h)[0]
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), scan.cell.lin.bias)) for y in (ours, theirs)])


@needs_release("torch", (2, 13))
def test_a_compiled_cell_with_heads_a_function_and_derived_weights():
    def step(self, x, h):
        z = Spike.apply(self.lin(h) + x, 2.0) + h @ (self.lin.weight - self.lin.weight.T)
        return z.view(x.shape[0], 2, 3).softmax(-1).reshape(h.shape) + h.new_ones(h.size(0), H)

    scan = Scan(Made(step))
    parametrizations.weight_norm(scan.cell.lin)
    check(scan, run=torch.compile(scan, fullgraph=True, backend="aot_eager"))


@needs_release("torch", (2, 13))
def test_a_cell_that_dynamo_cannot_read_runs_between_graphs():
    scan = Scan(Made(lambda self, x, h: torch._dynamo.graph_break() or torch.tanh(self.lin(h) + x * self.scale)))
    compiled = torch.compile(lambda *args: scan(*args), backend="aot_eager")
    for scan.cell.scale in (1.0, 2.0):
        check(scan, run=compiled)
    for step in (lambda self, x, h: h / x.shape[0], lambda self, x, h: h if x.shape[0] == N else x):
        with pytest.raises(Exception, match="batch size"):
            torch.compile(Scan(Made(step)), backend="aot_eager")(torch.randn(T, N, H), torch.randn(N, H))


@needs_release("torch", (2, 13))
def test_a_refusal_under_compile_names_the_users_line():
    compiled = torch.compile(Scan(Made(step := lambda self, x, h: h - x.mean(0))), backend="aot_eager")
    with pytest.raises(Exception, match=f"test_scan_tools.py:{step.__code__.co_firstlineno}: mean: "):
        compiled(torch.randn(T, N, H), torch.randn(N, H))


@needs_release("torch", (2, 13))
def test_a_compiled_scan_widens_its_state_and_leaves_out_ignored_outputs():
    scan = Scan(Made(lambda self, x, h: ((h + self.lin(x), (self.root * 0 * x).sqrt()), h + x), root=None))
    scan.cell.root = nn.Parameter(torch.ones(H))
    x, h = torch.randn(T, N, H, requires_grad=True), torch.ones(N, H, dtype=torch.bfloat16)
    ours = torch.compile(lambda: scan(x, h)[0][0], fullgraph=True, backend="aot_eager")()
    theirs = loop(scan.cell, x, h)[0][0]
    leaves = x, scan.cell.root
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), leaves, allow_unused=True)) for y in (ours, theirs)])


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_holds_the_operator(mode):
    def step(self, x, h):
        assert x.shape[0] == h.shape[0]
        return torch.tanh(h @ (self.lin.weight * h.new_ones(H)) + x)

    scan = Scan(Made(step))
    trace = make_fx(lambda x, h: scan(x, h), tracing_mode=mode, _allow_non_fake_inputs=True)
    check(scan, run=trace(torch.randn(T, N, H), torch.randn(N, H)))


def test_the_operator_passes_opcheck():
    scan = Scan(nn.GRUCell(H, H))
    x, h = torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    graph = make_fx(lambda x, h: scan(x, h))(x, h)
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.rnnl.scan.default)
    key, (_, _, *weights), *rest, _ = node.args
    weights = [getattr(graph, it.target) for it in weights]
    torch.library.opcheck(torch.ops.rnnl.scan.default, (key, [x, h, *weights], *rest, 0))


class Squash(torch.autograd.Function):
    """It saves its result."""

    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(y := x.tanh()) or y)
    backward = staticmethod(lambda ctx, gradient: gradient * (1 - ctx.saved_tensors[0] ** 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    """The first call runs the step twice, and the one that recomputes it once."""
    scan = Scan(Made(lambda self, x, h: 0.5 * h + Spike.apply(Squash.apply(x + h @ self.lin.weight.exp()), 2.0)))
    x, h = torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    with torch.autograd.set_detect_anomaly(True):
        checkpoint(scan, x, h, use_reentrant=reentrant)[0].sum().backward()
    weight = scan.cell.lin.weight
    torch.testing.assert_close((x.grad, weight.grad), torch.autograd.grad(loop(scan.cell, x, h)[0].sum(), (x, weight)))


def test_the_gpu_engine_takes_a_program_and_its_workspace_fits(gpu_engine):
    """CUDA tensors need a real device, but the descriptors that they would run do not."""
    scan = Scan(nn.GRUCell(H, H))
    scan.cell.bias_hh.requires_grad_(False)
    x, h, dy = torch.randn(T, N, H, requires_grad=True), torch.randn(N, H), torch.randn(T, N, H)
    scan(x, h)
    ((program, weights),) = [scan._traces.find(scan.cell, setting, [x, h]) for setting in list(scan._traces.latest)]
    values = dict(zip(program.arguments, (x, h, *weights)), diff_dst_layer=dy)
    args, stream = {}, rnnl.Stream(gpu_engine)
    options = Options(gpu_engine, False, ())
    for pd in (program.scanner.forward(options, True).pd, program.scanner.backward(options, ("dst_layer",)).pd):
        for name in set(pd.args) - set(args):
            args[name] = rnnl.Memory(pd.arg_desc(name, steps=T, batch=N), gpu_engine)
            if name in values:
                rnnl.reorder(values[name].detach().numpy(), args[name], stream=stream)
        rnnl.Primitive(pd).execute(stream, {name: args[name] for name in pd.args})
    y = loop(scan.cell, x, h)[0]
    torch.testing.assert_close(torch.tensor(args["dst_layer"].numpy()), y)
    torch.testing.assert_close(torch.tensor(args["diff_src_layer"].numpy()), torch.autograd.grad(y, x, dy)[0])
    fixed, each = workspace_bound(pd)
    for steps, batch in ((0, 1), (1, 1), (3, 7), (1, 5000), (3000, 1), (2000, 2000)):
        assert pd.arg_desc("workspace", steps=steps, batch=batch).size <= fixed + each * steps * batch


TOOLS = {
    "torch.fx": lambda scan: torch.fx.symbolic_trace(scan),
    "jit.script": lambda scan: torch.jit.script(nn.Sequential(scan)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TOOLS)
def test_other_tools_are_refused_by_name(name):
    with pytest.raises(rnnl.Unimplemented, match=name):
        TOOLS[name](Scan(nn.GRUCell(H, H)))
