"""InferenceSession: that of ONNX Runtime, with the recurrent nodes on rnnl."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.engines.system import forks
from rnnl.frontends.importers.onnx.graph import Graph
from rnnl.frontends.importers.onnx.node import OPERATORS
from rnnl.frontends.migrations.names import rehome
from rnnl.frontends.model import files
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx import int8, options, sources
from rnnl.frontends.onnx.quantizing import SessionSubject
from rnnl.frontends.onnx.replacing import Replacement, Replacer
from rnnl.frontends.onnx.sources import Source
from rnnl.frontends.onnx.supplied import Supplied, awaiting
from rnnl.frontends.quantize import driver
from rnnl.hosts.onnxruntime import problems
from rnnl.primitives import verbose

_WHOLE = "the model"


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Made and run like ``onnxruntime.InferenceSession``, whose methods it has. ``model`` may be a ModelProto too."""

    def __init__(
        self,
        model: Source | onnx.ModelProto | None = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self._minor = options.minor_version()
        source = kwargs.pop("path_or_bytes", None) if model is None else model
        self._source: Source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        self._given_options = sess_options
        self._keywords = kwargs
        self._open(providers, provider_options)

    @property
    def replaced(self) -> list[str]:
        """The names of the nodes that run on rnnl, in subgraphs too. One without a name goes by its first output."""
        return [replacement.name for replacement in self._replacements]

    @property
    def report(self) -> Report | None:
        """What ``quantize`` measured, if it made this model."""
        return int8.report_in(self.get_modelmeta().custom_metadata_map)

    def quantize(self, feeds: Iterable[Mapping[str, Any]], *, max_error: float = 0.05) -> InferenceSession:
        """A session whose replaced nodes are int8 as far as ``max_error`` allows, with the options of this one.

        ``feeds`` are the inputs of typical runs. ``max_error`` bounds the relative L2 error of all the model's float
        outputs, over all of them. The new session's ``report`` has what was measured.
        """
        if not self._replacements:
            reasons = "".join(f"; {name} stays with ONNX Runtime: {why}" for name, why in self._left)
            raise InvalidArguments(f"session: it has no node on rnnl to quantize{reasons}")
        return driver.quantize(SessionSubject(self), feeds, max_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one standard ONNX file. The path holds the old file or the new one, never a part."""
        if self._replacements:
            model = sources.parsed(self._whole)
            supplied = self._supplied
        else:
            model = sources.parsed(self._source)
            supplied = Supplied(self.get_session_options(), model)
            sources.embed_external_data(model, self._source, supplied)
        sources.embed_overrides(model, supplied)
        files.write_atomically(path, model.SerializeToString())

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Open the model again with these. They decide whether its nodes are replaced."""
        falls_back = self._enable_fallback
        self._open(providers, provider_options)
        self._enable_fallback: bool = falls_back

    def _have_run(self) -> Sequence[bool]:
        """For each replaced node, whether any run has reached it."""
        return self._nodes.have_run()

    def _with_layers(self, layers: Mapping[int, Layer], report: Report | None = None) -> InferenceSession:
        """A new session, in which the nodes of these numbers have these layers."""
        whole = int8.written(self._whole, layers, report)
        source = awaiting(whole, self._supplied.awaited)
        session = InferenceSession(source, self._given_options, *self._placement, **self._keywords)
        session._whole = session._model_bytes = whole  # without the f32 tensors that only the options ask for
        return session

    def _open(self, *placement: Any) -> None:
        failure = None
        left: list[tuple[str, str]] = []  # the name of each node that stays with ONNX Runtime, and the reason
        if isinstance(self._source, str | bytes | os.PathLike):
            try:
                if self._open_with_rnnl(self._source, placement, left):
                    self._record(placement, left)
                    return
            except Unimplemented as error:
                left.append((_WHOLE, str(error)))
            except Exception as error:  # ONNX Runtime's errors have no base of their own
                failure = f"opening it with rnnl's nodes failed: {error}"
                left.append((_WHOLE, failure))
        super().__init__(self._source, self._given_options, *placement, **self._keywords)  # which names a bad model
        self._replacements: list[Replacement] = []
        self._record(placement, left)
        if failure:
            warnings.warn(f"the whole model stays with ONNX Runtime, as {failure}", RuntimeWarning, stacklevel=3)

    def _open_with_rnnl(self, source: Source, placement: tuple[Any, ...], left: list[tuple[str, str]]) -> bool:
        """Whether the session is now open with some nodes on rnnl. ``left`` gets the recurrent nodes that are not."""
        settings = onnxruntime.SessionOptions() if self._given_options is None else self._given_options
        model = sources.parsed(source)
        if not any(node.op in OPERATORS for node in Graph(model).nodes):
            return False
        options.check_providers(settings, placement[0])
        problems.operator()  # which says if this system cannot have one
        supplied = Supplied(settings, model)
        sources.embed_external_data(model, source, supplied)
        whole = model.SerializeToString()
        replacer = Replacer(Graph(model), options.engine_for(settings), supplied)
        left[:] = replacer.left
        if not replacer.replacements:
            return False
        node_problems = [replacement.problem for replacement in replacer.replacements]
        nodes = problems.Nodes(node_problems, settings, self._minor, options.threads_spin(settings))
        rewritten = awaiting(replacer.rewritten(nodes.keys), supplied.awaited)
        with forks.undisturbed():  # ONNX Runtime calls back for its kernels, and could not take an exception
            super().__init__(rewritten, settings, *placement, **self._keywords)
        weakref.finalize(self._sess, id, nodes).atexit = False  # a binding, or a run under way, may outlive this object
        if settings.optimized_model_filepath:  # the file now has nodes that only this object can run, so rewrite it
            onnxruntime.InferenceSession(source, settings, *placement, **self._keywords)
        self._whole: bytes = source if isinstance(source, bytes) and source == whole else whole
        self._supplied: Supplied = supplied
        self._replacements = replacer.replacements
        self._nodes = nodes
        self._remember(source)
        return True

    def _remember(self, source: Source) -> None:
        """Libraries open the model again by these attributes of ONNX Runtime's, so they must not show rnnl's nodes."""
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options_initial = self._given_options

    def _record(self, placement: tuple[Any, ...], left: list[tuple[str, str]]) -> None:
        self._placement = placement
        self._left = left
        if verbose.level():
            for node in self._replacements:
                verbose.report("onnx:replaced", node.problem.plan.name, node.name, repr(node.layer))
            for name, reason in left:
                verbose.report("onnx:left", "onnxruntime", name, " ".join(reason.split()))


rehome(InferenceSession, "rnnl.frontends.onnx")
