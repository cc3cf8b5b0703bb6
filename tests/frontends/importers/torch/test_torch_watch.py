"""from_torch judges a user's own code by its operations: what no probe would set off is refused, with its line."""

import logging
import math
import random
import re
import sys

import numpy as np
import pytest
import torch
from helpers.models.stacks import assert_close, module, noise, torch_results
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import rnnl
from rnnl.frontends.torch import convert

X = noise(6, 3, 5)
LINE = r"test_torch_watch\.py:\d+"
pytestmark = pytest.mark.filterwarnings("ignore:.* deprecated", "ignore::torch.jit.TracerWarning")


def subclass(change, kind=nn.GRU, **options):
    """A module that applies ``change`` to its input."""

    class Custom(kind):
        def forward(self, x, state=None):
            return super().forward(change(x), state)

    torch.manual_seed(0)
    return Custom(5, 7, **options)


def fills_in_place(x):
    x[x.isnan()] = 0
    return x


def clamps_a_view(x):
    x.data[1:].clamp_(max=1e9)
    return x


def clamps_into(x):
    torch.clamp(x, max=1e9, out=x)
    return x


def fills_through_numpy(x):
    np.nan_to_num(x.numpy(), copy=False)
    return x


def asks_python(x):
    peak = x.max().item()
    return rescaled(x, peak)


def rescaled(x, peak):
    if math.isinf(peak):
        return x.sign()
    return x


def blanks_late_steps(x):
    for step in range(5000, x.size(0)):
        x[step] = 0
    return x


def blanks_missing_values(x):
    for index in x.isnan().nonzero().tolist():
        x[tuple(index)] = 0
    return x


def repairs_on_failure(x):
    try:
        assert x.isfinite().all()
    except AssertionError:
        return x.sign()
    return x


def masks_late_steps(x):
    mask = torch.ones(x.size(0), 1, 1)
    mask[5000:] = 0
    return x * mask


class Clamp(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clamp(max=1e9))


HIDDEN = {
    "nan_to_num": (lambda x: x.nan_to_num(), "nan_to_num"),
    "far clamp": (lambda x: x.clamp(-1e9, 1e9), "clamp"),
    "soft clamp": (lambda x: 1e12 * torch.tanh(x * 1e-12), "mul"),
    "padding value": (lambda x: x.masked_fill(x == -999, 0), "eq"),
    "library's module": (nn.Hardtanh(-1e9, 1e9), "hardtanh"),
    "function": (Clamp.apply, "clamp"),
    "half": (lambda x: x.half().float(), "half"),
    "in place": (fills_in_place, "isnan"),
    "view": (clamps_a_view, "clamp"),
    "out": (clamps_into, "clamp"),
    "numpy in place": (fills_through_numpy, "numpy"),
    "numpy": (lambda x: torch.from_numpy(np.nan_to_num(x.numpy())), "numpy"),
    "list": (lambda x: torch.tensor(x.tolist()), "tolist"),
    "item": (lambda x: x * min(1, 1e9 / abs(x.max().item())), "item"),
    "item and a branch": (asks_python, "branch"),
    "branch on a value": (lambda x: x.sign() if x.isinf().any() else x, "branch"),
    "branch on T": (lambda x: -x if x.shape[0] > 5000 else x, "branch"),
    "branch on N": (lambda x: -x if x.size(1) == 64 else x, "branch"),
    "branch on len": (lambda x: -x if len(x) > 5000 else x, "branch"),
    "branch on a product": (lambda x: -x if 2 * x.numel() > 1e6 else x, "branch"),
    "branch on a shape's product": (lambda x: -x if x.shape.numel() > 1e6 else x, "branch"),
    "branch on a moved axis": (lambda x: -x if x.permute(1, 2, 0).shape[-1] > 5000 else x, "branch"),
    "branch on a count of frames": (lambda x: -x if len(x.unbind(0)) > 5000 else x, "branch"),
    "choice by an index": (lambda x: (x, -x)[x.size(0) > 5000], "branch"),
    "first chunk of steps": (lambda x: x.split(2000)[0], "split"),
    "first chunk of rows": (lambda x: x.split(64, 1)[0], "split"),
    "loop over T": (blanks_late_steps, "loop"),
    "loop over values": (blanks_missing_values, "loop"),
    "caught assertion": (repairs_on_failure, "branch"),
    "mask of times": (masks_late_steps, "setitem"),
    "count of times": (lambda x: x * (torch.arange(x.size(0)) < 5000)[:, None, None], "arange"),
    "cut": (lambda x: x[-5000:], "getitem"),
    "cut by min": (lambda x: x[: min(x.size(0), 5000)], "getitem"),
    "split": (lambda x: x.split(5000)[0], "split"),
    "rare draw": (lambda x: -x if random.random() < 1e-9 else x, "random draw"),
    "rare draw of PyTorch": (lambda x: -x if torch.rand(1) < 1e-9 else x, "branch"),
}


@pytest.mark.parametrize("change", HIDDEN)
def test_code_that_no_probe_sets_off(change):
    function, operation = HIDDEN[change]
    with pytest.raises(rnnl.Unimplemented, match=f"Custom.*{operation}") as refusal:
        rnnl.from_torch(subclass(function))
    assert re.search(LINE, str(refusal.value))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.RNN, rnnl.frontends.torch.LSTM])
def test_other_base_classes(kind):
    with pytest.raises(rnnl.Unimplemented, match=f"nan_to_num at .*{LINE}"):
        rnnl.from_torch(subclass(torch.nan_to_num, kind))


@pytest.mark.parametrize("when", ["state", "no state", "packed", "packed with a state"])
def test_code_for_one_form_of_call(when):
    class Custom(nn.GRU):
        def forward(self, x, state=None):
            y, last = super().forward(x, state)
            forms = ("packed", "packed with a state") if isinstance(x, PackedSequence) else ("no state", "state")
            return y, last.clamp(max=1e9) if forms[state is not None] == when else last

    with pytest.raises(rnnl.Unimplemented, match=f"clamp at .*{LINE}"):
        rnnl.from_torch(Custom(5, 7))


@pytest.mark.parametrize("make", [module, lambda: convert(module())])
def test_hooks_and_replaced_methods(make):
    rnn = make()
    everywhere = nn.modules.module.register_module_forward_pre_hook
    for register, hook in [
        (rnn.register_forward_pre_hook, lambda _, args: (args[0].nan_to_num(), *args[1:])),
        (rnn.register_forward_hook, lambda _, args, result: (result[0].nan_to_num(), result[1])),
        (everywhere, lambda _, args: (args[0].nan_to_num(), *args[1:])),
    ]:
        with register(hook), pytest.raises(rnnl.Unimplemented, match=f"nan_to_num at .*{LINE}"):
            rnnl.from_torch(rnn)
    rnn.permute_hidden = lambda state, _: (state[0], state[1].clamp(max=1e9))
    with pytest.raises(rnnl.Unimplemented, match=f"clamp at .*{LINE}"):
        rnnl.from_torch(rnn)


def test_compiled_functions():
    with pytest.raises(rnnl.Unimplemented, match=r"nan_to_num|could not be run"):  # the second before PyTorch 2.6
        rnnl.from_torch(subclass(torch.compile(HIDDEN["nan_to_num"][0], backend="eager")))
    for function in (fills_in_place, HIDDEN["nan_to_num"][0]):
        with pytest.raises(rnnl.Unimplemented, match="cannot be watched"):
            rnnl.from_torch(subclass(torch.jit.trace(function, torch.tensor(X))))


def test_a_quantized_module_with_a_hook():
    rnn = torch.ao.quantization.quantize_dynamic(nn.Sequential(module("GRU")), {nn.GRU})[0]
    rnn.register_forward_hook(lambda _, args, result: (result[0] * 1.001, result[1]))
    with pytest.raises(rnnl.Unimplemented, match=f"mul at .*{LINE}"):
        rnnl.from_torch(rnn)


class Careful(nn.GRU):
    """It checks, logs and tidies, and changes no result."""

    verbose = True

    def forward(self, x, state=None):
        self.flatten_parameters()
        if isinstance(x, Tensor):
            steps, batch, channels = x.shape
            assert steps > 0
            if not x.isfinite().all():
                raise ValueError("the input is not finite")
            if x.abs().max() > 100:
                logging.getLogger("rnn").info("loud input")
            if channels == self.input_size and x.dim() == 3:
                x = x.to(self.weight_ih_l0.dtype).reshape(steps, batch, -1).contiguous()
            if state is None:
                state = x.new_zeros(1, batch, self.hidden_size)
            self.steps_seen = getattr(self, "steps_seen", 0) + steps
        y, state = super().forward(x, state)
        self.last = state.abs().amax()
        if self.verbose:
            logging.getLogger("rnn").warning("%s, peak %f", state.shape, self.last.item())
        self.means = [part.mean().item() for part in state]
        return y, state.detach().clone()


def test_code_that_only_checks_and_logs():
    rnn, tracer = Careful(5, 7), sys.gettrace()
    assert_close(rnnl.from_torch(rnn)(X), torch_results(rnn, X))
    assert sys.gettrace() is tracer


def test_a_size_that_escapes_the_watch_meets_the_long_probe():
    def negates_long_input(x):
        count = x.shape.numel()
        return -x if count > 4000 else x

    with pytest.raises(rnnl.Unimplemented, match="on 1100 steps"):
        rnnl.from_torch(subclass(negates_long_input))


LOG = {}


def records_means(_, args, results):
    for number, result in enumerate(results):
        if isinstance(result, Tensor):
            LOG[number] = result.mean().item()


def flags_nan(_, args, results):
    if results[1].isnan().any():
        LOG["nan"] = True


def collects(_, args, results):
    state = results[1].detach().numpy()
    if "seen" not in LOG:
        LOG["seen"] = []
    LOG["seen"].append(state)


@pytest.mark.parametrize("hook", [records_means, flags_nan, collects])
def test_a_hook_that_only_records(hook):
    rnn = module("GRU")
    rnn.register_forward_hook(hook)
    assert_close(rnnl.from_torch(rnn)(X), torch_results(rnn, X))


def zeroes(_, args, results):
    if results[1].isnan().any():
        results[1].zero_()


def overwrites(_, args, results):
    state = results[1]
    if state.isnan().any():
        state[:] = 0


def replaces(_, args, results):
    if results[1].isnan().any():
        return results[0], -results[1]
    return None


@pytest.mark.parametrize("hook", [zeroes, overwrites, replaces])
def test_a_hook_that_may_change_a_result(hook):
    rnn = module("GRU")
    rnn.register_forward_hook(hook)
    with pytest.raises(rnnl.Unimplemented, match=f"branch at .*{LINE}"):
        rnnl.from_torch(rnn)


class Monitored(nn.GRU):
    def forward(self, x, state=None):
        y, state = super().forward(x, state)
        self.level = state.abs().mean().item()
        if self.training:
            y = nn.functional.dropout(y, 0.1)
        return y, state


class Chunked(nn.GRU):
    def forward(self, x, state=None):
        outputs = []
        for chunk in x.split(512):
            y, state = super().forward(chunk, state)
            outputs.append(y)
        return torch.cat(outputs), state


class Packing(nn.GRU):
    def forward(self, x, state=None):
        y, state = super().forward(pack_padded_sequence(x, [x.size(0)] * x.size(1)), state)
        return pad_packed_sequence(y)[0], state


@pytest.mark.parametrize("kind", [Monitored, Chunked, Packing])
def test_subclasses_that_change_no_result(kind):
    rnn = kind(5, 7).eval()
    assert_close(rnnl.from_torch(rnn)(X), torch_results(rnn, X))


def test_chunks_that_do_not_carry_the_state_of_both_directions():
    with pytest.raises(rnnl.Unimplemented, match="on 1025 steps"):
        rnnl.from_torch(Chunked(5, 7, bidirectional=True))


class Elman(nn.Module):
    """A cell with PyTorch's names, written out so that it can be scripted."""

    def __init__(self):
        super().__init__()
        self.hidden_size = 7
        self._parameters.update(module("RNNCell", bias=False).named_parameters())

    def forward(self, x, h):
        return torch.tanh(x @ self.weight_ih.t() + h @ self.weight_hh.t())


class ClampedElman(Elman):
    def forward(self, x, h):
        return torch.tanh(x.clamp(max=1e9) @ self.weight_ih.t() + h @ self.weight_hh.t())


class BranchingElman(Elman):
    def forward(self, x, h):
        if x.size(0) == 64:
            x = -x
        return torch.tanh(x @ self.weight_ih.t() + h @ self.weight_hh.t())


@pytest.mark.parametrize("form", [lambda cell: cell, torch.jit.script])
def test_cells_that_are_written_out(form):
    plain = module("RNN", bias=False)
    assert_close(rnnl.from_torch(form(Elman()))(X), torch_results(plain, X))
    for cell, operation in ((ClampedElman(), "clamp"), (BranchingElman(), "branch")):
        with pytest.raises(rnnl.Unimplemented, match=f"{operation} at .*{LINE}"):
            rnnl.from_torch(form(cell))


@pytest.mark.parametrize("change", ["nan_to_num", "soft clamp", "half", "in place", "cut", "split"])
def test_traced_code(change, tmp_path):
    traced = torch.jit.trace(subclass(HIDDEN[change][0]), torch.tensor(X))
    traced.save(str(tmp_path / "traced"))
    for source in (traced, torch.jit.load(tmp_path / "traced")):
        with pytest.raises(rnnl.Unimplemented, match=f"go through .*{LINE}"):
            rnnl.from_torch(source)
