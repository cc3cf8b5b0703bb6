"""What the tests of the TensorFlow front end share."""

import json

import numpy as np
import pytest

from helpers import recordings


def each_recording(pattern):
    paths = recordings.find([f"tf/{pattern}"])
    assert paths, f"no {pattern} in {recordings.ROOT}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def read(path):
    """The description and the arrays of a recording."""
    with np.load(path) as file:
        return json.loads(str(file["meta"])), dict(file)


def leaves(nest):
    if isinstance(nest, dict):
        return leaves([nest[key] for key in sorted(nest)])
    return [leaf for child in nest for leaf in leaves(child)] if isinstance(nest, tuple | list) else [nest]


def assert_near(got, want, tolerance=1e-5, name=""):
    """Leaf by leaf, with the same shapes and no NaN."""
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert ours.shape == theirs.shape, name
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance, False, name)


def assert_as_recorded(got, meta, arrays, unchecked=()):
    assert got.keys() >= set(meta["outputs"]) - set(unchecked)
    for name in got.keys() & meta["outputs"]:
        assert got[name].dtype == arrays[name].dtype
        assert_near(got[name], arrays[name], 1e-4 if name.startswith("diff_") else 1e-5, name)


def normal(rng, *shape, scale=1.0, dtype=np.float32):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def random_like(rng, nest):
    if isinstance(nest, dict):
        return {key: random_like(rng, value) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        return tuple(random_like(rng, child) for child in nest)
    return normal(rng, *nest.shape, dtype=nest.dtype)


def assert_slopes(run, seeds, values, gradients, rng):
    """Each gradient is the slope of ``sum(run() * seeds)`` as its float64 value moves in place."""
    for value, gradient in zip(leaves(values), leaves(gradients), strict=True):
        start, direction, losses = value.copy(), rng.standard_normal(value.shape), []
        for distance in (1e-6, -1e-6):
            value[...] = start + distance * direction
            losses.append(sum(np.sum(y * dy) for y, dy in zip(leaves(run()), leaves(seeds), strict=True)))
        value[...] = start
        assert np.sum(gradient * direction) == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-4, abs=1e-5)
