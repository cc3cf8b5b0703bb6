"""The GPU engine beside PyTorch's allocator and its CUDA graphs. These need a real device."""

import pytest
import torch
from helpers.pytorch.twins import assert_close, call, results, twins
from torch import nn

import rnnl
from rnnl.frontends.torch import Scan, convert

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and PyTorch with CUDA")
MB = 1 << 20


@pytest.fixture(autouse=True)
def seed_and_full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def train(module, x):
    module(x)[0].sum().backward()


def bytes_outside_pytorch():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


class TestMemory:
    """No other process may allocate on the device meanwhile."""

    def stack(self, layers):
        module = convert(nn.LSTM(512, 256, layers, bidirectional=True).cuda(), devices=("cuda",))
        train(module, torch.randn(2, 2, 512).cuda())  # loads the kernels
        return module

    def test_a_training_step_holds_little_outside_pytorch(self):
        module, x = self.stack(4), torch.randn(200, 64, 512).cuda()
        before = bytes_outside_pytorch()
        train(module, x)
        assert bytes_outside_pytorch() - before < 64 * MB  # the gates of one layer and direction take 50

    def test_the_layers_share_their_scratch_memory(self):
        def scratch(layers):
            module, x = self.stack(layers), torch.randn(200, 64, 512).cuda()
            torch.cuda.reset_peak_memory_stats()
            y, _ = module(x)
            kept = torch.cuda.memory_allocated()
            y.sum().backward()
            return torch.cuda.max_memory_allocated() - kept

        assert scratch(6) < 1.5 * scratch(3)


class TestCudaGraphs:
    @pytest.mark.parametrize("kind", ["layer", "cell", "scan"])
    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_a_capture_is_refused_by_name_and_does_no_harm(self, kind):
        x, h = torch.randn(4, 3, 5).cuda(), torch.zeros(3, 7).cuda()
        module, arguments = {
            "layer": (convert(nn.GRU(5, 7), devices=("cuda",)), (x,)),
            "cell": (convert(nn.GRUCell(5, 7), devices=("cuda",)), (x[0], h)),
            "scan": (Scan(nn.GRUCell(5, 7)), (x, h)),
        }[kind]
        with torch.no_grad():
            expected = module.cuda()(*arguments)[0]
            with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(rnnl.Unimplemented, match="captur"):
                module(*arguments)
            assert torch.equal(module(*arguments)[0], expected)

    def test_reduce_overhead_gives_right_results(self):
        module, oracle = twins("lstm", device="cuda", num_layers=2)
        compiled = torch.compile(lambda x: call(module, x.tanh()), mode="reduce-overhead")
        for _ in range(4):  # it warms up, records, and then replays
            torch.compiler.cudagraph_mark_step_begin()
            x = torch.randn(4, 3, 5)
            outputs = compiled(x.cuda())
            gradients = torch.autograd.grad(outputs[0].sum(), [*module.parameters()])
            y, h, c, _, *expected = results(oracle, x.tanh(), loss=lambda outputs: outputs[0].sum())
            assert_close([*outputs, *gradients], [y, h, c, *expected])
