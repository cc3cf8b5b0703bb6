"""Call: a Model's primitives, wired to one set of host arrays. Only here does the kind of engine matter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.engine import Stream
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.models.block import Block, Variant
from rnnl.frontends.models.layer import STATES
from rnnl.frontends.models.state import StateLayout
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder

Buffer = Array | Memory  # a host array on the CPU, and device memory elsewhere


class Call:
    """Doing ``steps`` in order reads ``x`` and ``validity``, fills ``y`` and advances ``states`` in place.

    ``x`` and ``y`` are contiguous, in the order of the variant's tag. A call that ``repeats`` is bound once.
    """

    def __init__(
        self,
        stages: Sequence[Sequence[Block]],
        layout: StateLayout,
        stream: Stream,
        variant: Variant,
        x: Array,
        validity: dict[str, Array],
        repeats: bool,
    ) -> None:
        self.x, self.validity = x, validity
        self._stream, self._variant, self._repeats = stream, variant, repeats
        self._steps, self._batch, _ = self._logical(x).shape
        self.states = layout.allocate(self._batch)
        self.steps: list[Callable[[], object]] = []
        self._downloads: list[Callable[[], object]] = []

        self.y = x  # the host's side of the latest stage's output
        inputs: dict[str, Buffer] = {}
        for stage in stages:
            pd = stage[0].prepared(variant)[0].pd
            if "src_layer" not in inputs:
                inputs["src_layer"] = self._input(pd, "src_layer", self._logical(self.y))
            inputs |= {name: self._input(pd, name, array) for name, array in validity.items() if name not in inputs}
            hosts = [self._sequence(block.layers[0].output_size) for block in stage]
            outputs = [self._run(block, inputs, layout, host) for block, host in zip(stage, hosts)]
            if len(stage) == 1:
                self.y, inputs["src_layer"] = hosts[0], outputs[0]
                if stage is stages[-1]:
                    self._fetch(outputs[0], self._logical(self.y))
            else:  # no primitive joins two directions with different options
                for output, host in zip(outputs, hosts):
                    self._fetch(output, self._logical(host))
                self._download()
                self.y = self._sequence(2 * hosts[0].shape[2])
                self.steps.append(partial(np.concatenate, hosts, 2, self.y))
                del inputs["src_layer"]
        self._download()

    def _run(self, block: Block, inputs: dict[str, Buffer], layout: StateLayout, y: Array) -> Buffer:
        primitive, weights = block.prepared(self._variant)
        args = {**inputs, **weights, "dst_layer": self._buffer(primitive.pd, "dst_layer", self._logical(y))}
        for name, state in zip(STATES, layout.views(self.states, block)):
            args[name] = args[name.replace("src", "dst")] = self._input(primitive.pd, name, state)
            self._fetch(args[name], state)
        stream = self._stream
        self.steps.append(primitive.bind(stream, args) if self._repeats else partial(primitive.execute, stream, args))
        return args["dst_layer"]

    def _sequence(self, channels: int) -> Array:
        return np.empty((*self.x.shape[:2], channels), self.x.dtype)

    def _logical(self, sequence: Array) -> Array:
        return sequence.swapaxes(0, 1) if self._variant.tag == "ntc" else sequence

    def _buffer(self, pd: PrimitiveDesc, name: str, host: Array) -> Buffer:
        if uses_host_memory(self._stream):
            return host
        return Memory(pd.arg_desc(name, steps=self._steps, batch=self._batch), self._stream.engine)

    def _input(self, pd: PrimitiveDesc, name: str, host: Array) -> Buffer:
        buffer = self._buffer(pd, name, host)
        if isinstance(buffer, Memory):
            self.steps.append(partial(reorder, host, buffer, stream=self._stream))
        return buffer

    def _fetch(self, buffer: Buffer, host: Array) -> None:
        if isinstance(buffer, Memory):
            self._downloads.append(lambda: np.copyto(host, buffer.numpy()))

    def _download(self) -> None:
        if self._downloads:
            self.steps += [self._stream.wait, *self._downloads]
            self._downloads = []


def uses_host_memory(stream: Stream) -> bool:
    return stream.engine.kind == "cpu"
