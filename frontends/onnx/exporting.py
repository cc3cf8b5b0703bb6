"""A session as two files: its model with rnnl's nodes, and an object that links into their library."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rnnl.base.errors import InvalidArguments
from rnnl.frontends.model import files
from rnnl.frontends.model.export import paths_of
from rnnl.frontends.onnx.replacing import Replacement
from rnnl.hosts.onnxruntime import exported, problems

_DIGITS = 16


def export(
    stem: str | os.PathLike[str],
    rewritten: Callable[[str], tuple[bytes, list[Replacement]]],
    sources: Iterable[str | os.PathLike[str]],
    targets: Iterable[str] | None,
    threads: int,
) -> None:
    """``rewritten`` gives the model for a domain. ``sources`` are the files that the session was opened from."""
    model_path, object_path = paths = paths_of(stem, ".onnx", ".o")
    for source in filter(os.path.exists, sources):
        if any(path.exists() and path.samefile(source) for path in paths):
            raise InvalidArguments(f"stem: the export would replace {source}, which the session was opened from")
    if model_path.exists() and not _may_be_replaced(model_path):  # such as the original of a quantized session
        raise InvalidArguments(f"stem: the export would replace {model_path}, which is not an earlier export")
    placeholder = f"{problems.DOMAIN}.{secrets.token_hex(_DIGITS // 2)}"
    model, nodes = rewritten(placeholder)
    domain = f"{problems.DOMAIN}.{_digest(nodes)}"
    weights = [{name: array[None] for name, array in node.layer.weights.items()} for node in nodes]
    library = exported.object_of(domain, [(node.problem, own) for node, own in zip(nodes, weights)], targets, threads)
    files.write_atomically(object_path, library)
    files.write_atomically(model_path, model.replace(placeholder.encode(), domain.encode()))  # which is as long


def _may_be_replaced(path: Path) -> bool:
    content = path.read_bytes()
    return not content or bool(re.search(rf"{re.escape(problems.DOMAIN)}\.[0-9a-f]{{{_DIGITS}}}".encode(), content))


def _digest(nodes: Sequence[Replacement]) -> str:
    """Of all that the nodes compute. In a domain of that name, a model finds no operator in another model's library."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(repr((node.layer, node.layer.options, node.problem.inputs, node.problem.outputs)).encode())
        for array in (*node.layer.weights.values(), *node.layer.scales.values()):
            digest.update(array.tobytes())
    return digest.hexdigest()[:_DIGITS]
