"""Nests: tuples, lists and dicts of arrays, in which each leaf is named by its path, such as ``weights.kernel.0``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rnnl.cells.errors import InvalidArguments, mismatch

Nest = Any
_MAX_DEPTH = 32


class Form(NamedTuple):
    """A nest without its leaves. A leaf's own form is its name, and that of None is None."""

    kind: type
    keys: tuple[Any, ...]
    parts: tuple[Form | str | None, ...]


def is_nested(value: Nest) -> bool:
    return isinstance(value, tuple | list | Mapping)


def flattened(name: str, nest: Nest) -> tuple[Form | str | None, dict[str, Any]]:
    leaves: dict[str, Any] = {}

    def visit(path: str, part: Nest, depth: int) -> Form | str | None:
        if is_nested(part):
            if depth == _MAX_DEPTH:
                raise mismatch(name, f"a nest at most {_MAX_DEPTH} deep", "a deeper one, or one that holds itself")
            keys = tuple(part) if isinstance(part, Mapping) else tuple(range(len(part)))
            return Form(type(part), keys, tuple([visit(f"{path}.{key}", part[key], depth + 1) for key in keys]))
        if part is None:
            return None
        if path in leaves:
            raise InvalidArguments(f"{name}: two of its arrays would both be named {path}; rename a key")
        leaves[path] = part
        return path

    return visit(name, nest, 0), leaves


def rebuilt(form: Form | str | None, leaves: Mapping[str, Any]) -> Nest:
    if not isinstance(form, Form):
        return None if form is None else leaves[form]
    parts = [rebuilt(part, leaves) for part in form.parts]
    if issubclass(form.kind, Mapping):
        mapping: Any = form.kind.__new__(form.kind) if issubclass(form.kind, dict) else {}  # an OrderedDict, say
        for key, part in zip(form.keys, parts):
            mapping[key] = part
        return mapping
    return (
        form.kind(*parts) if hasattr(form.kind, "_fields") else parts if issubclass(form.kind, list) else tuple(parts)
    )


def names(form: Form | str | None) -> Iterator[str]:
    for part in form.parts if isinstance(form, Form) else ():
        yield from names(part)
    if isinstance(form, str):
        yield form


def matched(what: str, form: Form | str | None, nest: Nest) -> dict[str, Any]:
    """The leaves of ``nest``, which has this form, by the form's names. None at any depth has no leaves."""
    if nest is None or form is None:
        if nest is not None:
            raise mismatch(what, "None", type(nest).__name__)
        return {}
    nested = is_nested(nest)
    if isinstance(form, str):
        if nested:
            raise mismatch(what, f"an array for {form}", f"a {type(nest).__name__}")
        return {form: nest}
    keys = set(nest) if isinstance(nest, Mapping) else set(range(len(nest))) if nested else None
    if keys != set(form.keys) or isinstance(nest, Mapping) != issubclass(form.kind, Mapping):
        expected = f"a dict of {list(form.keys)}" if issubclass(form.kind, Mapping) else f"{len(form.keys)} entries"
        got = f"a dict of {list(nest)}" if isinstance(nest, Mapping) else f"{len(nest)}" if nested else "one array"
        raise mismatch(what, expected, got)
    return {n: leaf for key, part in zip(form.keys, form.parts) for n, leaf in matched(what, part, nest[key]).items()}
