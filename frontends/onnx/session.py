"""InferenceSession: that of ONNX Runtime, with the recurrent nodes on rnnl."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from rnnl.base.errors import InvalidArguments
from rnnl.base.lazy import lazy
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks
from rnnl.frontends.migrations.names import rehome
from rnnl.frontends.model import files
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx import declared, int8, options, releases
from rnnl.frontends.onnx.opening import Opening
from rnnl.frontends.onnx.quantizing import SessionSubject
from rnnl.frontends.onnx.replacing import Replacement
from rnnl.frontends.onnx.sources import Source, StoredModel
from rnnl.frontends.quantize import driver


class InferenceSession(options.StockSession):
    """Made and run like ``onnxruntime.InferenceSession``, whose methods it has. ``model`` may be a ModelProto too."""

    _opening: Opening
    _stored: StoredModel | None = None  # for the next opening only, which otherwise reads the path or the bytes
    _is_adopted = False  # it was made as a stock session, under ``enable``
    _arguments: tuple[Any, ...]  # the providers, their options, and the optimizers that are turned off
    _has_stock_outputs = False

    def __init__(
        self,
        model: Source | onnx.ModelProto | None = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        releases.minor_version()  # which refuses an old release
        source = kwargs.pop("path_or_bytes", None) if model is None else model
        source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        super().__init__(source, sess_options, providers, provider_options, **kwargs)

    @property
    def replaced(self) -> list[str]:
        """The names of the nodes that run on rnnl, in subgraphs too. One without a name goes by its first output."""
        return [replacement.name for replacement in self._replacements]

    @property
    def report(self) -> Report | None:
        """What ``quantize`` measured, if it made this model and its int8 nodes run on rnnl."""
        report = int8.report_in(self.get_modelmeta().custom_metadata_map)
        claimed = sum("int8" in row.precision.values() for row in report.layers) if report else 0
        return report if claimed <= sum(bool(node.layer.scales) for node in self._replacements) else None

    def quantize(
        self, feeds: Iterable[Mapping[str, Any]], *, max_error: float = 0.05, outputs: Sequence[str] | None = None
    ) -> InferenceSession:
        """A session whose replaced nodes are int8 as far as ``max_error`` allows, with the options of this one.

        ``feeds`` are the inputs of typical runs. ``max_error`` bounds the relative L2 error over all of them, of the
        float outputs that ``outputs`` names, or of all. The new session's ``report`` has what was measured.
        """
        self._check_has_nodes("quantize")
        return driver.quantize(SessionSubject(self, outputs), feeds, max_error)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as one standard ONNX file. The path holds the old file or the new one, never a part."""
        stored = self._opening.model()
        files.write_atomically(path, stored.whole(stored.outline))

    def export(
        self, stem: str | os.PathLike[str], *, targets: Iterable[str] | None = None, threads: int | None = None
    ) -> None:
        """Write ``STEM.onnx``, and ``STEM.o`` for its library of custom operators, with which it needs no Python.

        ``targets`` are as for ``Model.export``. The work is divided for ``threads``, by default as many as here.
        """
        self._check_has_nodes("export")
        engine = options.engine_for(self._opening.settings) if threads is None else Engine("cpu", threads=threads)
        sources = [] if isinstance(source := self._opening.source, bytes) else [source]
        forks.imported("rnnl.frontends.onnx.exporting").export(stem, self._exported, sources, targets, engine.threads)

    def get_outputs(self) -> Sequence[Any]:
        """The outputs, as a stock session declares them."""
        if self._replacements and not self._has_stock_outputs:
            outputs = declared.stock_outputs(super().get_outputs(), self._opening.model(), self._opening.settings)
            self._outputs_meta, self._has_stock_outputs = outputs, True
        return super().get_outputs()  # type: ignore[no-any-return]

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Open the same model again with these. They decide whether its nodes are replaced."""
        stored = None if self._is_adopted or not self._opening.is_named_by(self) else self._opening.stored
        if stored and not stored.is_in(self._opening.source):
            stored.check()  # before the session is given up
        self._stored = stored
        try:
            super().set_providers(providers, provider_options)
        finally:
            del self._stored

    @property
    def _replacements(self) -> list[Replacement]:
        return self._opening.replacements

    @property
    def _left(self) -> list[tuple[str, str]]:
        return self._opening.left

    @lazy
    def _model_bytes(self) -> bytes:
        """Libraries open a model again by this attribute of ONNX Runtime's, which only an int8 session lacks."""
        stored = self._opening.model()
        return stored.whole(stored.outline)

    def _create_inference_session(self, providers: Any, *others: Any, **keywords: Any) -> None:
        """ONNX Runtime's step that opens the model, at first and for other providers."""
        opening = Opening(self, self._stored)
        opening.open(
            self, providers, functools.partial(super()._create_inference_session, providers, *others, **keywords)
        )
        self._opening, self._arguments, self._has_stock_outputs = opening, (providers, *others), False
        if self._is_adopted and opening.stored and not opening.replacements:
            opening.stored.close()  # a program may have more sessions than it may open files

    def _check_has_nodes(self, purpose: str) -> None:
        if not self._replacements:
            reasons = "".join(f"; {name} stays with ONNX Runtime: {why}" for name, why in self._left)
            raise InvalidArguments(f"session: it has no node on rnnl to {purpose}{reasons}")

    def _exported(self, domain: str) -> tuple[bytes, list[Replacement]]:
        """The whole model, whose replaced nodes are of this domain, and those nodes. Their keys count from 0."""
        stored = self._opening.model()
        replacer = self._opening.replacer()
        outline = replacer.rewritten(range(len(replacer.replacements)), domain)
        return stored.whole(outline), replacer.replacements

    def _with_layers(self, layers: Mapping[int, Layer], report: Report | None = None) -> InferenceSession:
        """A new session, in which the nodes of these numbers have these layers."""
        stored = self._opening.model()
        session = InferenceSession.__new__(InferenceSession)
        session._stored = stored.edited(int8.written(stored.outline, layers, report))
        keywords = dict(zip(("providers", "provider_options", "disabled_optimizers"), self._arguments))
        keywords |= {"enable_fallback": self._enable_fallback, "read_config_from_model": self._read_config_from_model}
        InferenceSession.__init__(session, b"", self._sess_options_initial, **keywords)
        del session._model_bytes, session._stored
        return session


rehome(InferenceSession, "rnnl.frontends.onnx")
