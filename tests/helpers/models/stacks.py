"""What the tests of Model share: seeded PyTorch modules, their results, and a comparison."""

import contextlib

import numpy as np
import torch


def module(kind="LSTM", *sizes, seed=0, **options):
    torch.manual_seed(seed)
    return getattr(torch.nn, kind)(*(sizes or (5, 7)), **options).eval()


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)]


def like(state, seed=1):
    """Random values in the shape of a state."""
    if isinstance(state, tuple | list):
        return type(state)(like(part, seed + position) for position, part in enumerate(state))
    return noise(*state.shape, seed=seed)


def tensors(state):
    return tuple(map(torch.tensor, state)) if isinstance(state, tuple) else torch.tensor(state)


@contextlib.contextmanager
def _one_thread():
    """On a busy machine, PyTorch's threads wait for each other at every step."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def torch_results(rnn, x, state=None, lengths=None):
    x, state = torch.tensor(x), None if state is None else tensors(state)
    with torch.no_grad(), _one_thread():
        if lengths is None:
            return rnn(x, state)
        y, last = rnn(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return torch.nn.utils.rnn.pad_packed_sequence(y, total_length=len(x))[0], last


def distance(got, want):
    """Relative, in the L2 norm."""
    got, want = (np.concatenate([leaf.astype(np.float64).ravel() for leaf in leaves(side)]) for side in (got, want))
    return np.sqrt(np.square(got - want).sum() / np.square(want).sum())


def assert_close(got, want, tolerance=1e-5):
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.astype(np.float64), theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_bits(got, want):
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
