"""The states in which descriptors are pickled: the arguments of their public constructors and setters.

They name no private class or attribute, so those are free to change. Release 0.1.0 pickled its attributes as they were.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

State = Mapping[str, Any]

PACKINGS: dict[str, Callable[..., Any]] = {}  # by kind of engine: what makes a packed layout from its plain fields


def plain(value: Any) -> Any:
    """Dataclasses as dicts, and named tuples as tuples."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return tuple(map(plain, value)) if isinstance(value, tuple) else value


def rnn_desc_state(desc: Any) -> State:
    names = {name: getattr(desc, name) for name in ("cell_kind", "prop_kind", "direction")}
    return names | {"keywords": desc.tensors | desc.options.changed(), "flags": sorted(desc.flags)}


def rnn_desc_arguments(state: State) -> State:
    if "_tensors" not in state:
        return state
    names = {name: state[name] for name in ("cell_kind", "prop_kind", "direction", "flags")}
    return names | {"keywords": dict(state["_tensors"]) | state["options"].changed()}


def memory_desc_state(desc: Any, tag: str | None, packing: Any) -> State:
    state = {"dims": desc.dims, "data_type": desc.data_type}
    if packing:
        return state | {"packing": (packing.engine, plain(packing))}
    return state | ({"format_tag": tag} if tag else {"strides": desc.strides})


def memory_desc_arguments(state: State) -> tuple[State, Any]:
    """Those of the constructor, and the packing or None."""
    if "_tag" in state:
        layout = {"format_tag": state["_tag"]} if state["_tag"] else {"strides": state["strides"]}
        return {"dims": state["dims"], "data_type": state["data_type"]} | layout, state["_packing"]
    arguments = dict(state)
    engine, values = arguments.pop("packing", (None, None))
    return arguments, engine and PACKINGS[engine](**values)
