"""Times `rnnl.Cell` beside a PyTorch loop and JAX's compiled scan, on cells that no library has a kernel for.

The input has H channels. The peers are given the input product as one large product ahead of their loops; rnnl gets
the whole step, and has to find that by itself. Training includes the gradients of the input and of every weight.

With --jax it times `rnnl.frontends.jax.scan` in the place of `rnnl.Cell`, beside `lax.scan` alone: the better of that
with the input product ahead and with the whole step. With --jax ahead, rnnl's side leaves that product to XLA too.
"""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from turns import take_turns, verdict

import rnnl
import rnnl.frontends.jax

HEADS = 4
SHAPES = ("200,1,128", "100,16,256", "50,64,512")
Passes = dict[str, Callable[[], Sequence[Any]]]


class Equations(NamedTuple):
    step: Callable[..., tuple[Any, ...]]  # (functions, x·W + b, states, weights) to states; the first is the output
    gates: int
    states: int
    weights: Callable[[int], dict[str, tuple[int, ...]]]  # their shapes for H units, besides W and b


def lstm(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    h, c = state
    i, f, g, o = m.split(z + h @ w["u"], 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(c), c


def ln_lstm(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    h, c = state
    i, f, g, o = m.split(z + m.layer_norm(h @ w["u"]) * w["gain"], 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(m.layer_norm(c) * w["c_gain"] + w["c_bias"]), c


def ln_gru(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    (h,) = state
    reset, candidate, update = m.split(m.layer_norm(z + h @ w["u"]) * w["gain"] + w["shift"], 3)
    return (h + m.sigmoid(update - 1) * (m.tanh(m.sigmoid(reset) * candidate) - h),)


def slstm(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    h, c, n, peak = state
    rows = h.shape[0]
    z = z.reshape(rows, HEADS, -1) + m.einsum("nhi,hio->nho", h.reshape(rows, HEADS, -1), w["u"])
    i, f, g, o = (gate.reshape(rows, -1) for gate in m.split(z, 4))
    f = m.log_sigmoid(f) + peak
    peak = m.maximum(f, i)
    i, f = m.exp(i - peak), m.exp(f - peak)
    c, n = f * c + i * m.tanh(g), f * n + i
    return m.sigmoid(o) * c / n, c, n, peak


def min_gru(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    (h,) = state
    update, candidate = m.split(z, 2)
    return (h + m.sigmoid(update) * (candidate - h),)


def mgu(m: Any, z: Any, state: Any, w: Any) -> tuple[Any, ...]:
    (h,) = state
    forget, candidate = m.split(z, 2)
    forget = m.sigmoid(forget + h @ w["u"])
    return (h + forget * (m.tanh(candidate + (forget * h) @ w["v"]) - h),)


CELLS = {
    "lstm": Equations(lstm, 4, 2, lambda n: {"u": (n, 4 * n)}),
    "ln_lstm": Equations(ln_lstm, 4, 2, lambda n: {"u": (n, 4 * n), "gain": (4 * n,), "c_gain": (n,), "c_bias": (n,)}),
    "ln_gru": Equations(ln_gru, 3, 1, lambda n: {"u": (n, 3 * n), "gain": (3 * n,), "shift": (3 * n,)}),
    "slstm": Equations(slstm, 4, 4, lambda n: {"u": (HEADS, n // HEADS, 4 * n // HEADS)}),
    "min_gru": Equations(min_gru, 2, 1, lambda n: {}),
    "mgu": Equations(mgu, 2, 1, lambda n: {"u": (n, n), "v": (n, n)}),
}


def functions(xp: Any, **others: Any) -> SimpleNamespace:
    same = {name: getattr(xp, name) for name in ("tanh", "exp", "sqrt", "maximum", "einsum")}
    return SimpleNamespace(**same | {"split": lambda z, parts: xp.split(z, parts, -1)} | others)


class Problem:
    def __init__(self, cell: Equations, steps: int, rows: int, units: int) -> None:
        random, width = np.random.default_rng(0), cell.gates * units

        def draw(*shape: int) -> Any:
            return random.standard_normal(shape, np.float32)

        shapes = {"w": (units, width), "b": (width,)} | cell.weights(units)
        self.weights = {name: draw(*s) * 0.5 / (s[-2] if len(s) > 1 else 1) ** 0.5 for name, s in shapes.items()}
        self.x, self.dy, self.step = draw(steps, rows, units), draw(steps, rows, units), cell.step
        self.state = tuple(np.zeros((rows, units), np.float32) for _ in range(cell.states))


def torch_loop(p: Problem, threads: int) -> Passes:
    m = functions(
        torch,
        split=lambda z, parts: z.chunk(parts, -1),
        sigmoid=torch.sigmoid,
        log_sigmoid=torch.nn.functional.logsigmoid,
        layer_norm=lambda z: torch.layer_norm(z, z.shape[-1:]),
    )
    x, dy = torch.tensor(p.x, requires_grad=True), torch.tensor(p.dy)
    w = {name: torch.tensor(array, requires_grad=True) for name, array in p.weights.items()}

    def forward() -> Any:
        torch.set_num_threads(threads)
        state, outputs = tuple(map(torch.from_numpy, p.state)), []
        for z in (x @ w["w"] + w["b"]).unbind():
            state = p.step(m, z, state, w)
            outputs.append(state[0])
        return torch.stack(outputs)

    return {
        "forward": torch.no_grad()(lambda: [forward()]),
        "train": lambda: torch.autograd.grad(forward(), [x, *w.values()], dy),
    }


def jax_scan(p: Problem, scan: Callable[..., Any] = jax.lax.scan, ahead: bool = True) -> Passes:
    m = functions(jnp, sigmoid=jax.nn.sigmoid, log_sigmoid=jax.nn.log_sigmoid, layer_norm=jax.nn.standardize)

    def forward(x: Any, w: Any, state: Any) -> Any:
        def body(state: Any, z: Any) -> Any:
            state = p.step(m, z if ahead else z @ w["w"] + w["b"], state, w)
            return state, state[0]

        return scan(body, state, x @ w["w"] + w["b"] if ahead else x)[1]

    def train(x: Any, w: Any, state: Any, dy: Any) -> Any:
        dx, dw = jax.vjp(lambda x, w: forward(x, w, state), x, w)[1](dy)
        return [dx, *(dw[name] for name in p.weights)]

    *arguments, dy = jax.device_put([p.x, p.weights, p.state, p.dy])
    compiled_forward, compiled_train = jax.jit(forward), jax.jit(train)
    return {
        "forward": lambda: [compiled_forward(*arguments).block_until_ready()],
        "train": lambda: jax.block_until_ready(compiled_train(*arguments, dy)),
    }


def rnnl_cell(p: Problem) -> Passes:
    m = functions(np, sigmoid=rnnl.ops.sigmoid, log_sigmoid=rnnl.ops.log_sigmoid, layer_norm=rnnl.ops.layer_norm)

    @rnnl.Cell
    def cell(x: Any, state: Any, w: Any) -> Any:
        state = p.step(m, x @ w["w"] + w["b"], state, w)
        return state[0], state

    def train() -> Any:
        dx, _, dw = cell.vjp(p.x, p.state, p.weights)[1](p.dy, None)
        return [dx, *(dw[name] for name in p.weights)]

    return {"forward": lambda: [cell.scan(p.x, p.state, p.weights)[0]], "train": train}


def sides(p: Problem, under_jax: str | None) -> dict[str, Passes]:
    if under_jax:
        ours = jax_scan(p, rnnl.frontends.jax.scan, under_jax == "ahead")
        return {"jax": jax_scan(p), "jax-whole": jax_scan(p, ahead=False), "rnnl": ours}
    threads = rnnl.Engine("cpu").threads
    return {"torch": torch_loop(p, threads), "torch-1": torch_loop(p, 1), "jax": jax_scan(p), "rnnl": rnnl_cell(p)}


def race(p: Problem, mode: str, rounds: int, under_jax: str | None = None) -> dict[str, float]:
    runs = {name: passes[mode] for name, passes in sides(p, under_jax).items()}
    oracle = next(iter(runs))
    wanted = [np.asarray(array) for array in runs[oracle]()]
    for name, run in runs.items():
        for got, want in zip(run(), wanted, strict=True):
            if not np.linalg.norm(np.asarray(got) - want) <= 1e-3 * np.linalg.norm(want):
                sys.exit(f"{name} disagrees with {oracle} on {p.step.__name__}, {mode}")
    return take_turns(runs, rounds)


def main(cells: Mapping[str, Equations] = CELLS, shapes: Sequence[str] = SHAPES) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(cells))
    parser.add_argument("--mode", choices=("forward", "train"), default="forward")
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="T,N,H")
    parser.add_argument("--jax", nargs="?", const="whole", choices=("whole", "ahead"), help="race the scan for JAX")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean of the speed-ups")
    parser.add_argument("--floor", type=float, default=0, help="fail if any one speed-up is below this")
    args, ratios = parser.parse_args(), {}
    torch.set_flush_denormal(True)  # as the other two do
    for shape in args.shapes:
        for name in args.only or cells:
            times = race(Problem(cells[name], *map(int, shape.split(","))), args.mode, args.rounds, args.jax)
            row = "".join(f"{who:>10}{seconds * 1e6:8.0f}" for who, seconds in times.items())
            ours = times.pop("rnnl")
            ratio = ratios[f"{name} {shape}"] = min(times.values()) / ours
            print(f"{name:10}{shape:12}{row}{ratio:7.2f}x", flush=True)
    sys.exit(not verdict(args.mode, ratios, args.mean, args.floor))


if __name__ == "__main__":
    main()
