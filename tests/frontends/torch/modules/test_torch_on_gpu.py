"""The modules on CUDA tensors. No interpreter can stand in for PyTorch's device, so these need a real one."""

import copy

import pytest
import torch
from helpers.pytorch.twins import KINDS, assert_close, call, check, check_random, passes, random_states, results, twins
from torch import nn

import rnnl
from rnnl.frontends.torch import Scan, convert, quantize

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and PyTorch with CUDA"),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]


@pytest.fixture(autouse=True)
def seed_and_full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["tanh", "lstm", "projection", "gru"])
def test_random_configurations(kind, dtype):
    for seed in range(5):
        check_random(kind, seed, dtype, "cuda")


@pytest.mark.parametrize("kind", KINDS)
def test_strided_inputs_and_broadcast_gradients(kind):
    module, oracle = twins(kind, device="cuda", num_layers=2, bidirectional=True)
    x = torch.randn(11, 3, 9, device="cuda").permute(2, 1, 0)[1::2, :, 1::2]
    check(module, oracle, x, random_states(module, 3), loss=lambda outputs: sum(y.sum() for y in outputs))


def test_calls_keep_the_order_of_a_busy_side_stream():
    module, oracle = twins("lstm", device="cuda", num_layers=2)
    x = torch.randn(4, 3, 5)
    on_device = x.cuda()
    results(module, on_device)  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert_close(results(module, 2 * on_device), results(oracle, 2 * x))


def test_cuda_tensors_take_the_path_of_pytorch_unless_asked():
    module, oracle = twins("lstm", device="cuda")
    x = torch.randn(4, 3, 5)
    with passes() as seen:
        check(convert(module), oracle, x)
    assert not seen
    small = quantize(module.cpu(), [x])
    expected = small(x)[0]
    with pytest.raises(rnnl.Unimplemented, match="devices="):
        small.cuda()(x.cuda())
    torch.testing.assert_close(convert(small, devices=("cuda",))(x.cuda())[0].cpu(), expected, atol=0.01, rtol=0)


def test_autocast():
    module, oracle = twins("lstm", device="cuda", num_layers=2)
    x = torch.randn(4, 3, 5)
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(results(module, x)[:3], results(oracle, x)[:3], torch.bfloat16)


def test_a_frozen_module_moves_between_devices():
    module, oracle = twins("gru")
    x = torch.randn(4, 3, 5)
    module.freeze()
    with torch.no_grad():
        for device in ("cuda", "cpu", "cuda"):
            assert_close(call(module.to(device), x.to(device)), call(oracle, x.double()))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells(kind):
    oracle, x = kind(20, 200), torch.randn(70, 20)  # several blocks
    cell = convert(copy.deepcopy(oracle).cuda(), devices=("cuda",))

    def step(module, x):
        state = module(x, module(x))
        outputs = state if kind is nn.LSTMCell else (state,)
        return [*outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), [*module.parameters()])]

    with passes() as seen:
        assert_close(step(cell, x.cuda()), step(oracle.double(), x.double()))
    assert seen


@pytest.mark.parametrize("allows_tf32", [False, True])
def test_a_moved_module_follows_the_tf32_switch(allows_tf32):
    module = convert(nn.GRU(5, 7).cuda(), devices=("cuda",))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32), passes() as seen:
        module(torch.randn(4, 3, 5).cuda())
    assert {pd.attr.get_fpmath_mode() == "tf32" for _, runner in seen for pd in runner.descs()} == {allows_tf32}


@pytest.mark.parametrize("allows_tf32", [False, True])
@pytest.mark.parametrize("index", range(min(2, max(1, torch.cuda.device_count()))))
def test_scan_runs_on_any_device_and_follows_the_tf32_switch(request, index, allows_tf32):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    oracle, x, h = nn.GRUCell(32, 32), torch.randn(3, 16, 32), torch.randn(16, 32)
    y, _ = Scan(copy.deepcopy(oracle).cuda(index))(x.cuda(index), h.cuda(index))
    oracle.double()
    expected = torch.stack([h := oracle(step.double(), h.double()) for step in x])
    error = float((y.cpu() - expected).detach().abs().max())
    assert 1e-5 < error < 1e-2 if allows_tf32 else error < 1e-5


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    check_random("lstm", 1, device="cuda:1")
