"""Nests: tuples, lists and dicts of arrays, in which each leaf is named by its path, such as ``weights.kernel.0``.

``leaves``, ``map`` and their helpers go by position instead, and take None for a leaf. With ``sort_keys`` they visit a
dict in the order of its sorted keys, as ``tf.nest`` does, so that dicts with their keys in any order pair up.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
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


def _family_of(kind: type) -> type | None:
    """Which sort of nest a type is, if any."""
    if issubclass(kind, (tuple, list)):
        return tuple
    return Mapping if kind is dict or (hasattr(kind, "keys") and issubclass(kind, Mapping)) else None


def children(nest: Nest, sort_keys: bool = False) -> list[Nest]:
    """The items of a tuple or a list, or the values of a dict."""
    if isinstance(nest, (tuple, list)):
        return list(nest)
    return [nest[key] for key in (sorted(nest) if sort_keys else nest)]


def with_children(like: Nest, parts: list[Nest], sort_keys: bool = False) -> Nest:
    """A container like ``like`` that holds ``parts``, given in the order of ``children``. A mapping gives a dict."""
    if isinstance(like, (tuple, list)):
        return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)
    by_key = dict(zip(sorted(like) if sort_keys else like, parts))
    return {key: by_key[key] for key in like}


def leaves(nest: Nest, sort_keys: bool = False) -> list[Any]:
    """Everything in a nest that is not itself a nest, in order."""
    if _family_of(type(nest)) is None:
        return [nest]
    return [leaf for child in children(nest, sort_keys) for leaf in leaves(child, sort_keys)]


def with_leaves(like: Nest, values: Iterable[Any], sort_keys: bool = False) -> Nest:
    """A nest like ``like`` that holds ``values``, which are in the order of ``leaves``."""
    remaining = iter(values)
    if _family_of(type(like)) is None:
        return next(remaining)
    parts = [with_leaves(child, remaining, sort_keys) for child in children(like, sort_keys)]
    return with_children(like, parts, sort_keys)


def map(function: Callable[..., Any], nest: Nest, *others: Nest, sort_keys: bool = False) -> Nest:
    """A nest like ``nest`` of the function's results on each leaf, and on the leaves of ``others`` at its position."""
    columns = [leaves(each, sort_keys) for each in (nest, *others)]
    return with_leaves(nest, itertools.starmap(function, zip(*columns)), sort_keys)


def flattened(name: str, nest: Nest) -> tuple[Form | str | None, dict[str, Any]]:
    """The form of a nest, and its leaves by their paths, which begin with ``name``."""
    leaves: dict[str, Any] = {}
    return _form_of(name, name, nest, 0, leaves), leaves


def _form_of(name: str, path: str, part: Nest, depth: int, leaves: dict[str, Any]) -> Form | str | None:
    """The form of a part of the nest ``name``. The part's leaves are added to ``leaves``."""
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
    """The nest that has this form and these leaves: the inverse of ``flattened``."""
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
    if hasattr(kind, "_fields"):
        return kind(*parts)
    return parts if issubclass(kind, list) else tuple(parts)


def names(form: Form | str | None) -> Iterator[str]:
    """The paths of a form's leaves, in order."""
    if isinstance(form, str):
        yield form
    elif form is not None:
        for part in form.parts:
            yield from names(part)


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
    wants_dict = issubclass(form.kind, Mapping)
    if isinstance(nest, Mapping):
        fits = wants_dict and set(nest) == set(form.keys)
    else:
        fits = nested and not wants_dict and len(nest) == len(form.keys)
    if not fits:
        expected = f"a dict of {list(form.keys)}" if wants_dict else f"{len(form.keys)} entries"
        raise mismatch(what, expected, _described(nest))
    return {n: leaf for key, part in zip(form.keys, form.parts) for n, leaf in matched(what, part, nest[key]).items()}


def _described(nest: Nest) -> str:
    if isinstance(nest, Mapping):
        return f"a dict of {list(nest)}"
    return str(len(nest)) if is_nested(nest) else "one array"
