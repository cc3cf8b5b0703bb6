"""A recurrence as rnnl and each peer run it, and in float64 to check them by."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from torch.utils.checkpoint import checkpoint

import rnnl
from matrices.recurrences import Problem, Step

CHUNKS = (32, 64)  # steps; neither is the faster everywhere

Run = Callable[[], Sequence[Any]]


def functions(xp: Any, **others: Any) -> SimpleNamespace:
    same = {name: getattr(xp, name) for name in ("exp", "maximum", "tril")}
    return SimpleNamespace(**same | {"read": partial(xp.einsum, "nhk,nhkv->nhv")} | others)


# `solve` takes the diagonal for ones, and reads only what is below it.
NUMPY = functions(np, log_sigmoid=rnnl.ops.log_sigmoid)
TORCH = functions(
    torch,
    log_sigmoid=torch.nn.functional.logsigmoid,
    cummax=lambda z: z.cummax(-2).values,
    solve=partial(torch.linalg.solve_triangular, upper=False, unitriangular=True),
)
JAX = functions(
    jnp,
    log_sigmoid=jax.nn.log_sigmoid,
    cummax=partial(jax.lax.cummax, axis=2),
    solve=partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True),
)


class Contender(NamedTuple):
    run: Run
    # Brings a result that has an axis of time back to (T, N, heads, width). Not timed.
    restore: Callable[[Any], Any] = np.asarray


def to_chunks(z: Any, length: int) -> Any:
    return np.ascontiguousarray(z.reshape(-1, length, *z.shape[1:]).transpose(0, 2, 3, 1, 4))


def from_chunks(z: Any) -> Any:
    return np.concatenate(np.asarray(z).transpose(0, 3, 1, 2, 4))


def loop(step: Step, m: Any, x: Any, state: Any, w: Any) -> tuple[list[Any], Any]:
    outputs = []
    for inputs in zip(*x, strict=True):
        y, state = step(m, inputs, state, w)
        outputs.append(y)
    return outputs, state


def in_float64(p: Problem, mode: str) -> list[Any]:
    x, state, w = jax.tree.map(lambda z: z.astype(np.float64), (p.x, p.state, p.weights))
    if mode == "forward":
        outputs, state = loop(p.step, NUMPY, x, state, w)
        return [np.stack(outputs), *state]
    x, state, w = arguments = jax.tree.map(lambda z: torch.tensor(z, requires_grad=True), (x, state, w))
    outputs = []
    for part in zip(*(z.split(CHUNKS[0]) for z in x), strict=True):  # recomputed, to spare gigabytes
        more, state = checkpoint(loop, p.step, TORCH, part, state, w, use_reentrant=False)
        outputs += more
    gradients = torch.autograd.grad(torch.stack(outputs), jax.tree.leaves(arguments), torch.tensor(p.dy).double())
    return [z.numpy() for z in gradients]


def with_torch(p: Problem, mode: str, threads: int, chunk: int) -> Contender:
    step, arrange = (p.chunk, partial(to_chunks, length=chunk)) if chunk else (p.step, np.asarray)
    arguments = (tuple(map(arrange, p.x)), p.state, p.weights)
    arguments = jax.tree.map(lambda z: torch.tensor(z, requires_grad=mode == "train"), arguments)
    leaves, dy = jax.tree.leaves(arguments), torch.tensor(arrange(p.dy))

    def run() -> Any:
        torch.set_num_threads(threads)
        outputs, state = loop(step, TORCH, *arguments)
        y = torch.stack(outputs)
        return torch.autograd.grad(y, leaves, dy) if mode == "train" else [y, *state]

    return Contender(run, from_chunks if chunk else np.asarray)


def with_jax(p: Problem, mode: str, chunk: int) -> Contender:
    step, arrange = (p.chunk, partial(to_chunks, length=chunk)) if chunk else (p.step, np.asarray)

    def forward(x: Any, state: Any, w: Any) -> Any:
        state, y = jax.lax.scan(lambda state, inputs: step(JAX, inputs, state, w)[::-1], state, x)
        return [y, *state]

    def train(x: Any, state: Any, w: Any, dy: Any) -> Any:
        return jax.tree.leaves(jax.vjp(lambda *arguments: forward(*arguments)[0], x, state, w)[1](dy))

    arguments = [tuple(map(arrange, p.x)), p.state, p.weights] + [arrange(p.dy)] * (mode == "train")
    arguments, compiled = jax.device_put(arguments), jax.jit(train if mode == "train" else forward)
    return Contender(lambda: jax.block_until_ready(compiled(*arguments)), from_chunks if chunk else np.asarray)


def with_onnxruntime(p: Problem, threads: int) -> Contender:
    """Its LinearAttention operator. For mamba2, two products come first."""
    make, (steps, rows, heads, values) = onnx.helper, p.dy.shape
    flat = [np.ascontiguousarray(z.swapaxes(0, 1)).reshape(rows, steps, -1) for z in p.x]
    feed = dict(zip(("q", "k", "v", "decay", "beta"), flat, strict=False)) | {"state": p.state[0]}
    nodes, constants, inputs = [], {}, ["q", "k", "v", "state", "decay", "beta"][: len(feed)]
    if p.name == "mamba2":
        feed["dt"], feed["v"] = feed.pop("decay"), feed["v"].reshape(rows, steps, heads, values)
        constants = {"rate": p.weights["rate"][:, 0], "last": np.array([-1]), "flat": np.array([0, 0, -1])}
        nodes = [
            make.make_node("Mul", ["dt", "rate"], ["decay"]),
            make.make_node("Unsqueeze", ["dt", "last"], ["column"]),
            make.make_node("Mul", ["column", "v"], ["scaled"]),
            make.make_node("Reshape", ["scaled", "flat"], ["written"]),
        ]
        inputs[2] = "written"
    attributes = {"update_rule": p.rule, "scale": 1.0, "q_num_heads": p.x[0].shape[2], "kv_num_heads": heads}
    nodes.append(make.make_node("LinearAttention", inputs, ["y", "new"], domain="com.microsoft", **attributes))
    graph = make.make_graph(
        nodes,
        p.name,
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, z.shape) for name, z in feed.items()],
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("y", "new")],
        [onnx.numpy_helper.from_array(z, name) for name, z in constants.items()],
    )
    opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
    model, options = make.make_model(graph, opset_imports=opsets, ir_version=10), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Contender(lambda: session.run(None, feed), lambda y: y.reshape(rows, steps, heads, -1).swapaxes(0, 1))


def with_openvino(p: Problem, threads: int) -> Contender:
    """Its SelectiveSSM operator, which is mamba2. It is in no public opset, so the model is written out as XML."""
    (q, k, v, dt), state = (z.swapaxes(0, 1) for z in p.x), p.state[0].swapaxes(2, 3)
    inputs = [z.copy() for z in (p.weights["rate"][:, 0], dt[..., 0], k, v, q, state)]
    node, layers, edges = len(inputs), [], []

    def ports(arrays: Sequence[Any], first: int) -> str:
        dims = ("".join(f"<dim>{size}</dim>" for size in z.shape) for z in arrays)
        return "".join(f'<port id="{i}" precision="FP32">{text}</port>' for i, text in enumerate(dims, first))

    def layer(kind: str, version: str, takes: Sequence[Any], gives: Sequence[Any], data: str = "") -> None:
        body = f"{data}<input>{ports(takes, 0)}</input><output>{ports(gives, len(takes))}</output>"
        number = len(layers)
        layers.append(f'<layer id="{number}" name="{number}" type="{kind}" version="{version}">{body}</layer>')

    for i, z in enumerate(inputs):
        layer("Parameter", "opset1", [], [z], f'<data shape="{",".join(map(str, z.shape))}" element_type="f32"/>')
        edges.append(f'<edge from-layer="{i}" from-port="0" to-layer="{node}" to-port="{i}"/>')
    layer("SelectiveSSM", "extension", inputs, [v, state])
    for i, z in enumerate((v, state), node):
        layer("Result", "opset1", [z], [])
        edges.append(f'<edge from-layer="{node}" from-port="{i}" to-layer="{i + 1}" to-port="0"/>')
    core, options = openvino.Core(), {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    core.get_property("CPU", "FULL_DEVICE_NAME")  # loads the plugin, which brings the operator
    text = f'<net name="mamba2" version="11"><layers>{"".join(layers)}</layers><edges>{"".join(edges)}</edges></net>'
    compiled = core.compile_model(core.read_model(text.encode()), "CPU", options | {"ENABLE_CPU_PINNING": False})
    request = compiled.create_infer_request()
    for i, z in enumerate(inputs):
        request.set_input_tensor(i, openvino.Tensor(z))

    def run() -> Any:
        y, state = request.infer(share_outputs=True).to_tuple()
        return y, state.swapaxes(2, 3)

    return Contender(run, lambda y: y.swapaxes(0, 1))


def with_rnnl(p: Problem, mode: str) -> Contender:
    @rnnl.Cell
    def cell(x: Any, state: Any, w: Any) -> Any:
        return p.step(NUMPY, x, state, w)

    def forward() -> Any:
        y, state = cell.scan(p.x, p.state, p.weights)
        return [y, *state]

    def train() -> Any:
        dx, dstate, dw = cell.vjp(p.x, p.state, p.weights)[1](p.dy, None)
        return [*dx, *dstate, *dw.values()]

    return Contender(train if mode == "train" else forward)


def peers(p: Problem, mode: str) -> dict[str, Contender]:
    threads, built = rnnl.Engine("cpu").threads, {}
    for chunk in [0, *(length for length in CHUNKS if p.chunk and len(p.dy) % length == 0)]:
        form = f"/{chunk}" if chunk else ""
        built[f"torch{form}"] = with_torch(p, mode, threads, chunk)
        if threads > 1:
            built[f"torch{form}-1"] = with_torch(p, mode, 1, chunk)
        built[f"jax{form}"] = with_jax(p, mode, chunk)
    if mode == "forward" and p.rule:
        built["ort"] = with_onnxruntime(p, threads)
    if mode == "forward" and p.name == "mamba2":
        built["openvino"] = with_openvino(p, threads)
    return built
