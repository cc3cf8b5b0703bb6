"""Scan under ``torch.compile``. Dynamo traces one step, so that its guards notice whatever changes in the cell.

The step becomes a graph of its own, between two marks. Whoever then runs or traces the outer graph calls ``_scanning``
for it, which takes the part between the marks as a cell like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rnnl.base import nests
from rnnl.base.nests import Nest
from rnnl.frontends.torch.scan import calls, places
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.scan.tracing import output_and_state
from rnnl.frontends.torch.support import internals
from rnnl.frontends.torch.support.tools import outside_the_graph

# Dynamo's, of the batch size. The step's own demands on it are found again when it is recorded.
_ASSERTIONS = (torch.ops.aten._assert_scalar.default, torch.ops.aten.sym_constrain_range_for_size.default)


def in_graph(scan: Any, x: Nest, state: Nest, *options: Any) -> Any:
    return internals.dynamo_bypassing_wrapper(_scanning, _one_step, scan, x, state, *options)


def _one_step(scan: Any, x: Nest, state: Nest, constants: Nest, *options: Any) -> Any:
    """Fake results of a scan, from one step between the two marks. Only Dynamo reads this."""
    lengths, mask, resets, reverse, batch_first = options
    setting, given = calls.checked(x, state, constants)
    validity = calls.validity_of(lengths, mask, resets, given[0], batch_first)
    names = [spec.name for spec in setting.given]
    inputs = len(list(nests.names(setting.forms[0])))
    types: list[torch.dtype] = []
    wider = [tensor.dtype for tensor in given]
    while wider != types:  # as the first steps may make a state's type wider
        types = wider
        rows = _begin(given, inputs, types, list(validity), list(validity.values()), bool(reverse))
        result = scan.cell(*[nests.rebuilt(form, dict(zip(names, rows))) for form in setting.forms])
        output, new = output_and_state(setting.forms[1], result, "the cell's")
        wider = [torch.promote_types(old, new[name].dtype) if name in new else old for name, old in zip(names, types)]
    form, outputs = nests.flattened("dst_layer", output)
    results = dict(zip((*outputs, *new), _end(given[0], list(outputs.values()), list(new.values()))))
    return nests.rebuilt(form, results), nests.rebuilt(setting.forms[1], results)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _begin(given: list[Any], inputs: int, types: list[torch.dtype], *_: Any) -> list[Tensor]:
    """Fake tensors for one step. Their batch size has no value, so that none is compiled in."""
    batch = given[0].fake_mode.shape_env.create_unbacked_symint()
    internals._check(batch >= 1)  # type: ignore[no-untyped-call]
    rows = []
    for position, (tensor, dtype) in enumerate(zip(given, types)):
        shape = batch, *map(int, tensor.shape[2 if position < inputs else 1 :])
        has_gradient = torch.is_grad_enabled() and dtype.is_floating_point
        rows.append(tensor.new_empty(shape, dtype=dtype, requires_grad=has_gradient).clone())
    return rows


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _end(x: Tensor, outputs: list[Tensor], states: list[Tensor]) -> list[Tensor]:
    """Fake tensors for the results of the whole scan."""
    extents = [x.shape[:2]] * len(outputs) + [x.shape[1:2]] * len(states)
    return [
        row[:1].sum(0).expand(*extent, *row.shape[1:]).to(row.dtype).contiguous()
        for row, extent in zip(outputs + states, extents)
    ]


def _scanning(step: Any) -> Callable[..., Any]:
    if not isinstance(step, fx.GraphModule):  # Dynamo could not read the cell, and has broken the graph here
        return lambda scan, *arguments: outside_the_graph(scan._run, *arguments)
    return functools.partial(_run_graph, step, step.meta.setdefault("rnnl", Traces()))


def _run_graph(module: fx.GraphModule, traces: Traces, *arguments: Any) -> Any:
    nodes = [node for node in module.graph.nodes if node.target not in _ASSERTIONS]
    *earlier, begin = [node for node in nodes if node.target is _begin]
    (end,) = [node for node in nodes if node.target is _end]
    start, stop = nodes.index(begin), nodes.index(end)
    known: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
    _interpret(module, nodes[:start], known, earlier)

    given, inputs, _, names, flags, reverse = fx.map_arg(begin.args, known.__getitem__)

    def cell(x: Sequence[Tensor], state: Sequence[Tensor], constants: Sequence[Tensor]) -> Any:
        values = known | {begin: [*x, *state, *constants]}
        _interpret(module, nodes[start + 1 : stop], values, ())
        _, outputs, states = fx.map_arg(end.args, values.__getitem__)
        return [{"outputs": list(outputs)}, list(states)]

    carried = inputs + len(end.args[2])
    setting, given = calls.checked(list(given[:inputs]), list(given[inputs:carried]), list(given[carried:]))
    program, results = calls.scanned(traces, cell, setting, given, dict(zip(names, flags)), reverse)
    known[end] = [*program.output_of(results)["outputs"], *program.state_of(results)]
    _interpret(module, nodes[stop + 1 : -1], known, ())
    return fx.map_arg(nodes[-1].args[0], known.__getitem__)


def _interpret(module: fx.GraphModule, nodes: Sequence[fx.Node], values: dict[fx.Node, Any], left: Any) -> None:
    """Adds the values of the nodes, except for those in ``left`` and whatever needs one that has no value."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.env = values
    for node in nodes:
        if node not in values and node not in left and all(source in values for source in node.all_input_nodes):
            before = places.line_of_graph.set(places.line_of(node))
            try:
                values[node] = interpreter.run_node(node)
            finally:
                places.line_of_graph.reset(before)
    interpreter.env = {}
