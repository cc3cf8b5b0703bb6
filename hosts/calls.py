"""Python's side of ``embedding``: the records and the compiled functions that any host needs."""

from __future__ import annotations

import functools
import importlib
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rnnl.engines import system
from rnnl.engines.cpu.abi.call_records import Arguments
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.hosts.records import Allocator, EmbeddedCall

_LEADING = len(Arguments.types) + 1  # the words before the tensors' addresses


class Embedded(NamedTuple):
    record: EmbeddedCall  # a symbolic one
    offsets: Sequence[int]  # where the image has each tensor's address
    image: Array  # which must outlive the record


def embedded(template: Template, addresses: Sequence[int]) -> Embedded:
    """Adds the entry's arguments to a template's image. The host may leave any of ``addresses`` as it is."""
    arguments = template.image.add(template.pack(*[0] * _LEADING, *addresses))
    image = template.image.copy()
    pointers = sorted(set(template.image.pointers))
    record = new(
        EmbeddedCall,
        entry=template.entry,
        image=address_of(image),
        image_bytes=image.nbytes,
        pointers=struct.pack(f"{len(pointers)}q", *pointers),
        pointer_count=len(pointers),
        arguments=arguments,
    )
    return Embedded(record, [arguments + 8 * (_LEADING + position) for position in range(len(addresses))], image)


def allocator() -> Allocator:
    allocate, free = system.host.memory_functions()
    return new(Allocator, allocate=allocate, free=free, advise=system.host.page_advice())


@functools.cache
def compiled(module: str, name: str) -> Symbol:
    """A native function of a module in ``hosts``, which is imported only if the cache lacks it."""

    def emit() -> str:
        lowering = importlib.import_module("rnnl.engines.cpu.loops.lowering")
        return str(lowering.export(getattr(importlib.import_module(f"rnnl.hosts.{module}"), name)))

    return jit.load(f"host {module}.{name} {jit.digest_of(Path(__file__).parent)}", (), emit)
