"""Turns the states that release 0.1.0 pickled, which were the private attributes, into those that are pickled now."""

from rnnl.descriptors import pickling
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.pickling import State


def _rnn_desc(state: State) -> State:
    if "_tensors" not in state:
        return state
    tensors = {  # kernels pack differently now, and "any" asks for their way
        name: MemoryDesc(desc.dims, desc.data_type) if desc.format_kind == "rnn_packed" else desc
        for name, desc in state["_tensors"]
    }
    arguments = {name: state[name] for name in ("cell_kind", "prop_kind", "direction", "flags")}
    return arguments | {"keywords": tensors | state["options"].changed()}


def _memory_desc(state: State) -> State:
    if "_tag" not in state:
        return state
    arguments = {name: state[name] for name in ("dims", "data_type")}
    if state["_packing"]:
        return arguments | {"packing": pickling.dump_packing(state["_packing"].upgraded(**arguments))}
    return arguments | ({"format_tag": state["_tag"]} if state["_tag"] else {"strides": state["strides"]})


def _torch_module(state: State) -> State:
    """A frozen module was one that had packed weights."""
    if "_packed" not in state:
        return state
    others = {name: value for name, value in state.items() if name != "_packed"}
    return others | {"frozen": state["_packed"] is not None}


UPGRADES = {"RnnDesc": _rnn_desc, "MemoryDesc": _memory_desc, "torch module": _torch_module}
