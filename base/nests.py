"""Nests: tuples, lists and dicts of arrays, in which each leaf is named by its path, such as ``weights.kernel.0``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from rnnl.base.errors import InvalidArguments, mismatch

Nest = Any
_MAX_DEPTH = 32


class Form(NamedTuple):
    """A nest without its leaves. A leaf's own form is its name, and that of None is None."""

    kind: type
    keys: tuple[Any, ...]
    parts: tuple[Form | str | None, ...]


def is_nested(value: Nest) -> bool:
    return _family_of(type(value)) is not None


def _find_family(kind: type) -> type | None:
    """Which sort of nest a type is, if any."""
    if issubclass(kind, (tuple, list)):
        return tuple
    return Mapping if kind is dict or (hasattr(kind, "keys") and issubclass(kind, Mapping)) else None


_family_of: Callable[[type], type | None] = functools.lru_cache(maxsize=256)(_find_family)


def flattened(name: str, nest: Nest) -> tuple[Form | str | None, dict[str, Any]]:
    leaves: dict[str, Any] = {}
    return _form_of(name, name, nest, 0, leaves), leaves


def _form_of(name: str, path: str, part: Nest, depth: int, leaves: dict[str, Any]) -> Form | str | None:
    """Of a part of the nest ``name``. It adds the part's leaves."""
    kind: Any = type(part)
    if family := _family_of(kind):
        if depth == _MAX_DEPTH:
            raise mismatch(name, f"a nest at most {_MAX_DEPTH} deep", "a deeper one, or one that holds itself")
        keys = tuple(part if family is Mapping else range(len(part)))
        return Form(kind, keys, tuple([_form_of(name, f"{path}.{key}", part[key], depth + 1, leaves) for key in keys]))
    if part is None:
        return None
    if path in leaves:
        raise InvalidArguments(f"{name}: two of its arrays would both be named {path}; rename a key")
    leaves[path] = part
    return path


def outline(nest: Nest, leaves: list[Any], depth: int = 0) -> Hashable:
    """A value that is equal only for nests of equal forms, and quicker to make. It adds their leaves, in order."""
    kind: Any = type(nest)
    family = _family_of(kind)
    if family is None:
        leaves.append(nest)
        return None
    if depth > _MAX_DEPTH:
        raise mismatch("arrays", f"a nest at most {_MAX_DEPTH} deep", "a deeper one, or one that holds itself")
    entries: list[Hashable] = [kind, tuple(nest)] if family is Mapping else [kind]
    for part in nest.values() if family is Mapping else nest:
        if part is None:
            entries.append(())
        elif _family_of(type(part)):
            entries.append(outline(part, leaves, depth + 1))
        else:
            leaves.append(part)
            entries.append(None)
    return tuple(entries)


def rebuilt(form: Form | str | None, leaves: Mapping[str, Any]) -> Nest:
    if not isinstance(form, Form):
        return None if form is None else leaves[form]
    kind, keys, forms = form
    parts = [leaves[part] if type(part) is str else rebuilt(part, leaves) for part in forms]
    if kind is tuple or kind is list:
        return kind(parts)
    if kind is dict:
        return dict(zip(keys, parts))
    if issubclass(kind, Mapping):
        mapping: Any = kind.__new__(kind) if issubclass(kind, dict) else {}  # an OrderedDict, say
        for key, part in zip(keys, parts):
            mapping[key] = part
        return mapping
    return kind(*parts) if hasattr(kind, "_fields") else parts if issubclass(kind, list) else tuple(parts)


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
