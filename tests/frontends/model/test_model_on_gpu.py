"""A Model on the GPU engine, against PyTorch."""

import pytest
from helpers.models.stacks import assert_close, like, module, noise, torch_results

import rnnl


@pytest.mark.parametrize("batch_first", [False, True])
def test_new_and_bound_calls(gpu_engine, batch_first):
    rnn = module("LSTM", 5, 7, 3)
    model, state = rnnl.from_torch(rnn, engine=gpu_engine), like(torch_results(rnn, noise(3, 2, 5))[1])
    assert all(name.startswith("gpu") for name in model.impl_info)
    for seed, lengths in enumerate(([2, 3], [3, 1], [1, 2])):
        x = noise(3, 2, 5, seed=seed)
        y, last = model(x.swapaxes(0, 1) if batch_first else x, state, lengths=lengths, batch_first=batch_first)
        assert_close((y.swapaxes(0, 1) if batch_first else y, last), torch_results(rnn, x, state, lengths))
