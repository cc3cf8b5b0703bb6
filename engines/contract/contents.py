"""Checks of what the buffers hold: the lengths or the mask, the resets, and the workspace's stamp.

Contents may change between the runs of a bound call, so these checks happen on every run. The *stamp* is four words at
the head of a workspace, by which a backward pass knows that the right forward pass has filled it.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.tensors import VALIDITY, Extent
from rnnl.engines.contract.operation import Operation
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.memory import Memory, array_of

STAMP_BYTES = 64  # at the head of a workspace; a whole cache line, so that what follows stays aligned
_MAGIC = b"rnnl.ws1"
_WORD = 8  # bytes
_TAPE_WORD = 2  # the word of a stamp that names the tape's format
# Arbitrary odd numbers.
BY_STEP, BY_BATCH = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
MIXERS = (0x3C6EF372FE94F82B, 0x510E527FADE682D1)
_CAUSES = (  # of a difference in each word of the stamp
    "one that no forward pass has filled",
    "one filled for another cell, direction, dims, initial states, flags or checkpoint interval",
    "one filled by another implementation; give the forward descriptor as the hint",
    "one filled for other seq_lengths, another mask or other resets",
)


class Validity(NamedTuple):
    """Checked, dense copies of the arguments that say which steps count."""

    steps: Array | None = None  # the lengths, or the mask
    resets: Array | None = None


@contextlib.contextmanager
def checked_contents(
    operation: Operation, tape_format: str, extent: Extent, memories: Mapping[str, Memory]
) -> Iterator[Validity]:
    """The validity of a call on the host. Before backward's work it checks the stamp, and after forward's writes it.

    This is the definition, which the reference uses. The native entries do the same in compiled code.
    """
    validity = _read({name: array_of(memories[name]) for name in VALIDITY if name in memories}, extent.steps)
    if operation.desc.prop_kind == "forward_inference":
        yield validity
        return
    stamp = stamp_of(operation, tape_format, extent) + _word(validity_kind(operation) + digest(validity))
    head = array_of(memories["workspace"])[: len(stamp)].data
    if operation.is_backward:
        for word in range(len(_CAUSES)):
            part = slice(word * _WORD, (word + 1) * _WORD)
            if head[part] != stamp[part] and (word != _TAPE_WORD or tape_format):
                raise stale_workspace(word)
        yield validity
    else:
        head[0] = 0  # an interrupted pass leaves no stamp
        yield validity
        head[:] = stamp


def _read(given: Mapping[str, Array], steps: int) -> Validity:
    resets = np.not_equal(given["resets"], 0, order="C") if "resets" in given else None
    if "seq_lengths" not in given:
        return Validity(np.not_equal(given["mask"], 0) if "mask" in given else None, resets)
    lengths = given["seq_lengths"].astype(np.int64)
    bad_rows = np.flatnonzero((lengths < 0) | (lengths > steps))
    if bad_rows.size:
        raise bad_length(lengths[bad_rows[0]], bad_rows[0], steps)
    return Validity(lengths, resets)


def stamp_of(operation: Operation, tape_format: str, extent: Extent) -> bytes:
    """All the words of a stamp but the last, which digests the lengths or the mask, and the resets."""
    desc = operation.desc
    repeats = bool(operation.tensors.keys() & {"seq_lengths", "mask"}) and "masked_output_repeat" in desc.flags
    initial = [state.source in operation.tensors for state in operation.graph.states]
    problem = (operation.graph.digest, desc.direction, extent[2:], repeats, operation.interval, initial)
    number = int.from_bytes(_digest(repr(problem).encode()), "little")
    number += extent.steps * BY_STEP + extent.batch * BY_BATCH
    return _MAGIC + _word(number) + _digest(tape_format.encode())


def validity_kind(operation: Operation) -> int:
    """The number to which ``digest`` is added for the last word of a stamp: 1 with lengths, 2 with a mask, else 0."""
    if "seq_lengths" in operation.tensors:
        return 1
    return 2 if "mask" in operation.tensors else 0


def digest(validity: Validity) -> int:
    """The sum of the elements, each times a scramble of its position, which compiled code can add up in any order."""
    total = 0
    for parity, values in enumerate(validity):
        if values is not None:
            mixed = (2 * np.arange(values.size) + parity + 1) * MIXERS[0]
            mixed = (mixed ^ (mixed >> 32)) * MIXERS[1]
            total += int(((mixed ^ (mixed >> 32)) * values.ravel()).sum())
    return total


def _word(number: int) -> bytes:
    return (number % 2**64).to_bytes(_WORD, "little")


def stale_workspace(word: int) -> InvalidArguments:
    return mismatch("workspace", "one filled by forward_training of this problem", _CAUSES[word])


def bad_length(length: int, row: int, steps: int) -> InvalidArguments:
    return mismatch("seq_lengths", f"lengths from 0 to T = {steps}", f"{length} in row {row}")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
