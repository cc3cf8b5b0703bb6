"""What a traced or scripted module has in place of its Python class: a class name, and graphs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_STOCK = re.compile(r"__torch__\.torch\.(nn|ao\.nn\.quantized\.dynamic)\.modules\.rnn\.|__torch__\.rnnl\.")
_RECURRENT = re.compile(r"aten::(quantized_)?(lstm|gru|rnn_tanh|rnn_relu)")
# What torch.nn puts around that operator: the zero state, unbatched input, and the order of a packed sequence.
_AROUND = re.compile(r"prim::(?!If|Loop|Python).*|aten::(Int|size|zeros|select|squeeze|unsqueeze|index_select)")


def is_stock_trace(module: Any, is_inner: bool) -> bool:
    """Whether a module's graph shows the trace of a plain module, whatever arguments the tracer gave it.

    A trace of a cell is plain arithmetic, but an inner module's graph has no hooks in it, so the class says enough.
    """
    if not _STOCK.match(module._c.qualified_name):
        return False
    others = {node.kind() for node in _nodes(module) if not _RECURRENT.fullmatch(node.kind())}
    if is_inner and module.original_name.endswith("Cell"):
        return "prim::If" not in others
    return bool(others) and all(map(_AROUND.fullmatch, others))


def nonlinearity(module: Any) -> str | None:
    kinds = " ".join(node.kind() for node in _nodes(module))
    found = [name for name in ("tanh", "relu") if name in kinds]
    return found[0] if len(found) == 1 else None


def batch_first(module: Any) -> bool:
    recurrent = (node for node in _nodes(module) if _RECURRENT.fullmatch(node.kind()))
    has_option = (node for node in recurrent if "bool batch_first" in node.schema())  # those on packed data lack it
    return any(node.namedInput("batch_first").toIValue() for node in has_option)


def function_of(module: Any, is_inner: bool) -> Callable[..., Any]:
    """A function that calls the module with the usual arguments and results.

    Python cannot call an overloaded forward by that name, and the tracer flattens an inner module's state.
    """
    methods = module._c._method_names()
    if "forward" not in methods and not (module._forward_hooks or module._forward_pre_hooks):
        overload = next((name for name in ("forward__0", "forward_tensor") if name in methods), None)
        return module if overload is None else getattr(module, overload)  # type: ignore[no-any-return]

    def call(x: Tensor, *state: Any) -> Any:
        is_flat = state and isinstance(state[0], tuple) and len(module.forward.schema.arguments) == 4
        result = module(x, *(state[0] if is_flat else state))
        return _in_order(module, result) if is_inner and isinstance(result, tuple) else result

    return call


def _in_order(module: Any, results: tuple[Any, ...]) -> Any:
    """The results in the order y, h, c. An inner trace returns only what its parent uses, in any order."""
    graph = module.inlined_graph
    values = graph.return_node().input().node().inputs()
    places = [value.offset() if _RECURRENT.fullmatch(value.node().kind()) else 0 for value in values]
    found = dict(zip(places, results))
    if len(found) < len(results) or 0 not in found:
        return results
    has_c = any("lstm" in node.kind() for node in graph.nodes())
    return found[0], (found.get(1), found.get(2)) if has_c else found.get(1)


def state_of(module: Any) -> dict[str, Any]:
    """A module's parameters and buffers, with the weights of its hooks and parametrizations in place of their parts."""
    state = {name: value for name, value in module.state_dict().items() if not name.startswith("parametrizations.")}
    for name in {key.rpartition("_")[0] for key in state if key.endswith(("_mask", "_v"))} - set(state):
        parts = {key.removeprefix(f"{name}_"): value for key, value in state.items() if key.startswith(f"{name}_")}
        if (weight := _hooked_weight(parts)) is not None:
            state = {key: value for key, value in state.items() if not key.startswith(f"{name}_")} | {name: weight}
    derived: nn.Module = getattr(module, "parametrizations", nn.Module())
    for name, parametrization in derived.named_children():  # the trace of a call whose result went unused gives None
        weights = (method() for method in forwards(parametrization))
        state[name] = next((weight for weight in weights if weight is not None), None)
    return state


def _hooked_weight(parts: dict[str, Tensor]) -> Tensor | None:
    """What a hook of torch.nn.utils computes. The tracer puts that into the parent's graph, out of a probe's reach."""
    match parts:
        case {"orig": weight, "mask": mask}:  # pruning
            return weight * mask
        case {"orig": weight, "u": u, "v": v} if weight.shape == (len(u), len(v)) and len(u) != len(v):
            return weight / (u @ weight @ v)  # spectral norm; a square matrix would not say which way round u and v go
        case {"g": g, "v": v}:  # weight norm
            return torch._weight_norm(v, g, max(range(g.dim()), key=g.size, default=-1))
    return None


def forwards(module: Any) -> list[Any]:
    """The module's forward methods. The tracer makes one for each call, and the compiler one for each overload."""
    names = filter(re.compile(r"forward(__)?\d*").fullmatch, module._c._method_names())
    return [module._c._get_method(name) for name in names]


def _nodes(module: Any) -> Iterator[Any]:
    for method in forwards(module):
        graph = method.inlined_graph  # the nodes die with it
        yield from graph.nodes()
