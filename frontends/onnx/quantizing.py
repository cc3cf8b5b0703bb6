"""An InferenceSession as a subject of the quantizer. The error is that of the whole model's outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import onnxruntime

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx import int8
from rnnl.frontends.onnx.replacing import Replacement
from rnnl.frontends.quantize.driver import Subject
from rnnl.frontends.quantize.search import outputs_distance

_Feed = dict[str, Any]

_SAME_STATE = 1e-3  # the relative distance within which an input is taken for an output of the run before


class _Session(Protocol):
    """What the quantizer needs of an InferenceSession."""

    _replacements: list[Replacement]

    def run(self, output_names: None, input_feed: _Feed, /) -> list[Any]: ...

    def _have_run(self) -> Sequence[bool]: ...

    def _with_layers(self, layers: Mapping[int, Layer], report: Report | None = None) -> Self: ...


_SessionT = TypeVar("_SessionT", bound=_Session)


class SessionSubject(Subject[_SessionT, _Feed]):
    """Each trial opens the very model that would be saved. A node that no feed reaches stays in f32."""

    name = "session"
    samples_name = "feeds"

    def __init__(self, session: _SessionT) -> None:
        self._session = session
        self._reached: list[Replacement] = []
        self.known_layers = [replacement.layer for replacement in session._replacements]

    def checked(self, samples: Any) -> list[_Feed]:
        if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
            raise mismatch("feeds", "a list of input dicts; a single one goes in a list", type(samples).__name__)
        return [_copy_of_feed(f"feeds[{position}]", feed) for position, feed in enumerate(samples)]

    def reference(self) -> _SessionT:
        """A new session, in which no node has run yet."""
        return self._session._with_layers({})

    def outputs(self, model: _SessionT, sample: _Feed) -> Iterator[Array]:
        return floats_in(model.run(None, sample))

    def layers(self, reference: _SessionT) -> list[Layer]:
        replacements = self._session._replacements
        self._reached = [node for node, has_run in zip(replacements, reference._have_run(), strict=True) if has_run]
        if not self._reached:
            names = [node.name for node in replacements]
            raise InvalidArguments(f"feeds: none of them reaches a node on rnnl, which are {names}")
        return [node.layer for node in self._reached]

    def groups(self, layers: Sequence[Layer]) -> list[int]:
        """The same number for layers that shared matrices join, or the file would hold a matrix in both types."""
        groups = list(range(len(layers)))
        first_users: dict[object, int] = {}
        for position, layer in enumerate(layers):
            for name in layer.matrices:
                first_user = first_users.setdefault(int8.fingerprint(layer, name), position)
                old, new = groups[position], groups[first_user]
                groups = [new if group == old else group for group in groups]
        return groups

    def with_layers(self, layers: Sequence[Layer], report: Report | None = None) -> _SessionT:
        return self._session._with_layers({node.number: layer for node, layer in zip(self._reached, layers)}, report)

    def drift_warnings(
        self, quantized: _SessionT, layers: Sequence[Layer], samples: Sequence[_Feed], report: Report
    ) -> Iterator[str]:
        drift = _error_along_stream(self._session, quantized, samples)
        if drift > max(report.max_error, report.error):
            yield (
                f"the error is {report.error:.3g} on single runs, but it drifts to {drift:.3g} when the int8 model "
                "carries its own states along the feeds: lower max_error"
            )


def _copy_of_feed(name: str, feed: Any) -> _Feed:
    if not isinstance(feed, Mapping):
        raise mismatch(name, "a dict of inputs", type(feed).__name__)
    return {
        key: copy.deepcopy(value.numpy() if isinstance(value, onnxruntime.OrtValue) else value)
        for key, value in feed.items()
    }


def _error_along_stream(original: _Session, quantized: _Session, feeds: Sequence[_Feed]) -> float:
    """The error when the int8 model gets its own output wherever a feed holds one of the original's previous run."""
    got: list[Array] = []
    wanted: list[Array] = []
    previous: list[tuple[Any, Any]] = []
    for feed in feeds:
        states = {
            name: ours for name, value in feed.items() for theirs, ours in previous if _is_fed_back(theirs, value)
        }
        their_outputs = original.run(None, feed)
        our_outputs = quantized.run(None, feed | states)
        previous = list(zip(their_outputs, our_outputs))
        wanted += floats_in(their_outputs)
        got += floats_in(our_outputs)
    return outputs_distance(got, wanted)


def _is_fed_back(output: Any, value: Any) -> bool:
    if not (isinstance(output, np.ndarray) and isinstance(value, np.ndarray) and output.dtype.kind == "f"):
        return False
    if (output.shape, output.dtype) != (value.shape, value.dtype) or not output.any():
        return False
    return outputs_distance(floats_in(value), floats_in(output)) < _SAME_STATE


def floats_in(value: Any) -> Iterator[Array]:
    """The float arrays, flattened, among a run's outputs, which may be sequences and maps too."""
    if isinstance(value, Mapping | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from floats_in(member)
    elif isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        yield np.array(value, np.float64).ravel()
