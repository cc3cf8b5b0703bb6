"""The way into a primitive for callers that have checked everything themselves, and hold only addresses."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.descriptors.rnn_desc import extent_of
from rnnl.engines.runtime.engine import Stream, device_of
from rnnl.engines.runtime.memory import wrap
from rnnl.engines.runtime.plan import Entry
from rnnl.primitives import verbose
from rnnl.primitives.primitive import Primitive


def entry_of(primitive: Primitive) -> Entry:
    """It takes the address of each of ``pd.args``, in order. Only lengths and the workspace's stamp are checked."""
    pd, device = primitive.pd, device_of(primitive.pd.engine)
    names, described, native = pd.args, extent_of(pd.desc), primitive._native_entry(shares_scratchpads=True)

    def enter(stream: Stream, steps: int, batch: int, addresses: Sequence[int]) -> None:
        if native and verbose.VARIABLE not in verbose.ENVIRONMENT:
            return native(stream, steps, batch, addresses)
        extent, memories = described._replace(steps=steps, batch=batch), {}
        for name, address in zip(names, addresses, strict=True):
            layout = pd._layout(name, extent)
            memories[name] = wrap(name, layout, pd.engine, device.bytes_at(address, layout.size))
        return primitive._run(stream, memories, extent)

    return enter
