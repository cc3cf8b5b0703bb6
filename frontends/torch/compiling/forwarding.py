"""Finds the reads that only fetch what was assigned, as in ``h[t + 1] = f(h[t])``. The state is then a plain value."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from rnnl.frontends.torch.compiling.examples import example_of, hint_of, kind_of, order_of, tensors_in
from rnnl.frontends.torch.scan.observing.checker import storage_of


def forwarded(nodes: Sequence[fx.Node], follows_gradients: dict[fx.Node, bool]) -> dict[fx.Node, fx.Node]:
    """For each such read, the node whose value it gets."""
    versions: dict[int, set[int]] = defaultdict(set)  # which count the writes into each storage
    for tensor in (tensor for node in nodes for tensor in tensors_in(example_of(node))):
        versions[storage_of(tensor)].add(-1 if tensor.is_inference() else tensor._version)
    position = {node: number for number, node in enumerate(nodes)}
    found = {}
    for array in nodes:
        stores = [user for user in array.users if user.target is operator.setitem and user.args[0] is array]
        if not stores or not isinstance(example_of(array), Tensor) or 0 in map(hint_of, example_of(array).stride()):
            continue
        slots = {_slot_of(store): store for store in stores}
        is_all = versions[storage_of(example_of(array))] == {len(stores)} == {len(slots)}
        if not is_all or None in slots or len({slot[0] for slot in slots if slot}) > 1:
            continue  # a slot might be written twice
        for read in (user for user in array.users if user.target is operator.getitem and user.args[0] is array):
            store = slots.get(_slot_of(read))
            if store and position[store] < position[read] and follows_gradients[store] == follows_gradients[read]:
                value: Any = store.args[2]
                is_alike = isinstance(value, fx.Node) and _are_alike(example_of(value), example_of(read))
                if is_alike and versions[storage_of(example_of(value))] == {0} and _is_only_read(read):
                    found[read] = value
    return found


def _are_alike(value: Any, read: Tensor) -> bool:
    if not isinstance(value, Tensor) or kind_of(value) != kind_of(read):
        return False
    return order_of(value) == order_of(read) and value.requires_grad == read.requires_grad


def _slot_of(node: fx.Node) -> tuple[tuple[bool, ...], tuple[int, ...]] | None:
    """Which axes an index picks from, and the places on those. None unless it takes the other axes whole."""
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    shape = example_of(node.all_input_nodes[0]).shape
    if ... in index:
        at, hidden = index.index(...), len(shape) - len(index) + 1
        index = (*index[:at], *[slice(None)] * hidden, *index[at + 1 :])
    while index and index[-1] == slice(None):
        index = index[:-1]
    picks = [(entry, size) for entry, size in zip(index, shape) if type(entry) is int]
    places = tuple(entry if entry >= 0 else entry + size for entry, size in picks if entry >= 0 or type(size) is int)
    is_plain = len(places) + index.count(slice(None)) == len(index)
    return (tuple(type(entry) is int for entry in index), places) if is_plain else None


def _is_only_read(node: fx.Node) -> bool:
    """Whether nothing keeps a view of it, by which a later change could be seen or made."""
    storage = storage_of(example_of(node))
    return all(
        user.op != "output" and storage not in map(storage_of, tensors_in(example_of(user))) for user in node.users
    )
