"""The states in which descriptors are pickled: the arguments of their public constructors and setters.

They name no private class or attribute, so those are free to change. Release 0.1.0 pickled its attributes as they were.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

State = Mapping[str, Any]


class Codec(NamedTuple):
    """Between a packed layout, which only its engine knows, and plain values."""

    dump: Callable[[Any], tuple[Any, ...]]
    load: Callable[..., Any]


PACKINGS: dict[str, Codec] = {}  # by kind of engine; the floors above fill it


def rnn_desc_state(desc: Any) -> State:
    names = {name: getattr(desc, name) for name in ("cell_kind", "prop_kind", "direction")}
    return names | {"keywords": desc.tensors | desc.options.changed(), "flags": sorted(desc.flags)}


def rnn_desc_arguments(state: State) -> State:
    if "_tensors" not in state:
        return state
    names = {name: state[name] for name in ("cell_kind", "prop_kind", "direction", "flags")}
    tensors = {  # kernels pack differently now, and "any" asks for their way
        name: type(desc)(desc.dims, desc.data_type) if desc.format_kind == "rnn_packed" else desc
        for name, desc in state["_tensors"]
    }
    return names | {"keywords": tensors | state["options"].changed()}


def memory_desc_state(desc: Any, tag: str | None, packing: Any) -> State:
    state = {"dims": desc.dims, "data_type": desc.data_type}
    if packing:
        return state | {"packing": (packing.engine, PACKINGS[packing.engine].dump(packing))}
    return state | ({"format_tag": tag} if tag else {"strides": desc.strides})


def memory_desc_arguments(state: State) -> tuple[State, Any]:
    """Those of the constructor, and the packing or None."""
    if "_tag" in state:
        layout = {"format_tag": state["_tag"]} if state["_tag"] else {"strides": state["strides"]}
        dims, data_type, old = state["dims"], state["data_type"], state["_packing"]
        return {"dims": dims, "data_type": data_type} | layout, old and old.renewed(dims, data_type)
    arguments = dict(state)
    engine, values = arguments.pop("packing", (None, None))
    return arguments, engine and PACKINGS[engine].load(*values)
