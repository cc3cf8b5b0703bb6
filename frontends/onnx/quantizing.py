"""The most int8 in a session's nodes that a bound on the whole model's outputs allows."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx import int8
from rnnl.frontends.quantize.search import Choice, Progress, Search, checked_bound, outputs_distance, progress_bar

if TYPE_CHECKING:
    from rnnl.frontends.onnx.session import InferenceSession

_Feed = dict[str, Any]

_SAME_STATE = 1e-3  # the relative distance within which an input is taken for an output of the run before


def quantize(session: InferenceSession, feeds: Iterable[Mapping[str, Any]], max_error: float) -> InferenceSession:
    layers = [it.layer for it in session._replacements]
    if any(layer.scales for layer in layers):
        raise InvalidArguments("session: it is int8 already; quantize the original")
    if not all(np.isfinite(array).all() for layer in layers for array in layer.weights.values()):
        raise InvalidArguments("session: some of its recurrent weights are NaN or infinite")
    max_error, inputs = checked_bound(max_error), list(_checked(feeds))
    if not inputs:
        raise mismatch("feeds", "at least one", "none")
    with progress_bar() as progress:
        search = _Search(session, inputs, progress)
        choice = search.best(max_error)
        report = search.report_by_layers_alone(choice, max_error)
    if not any(choice):
        least = f"the least error reached is {search.least_error():.3g}"
        warnings.warn(f"no product can be int8 within max_error = {max_error:g}, so none is: {least}", stacklevel=3)
    small = search.session(choice, report)
    if any(choice) and (drift := _error_along_stream(session, small, inputs)) > max(max_error, report.error):
        warnings.warn(
            f"the error is {report.error:.3g} on single runs, but it drifts to {drift:.3g} when the int8 model carries "
            "its own states along the feeds: lower max_error",
            stacklevel=3,
        )
    return small


def _error_along_stream(original: InferenceSession, small: InferenceSession, feeds: Sequence[_Feed]) -> float:
    """Where a feed holds an output of the original's previous run, the int8 model gets its own output instead."""
    got: list[Array] = []
    wanted: list[Array] = []
    previous: list[tuple[Any, Any]] = []
    for feed in feeds:
        states = {
            name: ours for name, value in feed.items() for theirs, ours in previous if _is_fed_back(theirs, value)
        }
        their_outputs = original.run(None, feed)
        our_outputs = small.run(None, feed | states)
        previous = list(zip(their_outputs, our_outputs))
        wanted += floats_in(their_outputs)
        got += floats_in(our_outputs)
    return outputs_distance(got, wanted)


def _is_fed_back(output: Any, value: Any) -> bool:
    if not (isinstance(output, np.ndarray) and isinstance(value, np.ndarray) and output.dtype.kind == "f"):
        return False
    if (output.shape, output.dtype) != (value.shape, value.dtype) or not output.any():
        return False
    return outputs_distance(list(floats_in(value)), list(floats_in(output))) < _SAME_STATE


def floats_in(value: Any) -> Iterator[Array]:
    """Flattened, from a run's outputs, which may be sequences and maps too."""
    if isinstance(value, Mapping | list):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from floats_in(member)
    elif isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        yield np.array(value, np.float64).ravel()


class _Search(Search):
    """Each trial opens the very model that would be saved. A node that no feed reaches stays in f32."""

    def __init__(self, base: InferenceSession, feeds: list[_Feed], progress: Progress) -> None:
        self._base, self._feeds, self._progress = base, feeds, progress
        progress(len(feeds), 0)
        fresh = base._with({})
        self._wanted = self._outputs(fresh)
        if any(np.isnan(y).any() for y in self._wanted) or not any(y[np.isfinite(y)].any() for y in self._wanted):
            raise InvalidArguments("feeds: the model's float outputs on them are NaN, all zero or absent")
        self._reached = [it for it, ran in zip(base._replacements, fresh._nodes.have_run(), strict=True) if ran]
        if not self._reached:
            raise InvalidArguments(f"feeds: none of them reaches a node on rnnl, which are {base.replaced}")
        layers = [replacement.layer for replacement in self._reached]
        self._groups = _sharing_groups(layers)
        super().__init__(layers, len(feeds), progress)

    def session(self, choice: Choice, report: Report | None = None) -> InferenceSession:
        return self._base._with({it.number: layer for it, layer in zip(self._reached, self.layers(choice))}, report)

    def _changed(self, choice: Choice, position: int, level: int) -> Choice:
        """Nodes that share a matrix change together, or the file would hold it in both types."""
        return tuple(level if group == self._groups[position] else old for group, old in zip(self._groups, choice))

    def _error_of(self, choice: Choice) -> float:
        return outputs_distance(self._outputs(self.session(choice)), self._wanted)

    def _outputs(self, session: InferenceSession) -> list[Array]:
        outputs: list[Array] = []
        for feed in self._feeds:
            outputs += floats_in(session.run(None, feed))
            self._progress(0, 1)
        return outputs


def _sharing_groups(layers: Sequence[Layer]) -> list[int]:
    """A number for each layer, which is the same for those that a chain of shared matrices joins."""
    groups = list(range(len(layers)))
    first_users: dict[object, int] = {}
    for position, layer in enumerate(layers):
        for name in layer.matrices:
            first_user = first_users.setdefault(int8.fingerprint(layer, name), position)
            old, new = groups[position], groups[first_user]
            groups = [new if group == old else group for group in groups]
    return groups


def _checked(feeds: Any) -> Iterator[_Feed]:
    """Copies, as a generator may yield the same buffers again and again."""
    if isinstance(feeds, Mapping) or not isinstance(feeds, Iterable):
        raise mismatch("feeds", "a list of input dicts; a single one goes in a list", type(feeds).__name__)
    for position, feed in enumerate(feeds):
        if not isinstance(feed, Mapping):
            raise mismatch(f"feeds[{position}]", "a dict of inputs", type(feed).__name__)
        yield {
            name: copy.deepcopy(it.numpy() if isinstance(it, onnxruntime.OrtValue) else it) for name, it in feed.items()
        }
