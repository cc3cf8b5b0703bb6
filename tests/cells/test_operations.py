"""The table of operations is whole, and every pass and engine has a case for every kind of node."""

import functools

import numpy as np
import pytest
from helpers.harness import describe
from helpers.problems import make
from helpers.random_cells import assert_agree, leaves

import rnnl
from rnnl.cells.compiler.derivative import derivative
from rnnl.cells.compiler.lowering import forward_program
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.pieces import in_pieces
from rnnl.cells.graph import Builder, Channels, Graph
from rnnl.cells.operations import Op
from rnnl.cells.recording.stand_ins import called
from rnnl.cells.tracing.algebra import elementwise
from rnnl.descriptors.rnn_desc import graph_of
from rnnl.engines.reference import plan
from rnnl.primitives import primitive_desc

ELEMENTWISE = [op for op in Op if op.is_elementwise]
ATTRS = {Op.power: 1.5, Op.round: "f16"}
WIDTH = 6


def traced(*arrays, op):
    return elementwise(arrays[0].tracer, op, *arrays, attr=ATTRS.get(op))


TRACED = {op: functools.partial(traced, op=op) for op in ELEMENTWISE}


def every_kind(x, h, w):
    """A step that needs every kind of node that a traced cell can have. Add a use of each new one here."""
    results = [called(h.recorder, op, TRACED[op], x[: op.traits.arity], {}) for op in ELEMENTWISE]
    z = h @ w["u"] + w["b"] + x[0]
    rotated = np.concatenate([h[:, 1:], h[:, :1]], -1)
    results[0] += (z[:, :, None] * h[:, None]).reshape(-1, 12, 3).max(-1)[:, :WIDTH]  # too many lines to unroll
    return results, np.tanh(z - z.max(-1, keepdims=True) + 0.1 * z.sum(-1, keepdims=True) + rotated)


def looking_up(x, h, w):
    """The kinds that the GPU declines. ``axes/test_lookups.py`` runs them on the CPU."""
    return w["u"][np.argmax(x[0], -1)], h


def arguments():
    """Inside the domain of every operation, and with a clip's bounds in order."""
    rng = np.random.default_rng(0)

    def draw(low, high, *shape):
        return rng.uniform(low, high, shape).astype("f4")

    x = [draw(low, high, 3, 2, WIDTH) for low, high in ((0.2, 1.8), (0.5, 0.9), (1.1, 1.5))]
    return x, draw(-1, 1, 2, WIDTH), {"u": draw(-1, 1, WIDTH, WIDTH), "b": draw(-1, 1, WIDTH)}


def trained(engine):
    x, h, weights = arguments()
    results, pullback = rnnl.Cell(every_kind).vjp(x, h, weights, engine=engine)
    return results, pullback([x[1]] * len(ELEMENTWISE), h)[:3]


def on_the_reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(primitive_desc, "implementations", lambda engine: (plan.IMPLEMENTATION,))
        return [array.astype("f8") for array in leaves(trained("cpu"))]


def evaluated(builder, inputs):
    """The values of a graph of element-wise operations, in float64."""
    values = []
    for node in builder.nodes:
        if node.op is Op.input:
            values.append(inputs[node.channel])
        elif node.op is Op.literal:
            values.append(node.real)
        else:
            attr = [] if node.attr is None else [node.attr]
            values.append(node.op.compute(*[values[arg] for arg in node.args], *attr))
    return values


@pytest.mark.parametrize("op", Op)
def test_each_operation_reads_as_its_name_and_has_its_traits(op):
    assert op == op.name == str(op) and repr(op) == repr(op.name)
    assert op.is_elementwise == (op.traits.meaning is not None) == (op.traits.arity > 0)


@pytest.mark.parametrize("op", [op for op in ELEMENTWISE if op not in (Op.round, Op.surrogate)])
def test_each_rule_is_the_slope_of_its_meaning(op):
    """Rounding and surrogates are there to have another gradient than their values'."""
    inputs = [x.astype("f8") for x in arguments()[0][: op.traits.arity]]
    attr = [ATTRS[op]] if op in ATTRS else []
    builder = Builder()
    args = [builder.add(Op.input, (), 1, ("x", position)) for position in range(len(inputs))]
    result = builder.add(op, args, 1, *attr)
    gradients = op.traits.rule(result.like(1), result, *args, *attr) if op.traits.rule else [None] * len(args)
    values = evaluated(builder, inputs)
    for position, gradient in zip(range(len(args)), gradients, strict=True):
        above, below = ([x + step * (at == position) for at, x in enumerate(inputs)] for step in (1e-6, -1e-6))
        slope = (op.compute(*above, *attr) - op.compute(*below, *attr)) / 2e-6
        np.testing.assert_allclose(slope, values[gradient.number] if gradient else 0, 1e-6, 1e-8)


def test_the_cells_of_these_tests_have_every_kind_of_node():
    """Only built-in cells have numbers and previous outputs. Their own tests run those on each engine."""
    x, h, weights = arguments()
    given = {
        "src_layer": [rnnl.MemoryDesc(part.shape, "f32") for part in x],
        "src_iter": rnnl.MemoryDesc(h.shape, "f32"),
        "weights": {name: rnnl.MemoryDesc(array.shape, "f32") for name, array in weights.items()},
    }
    descs = [rnnl.Cell(it).forward_desc("forward_training", "left2right", **given) for it in (every_kind, looking_up)]
    found = set()
    for graph in map(graph_of, (*descs, describe(make("lstm", clip=3.0), "forward_training"))):
        passes = passes_of(graph)
        found |= {node.op for each in (graph, *passes.differentiated) for node in each.nodes}
        kernels = [stage.kernel for stage in (*passes.training.stages(), *passes.backward.stages()) if stage.kernel]
        found |= {instruction.op for kernel in kernels for instruction in kernel.code}
    assert found == set(Op)


def test_the_cpu_runs_every_kind_of_node(engine):
    assert_agree(trained(engine), on_the_reference(), 1e-5)


def test_the_gpu_runs_every_kind_of_node(gpu_engine):
    assert_agree(trained(gpu_engine), on_the_reference(), 1e-5)


@pytest.mark.parametrize("compile_pass", [in_pieces, derivative, lambda graph: forward_program(graph, False)])
def test_a_pass_names_a_node_for_which_it_has_no_case(compile_pass):
    builder = Builder()
    x = builder.add(Op.input, (), WIDTH, ("src_layer", 0))
    y = builder.add(Op.store, [x], WIDTH)  # which only kernels have
    graph = Graph(
        tuple(builder.nodes), (Channels("src_layer", 0, x.number),), (), (Channels("dst_layer", 0, y.number),)
    )
    with pytest.raises(NotImplementedError, match="no case for the operation store"):
        compile_pass(graph)
