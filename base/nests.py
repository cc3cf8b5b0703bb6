"""Nests: tuples, lists and dicts of arrays, in which each leaf is named by its path, such as ``weights.kernel.0``.

``leaves``, ``map`` and their helpers go by position instead, and take None for a leaf. With ``sort_keys`` they visit a
dict in the order of its sorted keys, as ``tf.nest`` does, so that dicts with their keys in any order pair up.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rnnl.base.errors import InvalidArguments, mismatch

Nest = Any
_MAX_DEPTH = 32
_KEPT_TYPES = 256


class Form(NamedTuple):
    """A nest without its leaves. A leaf's own form is its name, and that of None is None."""

    kind: type
    keys: tuple[Any, ...]
    parts: tuple[Form | str | None, ...]


def _family_of(kind: type) -> type | None:
    """Which sort of nest a type is, if any: ``tuple`` or ``Mapping``."""
    if issubclass(kind, (tuple, list)):
        return tuple
    return Mapping if kind is dict or (hasattr(kind, "keys") and issubclass(kind, Mapping)) else None


class _Families(dict[type, type | None]):
    """The family of each type, which is quicker to look up than to ask.

    ``torch.compile`` refuses a write to it, so ``flattened`` and ``is_nested``, which it reads, must ask.
    """

    def __missing__(self, kind: type) -> type | None:
        family = _family_of(kind)
        if family is None and hasattr(kind, "keys"):
            return None  # for now: it may yet be registered as a Mapping
        if len(self) >= _KEPT_TYPES:
            self.clear()
        self[kind] = family
        return family


_families = _Families()


def is_nested(value: Nest) -> bool:
    return _family_of(type(value)) is not None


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
    family = _families[type(nest)]
    if family is None:
        return [nest]
    found = []
    for child in nest if family is tuple else children(nest, sort_keys):
        if _families[type(child)] is None:
            found.append(child)
        else:
            found += leaves(child, sort_keys)
    return found


def with_leaves(like: Nest, values: Iterable[Any], sort_keys: bool = False) -> Nest:
    """A nest like ``like`` that holds ``values``, which are in the order of ``leaves``."""
    remaining = iter(values)
    family = _families[type(like)]
    if family is None:
        return next(remaining)
    parts = []
    for child in like if family is tuple else children(like, sort_keys):
        parts.append(next(remaining) if _families[type(child)] is None else with_leaves(child, remaining, sort_keys))
    return tuple(parts) if type(like) is tuple else with_children(like, parts, sort_keys)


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
    kind = type(nest)
    family = _families[kind]
    if family is None:
        leaves.append(nest)
        return None
    if depth > _MAX_DEPTH:
        raise mismatch("arrays", f"a nest at most {_MAX_DEPTH} deep", "a deeper one, or one that holds itself")
    entries: list[Any] = [kind] if family is tuple else [kind, *nest]
    for part in nest if family is tuple else nest.values():
        if _families[type(part)]:
            entries.append(outline(part, leaves, depth + 1))
        elif part is None:
            entries.append(())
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


def builder(form: Form | str | None, order: Sequence[str]) -> Callable[[Sequence[Any]], Nest]:
    """A function that does as ``rebuilt``, but sooner, on a list of leaves whose names are in ``order``."""
    if isinstance(form, str):
        return operator.itemgetter(order.index(form))
    if form and form.kind in (tuple, list, dict) and all(type(part) is str for part in form.parts):
        positions = [order.index(name) for name in names(form)]
        keys = form.keys
        if len(positions) > 1 and form.kind is not list:
            parts = operator.itemgetter(*positions)
            return parts if form.kind is tuple else lambda leaves: dict(zip(keys, parts(leaves)))
        if form.kind is list:
            return lambda leaves: [leaves[position] for position in positions]
    return functools.partial(_rebuilt_from_list, form, order)


def _rebuilt_from_list(form: Form | str | None, order: Sequence[str], leaves: Sequence[Any]) -> Nest:
    return rebuilt(form, dict(zip(order, leaves)))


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
