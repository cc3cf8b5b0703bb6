"""Python's side of ``embedding``: the records and the compiled functions that any host needs."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from numpy.lib.array_utils import byte_bounds

from rnnl.engines import system
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import Arguments
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.fields import Words
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.buffers import HUGE_PAGE, Array, address_of
from rnnl.hosts.records import Allocator, EmbeddedCall

ADDRESSES = 8 * (len(Arguments.types) + 1)  # how far into the entry's arguments the tensors' addresses begin


def embedded(template: Template, addresses: Sequence[int | Symbol]) -> EmbeddedCall:
    """Adds the entry's arguments to a template's image. The host may leave any of ``addresses`` as it is."""
    image = template.image
    arguments = image.add(Words([*[0] * (ADDRESSES // 8), *addresses]))
    pointers = sorted(set(image.pointers))
    return new(
        EmbeddedCall,
        entry=template.entry,
        image=image,
        image_bytes=image.words().nbytes,
        pointers=struct.pack(f"{len(pointers)}q", *pointers),
        pointer_count=len(pointers),
        arguments=arguments,
    )


def offset_of_address(call: EmbeddedCall, position: int) -> int:
    """Where a call's image has the address of one of its tensors."""
    return call.arguments + ADDRESSES + 8 * position


def allocator() -> Allocator:
    allocate, free = system.host.memory_functions()
    return new(Allocator, allocate=allocate, free=free, advise=system.host.page_advice())


def trim(block: Array) -> None:
    """``embedding.trim`` for a block from ``buffers.allocate``, once it is filled."""
    advise = system.host.page_advice()
    if advise and block.size >= HUGE_PAGE // 8:
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(compiled("embedding", "trim").address)
        function(advise, address_of(block), block.size, *byte_bounds(cast(Array, block.base)))


@functools.cache
def compiled(module: str, name: str) -> Symbol:
    """A native function of a module in ``hosts``, which is imported only if the cache lacks it."""
    return jit.load(name_of(module, name), (), lambda: kernels.lowered(f"rnnl.hosts.{module}", name))


def name_of(module: str, name: str) -> str:
    """That of a native function in the cache."""
    return f"host {module}.{name} {jit.digest_of(Path(__file__).parent)}"
