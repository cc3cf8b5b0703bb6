"""Pickling for classes that users extend, and whose state is more than their constructors' arguments."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

_OURS = "stored by name"  # a key that no attribute of a subclass can have


class Field(NamedTuple):
    """How pickles hold a private attribute: under a name that never changes, and as a value of no private class."""

    name: str
    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value


class StoredByName:
    """A base that pickles the attributes in ``_stored`` as their fields say, and any others as they are.

    Never rename those attributes: release 0.1.0 pickled them as they are, and so does a subclass with its own
    ``__setstate__``.
    """

    _stored: ClassVar[Mapping[str, Field]] = {}

    def __getstate__(self) -> Any:
        if not type(self).__setstate__.__module__.startswith("rnnl."):  # a subclass's, which expects the attributes
            return super().__getstate__()
        attributes, slots = _with_slots(super().__getstate__())
        ours = {field.name: field.dump(attributes.pop(key)) for key, field in self._stored.items() if key in attributes}
        state = attributes | {_OURS: ours}
        return (state, slots) if slots else state

    def __setstate__(self, state: Any) -> None:
        attributes, slots = _with_slots(state)
        ours = attributes.pop(_OURS, {})
        attributes |= {key: field.load(ours[field.name]) for key, field in self._stored.items() if field.name in ours}
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)


def _with_slots(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return dict(attributes or {}), slots
