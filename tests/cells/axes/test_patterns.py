"""Patterns against brute force."""

import itertools
import math

import numpy as np

from rnnl.cells.patterns import Pattern


def places_of(shape, strides, offset):
    return [offset + sum(map(math.prod, zip(index, strides))) for index in np.ndindex(*shape)]


def shapes_of(size):
    """Every way to write a size as a product of lengths above 1."""
    if size == 1:
        yield ()
    for first in range(2, size + 1):
        if size % first == 0:
            yield from ((first, *rest) for rest in shapes_of(size // first))


def has_pattern(places):
    for shape in shapes_of(len(places)):
        strides = [places[math.prod(shape[axis + 1 :])] - places[0] for axis in range(len(shape))]
        if places_of(shape, strides, places[0]) == list(places):
            return True
    return False


def test_every_short_list_of_places_is_matched_if_it_has_a_pattern():
    for length, count in ((1, 4), (2, 4), (3, 4), (4, 5), (5, 3), (6, 4), (8, 3)):
        for places in itertools.product(range(count), repeat=length):
            pattern = Pattern.matching(np.array(places))
            assert bool(pattern) == has_pattern(places), places
            assert not pattern or tuple(pattern.places()) == places


def test_random_patterns_are_found_again_and_near_misses_are_not_taken_for_them():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
        strides = rng.choice([-4, -1, 0, 0, 1, 1, 2, 3, 4, 6, 12], len(shape)).tolist()
        pattern, places = Pattern.of(shape, strides, 100), np.array(places_of(shape, strides, 100))
        assert pattern.places().tolist() == places.tolist()
        assert pattern.span == range(places.min(), places.max() + 1)
        assert Pattern.matching(places) == pattern
        places[rng.integers(len(places))] += 1
        near = Pattern.matching(places)
        assert bool(near) == has_pattern(places.tolist())
        assert not near or near.places().tolist() == places.tolist()
