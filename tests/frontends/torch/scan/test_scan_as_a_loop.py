"""Under export, jit.trace, torch.func and forward-mode autograd, Scan is its cell in a loop."""

from functools import partial

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, Made, N, T, check, loop
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from rnnl.frontends.torch import Scan, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")

WORDS = 7


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Touchy(nn.Module):
    """Zeros would be as bad for it as the padding is."""

    def __init__(self):
        super().__init__()
        self.table, self.lin = nn.Embedding(WORDS, H), nn.Linear(H, H)

    def forward(self, x, state, memory):
        (token, value), (h, count) = x, state
        h = torch.tanh(self.table(token - 1) + self.lin(value.log() + h + memory.log().mean(1)))
        return (h, token), (h, count + 1)


class Model(nn.Module):
    def __init__(self, flag, reverse):
        super().__init__()
        self.cell, self.flag, self.reverse = Touchy(), flag, reverse
        self.scan = Scan(self.cell.forward)

    def forward(self, x, state, memory, flags, resets):
        return self.scan(x, state, constants=memory, resets=resets, reverse=self.reverse, **{self.flag: flags})


def arguments(flag, batch=N, steps=T):
    """Those of a Model, clean and then with bad values wherever they do not count."""
    lengths = torch.arange(batch) * 2 % steps
    valid = torch.arange(steps)[:, None] < lengths
    valid = valid if flag == "lengths" else valid.roll(1, 0)
    token, value = torch.randint(1, WORDS, (steps, batch)), torch.rand(steps, batch, H) + 0.5
    state, memory = (torch.randn(batch, H), torch.ones(batch, dtype=torch.long)), torch.rand(batch, 2, H) + 0.5
    flags = lengths if flag == "lengths" else valid, torch.rand(steps, batch) < 0.3
    bad = token.where(valid, 99), value.where(valid[..., None], torch.nan)
    return ((token, value), state, memory, *flags), (bad, state, memory * (lengths > 0)[:, None, None], *flags)


def by_a_loop(model, x, state, memory, flags, resets):
    options = {model.flag: flags, "resets": resets, "reverse": model.reverse}
    return loop(model.cell, x, state, constants=memory, **options)


def with_gradients(results, parameters):
    return results, torch.autograd.grad(sum(it.sin().sum() for it in tree_leaves(results)), parameters)


def exported(model, given, strict):
    rows = torch.export.Dim("rows")
    shapes = ({1: rows},) * 2, ({0: rows},) * 2, {0: rows}, {given[3].dim() - 1: rows}, {1: rows}
    program = torch.export.export(model, given, dynamic_shapes=shapes, strict=strict)
    assert "rnnl" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    return program.module()


def vmapped(model, given):
    mapped = torch.vmap(lambda *given: model(*given))  # Dynamo cannot read the repr of a module, which vmap takes
    return lambda *given: tree_map(lambda it: it[1], mapped(*tree_map(lambda it: torch.stack([it, it]), given)))


LATEST = needs_release("torch", (2, 13))
TOOLS = [
    pytest.param(partial(exported, strict=False), id="export"),
    pytest.param(partial(exported, strict=True), id="strict export", marks=LATEST),
    pytest.param(torch.jit.trace, id="jit.trace"),
    pytest.param(vmapped, id="vmap"),
    pytest.param(
        lambda *args: torch.compile(vmapped(*args), backend="aot_eager", fullgraph=True), id="compiled", marks=LATEST
    ),
]


@pytest.mark.parametrize(("flag", "reverse"), [("lengths", True), ("mask", False)])
@pytest.mark.parametrize("tool", TOOLS)
def test_results_and_gradients_for_another_batch_with_bad_padding(tool, flag, reverse):
    model = Model(flag, reverse)
    made, parameters = tool(model, arguments(flag)[0]), [*model.parameters()]
    clean, bad = arguments(flag, 6)
    assert_close(with_gradients(made(*bad), parameters), with_gradients(by_a_loop(model, *clean), parameters))


@pytest.mark.parametrize("bad", [-1, T + 1])
def test_a_bad_length_raises(bad):
    scan, x, h = Scan(nn.GRUCell(H, H)), torch.randn(T, N, H), torch.randn(N, H)
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.vmap(lambda lengths: scan(x, h, lengths=lengths))(torch.tensor([[1, bad, 2]]))


class Final(nn.Module):
    """Nothing that it gives reads x."""

    def __init__(self):
        super().__init__()
        self.scan = Scan(lambda x, h: h + 1)

    def forward(self, x, h):
        return self.scan(x, h)[1]


@pytest.mark.parametrize("traced", [0, T])
@pytest.mark.parametrize("tool", [torch.jit.trace, lambda *args: torch.export.export(*args, strict=False).module()])
def test_another_number_of_steps_fails(tool, traced):
    h = torch.zeros(N, H)
    made = tool(Final(), (torch.zeros(traced, N, H), h))
    assert_close(made(torch.ones(traced, N, H), h), h + traced)
    for steps in (T - 2, T + 1):
        with pytest.raises((RuntimeError, AssertionError)):
            made(torch.zeros(steps, N, H), h)


def under_a_tool(scan):
    def run(*args, **options):
        with forward_ad.dual_level():
            return scan(*args, **options)

    return run


def test_nests_batch_first_and_a_state_that_widens():
    scan = Scan(Made(lambda self, x, s: ({"y": x["a"] > 0}, {"h": self.lin(x["a"]) + s["h"], "seen": s["seen"]})))
    x, state = {"a": torch.randn(N, T, H)}, {"seen": torch.rand(N) < 0.5, "h": torch.ones(N, H, dtype=torch.long)}
    options = {"lengths": [5, 0, 2], "resets": torch.rand(N, T) < 0.3, "batch_first": True}
    assert_close(under_a_tool(scan)(x, state, **options), scan(x, state, **options))
    check(lstm := Scan(nn.LSTMCell(H, H)), state=(torch.randn(N, H), torch.randn(N, H)), run=under_a_tool(lstm))


@pytest.mark.parametrize(("steps", "batch"), [(0, N), (T, 0), (T, N)])
def test_no_valid_step(steps, batch):
    scan, x, h = Scan(nn.GRUCell(H, H)), torch.full((steps, batch, H), torch.nan), torch.randn(batch, H)
    y, final = under_a_tool(scan)(x, h, lengths=[0] * batch)
    assert_close((y, final), (torch.zeros(steps, batch, H), h))
    assert not steps or not torch.autograd.grad(y.sum() + final.sum(), scan.cell.weight_ih)[0].any()


def test_a_state_of_another_shape_is_not_broadcast():
    with pytest.raises(ShapeError, match="new state"):
        under_a_tool(Scan(lambda x, h: h.sum(1, keepdim=True)))(torch.ones(T, N, H), torch.ones(N, H))


TRANSFORMS = {
    "grad": lambda f, w: func.grad(lambda w: f(w).sin().sum())(w),
    "jacrev": lambda f, w: func.jacrev(f)(w),
    "jvp": lambda f, w: func.jvp(f, (w,), (w.cos(),)),
    "hessian": lambda f, w: func.hessian(lambda w: f(w).sum())(w),
    "vmap": lambda f, w: torch.vmap(f)(torch.stack([w, w.cos()])),
}


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=LATEST)])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_over_weights(name, compiles):
    scan = Scan(Made(lambda self, x, h: torch.tanh(self.lin(h) + x)))
    x, h, lengths, bias = torch.randn(3, N, H), torch.randn(N, H), torch.tensor([3, 0, 2]), torch.randn(H)

    def ours(w):
        return TRANSFORMS[name](
            lambda w: func.functional_call(scan, {"cell.lin.bias": w}, (x, h), {"lengths": lengths})[0], w
        )

    def theirs(w):
        return loop(lambda *args: func.functional_call(scan.cell, {"lin.bias": w}, args), x, h, lengths=lengths)[0]

    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    assert_close(run(bias), TRANSFORMS[name](theirs, bias))


def test_forward_mode():
    cell, x, h = Made(lambda self, x, h: torch.tanh(self.lin(h) + x)), torch.randn(T, N, H), torch.randn(N, H)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(x, x.cos())
        assert_close(*[forward_ad.unpack_dual(y).tangent for y, _ in (Scan(cell)(x, h), loop(cell, x, h))])


class Generator(nn.Module):
    """A row that has ended holds an index that is out of bounds."""

    def __init__(self, stops):
        super().__init__()
        self.table, self.scan, self.stops = nn.Embedding(WORDS, H), Scan(self.step), stops

    def step(self, _, state):
        token, h = state
        h = torch.tanh(h + self.table(token if self.stops else token % WORDS))
        return h, (token + 1, h)

    def forward(self, token, h):
        until = (lambda _, state: state[0] == WORDS) if self.stops else None
        return self.scan.generate(None, (token, h), steps=T, until=until)


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize(
    "tool",
    [
        lambda *args: torch.export.export(*args, strict=False).module(),
        pytest.param(lambda *args: torch.export.export(*args, strict=True).module(), marks=LATEST),
        *TOOLS[2:],
    ],
)
def test_generate(tool, stops):
    model, given = Generator(stops), (torch.tensor([6, 0, 4]), torch.randn(N, H))
    found = tool(model, (torch.tensor([1, 1, 1]), torch.randn(N, H)))(*given)
    assert_close(found, model(*given))
    assert found[2].tolist() == ([1, T, 3] if stops else [T] * N) and not found[0].requires_grad
