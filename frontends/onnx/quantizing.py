"""An InferenceSession as a subject of the quantizer. The error is that of the whole model's outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import onnxruntime

from rnnl.base.errors import Error, InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.node import QUANTIZED
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx import int8
from rnnl.frontends.onnx.opening import Opening
from rnnl.frontends.onnx.replacing import Replacement
from rnnl.frontends.quantize.driver import Subject
from rnnl.frontends.quantize.search import outputs_distance
from rnnl.hosts.onnxruntime.problems import Nodes, Problem

_Feed = dict[str, Any]

_SAME_STATE = 1e-3  # the relative distance within which an input is taken for an output of the run before


class _Session(Protocol):
    """What the quantizer needs of an InferenceSession."""

    _opening: Opening
    _outputs_meta: Sequence[Any]

    def run(self, output_names: list[str] | None, input_feed: _Feed, /) -> list[Any]: ...

    def _with_layers(self, layers: Mapping[int, Layer], report: Report | None = None) -> Self: ...


_SessionT = TypeVar("_SessionT", bound=_Session)


class SessionSubject(Subject[_SessionT, _Feed]):
    """All trials run in one session, whose nodes get other weights. A node that no feed reaches stays in f32."""

    name = "session"
    samples_name = "feeds"

    def __init__(self, session: _SessionT, outputs: Any) -> None:
        self._session = session
        self._names = [output.name for output in session._outputs_meta]
        self._outputs = self._names if outputs is None else _checked_outputs(outputs, session._outputs_meta)
        self._replacer = session._opening.replacer()
        self._reached: list[Replacement] = []
        self._problems: dict[tuple[int, Layer], Problem] = {}
        self._trials: _SessionT | None = None
        # The nodes that ONNX Runtime has quantized stay as they are.
        self._floats = {node.number: node for node in self._replacer.replacements if node.op != QUANTIZED}
        if self._replacer.replacements and not self._floats:
            raise InvalidArguments("session: it is int8 already; quantize the original")
        self.known_layers = [node.layer for node in self._floats.values()]

    def checked(self, samples: Any) -> list[_Feed]:
        if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
            raise mismatch("feeds", "a list of input dicts; a single one goes in a list", type(samples).__name__)
        return [_copy_of_feed(f"feeds[{position}]", feed) for position, feed in enumerate(samples)]

    def reference(self) -> _SessionT:
        """A new session, in which no node has run yet."""
        self._trials = self._session._with_layers({})
        return self._trials

    def outputs(self, model: _SessionT, sample: _Feed) -> Iterator[Array]:
        return floats_in(model.run(self._outputs, sample))

    def layers(self, reference: _SessionT) -> list[Layer]:
        replacements = self._replacer.replacements
        have_run = _nodes_of(reference).have_run()
        reached = (node for node, has_run in zip(replacements, have_run, strict=True) if has_run)
        self._reached = [node for node in reached if node.number in self._floats]
        if not self._reached:
            names = [node.name for node in self._floats.values()]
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
        chosen = {node.number: layer for node, layer in zip(self._reached, layers)}
        if report or not self._trials:
            self._trials = None  # whose memory the result can use
            return self._session._with_layers(chosen, report)
        problems = [self._problem(node, chosen.get(node.number, node.layer)) for node in self._replacer.replacements]
        _nodes_of(self._trials).run_as(self._trials._opening.nodes_of(problems))
        return self._trials

    def drift_warnings(
        self, quantized: _SessionT, layers: Sequence[Layer], samples: Sequence[_Feed], report: Report
    ) -> Iterator[str]:
        drift = _error_along_stream(self._session, quantized, samples, list(map(self._names.index, self._outputs)))
        if drift > max(report.max_error, report.error):
            yield (
                f"the error is {report.error:.3g} on single runs, but it drifts to {drift:.3g} when the int8 model "
                "carries its own states along the feeds: lower max_error"
            )

    def _problem(self, node: Replacement, layer: Layer) -> Problem:
        if (node.number, layer) not in self._problems:
            self._problems[node.number, layer] = self._replacer.replacement(node.number, layer).problem
        return self._problems[node.number, layer]


def _nodes_of(session: _Session) -> Nodes:
    if not session._opening.nodes:
        raise Error(f"session: its nodes were not replaced when it was opened again: {session._opening.left}")
    return session._opening.nodes


def _checked_outputs(names: Any, outputs: Sequence[Any]) -> list[str]:
    floats = [output.name for output in outputs if "float" in output.type or "double" in output.type]
    chosen = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not chosen or not all(isinstance(name, str) and name in floats for name in chosen):
        raise mismatch("outputs", f"a list of names among the model's float outputs {floats}", repr(chosen or names))
    return list(dict.fromkeys(chosen))


def _copy_of_feed(name: str, feed: Any) -> _Feed:
    if not isinstance(feed, Mapping):
        raise mismatch(name, "a dict of inputs", type(feed).__name__)
    return {
        key: copy.deepcopy(value.numpy() if isinstance(value, onnxruntime.OrtValue) else value)
        for key, value in feed.items()
    }


def _error_along_stream(
    original: _Session, quantized: _Session, feeds: Sequence[_Feed], counted: Sequence[int]
) -> float:
    """The error when the int8 model gets its own output wherever a feed holds one of the original's previous run.

    It is that of the outputs at the positions ``counted``.
    """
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
        wanted += floats_in([their_outputs[position] for position in counted])
        got += floats_in([our_outputs[position] for position in counted])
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
