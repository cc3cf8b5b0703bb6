"""Checks of what the buffers hold: the lengths or the mask, and the workspace's stamp.

Contents may change between the runs of a bound call, so these happen on every run.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping

import numpy as np

from rnnl.cells.errors import InvalidArguments, mismatch
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import VALIDITY, Sizes
from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.memory import Memory, array_of
from rnnl.engines.runtime.plan import Run

STAMP_BYTES = 64  # at the head of a workspace; a whole cache line, so that what follows stays aligned
_MAGIC = b"rnnl.ws1"
_WORD, _TAPE_WORD = 8, 2
_CAUSES = (  # of a difference in each word of the stamp
    "one that no forward pass has filled",
    "one filled for another cell, direction, dims, flags or checkpoint interval",
    "one filled by another implementation; give the forward descriptor as the hint",
    "one filled for other seq_lengths or another mask",
)


class Contents:
    """Wraps a back end's work, which is given a private, checked copy of the lengths or the mask, or None."""

    def __init__(self, desc: RnnDesc, attr: Attributes, tape_format: str, sizes: Sizes) -> None:
        self._prop_kind, self._steps = desc.prop_kind, sizes.steps
        tensors = desc.tensors
        self._validity = next((name for name in VALIDITY if name in tensors), None)
        self._needs_tape = bool(tape_format)
        self.is_idle = desc.prop_kind == "forward_inference" and not self._validity  # there is nothing to check
        if desc.prop_kind != "forward_inference":
            self._stamp = stamp_of(desc, attr, tape_format, sizes)

    def guard(self, memories: Mapping[str, Memory], work: Callable[[Array | None], None]) -> Run:
        validity = array_of(memories[self._validity]) if self._validity else None
        if self._prop_kind == "forward_inference":
            return (lambda: work(None)) if validity is None else (lambda: work(self._read(validity)))
        head = array_of(memories["workspace"])[: len(_CAUSES) * _WORD].data

        def train() -> None:
            valid = None if validity is None else self._read(validity)
            stamp = self._stamp + (bytes(8) if valid is None else _digest(valid.tobytes()))
            if self._prop_kind == "backward":
                if head != stamp:
                    self._check(head.tobytes(), stamp)
                work(valid)
            else:
                head[0] = 0  # an interrupted pass leaves no stamp
                work(valid)
                head[:] = stamp

        return train

    def _read(self, validity: Array) -> Array:
        if self._validity == "mask":
            return np.not_equal(validity, 0)
        lengths = validity.astype(np.int64)
        if lengths.size and lengths.view(np.uint64).max() > self._steps:  # negative ones are huge as unsigned
            row = int(np.argmax((lengths < 0) | (lengths > self._steps)))
            raise bad_length(lengths[row], row, self._steps)
        return lengths

    def _check(self, found: bytes, stamp: bytes) -> None:
        for word in range(len(_CAUSES)):
            part = slice(word * _WORD, (word + 1) * _WORD)
            if found[part] != stamp[part] and (word != _TAPE_WORD or self._needs_tape):
                raise stale_workspace(word)


def stamp_of(desc: RnnDesc, attr: Attributes, tape_format: str, sizes: Sizes) -> bytes:
    """All the words of a stamp but the last, which digests the lengths or the mask."""
    repeats = bool(desc.tensors.keys() & VALIDITY) and "masked_output_repeat" in desc.flags
    problem = (problem_identity(desc), sizes, repeats, attr.checkpoint_interval)
    return _MAGIC + _digest(repr(problem).encode()) + _digest(tape_format.encode())


def stale_workspace(word: int) -> InvalidArguments:
    return mismatch("workspace", "one filled by forward_training of this problem", _CAUSES[word])


def bad_length(length: int, row: int, steps: int) -> InvalidArguments:
    return mismatch("seq_lengths", f"lengths from 0 to T = {steps}", f"{length} in row {row}")


def problem_identity(desc: RnnDesc) -> tuple[object, ...]:
    """What a forward and a backward descriptor must share, besides their sizes."""
    tensors = desc.tensors
    parts = ("weights_peephole" in tensors, "weights_projection" in tensors, tensors["src_layer"].data_type)
    return desc.cell_kind, desc.direction, desc.options._replace(beta=0.0), *parts


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
