"""The sessions that other people's code makes under ``rnnl.enable``."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from rnnl.frontends.onnx import declared, options
from rnnl.frontends.onnx.opening import WHOLE, Opening
from rnnl.frontends.onnx.session import InferenceSession
from rnnl.frontends.shared import usage


def create(session: Any, stock: Callable[..., None], providers: Any, *others: Any, **keywords: Any) -> None:
    """In place of ONNX Runtime's step ``stock``, which opens the model."""
    if isinstance(session, options.StockSession):  # so are rnnl's sessions, which come here from their own step
        stock(session, providers, *others, **keywords)
    elif type(session) in options.StockSession.__bases__:
        session.__class__, session._is_adopted = InferenceSession, True
        session._create_inference_session(providers, *others, **keywords)
        _count(session._opening)
    else:
        _count(_opened_subclass(session, providers, functools.partial(stock, session, providers, *others, **keywords)))


def _opened_subclass(session: Any, providers: Any, create: Callable[[], None]) -> Opening:
    """It keeps its class, by which it may pickle, and of rnnl's names it gets only ``replaced``."""
    opening = Opening(session)
    opening.open(session, providers, create)
    if opening.replacements:
        session._outputs_meta = declared.stock_outputs(session._outputs_meta, opening.model(), opening.settings)
    if not hasattr(type(session), "replaced") and type(vars(session).setdefault("replaced", _Names())) is _Names:
        session.replaced = _Names(node.name for node in opening.replacements)
        weakref.finalize(session._sess, session.replaced.clear).atexit = False  # as by set_providers after disable
    return opening


class _Names(list[str]):
    """A list that is known to be rnnl's, and not an attribute of the subclass."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # so that a pickle needs no rnnl


def _count(opening: Opening) -> None:
    """A run never comes to Python, so each node counts once for a session."""
    for node in opening.replacements:
        kind = node.op.rpartition(".")[2]
        usage.count("onnxruntime", f"{kind} {node.layer.input_size} -> {node.layer.state_sizes[0]}", None)
    for name, reason in opening.left:
        usage.count("onnxruntime", name if name == WHOLE else f"node {name}", " ".join(reason.split()))
