"""The way from CUDA tensors to the GPU engine, with stand-ins for the tensors and the interpreter for the device."""

import copy
import gc
import math
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.pytorch.twins import assert_close, call, passes, random_states, twins, wavy_loss
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnl
from rnnl.engines.cuda.plan.forward_pass import ForwardPass
from rnnl.engines.memory import driver
from rnnl.frontends.shared.stacks import Gradients
from rnnl.frontends.torch import GRU, LSTM, GRUCell, Scan, convert
from rnnl.frontends.torch.modules import eager
from rnnl.frontends.torch.modules.launcher import ForwardCall, live_launcher, setting_of
from rnnl.frontends.torch.modules.weights import PackedWeights
from rnnl.frontends.torch.scan import calls, launches
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.support import tensors, versions


class OnSecondGpu:
    """As much of a dense tensor as a call uses. It has no DLPack, which exports only from the current device."""

    dtype, device, is_cpu, is_cuda = torch.float32, torch.device("cuda", 1), False, True
    layout = torch.strided
    __torch_dispatch__ = torch.Tensor.__torch_dispatch__

    def __init__(self, values):
        self.shape, self.nbytes = values.shape, values.nbytes
        self.memory = rnnl.Memory(rnnl.MemoryDesc((values.numel(),), "f32", "x"), rnnl.Engine("gpu", 1))
        rnnl.reorder(values.detach().flatten().numpy(), self.memory)

    def cpu(self):
        return torch.from_numpy(np.array(self.memory.numpy())).view(self.shape)

    def data_ptr(self):
        return self.memory.__cuda_array_interface__["data"][0]

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.nbytes, data_ptr=self.data_ptr)

    def new_empty(self, *shape, dtype=torch.float32):
        new = OnSecondGpu(torch.empty(*shape).fill_(math.nan))  # for bytes too, which then have room to spare
        new.dtype = dtype
        return new

    def dim(self):
        return len(self.shape)

    def storage_offset(self):
        return 0

    def is_contiguous(self):
        return True

    def is_neg(self):
        return False

    @classmethod
    def __torch_function__(cls, function, types, arguments):
        if function is torch.empty_like:
            return arguments[0].new_empty(*arguments[0].shape)
        return cls(function([tensor.cpu() for tensor in arguments[0]]))


@pytest.fixture
def streams(interpreter, monkeypatch):
    """The devices whose current stream was asked for."""
    asked, stream = [], interpreter.new_stream(blocking=False)
    monkeypatch.setattr(driver, "census", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: asked.append(index) or stream, False)
    return asked


def test_a_device_that_is_not_the_current_one(streams):
    torch.manual_seed(0)
    (module, oracle), x = twins("gru"), torch.randn(2, 3, 5)
    form, packed, there = module._form(), PackedWeights(module), OnSecondGpu(x)
    packed.add(setting_of(form, there, 0, False, False), [*map(OnSecondGpu, module.parameters())])
    with passes() as seen:
        found = [result.cpu() for result in eager.attempt(form, there, (), packed)]
    assert_close([result.half() for result in found], call(oracle, x.double()), torch.float16)  # as exact as TF32
    assert set(streams) == {1} and [runner.stack.engine for _, runner in seen] == [rnnl.Engine("gpu", 1)]


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_writes_its_new_state_once(streams, kind):
    torch.manual_seed(0)
    oracle, x = kind(5, 7), torch.randn(3, 5)
    cell = convert(copy.deepcopy(oracle), devices=("cuda",))
    form, packed, there = cell._form(), PackedWeights(cell), OnSecondGpu(x)
    packed.add(setting_of(form, there, 0, False, False), [*map(OnSecondGpu, cell.parameters())])
    found, expected = eager.attempt(form, there, (), packed), oracle(x)
    assert_close([result.cpu() for result in found], expected if kind is nn.LSTMCell else [expected])


def check_training_with_lengths(module, oracle, steps, batch):
    """One call forward and backward, in which every new tensor, the scratchpad too, starts as NaN."""
    lengths = torch.randint(1, steps + 1, (batch,), dtype=torch.int32)
    leaves = [torch.randn(steps, batch, module.input_size), *random_states(module, batch)]
    x, *states = doubles = [leaf.double().requires_grad_() for leaf in leaves]
    is_lstm = module.mode == "LSTM"
    y, final = oracle(pack_padded_sequence(x, lengths, enforce_sorted=False), tuple(states) if is_lstm else states[0])
    outputs = [pad_packed_sequence(y, total_length=steps)[0], *(final if is_lstm else [final])]
    expected = torch.autograd.grad(wavy_loss(outputs), [*outputs, *doubles, *oracle.parameters()])
    incoming = [OnSecondGpu(torch.arange(each.numel()).sin().view(each.shape).bfloat16().float()) for each in outputs]

    saved = [*map(OnSecondGpu, (*leaves, *module.parameters()))]
    addresses, lengths = [tensor.data_ptr() for tensor in saved], OnSecondGpu(lengths.view(torch.float32))
    launcher = live_launcher(setting_of(module._form(), saved[0], len(states), True, False)._replace(variant=0))
    sizes, weights = launcher.sizes(x.shape), launcher.weights_among(addresses)
    reserve = saved[0].new_empty(launcher.reserve_size(steps, batch), dtype=torch.uint8)
    found = launcher.forward(sizes, saved[0], addresses[: len(leaves)], (*weights, lengths.data_ptr()), reserve)
    forward = ForwardCall(launcher, sizes, weights, lengths, None)
    gradients = launcher.backward(forward, saved, reserve, incoming, (True,) * len(saved), None)
    assert_close([tensor.cpu() for tensor in (*found, *gradients)], [*outputs, *expected[len(outputs) :]])


@pytest.mark.parametrize(
    ("kind", "hidden", "shapes"), [("lstm", 8, [(3, 9), (5, 1), (1, 33)]), ("gru", 160, [(5, 2), (1, 9)])]
)
def test_layers_train_in_one_borrowed_scratchpad_as_t_and_n_change(streams, kind, hidden, shapes):
    torch.manual_seed(0)
    live_launcher.cache_clear()
    module, oracle = twins(kind, 5, hidden, num_layers=2, bidirectional=True)
    for steps, batch in shapes:
        check_training_with_lengths(module, oracle, steps, batch)


@pytest.fixture
def lent(streams, interpreter, monkeypatch):
    """Sends host tensors to a device that runs no kernel. Gives the sizes of the scratchpads that PyTorch lends."""
    sizes, workspace = [], tensors.workspace
    monkeypatch.setattr(tensors, "engine_for", lambda device, threads: rnnl.Engine("gpu"))
    monkeypatch.setattr(tensors, "workspace", lambda size, like: sizes.append(size) or workspace(size, like))
    monkeypatch.setattr(interpreter, "_execute", lambda launches: None)
    live_launcher.cache_clear()
    yield sizes
    live_launcher.cache_clear()


def train(module, steps, batch):
    y = module(torch.zeros(steps, batch, module.input_size))[0]
    y.backward(torch.zeros_like(y))


def test_training_borrows_one_layers_scratch_and_allocates_only_tables(lent, interpreter):
    before, peaks = sum(interpreter.sizes.values()), []
    for layers in (2, 5):
        lent.clear()
        train(LSTM(256, 256, layers), 50, 32)
        peaks.append(max(lent))
    assert peaks[0] == peaks[1] > 1 << 22
    assert sum(interpreter.sizes.values()) - before < (2 + 5) << 16  # 64 KiB for a layer


@pytest.mark.parametrize("hidden", [8, 160])
def test_a_new_t_or_n_is_not_planned_again(lent, interpreter, monkeypatch, hidden):
    module = GRU(8, hidden, 2, bidirectional=True)
    train(module, 3, 2)
    monkeypatch.delattr(ForwardPass, "__init__")
    for steps, batch in [(1, 1), (70, 3), (5, 600)]:
        with interpreter.counting() as found:
            train(module, steps, batch)
        assert found["launch"] and not found["new_graph"]


def test_a_t_and_n_too_large_to_count_are_refused_before_any_work(lent, interpreter):
    launcher = live_launcher(setting_of(GRU(8, 8)._form(), torch.zeros(1), 0, False, False))
    with interpreter.counting() as found, pytest.raises(rnnl.Unimplemented, match=r"at most|too large"):
        launcher.runner.inference.run(rnnl.Stream(rnnl.Engine("gpu")), 1 << 20, 1 << 12, [0] * 8)
    assert not found["launch"] + found["replay"]


def test_a_stream_under_capture_is_refused_before_any_work(lent, interpreter):
    module = GRU(8, 8)
    train(module, 3, 2)
    interpreter.capturing.add(tensors.stream_for(rnnl.Engine("gpu")).handle)
    with interpreter.counting() as found, pytest.raises(rnnl.Unimplemented, match="graph capture"):
        train(module, 3, 2)
    interpreter.capturing.clear()
    assert not found["launch"] + found["replay"]


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_refusal_frees_nothing_as_that_would_spoil_the_capture(lent, interpreter, is_bound):
    runner = live_launcher(setting_of(GRU(8, 8)._form(), torch.zeros(1), 0, False, False)).runner
    entry, stream = runner.descs()[0]._plan.entry(), tensors.stream_for(rnnl.Engine("gpu"))
    arguments = stream, 3, 2, [0] * len(runner.descs()[0]._plan.args), None
    run = entry.bind(*arguments) if is_bound else lambda: entry.run(*arguments)
    run()
    gc.collect()
    interpreter.capturing.add(stream.handle)
    with interpreter.counting() as found:
        with pytest.raises(rnnl.Unimplemented, match="graph capture"):
            run()
        gc.collect()
    interpreter.capturing.clear()
    assert not found["device waits"]


class CalledCuda(torch.Tensor):
    """A host tensor that says it is on CUDA. PyTorch's own operators still take it."""

    device, is_cpu, is_cuda = torch.device("cuda", 0), False, True


@pytest.mark.parametrize("kind", [nn.GRU, nn.GRUCell])
def test_a_converted_model_needs_no_gpu_engine(monkeypatch, kind):
    monkeypatch.setattr(driver, "census", lambda: "the package numba-cuda is missing")
    oracle, x = kind(5, 7), torch.randn(1, 5)
    arguments = x, torch.randn(1, 7)
    found = convert(copy.deepcopy(oracle))(*(tensor.as_subclass(CalledCuda) for tensor in arguments))
    assert found[0].tolist() == oracle(*arguments)[0].tolist()


def test_a_model_that_asks_for_the_gpu_engine_is_told_what_is_missing(monkeypatch):
    monkeypatch.setattr(driver, "census", lambda: "the package numba-cuda is missing")
    cell = convert(nn.GRUCell(5, 7), devices=("cuda",))
    for name, parameter in list(cell.named_parameters()):
        setattr(cell, name, nn.Parameter(parameter.detach().as_subclass(CalledCuda)))
    with pytest.raises(rnnl.Unimplemented, match="numba-cuda is missing"):
        cell(torch.zeros(1, 5).as_subclass(CalledCuda))


@pytest.fixture
def matmul_tf32():
    """Gives a function that sets the switch, for this test."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    yield lambda is_allowed: setattr(matmul, "allow_tf32", is_allowed)
    matmul.allow_tf32 = before


def test_scan_runs_on_a_device_that_is_not_the_current_one_and_follows_matmul(streams, monkeypatch, matmul_tf32):
    torch.manual_seed(0)
    weight, x, h = torch.randn(8, 8) / 3, torch.randn(2, 3, 8), torch.randn(3, 8)
    scan = Scan(lambda x, h: torch.tanh(x + h @ weight))
    first = torch.tanh(x[0] + h.double() @ weight.double())
    expected = torch.stack([first, torch.tanh(x[1] + first @ weight.double())])
    scan(x, h)
    monkeypatch.setattr(launches, "_data_ptr", OnSecondGpu.data_ptr)
    (on_cpu,) = scan._traces.latest.values()
    errors, keys = [], set()
    for is_allowed in (False, True):
        matmul_tf32(is_allowed)
        assert not calls.checked(x, h, None)[0].allows_tf32
        setting, _ = calls.checked(x.as_subclass(CalledCuda), h.as_subclass(CalledCuda), None)
        program = Program("cell", on_cpu.step, setting._replace(device=OnSecondGpu.device))
        (y, _), _ = program.forward([*map(OnSecondGpu, (x, h, weight))], {}, False, 0)
        errors.append(float((y.cpu() - expected).abs().max()))
        keys.add(program.key)  # by which a compiled graph names it
    assert errors[0] < 1e-6 < errors[1] < 5e-3 and len(keys) == 2 and set(streams) == {1}


def test_a_compiled_graph_follows_the_switch_of_matmul(matmul_tf32):
    read = torch.compile(lambda x: x + versions.allows_tf32(True), backend="eager", fullgraph=True)
    for is_allowed in (False, True):
        matmul_tf32(is_allowed)
        assert read(torch.zeros(())) == is_allowed


@pytest.mark.skipif(versions.RELEASE < (2, 9), reason="needs PyTorch 2.9")
def test_the_switch_of_cudnn_is_found_after_its_owner_was_replaced(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "rnn", ModuleType("rnn"), raising=False)  # as .cuda() does in 2.9
    assert versions.allows_tf32(False)


@pytest.mark.skipif(versions.RELEASE < (2, 8), reason="needs PyTorch 2.8")
@pytest.mark.parametrize("name", ["recurrence", "recurrence_backward", "packed_recurrence", "scan", "scan_backward"])
def test_the_operators_stay_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.rnnl, name).default.tags


def modes(module, x):
    form = module._form()
    runner = live_launcher(setting_of(form, x, 0, False, False)).runner
    return [pd.attr.get_fpmath_mode() for pd in runner.backward_descs(Gradients()).values()]


def test_modules_follow_the_tf32_switch_of_cudnn_and_cells_that_of_matmul(streams, matmul_tf32):
    module, cell, x = GRU(5, 7), GRUCell(5, 7), OnSecondGpu(torch.zeros(1))
    assert modes(module, x) + modes(cell, x) + modes(module, torch.zeros(1)) == ["tf32", "strict", "strict"]
    matmul_tf32(True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert modes(module, x) + modes(cell, x) == ["strict", "tf32"]
