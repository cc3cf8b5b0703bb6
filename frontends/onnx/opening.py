"""Opening a session of ONNX Runtime, of any class, with rnnl's nodes in place of the recurrent ones."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime

from rnnl.base.errors import Unimplemented
from rnnl.engines.system import forks
from rnnl.frontends.importers.onnx.node import OPERATORS
from rnnl.frontends.onnx import options, releases, wire
from rnnl.frontends.onnx.replacing import Replacement, Replacer
from rnnl.frontends.onnx.sources import Source, StoredModel
from rnnl.frontends.onnx.supplied import FOLDER_ENTRY, awaiting
from rnnl.hosts.onnxruntime import problems
from rnnl.primitives import verbose

WHOLE = "the model"
_OWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}  # whose operators need no library in the options


class Opening:
    """What became of a session's model. The layers in ``replacements`` have only shapes; ``replacer`` has values.

    ``stored`` is the model if it was read before, and otherwise that is in the session's path or bytes.
    """

    def __init__(self, session: Any, stored: StoredModel | None = None) -> None:
        self._minor = releases.minor_version()
        self.source: Source = b"" if stored and stored.is_edited else session._model_path or session._model_bytes
        self._given_options = session._sess_options_initial
        self.settings = self._given_options or onnxruntime.SessionOptions()
        self.stored = stored
        self.replacements: list[Replacement] = []
        self.left: list[tuple[str, str]] = []  # the name of each node that stays with ONNX Runtime, and the reason
        self.nodes: problems.Nodes | None = None

    def open(self, session: Any, providers: Any, create: Callable[[], None]) -> None:
        """``create`` is ONNX Runtime's own step, which opens what the session's attributes name."""
        failure = None
        try:
            self._open_with_rnnl(session, providers, create)
        except Unimplemented as error:
            self.left.append((WHOLE, str(error)))
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            failure = f"opening it with rnnl's nodes failed: {error}"
            self.left.append((WHOLE, failure))
        if not self.replacements:
            self._open_original(session, create)  # which names a bad model
        if failure:
            warnings.warn(f"the whole model stays with ONNX Runtime, as {failure}", RuntimeWarning, stacklevel=5)
        if verbose.level():
            for node in self.replacements:
                verbose.report("onnx:replaced", node.problem.plan.name, node.name, repr(node.layer))
            for name, reason in self.left:
                verbose.report("onnx:left", "onnxruntime", name, " ".join(reason.split()))

    def is_named_by(self, session: Any) -> bool:
        """Whether a session's attributes still name this model. A library may point them at another."""
        if self.stored and self.stored.is_edited:
            return True
        return bool((session._model_path or session._model_bytes) == self.source)

    def model(self) -> StoredModel:
        self.stored = self.stored or StoredModel(self.source, self.settings)
        return self.stored

    def replacer(self) -> Replacer:
        """A new one, which has read the recurrent weights."""
        stored = self.model()
        stored.check()
        replacer = Replacer(stored.graph(), options.engine_for(self.settings), stored.supplied)
        stored.check()  # as it takes an error in reading for a reason to leave a node
        return replacer

    def nodes_of(self, node_problems: list[problems.Problem], settings: Any = None) -> problems.Nodes:
        return problems.Nodes(
            node_problems, settings or self.settings, self._minor, options.threads_spin(self.settings)
        )

    def _open_with_rnnl(self, session: Any, providers: Any, create: Callable[[], None]) -> None:
        stored = self.model()
        graph = stored.graph()
        if not any(node.op in OPERATORS for node in graph.nodes):
            return
        options.check_providers(self.settings, providers)
        if any(map(stored.is_read_from, options.files_written(self.settings))):  # it would be left with rnnl's nodes
            raise Unimplemented("optimized_model_filepath overwrites it")
        problems.operator()  # which says if this system cannot have one
        stored.check()
        replacer = Replacer(graph, options.engine_for(self.settings), stored.supplied, keeps_values=False)
        self.left += replacer.left
        if not replacer.replacements:
            return
        replacer.gather_weights()
        # ONNX Runtime maps external data into memory. Only options can tell it where that of another model lies.
        can_copy = {node.proto.domain for node in graph.nodes} <= _OWN_DOMAINS
        folder = stored.data_folder()
        if folder and not (can_copy and stored.supplied.heeds_folder(as_bytes=True)):
            folder = None
        settings = options.with_entry(self.settings, FOLDER_ENTRY, str(folder)) if folder else self.settings
        nodes = self.nodes_of([replacement.problem for replacement in replacer.replacements], settings)
        outline = awaiting(replacer.rewritten(nodes.keys), stored.supplied.awaited)
        pieces = stored.pieces(outline, folder)
        as_bytes = bool(folder) and not stored.supplied.heeds_folder(as_bytes=False)
        with (
            options.as_source(wire.chunks(pieces), as_bytes) as source,
            _naming(session, source, settings),
            forks.undisturbed(),  # ONNX Runtime calls back for its kernels, and could not take an exception
        ):
            create()
        weakref.finalize(session._sess, id, nodes).atexit = False  # a binding, or a run under way, may outlive it
        if settings.optimized_model_filepath:  # only this session could run the nodes that were written there
            self._write_optimized(session, create)
        if folder:
            session._sess_options = options.copy_of(self.settings)  # as these may serve for another model
        self.replacements, self.nodes = replacer.replacements, nodes

    def _write_optimized(self, session: Any, create: Callable[[], None]) -> None:
        attributes = dict(vars(session))
        try:
            self._open_original(session, create)
        finally:
            vars(session).update(attributes)

    def _open_original(self, session: Any, create: Callable[[], None]) -> None:
        source, stored = self.source, self.stored
        if stored and not stored.is_in(source):
            source = wire.joined(stored.pieces(awaiting(stored.outline, stored.supplied.awaited)))
        session._sess_options = self._given_options
        with _naming(session, source, self._given_options):
            create()


@contextlib.contextmanager
def _naming(session: Any, source: Source, settings: Any) -> Iterator[None]:
    """Libraries open the model again by these attributes of ONNX Runtime's, so afterwards they name the original."""
    attributes = vars(session)
    names = {"_model_path": None, "_model_bytes": None}
    earlier = {name: attributes[name] for name in names if name in attributes}
    attributes.update(names | {"_model_bytes" if isinstance(source, bytes) else "_model_path": source})
    session._sess_options = settings
    try:
        yield
    finally:
        for name in names:
            del attributes[name]
        attributes.update(earlier)
