"""The states in which descriptors are pickled: the arguments of their public constructors and setters.

They name no private class or attribute, so those are free to change.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

State = Mapping[str, Any]
Cut = tuple[tuple[int, ...], tuple[int, ...]]  # the dims and the offsets of a call of ``submemory_desc``


class Codec(NamedTuple):
    """Converts between a packed layout, which only its engine knows, and plain values."""

    dump: Callable[[Any], tuple[Any, ...]]
    load: Callable[..., Any]


# frontends/migrations fills both of these when rnnl is imported.
PACKINGS: dict[str, Codec] = {}  # by kind of engine
UPGRADES: dict[str, Callable[[State], State]] = {}  # by kind of object: from the state of any release to today's


def rnn_desc_state(desc: Any) -> State:
    arguments = {name: getattr(desc, name) for name in ("cell_kind", "prop_kind", "direction")}
    return arguments | {"keywords": desc.tensors | desc.options.changed(), "flags": sorted(desc.flags)}


def rnn_desc_arguments(state: State) -> State:
    return UPGRADES["RnnDesc"](state)


def memory_desc_state(desc: Any, tag: str | None, packing: Any) -> State:
    state = {"dims": desc.dims, "data_type": desc.data_type}
    if packing:
        return state | {"packing": dump_packing(packing)}
    return state | ({"format_tag": tag} if tag else {"strides": desc.strides})


def window_state(outermost: State, cuts: list[Cut]) -> State:
    return {**outermost, "windows": cuts}


def dump_packing(packing: Any) -> tuple[str, tuple[Any, ...]]:
    """The kind of engine that a packed layout is for, and the layout as plain values."""
    return packing.engine, PACKINGS[packing.engine].dump(packing)


def memory_desc_arguments(state: State) -> tuple[State, Any, list[Cut]]:
    """The arguments of MemoryDesc's constructor, the packed layout or None, and the windows to cut in turn."""
    arguments = dict(UPGRADES["MemoryDesc"](state))
    cuts = arguments.pop("windows", [])
    if "packing" not in arguments:
        return arguments, None, cuts
    engine, values = arguments.pop("packing")
    return arguments, PACKINGS[engine].load(*values), cuts
