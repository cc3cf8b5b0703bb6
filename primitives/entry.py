"""The way into a primitive for callers that have checked everything themselves, and hold only addresses."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.descriptors.rnn_desc import extent_of
from rnnl.engines.runtime.engine import Stream, device_of
from rnnl.engines.runtime.memory import wrap
from rnnl.engines.runtime.plan import Entry
from rnnl.primitives.primitive import Primitive


def entry_of(primitive: Primitive) -> Entry:
    """It takes the address of each of ``pd.args``, in order. Only lengths and the workspace's stamp are checked."""
    pd, device = primitive.pd, device_of(primitive.pd.engine)
    names, described = pd.args, extent_of(pd.desc)

    def by_way_of_memories(stream: Stream, steps: int, batch: int, addresses: Sequence[int]) -> None:
        extent, memories = described._replace(steps=steps, batch=batch), {}
        for name, address in zip(names, addresses, strict=True):
            layout = pd._layout(name, extent)
            memories[name] = wrap(name, layout, pd.engine, device.bytes_at(address, layout.size))
        primitive._run(stream, memories, extent)

    return by_way_of_memories
