"""torch.nn's own modules under ``rnnl.enable``. The oracle is the same module with the switch off."""

import collections
import contextlib
import copy
import gc
import io
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.processes import HANG
from helpers.pytorch.twins import KINDS, assert_close, assert_same, call, passes, random_states, results
from torch import _VF, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import rnnl
from rnnl.frontends.torch import Scan, convert
from rnnl.frontends.torch.modules.functions import COUNTED, as_cells
from rnnl.frontends.torch.support.versions import JOINS_GRAPHS

CELLS = {
    "tanh": nn.RNNCell,
    "relu": lambda *sizes, **options: nn.RNNCell(*sizes, nonlinearity="relu", **options),
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
}
joins_graphs = pytest.mark.skipif(not JOINS_GRAPHS, reason="needs PyTorch 2.13")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 3, 5)


@contextlib.contextmanager
def enabled():
    """Gives the calls that the block adds to ``usage``, by what and reason."""

    def counts():
        return collections.Counter({(row.what, row.reason): row.calls for row in rnnl.usage()})

    before, added = counts(), {}
    with rnnl.enable("torch"):
        yield added
    added.update(counts() - before)


def stock(kind, **options):
    name, more = KINDS[kind]
    return getattr(nn, name)(5, 7, **more, **options)


def unrolled(cell, x):
    state, outputs = None, []
    for step in x:
        state = cell(step, state)
        outputs += tree_leaves(state)
    return torch.stack(outputs)


def with_gradients(module, y):
    return [y, *torch.autograd.grad(y.sin().sum(), list(module.parameters()))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["padded", "batch_first", "unbatched", "packed", "dropout"])
def test_layers_give_the_results_and_gradients_of_stock(kind, form, x):
    options = {"padded": {}, "batch_first": {"batch_first": True, "bias": False}, "dropout": {"dropout": 0.5}}
    module = stock(kind, num_layers=2, **options.get(form, {"bidirectional": True}))
    states = {"batch_first": [], "unbatched": random_states(module)}.get(form, random_states(module, 3))
    given = x[:, 0] if form == "unbatched" else x, states, [2, 4, 1] if form == "packed" else None

    def both():
        torch.manual_seed(1)
        with torch.no_grad():
            inferred = call(module, *given)
        return inferred + results(module, *given)

    expected, attributes = both(), set(vars(module))
    with enabled() as usage, passes() as seen:
        assert_close(both(), expected)
    assert usage == {(f"{type(module).__name__} 5 -> 7", None): 2}
    assert {name for name, _ in seen} == {"infer", "train", "backward"}
    assert set(vars(module)) == attributes


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bias", [True, False])
def test_a_loop_over_a_cell_has_the_gradients_of_stock(kind, bias, x):
    cell = CELLS[kind](5, 7, bias=bias)
    for inputs in (x, x[:, 0]):
        expected = with_gradients(cell, unrolled(cell, inputs))
        with enabled() as usage:
            assert_close(with_gradients(cell, unrolled(cell, inputs)), expected)
        assert usage == {(f"{type(cell).__name__} 5 -> 7", None): 4}


def test_changed_parameters_count_and_none_is_kept(x):
    cell = nn.GRUCell(5, 7)
    with enabled():
        earlier = unrolled(cell, x)
        cell.weight_hh.data = torch.randn(21, 7)
        found = with_gradients(cell, unrolled(cell, x))
    assert_close(found, with_gradients(cell, unrolled(cell, x)))
    assert not weakref.getweakrefcount(cell.weight_hh)  # which would fail torch.utils.swap_tensors
    weight = weakref.ref(cell.weight_ih)
    del cell, earlier, found
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN, nn.GRUCell, nn.RNNCell])
def test_the_inputs_of_frozen_weights_may_change_in_place(kind, x):
    module = kind(5, 5).requires_grad_(False)
    is_cell = isinstance(module, nn.RNNCellBase)

    def gradient():
        given, h = 2 * (x.requires_grad_()[0] if is_cell else x.requires_grad_()), 3 * (x[1] if is_cell else x[:1])
        given += tree_leaves(module(given, h))[0]
        h.zero_()
        return torch.autograd.grad(given.sin().sum(), x)

    expected = gradient()
    with enabled() as usage:
        assert_close(gradient(), expected)
    assert [reason for _, reason in usage] == [None]


@pytest.mark.parametrize("dropout", [0, 1])
def test_a_batch_first_output_is_no_view(dropout, x):
    module, offset = stock("gru", batch_first=True, num_layers=2, dropout=dropout), torch.ones(7, requires_grad=True)

    def changed():
        with torch.no_grad():
            y = module(x)[0]
        y += offset
        return [y, *torch.autograd.grad(y.sin().sum(), offset), module(x)[0].detach_()]

    expected = changed()
    with enabled():
        assert_close(changed(), expected)


def test_subclasses_threads_and_a_default_device(x):
    class Doubling(nn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    module = Doubling(5, 7)
    expected = with_gradients(module, module(x))
    with enabled() as usage, ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: with_gradients(module, module(x)), range(12)):
            assert_close(found, expected)
        with torch.device("cpu"):
            assert_close(with_gradients(module, module(x)), expected)
    assert usage == {("GRU 5 -> 7", None): 13}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_autocast_gives_the_types_of_stock(kind, x, monkeypatch):
    module = stock(kind)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # which has no bfloat16 on some processors
    with torch.autocast("cpu", torch.bfloat16):
        expected = call(module, x)
        with enabled() as usage:
            found = call(module, x)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    assert [reason for _, reason in usage] == [None]


def test_second_order_gradients(x):
    module = stock("gru")

    def penalty():
        (slope,) = torch.autograd.grad(module(x.requires_grad_())[0].square().sum(), x, create_graph=True)
        return with_gradients(module, slope)

    expected = penalty()
    with enabled():
        assert_close(penalty(), expected)


class Marked(torch.Tensor):
    pass


OTHERS = {
    "float64": lambda module, x: copy.deepcopy(module).double()(x.double())[0],
    "an empty input": lambda module, x: module(x[:, :0])[0],
    "on meta": lambda module, x: torch.tensor(copy.deepcopy(module).to("meta")(x.to("meta"))[0].shape),
    "Marked has a __torch_function__": lambda module, x: module(x.as_subclass(Marked))[0],
    "under vmap and the other transforms of torch.func": lambda module, x: torch.func.jvp(module, (x,), (x,))[1][0],
}


@pytest.mark.parametrize("reason", OTHERS)
def test_what_rnnl_cannot_take_runs_as_it_did(reason, x):
    module = stock("gru")
    expected = OTHERS[reason](module, x)
    with enabled() as usage:
        found = OTHERS[reason](module, x)
    assert type(found) is type(expected) and torch.equal(found, expected)
    assert usage == {("GRU 5 -> 7", reason): 1}


MISTAKES = {
    "width": lambda x: nn.LSTM(6, 7)(x),
    "no steps": lambda x: nn.GRU(5, 7)(x[:0]),
    "state's type": lambda x: nn.GRU(5, 7)(x, torch.zeros(1, 3, 7).double()),
    "flag": lambda x: nn.GRU(5, 7, bidirectional=1)(x),
    "cell's width": lambda x: nn.GRUCell(6, 7)(x[0]),
    "cell's batch": lambda x: nn.LSTMCell(5, 7)(x[0], (torch.zeros(2, 7),) * 2),
    "cell's type": lambda x: nn.RNNCell(5, 7)(x[0].long()),
    "three states": lambda x: nn.LSTMCell(5, 7)(x[0], (torch.zeros(3, 7),) * 3),
    "no state": lambda x: _VF.gru_cell(x[0], None, *nn.GRUCell(5, 7).parameters()),
    "no arguments": lambda x: _VF.lstm(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors_are_those_of_stock(mistake, x):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        MISTAKES[mistake](x)
    with enabled(), pytest.raises(expected.type) as found:
        MISTAKES[mistake](x)
    assert (found.type, str(found.value), found.value.__context__) == (expected.type, str(expected.value), None)


def test_a_cell_with_one_bias(x):
    cell = nn.LSTMCell(5, 7)
    cell.bias_hh = None
    expected = unrolled(cell, x)
    with enabled():
        assert_same([unrolled(cell, x)], [expected])


@pytest.mark.parametrize("kind", KINDS)
def test_as_cells_and_keywords(kind, x):
    module = stock(kind, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)
    function, states = getattr(torch, module.mode.lower()), random_states(module, 4)
    given = x, states if module.mode == "LSTM" else states[0], module._flat_weights
    options = {"has_biases": True, "num_layers": 2, "dropout": 0.5, "train": True, "bidirectional": True}

    def seeded(run, *first):
        torch.manual_seed(2)
        return run(*first, *given, **options, batch_first=True)

    assert_close(seeded(as_cells, function), seeded(function))
    with passes() as seen:
        assert_close(seeded(COUNTED[function]), seeded(function))
    assert seen
    with pytest.raises(rnnl.Unimplemented, match="PackedSequence"):
        as_cells(function, *pack_padded_sequence(x, [4, 2, 1])[:2], *given[1:], **options)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=joins_graphs)])
@pytest.mark.parametrize("converts", [False, True])
def test_scan_still_sees_the_cell(compiles, converts, x):
    torch.compiler.reset()
    cell, h = convert(nn.GRUCell(5, 7)) if converts else nn.GRUCell(5, 7), torch.zeros(3, 7)
    scan = torch.compile(Scan(cell), backend="aot_eager", fullgraph=True) if compiles else Scan(cell)
    expected = with_gradients(cell, unrolled(cell, x))
    with enabled() as usage:
        assert_close(with_gradients(cell, scan(x, h)[0]), expected)
    assert not usage


def test_from_torch_still_proves_against_stock(x):
    module = stock("lstm")
    with enabled() as usage:
        model = rnnl.from_torch(module)
    assert not usage
    assert_close([torch.from_numpy(model(x.numpy())[0])], [module(x)[0]])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(5, 7), nn.GRUCell(7, 7)

    def forward(self, x):
        return self.cell(self.lstm(x)[0][-1])


@pytest.mark.parametrize("is_whole", [False, True])
def test_torch_compile(is_whole, x):
    torch.compiler.reset()
    model = Network()
    expected = with_gradients(model, model(x))
    compiled = torch.compile(model, backend="eager", fullgraph=is_whole)
    with torch._dynamo.config.patch(allow_rnn=is_whole):
        with enabled() as usage, passes() as seen:
            assert_close(with_gradients(model, compiled(x)), expected)
        if JOINS_GRAPHS:
            assert set(usage) == {("LSTM 5 -> 7", None), ("GRUCell 7 -> 7", None)} and len(seen) == 4
        with passes() as seen:
            assert_close(with_gradients(model, compiled(x)), expected)
        assert not seen


def test_the_back_end_of_rnnl_gets_the_operator_of_stock(x):
    def rnnl(graph, _):  # a back end is known by its name
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    targets = []
    with enabled():
        torch.compile(nn.GRUCell(5, 7), backend=rnnl, fullgraph=True)(x[0])
    assert torch.gru_cell in targets


@pytest.mark.parametrize("allows_rnn", [False, True])
def test_a_packed_sequence_under_torch_compile(allows_rnn, x):
    torch.compiler.reset()
    module, packed = stock("gru"), pack_padded_sequence(x, [4, 2, 1])
    expected = module(packed)[1]
    with torch._dynamo.config.patch(allow_rnn=allows_rnn), enabled() as usage:
        assert_close([torch.compile(lambda: module(packed)[1], backend="eager")()], [expected])
    assert ("GRU 5 -> 7", None) in usage or not JOINS_GRAPHS


WITHOUT_RNNL = """
import sys; sys.modules["rnnl"] = None
import torch
from torch import nn
x, expected = torch.load("case.pt")
opened = [torch.load("whole.pt", weights_only=False), torch.jit.load("scripted.pt"), torch.jit.load("traced.pt")]
for model in (*opened, torch.export.load("loose.pt2").module(), torch.export.load("strict.pt2").module()):
    torch.testing.assert_close((model["cell"](model["lstm"](x)[0][-1]) if model is opened[0] else model(x)), expected)
"""


@pytest.mark.filterwarnings("ignore")
def test_saved_files_open_without_rnnl(x, tmp_path):
    model = Network()
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    with enabled(), torch._dynamo.config.patch(allow_rnn=True):
        model(x).sum().backward()
        torch.save(nn.ModuleDict(model.named_children()), tmp_path / "whole.pt")
        torch.jit.save(torch.jit.script(model), tmp_path / "scripted.pt")
        torch.jit.save(torch.jit.trace(model, x), tmp_path / "traced.pt")
        torch.export.save(torch.export.export(model, (x,), strict=False), tmp_path / "loose.pt2")
        torch.export.save(torch.export.export(model, (x,), strict=True), tmp_path / "strict.pt2")
        assert b"rnnl" not in pickle.dumps(model)
    subprocess.run([sys.executable, "-c", WITHOUT_RNNL], cwd=tmp_path, check=True, timeout=HANG)


def test_a_trace_is_the_same_and_warns_of_nothing_more(x):
    def traced():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            graph = torch.jit.trace(Network(), x, check_trace=False).inlined_graph
        return [node.kind() for node in graph.nodes()], [str(each.message) for each in caught]

    expected = traced()
    with enabled():
        assert traced() == expected


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_is_the_same(x):
    pytest.importorskip("onnx")
    model, files = Network(), [io.BytesIO(), io.BytesIO()]
    torch.onnx.export(model, (x,), files[0], dynamo=False)
    with enabled():
        torch.onnx.export(model, (x,), files[1], dynamo=False)
    assert files[0].getvalue() == files[1].getvalue()


def test_disable_leaves_nothing_behind(x):
    def state():
        return dict(vars(_VF)), dict(torch.jit._builtins._get_builtin_table()), list(sys.meta_path)

    before = state()
    try:
        rnnl.enable()
        rnnl.enable("torch")
        with rnnl.enable():
            rnnl.disable("torch")
            assert state()[:2] == before[:2]  # the import hook still waits for the other libraries
            rnnl.disable("keras", "onnxruntime")
            assert state() == before
        y = stock("lstm")(x)[0]
    finally:
        rnnl.disable()
    assert state() == before
    with passes() as seen:
        y.sum().backward()
        stock("lstm")(x)
    assert [name for name, _ in seen] == ["backward"]
