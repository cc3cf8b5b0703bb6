"""Checks of what the buffers hold: the lengths or the mask, the resets, and the workspace's stamp.

Contents may change between the runs of a bound call, so these happen on every run.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.tensors import VALIDITY, Extent
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.plan import Run
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.memory import Memory, array_of

STAMP_BYTES = 64  # at the head of a workspace; a whole cache line, so that what follows stays aligned
_MAGIC = b"rnnl.ws1"
_WORD, _TAPE_WORD = 8, 2
# Arbitrary odd numbers.
BY_STEP, BY_BATCH = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
MIXERS = (0x3C6EF372FE94F82B, 0x510E527FADE682D1)
_CAUSES = (  # of a difference in each word of the stamp
    "one that no forward pass has filled",
    "one filled for another cell, direction, dims, flags or checkpoint interval",
    "one filled by another implementation; give the forward descriptor as the hint",
    "one filled for other seq_lengths, another mask or other resets",
)


class Validity(NamedTuple):
    """Private, checked and dense copies."""

    steps: Array | None = None  # the lengths, or the mask
    resets: Array | None = None


class Contents:
    """Wraps a back end's work."""

    def __init__(self, operation: Operation, tape_format: str, extent: Extent) -> None:
        self._prop_kind, self._steps = operation.desc.prop_kind, extent.steps
        self._names = [name for name in VALIDITY if name in operation.desc.tensors]
        self._needs_tape = bool(tape_format)
        self.is_idle = self._prop_kind == "forward_inference" and not self._names  # there is nothing to check
        if self._prop_kind != "forward_inference":
            self._stamp, self._kind = stamp_of(operation, tape_format, extent), validity_kind(operation)

    def guard(self, memories: Mapping[str, Memory], work: Callable[[Validity], None]) -> Run:
        given = {name: array_of(memories[name]) for name in self._names}
        if self._prop_kind == "forward_inference":
            return lambda: work(self._read(given))
        head = array_of(memories["workspace"])[: len(_CAUSES) * _WORD].data
        nothing, plain_stamp = Validity(), self._stamp + _word(0)

        def train() -> None:
            validity, stamp = nothing, plain_stamp
            if given:
                validity = self._read(given)
                stamp = self._stamp + _word(self._kind + digest(validity))
            if self._prop_kind == "backward":
                if head != stamp:
                    self._check(head.tobytes(), stamp)
                work(validity)
            else:
                head[0] = 0  # an interrupted pass leaves no stamp
                work(validity)
                head[:] = stamp

        return train

    def _read(self, given: Mapping[str, Array]) -> Validity:
        resets = np.not_equal(given["resets"], 0, order="C") if "resets" in given else None
        if "seq_lengths" not in given:
            return Validity(np.not_equal(given["mask"], 0) if "mask" in given else None, resets)
        lengths = given["seq_lengths"].astype(np.int64)
        if lengths.size and lengths.view(np.uint64).max() > self._steps:  # negative ones are huge as unsigned
            row = int(np.argmax((lengths < 0) | (lengths > self._steps)))
            raise bad_length(lengths[row], row, self._steps)
        return Validity(lengths, resets)

    def _check(self, found: bytes, stamp: bytes) -> None:
        for word in range(len(_CAUSES)):
            part = slice(word * _WORD, (word + 1) * _WORD)
            if found[part] != stamp[part] and (word != _TAPE_WORD or self._needs_tape):
                raise stale_workspace(word)


def stamp_of(operation: Operation, tape_format: str, extent: Extent) -> bytes:
    """All the words of a stamp but the last, which digests the lengths or the mask, and the resets."""
    desc = operation.desc
    repeats = bool(desc.tensors.keys() & {"seq_lengths", "mask"}) and "masked_output_repeat" in desc.flags
    problem = (operation.graph.digest, desc.direction, extent[2:], repeats, operation.interval)
    number = (
        int.from_bytes(_digest(repr(problem).encode()), "little") + extent.steps * BY_STEP + extent.batch * BY_BATCH
    )
    return _MAGIC + _word(number) + _digest(tape_format.encode())


def validity_kind(operation: Operation) -> int:
    """What the last word of a stamp starts from."""
    return ("seq_lengths" in operation.desc.tensors) + 2 * ("mask" in operation.desc.tensors)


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
