"""A drop-in module beside torch.nn's in float64, which is the oracle here."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnl.frontends.torch as ours
from rnnl.frontends.shared.runner import Runner
from rnnl.primitives.chain import Chain

KINDS = {
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "lstm": ("LSTM", {}),
    "projection": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
}
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


def twins(kind, inputs=5, hidden=7, dtype=torch.float32, device="cpu", **options):
    name, more = KINDS[kind]
    module = getattr(ours, name)(inputs, hidden, **more, **options, dtype=dtype, device=device)
    ours.convert(module, devices=("cpu", "cuda"))
    oracle = getattr(nn, name)(inputs, hidden, **more, **options, dtype=torch.float64)
    oracle.load_state_dict(module.state_dict())
    return module, oracle


def random_states(module, *batch):
    rows = module.num_layers * (1 + module.bidirectional)
    widths = [module.proj_size or module.hidden_size, module.hidden_size][: 1 + (module.mode == "LSTM")]
    return [torch.randn(rows, *batch, width) for width in widths]


def call(module, x, states=(), lengths=None):
    """The output, packed if there are lengths, and the final states, as one list."""
    if lengths is not None:
        x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=lengths == sorted(lengths)[::-1])
    y, final = module(x, (tuple(states) if module.mode == "LSTM" else states[0]) if states else None)
    assert isinstance(y, PackedSequence) == (lengths is not None)
    if lengths is not None:
        assert all(a is b or torch.equal(a, b) for a, b in zip(y[1:], x[1:]))
    return [y if lengths is None else y.data, *(final if module.mode == "LSTM" else [final])]


def results(module, x, states=(), lengths=None, loss=None):
    """The outputs, then the gradients of the input, the states and the parameters."""
    like = next(module.parameters())
    x, *states = leaves = [tensor.detach().to(like).requires_grad_() for tensor in (x, *states)]
    outputs = call(module, x, states, lengths)
    total = (loss or wavy_loss)(outputs)
    return [*outputs, *torch.autograd.grad(total, [*leaves, *module.parameters()], materialize_grads=True)]


def wavy_loss(outputs):
    return sum((y * torch.arange(y.numel()).sin().view(y.shape).bfloat16().to(y)).sum() for y in outputs)


def assert_close(found, expected, dtype=torch.float32):
    assert len(found) == len(expected)
    for position, (have, want) in enumerate(zip(found, expected)):
        assert (have.shape, have.dtype) == (want.shape, dtype), position
        error = float((have.to(want.device, torch.float64) - want).detach().norm() / max(want.detach().norm(), 0.1))
        assert error <= TOLERANCE[dtype], (position, want.shape)


def assert_same(found, expected):
    assert len(found) == len(expected)
    assert all(map(torch.equal, found, expected))


def check(module, oracle, x, states=(), lengths=None, loss=None):
    """Training, inference and frozen inference, against the oracle."""
    like = next(module.parameters())
    dtype = like.dtype
    x, *states = [tensor.to(like) for tensor in (x, *states)]
    expected = results(oracle, x, states, lengths, loss)
    assert_close(results(module, x, states, lengths, loss), expected, dtype)
    with torch.no_grad():
        for each in (module, copy.deepcopy(module).freeze()):
            outputs = call(each, x, states, lengths)
            assert_close(outputs, expected[: 2 + (module.mode == "LSTM")], dtype)


def check_random(kind, seed, dtype=torch.float32, device="cpu"):
    rng = random.Random(f"{kind}{seed}")
    options = {name: rng.random() < 0.5 for name in ("bidirectional", "batch_first")}
    hidden, steps, batch = rng.choice([4, 16, 19, 48]), rng.choice([1, 2, 5, 9]), rng.choice([1, 2, 7, 17])
    inputs = rng.choice([1, 3, 20, hidden])
    options |= {"num_layers": rng.randint(1, 3), "bias": seed % 4 > 0}
    module, oracle = twins(kind, inputs, hidden, dtype, device, **options)
    form = ("padded", "packed", "unbatched", "padded", "sorted")[seed % 5]
    shape = (steps,) if form == "unbatched" else (batch, steps) if module.batch_first else (steps, batch)
    lengths = [rng.randint(1, steps) for _ in range(batch)]
    lengths = {"packed": lengths, "sorted": sorted(lengths)[::-1]}.get(form)
    states = random_states(module, *[batch] * (form != "unbatched")) if rng.random() < 0.7 else []
    check(module, oracle, torch.randn(*shape, inputs), states, lengths)


@contextlib.contextmanager
def passes():
    """Gives a list of the passes that runners make, each with its runner."""
    seen, owners = [], {}
    with pytest.MonkeyPatch.context() as patch:
        run = Chain.run

        def noting(chain, *arguments):
            if chain in owners:
                seen.append(owners[chain])
            return run(chain, *arguments)

        def owned(name, make):
            def made(runner, *arguments):
                owners[chain := make(runner, *arguments)] = name, runner
                return chain

            return made

        def kept(name):
            make = vars(Runner)[name].__get__
            return lambda runner: vars(runner).get(name) or make(runner)

        patch.setattr(Runner, "inference", property(owned("infer", kept("inference"))))
        patch.setattr(Runner, "training", property(owned("train", kept("training"))))
        patch.setattr(Runner, "backward", owned("backward", Runner.backward))
        patch.setattr(Chain, "run", noting)
        yield seen
