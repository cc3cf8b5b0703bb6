"""A Recurrence's passes on NumPy arrays, as TensorFlow's Python operation calls them.

That operation copies all that it is given, so a workspace does not travel through the graph: a ticket for it does.
It copies no result that starts on a cache line.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.descriptors.tensors import gradient_name
from rnnl.engines.memory.buffers import CACHE_LINE, Array, address_of, allocate
from rnnl.engines.memory.engine import Stream
from rnnl.frontends.shared.recurrence import Recurrence
from rnnl.frontends.shared.scanner import Pass

NO_TICKET = np.zeros(1, np.int64)

_numbers = itertools.count(1)
_tickets: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()  # by the number that each holds


def infer(recurrence: Recurrence, *arguments: Array) -> list[Array]:
    return _Call(recurrence, arguments).forward(recurrence.inference(), {})


def train(recurrence: Recurrence, *arguments: Array) -> list[Array]:
    """The results, and then a ticket. It is the start of the workspace's memory, and so keeps that alive."""
    call, training = _Call(recurrence, arguments), recurrence.training()
    memory = allocate("workspace", CACHE_LINE + training.workspace_size(*call.extent), transient=True)
    ticket = memory[:8].view(np.int64)
    ticket[0] = number = next(_numbers)
    _tickets[number] = ticket
    return [*call.forward(training, _workspace_of(ticket)), ticket]


def differentiate(recurrence: Recurrence, wanted: Sequence[str], copy: Array, *arrays: Array) -> list[Array]:
    """The wanted gradients, from a ticket's copy, the arguments and the results' gradients."""
    arguments, incoming = arrays[: len(recurrence.arguments)], arrays[len(recurrence.arguments) :]
    call = _Call(recurrence, arguments)
    seeds = {gradient_name(name): call.checked(name, seed) for name, seed in zip(recurrence.results, incoming)}
    ticket = _tickets.get(int(copy[0]))
    if ticket is None:  # the forward pass expected no gradient, or was folded into constants
        ticket = train(recurrence, *arguments)[-1]
    gradients = {gradient_name(name): call.new(name) for name in wanted}
    call.run(recurrence.backward(recurrence.results, wanted), seeds | gradients, _workspace_of(ticket))
    return list(gradients.values())


def _workspace_of(ticket: Array) -> dict[str, int]:
    return {"workspace": address_of(ticket) + CACHE_LINE}


class _Call:
    def __init__(self, recurrence: Recurrence, arguments: Sequence[Array]) -> None:
        self._recurrence = recurrence
        self.extent = recurrence.extent(arguments[0].shape)
        if not self.extent[0]:  # as Keras' own loop refuses it
            raise mismatch("the recurrent layer's input", "at least one step", f"shape {arguments[0].shape}")
        self._arguments = {name: self.checked(name, array) for name, array in zip(recurrence.arguments, arguments)}

    def checked(self, name: str, array: Any) -> Array:
        if array.shape != (shape := self._recurrence.shape(name, *self.extent)):
            raise mismatch(f"the recurrent layer's {name}", f"shape {shape}", array.shape)
        return np.ascontiguousarray(array, np.bool_ if name == "mask" else np.float32)

    def new(self, name: str) -> Array:
        shape = self._recurrence.shape(name, *self.extent)
        return allocate(name, 4 * math.prod(shape), transient=True).view(np.float32).reshape(shape)

    def forward(self, one_pass: Pass, workspace: Mapping[str, int]) -> list[Array]:
        results = {name: self.new(name) for name in self._recurrence.results}
        self.run(one_pass, results, workspace)
        return list(results.values())

    def run(self, one_pass: Pass, arrays: dict[str, Array], workspace: Mapping[str, int]) -> None:
        addresses = {name: address_of(array) for name, array in (self._arguments | arrays).items()}
        stream = Stream(self._recurrence.engine)
        one_pass.run(stream, *self.extent, {**addresses, **workspace, **self._recurrence.captured})
