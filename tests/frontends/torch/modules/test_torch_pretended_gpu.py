"""The way from CUDA tensors to the GPU engine, with stand-ins for the tensors and the interpreter for the device."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.pytorch.twins import assert_close, call, passes, twins

import rnnl
from rnnl.engines.memory import driver
from rnnl.frontends.shared.stacks import Gradients
from rnnl.frontends.torch import GRU, GRUCell
from rnnl.frontends.torch.modules import eager
from rnnl.frontends.torch.modules.launcher import live_launcher, setting_of
from rnnl.frontends.torch.modules.weights import PackedWeights


class OnSecondGpu:
    """As much of a dense tensor as a call uses. It has no DLPack, which exports only from the current device."""

    dtype, device, is_cpu, is_cuda = torch.float32, torch.device("cuda", 1), False, True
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

    def new_empty(self, *shape):
        return OnSecondGpu(torch.full(shape, math.nan))

    def storage_offset(self):
        return 0

    def is_contiguous(self):
        return True

    def is_neg(self):
        return False

    @classmethod
    def __torch_function__(cls, function, types, arguments):
        return cls(function([tensor.cpu() for tensor in arguments[0]]))


@pytest.fixture
def streams(interpreter, monkeypatch):
    """The devices whose current stream was asked for."""
    asked, stream = [], SimpleNamespace(cuda_stream=interpreter.new_stream(blocking=False))
    monkeypatch.setattr(driver, "census", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: asked.append(index) or stream)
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


def modes(module, x):
    form = module._form()
    runner = live_launcher(setting_of(form, x, 0, False, False)).runner
    return [pd.attr.get_fpmath_mode() for pd in runner.backward_descs(Gradients()).values()]


def test_modules_follow_the_tf32_switch_of_cudnn_and_cells_that_of_matmul(streams, monkeypatch):
    module, cell, x = GRU(5, 7), GRUCell(5, 7), OnSecondGpu(torch.zeros(1))
    assert modes(module, x) + modes(cell, x) + modes(module, torch.zeros(1)) == ["tf32", "strict", "strict"]
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert modes(module, x) + modes(cell, x) == ["strict", "tf32"]
