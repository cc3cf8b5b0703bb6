"""Under PyTorch's tools, Scan is right or refused by name."""

import pytest
import torch
from helpers.optional import needs_release
from loops import H, Made, N, T, check, loop
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import rnnl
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

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    scan = Scan(leaky())
    compiled = torch.compile(scan, fullgraph=True, dynamic=True, backend=backend)
    for steps, batch in ((T, N), (7, 4)):
        scan.cell.shift = torch.randn(H)
        x, state, resets = torch.randn(steps, batch, H), torch.randn(batch, H), torch.rand(steps, batch) < 0.3
        check(scan, x, state, run=compiled, resets=resets, lengths=torch.arange(batch))
    assert len(graphs) == 1 and "rnnl.scan" in graphs[0].code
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
def test_a_change_inside_a_compiled_function_is_refused():
    scan = Scan(leaky())

    def model(x):
        scan.cell.scale = 2.0
        return scan(x, x[0])

    with pytest.raises(Exception, match="change to its cell inside a compiled function"):
        torch.compile(model, fullgraph=True, backend="eager")(torch.randn(T, N, H))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_holds_the_operator(mode):
    scan = Scan(leaky())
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


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    scan, x, h = Scan(nn.GRUCell(H, H)), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    with torch.autograd.set_detect_anomaly(True):
        checkpoint(scan, x, h, use_reentrant=reentrant)[0].sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(loop(scan.cell, x, h)[0].sum(), x)[0])


def test_the_gpu_engine_takes_a_program_and_its_workspace_fits(gpu_engine):
    """CUDA tensors need a real device, but the descriptors that they would run do not."""
    scan = Scan(nn.GRUCell(H, H))
    scan.cell.bias_hh.requires_grad_(False)
    x, h, dy = torch.randn(T, N, H, requires_grad=True), torch.randn(N, H), torch.randn(T, N, H)
    scan(x, h)
    ((entry, weights),) = [scan._traces.find(scan.cell, setting) for setting in scan._traces.programs()]
    values = dict(zip(entry.program.arguments, (x, h, *weights)), diff_dst_layer=dy)
    args, stream, pd = {}, rnnl.Stream(gpu_engine), None
    for prop in ("forward_training", "backward"):
        pd = rnnl.PrimitiveDesc(entry.program.desc(prop, False, ()), gpu_engine, hint=pd)
        for name in set(pd.args) - set(args):
            args[name] = rnnl.Memory(pd.arg_desc(name, steps=T, batch=N), gpu_engine)
            if name in values:
                rnnl.reorder(values[name].detach().numpy(), args[name], stream=stream)
        rnnl.Primitive(pd).execute(stream, args)
    y = loop(scan.cell, x, h)[0]
    torch.testing.assert_close(torch.tensor(args["dst_layer"].numpy()), y)
    torch.testing.assert_close(torch.tensor(args["diff_src_layer"].numpy()), torch.autograd.grad(y, x, dy)[0])
    fixed, each = workspace_bound(pd)
    for steps, batch in ((0, 1), (1, 1), (3, 7), (1, 5000), (3000, 1), (2000, 2000)):
        assert pd.arg_desc("workspace", steps=steps, batch=batch).size <= fixed + each * steps * batch


TOOLS = {
    "torch.export": lambda scan, x, h: torch.export.export(scan, (x, h), strict=False),
    "torch.fx": lambda scan, x, h: torch.fx.symbolic_trace(scan),
    "jit.trace": lambda scan, x, h: torch.jit.trace(scan, (x, h)),
    "jit.script": lambda scan, x, h: torch.jit.script(nn.Sequential(scan)),
    "vmap": lambda scan, x, h: torch.vmap(scan)(x[None], h[None]),
    "second-order": lambda scan, x, h: torch.autograd.grad(scan(x, h)[1].sum(), x, create_graph=True),
    "batched gradients": lambda scan, x, h: torch.autograd.grad(scan(x, h)[1], x, x, is_grads_batched=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TOOLS)
def test_other_tools_are_refused_by_name(name):
    with pytest.raises(rnnl.Unimplemented, match=name):
        TOOLS[name](Scan(nn.GRUCell(H, H)), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H))
