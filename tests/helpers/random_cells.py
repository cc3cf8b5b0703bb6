"""Seeded random cells over the whole table of operations, and their oracle: a PyTorch loop in float64.

A cell is drawn once, as a list of functions that take a namespace, so that it runs on NumPy and on PyTorch alike.
"""

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

import rnnl
from rnnl import ops

_COMMON = "exp expm1 log log1p logaddexp sqrt square abs sign tanh sin cos minimum maximum where einsum zeros_like"
_COMMON += " ones_like concatenate"
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in [*_COMMON.split(), "clip", "dot"]},
    **{name: getattr(ops, name) for name in ops.__all__},
    split=lambda a, cuts: np.split(a, cuts, -1),
    reduce=lambda name, a, keep: getattr(a, name)(-1, keepdims=keep),
    number=lambda a: a.astype(np.float32),
    captured=lambda array: array,
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in [*_COMMON.split(), "clip", "sigmoid", "relu"]},
    dot=torch.matmul,
    log_sigmoid=functional.logsigmoid,
    softplus=functional.softplus,
    silu=functional.silu,
    gelu=functional.gelu,
    softmax=lambda a: a.softmax(-1),
    layer_norm=lambda a, eps=1e-5: functional.layer_norm(a, a.shape[-1:], eps=eps),
    rms_norm=lambda a, eps=1e-5: functional.rms_norm(a, a.shape[-1:], eps=eps),
    stop_gradient=torch.detach,
    split=lambda a, cuts: a.tensor_split(cuts, -1),
    reduce=lambda name, a, keep: (
        a.var(-1, correction=0, keepdim=keep)
        if name == "var"
        else getattr(a, {"max": "amax"}.get(name, name))(-1, keepdim=keep)
    ),
    number=lambda a: a.double(),
    captured=lambda array: torch.from_numpy(array).double(),
)

_PLAIN = "tanh sin cos abs sigmoid log_sigmoid softplus relu silu gelu softmax"
# Each keeps its result and its slope modest, so that rounding errors stay small.
UNARY = [
    *(lambda m, a, name=name: getattr(m, name)(a) for name in _PLAIN.split()),
    lambda m, a: m.exp(-a * a),
    lambda m, a: m.expm1(m.tanh(a)),
    lambda m, a: m.log(1.5 + m.sin(a)),
    lambda m, a: m.log1p(m.square(a)),
    lambda m, a: m.sqrt(1 + a**2),
    lambda m, a: (1 + m.abs(a)) ** -1.5 + m.tanh(a) ** 3,
    lambda m, a: 1 / (1 + m.exp(-a)),
    lambda m, a: m.clip(a, -0.4, 0.6),
    lambda m, a: m.sign(a) * 0.3 + m.stop_gradient(a) * a * 0.2,
    lambda m, a: m.layer_norm(a, eps=0.1),
    lambda m, a: m.rms_norm(a, eps=0.1),
    lambda m, a: m.ones_like(a) - a + m.zeros_like(a),
]
BINARY = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - b,
    lambda m, a, b: m.tanh(a) * b,
    lambda m, a, b: a / (1.5 + m.cos(b)),
    lambda m, a, b: m.logaddexp(a, b),
    lambda m, a, b: m.minimum(a, b + 0.01),
    lambda m, a, b: m.maximum(a + 0.02, b),
    lambda m, a, b: m.where(a > 0.13, a, b),
    lambda m, a, b: m.number(a <= b + 0.03) * b + a,
]
WIDTHS = (1, 2, 3, 5, 6, 8, 12, 16, 17, 18, 33, 48)


class RandomCell:
    def __init__(self, seed, operations=8):
        self._rng, self.shapes, self._steps, self.widths = np.random.default_rng([3, seed]), {}, [], []
        self.inputs, self.states, self.constants = (self._leaves(count) for count in ((1, 2), (1, 1, 2, 3), (0, 0, 1)))
        for _ in range(operations):
            self._pick(
                self._unary,
                self._binary,
                self._binary,
                self._mixed,
                self._product,
                self._product,
                self._part,
                self._join,
                self._reduction,
                self._heads,
            )()
        self._new = [self._squashed(self._of_width(self.widths[state])) for state in self.states]
        self._outputs = [self._pick(*self._new, self._any(), self._any()) for _ in range(self._pick(1, 1, 2))]

    def step(self, m, x, state, weights, constants=()):
        values = [*x, *state, *constants]
        for function in self._steps:
            values.append(function(m, values, weights))
        return [values[number] for number in self._outputs], tuple(values[number] for number in self._new)

    def arguments(self, steps, batch):
        def draw(*shape):
            return self._rng.uniform(-1, 1, shape).astype(np.float32)

        x = [draw(steps, batch, self.widths[number]) for number in self.inputs]
        state, constants = (
            tuple(draw(batch, self.widths[n]) for n in numbers) for numbers in (self.states, self.constants)
        )
        weights = {
            name: draw(*shape) / np.float32(shape[-2] ** 0.5 if shape[1:] else 1) for name, shape in self.shapes.items()
        }
        return x, state, weights, constants

    def _pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _leaves(self, counts):
        first = len(self.widths)
        self.widths += [self._pick(*WIDTHS) for _ in range(self._pick(*counts))]
        return range(first, len(self.widths))

    def _any(self):
        """Recent values are likelier, so that the graph is deep."""
        return max(self._rng.integers(len(self.widths), size=2))

    def _add(self, function, width):
        self._steps.append(function)
        self.widths.append(width)
        return len(self.widths) - 1

    def _weight(self, *shape):
        known = [name for name, other in self.shapes.items() if other == shape]
        name = self._pick(*known) if known and self._rng.random() < 0.3 else f"w{len(self.shapes)}"
        self.shapes[name] = shape
        return name

    def _of_width(self, width):
        same = [number for number, other in enumerate(self.widths) if other == width]
        return (
            max(self._pick(*same), self._pick(*same)) if same[1:] and self._rng.random() < 0.7 else self._product(width)
        )

    def _squashed(self, a):
        return self._add(lambda m, v, w: m.tanh(v[a]), self.widths[a]) if self._rng.random() < 0.85 else a

    def _unary(self):
        a, function = self._any(), self._pick(*UNARY)
        self._add(lambda m, v, w: function(m, v[a]), self.widths[a])

    def _binary(self):
        a, function = self._any(), self._pick(*BINARY)
        b = self._of_width(self._pick(1, *[self.widths[a]] * 4))
        self._add(lambda m, v, w: function(m, v[a], v[b]), self.widths[a])

    def _mixed(self):
        a, function, change = self._any(), self._pick(*BINARY), self._pick(*[lambda m, a: a] * 20, *UNARY)
        name = self._weight(*self._pick((1,), (1, self.widths[a]), *[(self.widths[a],)] * 3))
        self._add(lambda m, v, w: function(m, v[a], change(m, w[name])), self.widths[a])

    def _product(self, width=None):
        a, width = self._any(), width or self._pick(*WIDTHS)
        depth, kind = (
            self.widths[a],
            self._pick(*["plain"] * 6, "transposed", "part", "masked", "skew", "factored", "captured"),
        )
        name = self._weight(
            *{"transposed": (width, depth), "part": (depth + 2, width + 3), "factored": (depth, 3)}.get(
                kind, (depth, width)
            )
        )
        other = (
            self._weight(*((3, width) if kind == "factored" else (width, depth)))
            if kind in ("skew", "factored")
            else None
        )
        fixed = (self._rng.random((depth, width)) < 0.5).astype(np.float32)
        matrix = {
            "plain": lambda m, w: w[name],
            "transposed": lambda m, w: w[name].T,
            "part": lambda m, w: w[name][1:-1, 3:],
            "masked": lambda m, w: m.tanh(w[name]) * m.captured(fixed),
            "skew": lambda m, w: w[name] - w[other].T,
            "factored": lambda m, w: w[name] @ w[other],
            "captured": lambda m, w: m.captured(fixed / depth),
        }[kind]
        return self._add(lambda m, v, w: m.dot(v[a], matrix(m, w)) if kind == "part" else v[a] @ matrix(m, w), width)

    def _part(self):
        a = self._any()
        width = self.widths[a]
        if counts := [count for count in (2, 3) if width % count == 0 and self._rng.random() < 0.7]:
            for part in range(counts[0]):
                self._add(lambda m, v, w, part=part: m.split(v[a], counts[0])[part], width // counts[0])
        else:
            start, stop = sorted(self._rng.choice(width + 1, 2, replace=False).tolist())
            self._add(lambda m, v, w: v[a][:, start:stop], stop - start)

    def _join(self):
        a, b = self._any(), self._any()
        if self.widths[a] > 1 and self._rng.random() < 0.4:
            self._add(lambda m, v, w: m.concatenate(m.split(v[a], [1])[::-1], -1) - v[a], self.widths[a])
        else:
            self._add(lambda m, v, w: m.concatenate([v[a], v[b]], -1), self.widths[a] + self.widths[b])

    def _reduction(self):
        a, name, keep = self._any(), self._pick("sum", "mean", "max", "var"), self._pick(True, False)
        scale = self.widths[a] ** -0.5 if name == "sum" else 1
        self._add(lambda m, v, w: m.reduce(name, v[a], keep).reshape(-1, 1) * scale, 1)

    def _heads(self):
        heads, each, out = self._pick(2, 3), self._pick(2, 4, 17), self._pick(1, 3, 16)
        a, name, change = self._of_width(heads * each), self._weight(heads, each, out), self._pick(*UNARY)

        def function(m, v, w):
            rows = v[a].shape[0]
            return change(m, m.einsum("nhi,hio->nho", v[a].reshape(rows, heads, each), w[name])).reshape(rows, -1)

        self._add(function, heads * out)


def torch_loop(step, x, state, lengths=None, mask=None, resets=None, reverse=False):
    """``step`` takes and gives lists of tensors."""
    steps, batch = x[0].shape[:2]
    within = np.arange(steps)[:, None] < (np.full(batch, steps) if lengths is None else lengths)
    valid = torch.from_numpy(within if mask is None else mask != 0)[..., None]
    cuts = torch.from_numpy(within & (False if resets is None else resets != 0))[..., None]
    outputs = [None] * steps
    for t in range(steps)[:: -1 if reverse else 1]:
        if t + reverse < steps:
            state = [torch.where(cuts[t + reverse], 0.0, old) for old in state]
        results, new = step([torch.where(valid[t], each[t], 0.0) for each in x], state)
        state = [torch.where(valid[t], after, before) for after, before in zip(new, state)]
        outputs[t] = [torch.where(valid[t], result, 0.0) for result in results]
    return [torch.stack(sequence) for sequence in zip(*outputs)], state


def random_keywords(rng, steps, batch):
    choices = {"lengths": rng.integers(0, steps + 1, batch), "mask": rng.random((steps, batch)) < 0.7, "": None}
    keywords = {name: choices[name] for name in [rng.choice(list(choices))] if name}
    keywords |= {"resets": rng.random((steps, batch)) < 0.25} if rng.random() < 0.4 else {}
    return keywords | {"reverse": bool(rng.random() < 0.4)}


def leaves(nest):
    parts = nest.values() if isinstance(nest, dict) else nest
    return [leaf for part in parts for leaf in leaves(part)] if isinstance(nest, dict | list | tuple) else [nest]


def assert_agree(got, wanted, tolerance, context=""):
    got, wanted = leaves(got), leaves(wanted)
    assert len(got) == len(wanted)
    for position, (ours, theirs) in enumerate(zip(got, wanted)):
        theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
        limit = tolerance * max(1, np.abs(theirs).max(initial=0))
        np.testing.assert_allclose(
            ours.astype(np.float64), theirs, 0, limit, False, f"{context}, array {position}", strict=True
        )


def check_cell(seed, engine=None, operations=8, steps=None, batch=None):
    """Compare ``scan`` and ``vjp`` of a random cell with the oracle, and return the results and the gradients."""
    drawn, rng = RandomCell(seed, operations), np.random.default_rng([4, seed])
    steps, batch = steps or int(rng.integers(1, 7)), batch or int(rng.integers(1, 8))
    x, state, weights, constants = arguments = drawn.arguments(steps, batch)
    keywords = random_keywords(rng, steps, batch)
    theirs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in leaves(arguments)]
    rest = iter(theirs)
    tx, tstate, tw, tc = ([next(rest) for _ in part] for part in arguments)
    wanted = torch_loop(
        lambda x, state: drawn.step(TORCH, x, state, dict(zip(weights, tw)), tc), tx, tstate, **keywords
    )
    incoming = [[rng.uniform(-1, 1, result.shape).astype(np.float32) for result in part] for part in wanted]
    loss = sum(
        (result * torch.from_numpy(gradient)).sum() for result, gradient in zip(leaves(wanted), leaves(incoming))
    )
    expected = torch.autograd.grad(loss + theirs[0].sum() * 0, theirs, materialize_grads=True)

    cell = rnnl.Cell(lambda *given: drawn.step(NUMPY, *given))
    keywords |= {"constants": constants, "engine": engine}
    assert_agree(cell.scan(x, state, weights, **keywords), wanted, 2e-5, f"scan of cell {seed}")
    results, pullback = cell.vjp(x, state, weights, **keywords)
    gradients = pullback(*incoming)
    assert_agree(results, wanted, 2e-5, f"vjp of cell {seed}")
    assert_agree(gradients, expected, 1e-4, f"gradients of cell {seed}")
    return results, gradients
