"""The walks of nests by position."""

from collections import namedtuple

from rnnl.base import nests

Pair = namedtuple("Pair", "first second")
NEST = {"b": Pair(1, [2, None]), "a": (3,)}


def test_leaves_come_in_the_order_of_a_dict_or_of_its_sorted_keys():
    assert nests.leaves(NEST) == [1, 2, None, 3]
    assert nests.leaves(NEST, sort_keys=True) == [3, 1, 2, None]
    assert nests.leaves("text") == ["text"]


def test_map_keeps_the_containers_and_the_order_of_keys():
    for sort_keys in (False, True):
        result = nests.map(str, NEST, sort_keys=sort_keys)
        assert result == {"b": ("1", ["2", "None"]), "a": ("3",)}
        assert list(result) == ["b", "a"] and type(result["b"]) is Pair


def test_sorted_keys_pair_dicts_up_whatever_their_order():
    assert nests.map(max, {"a": 1, "b": 20}, {"b": 30, "a": 2}, sort_keys=True) == {"a": 2, "b": 30}
