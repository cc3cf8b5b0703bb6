"""Seeded random cells whose values have axes, and their check against a PyTorch loop in float64.

As in ``helpers.random_cells``, a cell is a list of functions that take a namespace. Shapes leave the batch out.
"""

import math
from itertools import takewhile
from types import SimpleNamespace

import numpy as np
import torch
from helpers import random_cells
from helpers.random_cells import BINARY, UNARY, assert_agree, leaves, random_keywords, torch_loop

import rnnl

NUMPY = SimpleNamespace(
    **vars(random_cells.NUMPY),
    **{name: getattr(np, name) for name in ("flip", "roll", "stack", "transpose", "repeat", "copy")},
    along=lambda name, a, axes, keep: getattr(a, name)(axes, keepdims=keep),
)
TORCH = SimpleNamespace(
    **vars(random_cells.TORCH),
    flip=lambda a, axis: a.flip(axis),
    roll=torch.roll,
    stack=torch.stack,
    transpose=torch.permute,
    repeat=torch.repeat_interleave,
    copy=torch.clone,
    along=lambda name, a, axes, keep: getattr(a, {"max": "amax", "min": "amin"}.get(name, name))(axes, keepdim=keep),
)
SIZES = {  # what each of a cell's three usual lengths is drawn from
    "tiny": ((1, 2, 3), (1, 2, 3, 4), (2, 3, 5)),
    "odd": ((1, 2, 3, 5), (3, 7, 9, 16, 17), (5, 12, 16, 19, 33)),
    "wide": ((1, 2, 3, 4), (4, 9, 16, 20), (32, 64, 80, 128)),
}
ROWS = 7  # of a table
_MOST_UNITS = 12_000


class CellWithAxes:
    """Begins with updates of its states as linear attention makes them, and goes on at random."""

    def __init__(self, seed, sizes, operations, lookups=True):
        self._rng = np.random.default_rng([5, seed])
        self._sizes = [self._pick(*choices) for choices in SIZES[sizes]]
        self._steps, self._lookups = [], lookups
        self.shapes, self.weights, self.has_index = [], {}, False
        self.inputs, self.states, self.constants = [], [], []
        for _ in range(self._pick(1, 1, 2, 3)):
            self._leaf(self.states, self._shape(self._pick(2, 3, 3) if not self.states else self._pick(1, 2, 3)))
        self._leaf(self.inputs, self._shape(self._pick(1, 2)))
        new = [self._updated(state) if self._rng.random() < 0.7 else state for state in self.states]
        kinds = [self._unary, self._binary, self._binary, self._reduction, self._contraction, self._contraction]
        kinds += [self._moved, self._moved, self._sliced, self._joined, self._assigned, self._product, self._softmax]
        for _ in range(self._rng.integers(operations + 1)):
            self._pick(*kinds)(self._any())
        last = len(self.shapes) - 1
        self._new = [self._next(value) for value in new]
        self._outputs = [self._pick(last, self._contraction(self._pick(*new)), self._contraction(last))]
        self._outputs += [self._pick(*self._new, *self.states, self._any()) for _ in range(self._pick(0, 0, 1))]

    def step(self, m, x, state, weights, constants=()):
        values = dict(zip([*self.inputs, *self.states, *self.constants], [*x[: len(self.inputs)], *state, *constants]))
        values["index"] = x[-1]
        for number, function in self._steps:
            values[number] = function(m, values, weights)
        return [values[number] for number in self._outputs], tuple(values[number] for number in self._new)

    def arguments(self, steps, batch, dtype="f4"):
        def draw(*shape):
            return self._rng.uniform(-1, 1, shape).astype(dtype)

        x = [draw(steps, batch, *self.shapes[number]) for number in self.inputs]
        x += [self._rng.integers(-ROWS, ROWS, (steps, batch))] * self.has_index
        state, constants = (tuple(draw(batch, *self.shapes[n]) for n in part) for part in (self.states, self.constants))
        return x, state, {name: draw(*shape) for name, shape in self.weights.items()}, constants

    def _pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _shape(self, axes):
        order = self._pick((0, 1, 2), (0, 1, 2), (0, 2, 1), self._rng.permutation(3))
        return tuple(self._sizes[order[n]] for n in sorted(self._rng.choice(3, axes, replace=False)))

    def _any(self):
        """Recent values are likelier, so that the graph is deep."""
        return int(self._pick(len(self.shapes) - 1, max(self._rng.integers(len(self.shapes), size=2))))

    def _axis(self, a):
        return int(self._rng.integers(len(self.shapes[a]))) + 1

    def _leaf(self, kind, shape):
        kind.append(len(self.shapes))
        self.shapes.append(shape)
        return kind[-1]

    def _add(self, function, *sources):
        """Adds a value, whose shape NumPy finds. One that is too large, or has no axis, gives way to its source."""
        values = {n: np.zeros((1, *shape), "f4") for n, shape in enumerate(self.shapes)} | {"index": np.zeros(1, int)}
        shape = function(NUMPY, values, {name: np.zeros(dims, "f4") for name, dims in self.weights.items()}).shape[1:]
        if sources and not (0 < len(shape) < 5 and math.prod(shape) <= _MOST_UNITS):
            return sources[0]
        self._steps.append((len(self.shapes), function))
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _weight(self, *shape):
        """A function that gives weights of this shape. They may be tied to others, or stored in reverse order."""
        is_transposed = self._rng.random() < 0.25
        stored = shape[::-1] if is_transposed else shape
        known = [name for name, other in self.weights.items() if other == stored]
        name = self._pick(*known) if known and self._rng.random() < 0.5 else f"w{len(self.weights)}"
        self.weights[name] = stored
        return lambda m, w: m.transpose(w[name], tuple(range(len(shape)))[::-1]) if is_transposed else w[name]

    def _of_shape(self, shape):
        """A value of this shape: an earlier one, a new argument, a row of a table, or a gate of a product."""
        same = [number for number, other in enumerate(self.shapes) if other == shape]
        if same and self._rng.random() < 0.5:
            return max(self._pick(*same), self._pick(*same))
        kind = self._pick(*["input"] * 6, "constant", "table", "gate")
        if kind == "table" and self._lookups:
            table, self.has_index = self._weight(ROWS, *shape), True
            return self._add(lambda m, v, w: table(m, w)[v["index"]])
        if kind == "gate" and math.prod(shape) <= 600:
            return self._gate(shape)
        return self._leaf(self.constants if kind == "constant" else self.inputs, shape)

    def _gate(self, shape):
        a = self._pick(*[n for n, other in enumerate(self.shapes) if math.prod(other) <= 600] or self.inputs)
        depth, width, count = math.prod(self.shapes[a]), math.prod(shape), self._pick(1, 2, 3)
        matrix, each = self._weight(depth, count * width), self._pick(True, False, False)
        z = self._add(lambda m, v, w: v[a].reshape(-1, depth) @ matrix(m, w) / depth**0.5)
        keys = [slice(n, None, count) if each else slice(n * width, (n + 1) * width) for n in range(count)]
        return [self._add(lambda m, v, w, key=key: v[z][:, key].reshape(-1, *shape)) for key in keys][-1]

    def _broadcasting(self, shape):
        return tuple(self._pick(length, length, 1) for length in shape)

    def _updated(self, state):
        shape = self.shapes[state]
        decay = self._of_shape((*self._broadcasting(shape[:-1]), self._pick(1, 1, shape[-1])))
        key = self._of_shape((*self._broadcasting(shape[:-2]), *shape[-2:-1], 1)[-len(shape) :])
        value = self._of_shape((*shape[:-2], 1, shape[-1])[-len(shape) :])
        old = self._add(lambda m, v, w: m.sigmoid(v[decay]) * v[state])
        if len(shape) > 1 and self._rng.random() < 0.4:  # the delta rule, along either axis
            a, b, axis = self._pick((key, value, -2), (value, key, -1))
            read = self._add(lambda m, v, w: m.along("mean", m.tanh(v[a]) * v[old], (axis,), True))
            return self._add(lambda m, v, w: v[old] + m.tanh(v[a]) * (v[b] - v[read]))
        return self._add(lambda m, v, w: v[old] + v[key] * v[value])

    def _next(self, value):
        """A new state: the value, another of its shape as it is, or the value with some of the latest work in it."""
        shape, kind = self.shapes[value], self._pick("same", "same", "other", "mixed", "mixed", "fed")
        if kind == "other":
            other = self._pick(*[n for n, dims in enumerate(self.shapes) if dims == shape])
            return other if other in self.states else self._add(lambda m, v, w: m.tanh(v[other]))
        if kind == "fed":  # by any value, through as many of its first axes as fit
            latest = self._any()
            kept = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self.shapes[latest], shape))))
            dims = (*shape[:kept], *[1] * (len(shape) - kept))
            lines = (-1, math.prod(dims), math.prod(self.shapes[latest][kept:]))
            self._add(lambda m, v, w: v[latest].reshape(lines).mean(-1).reshape(-1, *dims))
        fitting = [n for n, dims in enumerate(self.shapes) if len(dims) == len(shape)]
        other = max(n for n in fitting if all(dim in (1, own) for dim, own in zip(self.shapes[n], shape)))
        return value if kind == "same" else self._add(lambda m, v, w: 0.5 * v[value] + 0.3 * m.tanh(v[other]))

    def _unary(self, a):
        function = self._pick(*UNARY)
        return self._add(lambda m, v, w: function(m, v[a]))

    def _binary(self, a):
        function, shape = self._pick(*BINARY[:5] * 3, *BINARY), self._broadcasting(self.shapes[a])
        kind = self._pick("rows", "rows", "weights", "mask", "outer")
        if kind == "weights":
            weights, change = self._weight(*shape[self._rng.integers(len(shape)) :]), self._pick(None, *UNARY[:3])
            return self._add(lambda m, v, w: function(m, v[a], change(m, weights(m, w)) if change else weights(m, w)))
        if kind == "mask":
            mask = (self._rng.random(shape) < 0.6).astype("f4")
            return self._add(lambda m, v, w: m.where(m.captured(mask) > 0, v[a], -0.5))
        if kind == "outer":
            b = self._of_shape((*self.shapes[a][:-1], self._pick(*self._sizes)))
            return self._add(lambda m, v, w: function(m, v[a][..., None], v[b][..., None, :]), a)
        b = self._of_shape(shape)
        return self._add(lambda m, v, w: function(m, v[a], v[b]))

    def _reduction(self, a):
        axes = tuple({self._axis(a) for _ in range(self._pick(1, 1, 2))})
        name = self._pick("sum", "mean", "max", "min")
        keep = len(axes) == len(self.shapes[a]) or self._pick(True, False)
        scale = math.prod(self.shapes[a][axis - 1] for axis in axes) ** -0.5 if name == "sum" else 1
        return self._add(lambda m, v, w: m.along(name, v[a], axes, keep) * scale)

    def _softmax(self, a):
        axis = self._axis(a)
        return self._add(lambda m, v, w: m.softmax(v[a].swapaxes(axis, -1)).swapaxes(axis, -1))

    def _contraction(self, a):
        """A product of two values of a row."""
        shape, axis = self.shapes[a], self._axis(a) - 1
        scale = shape[axis] ** -0.5
        if len(shape) > 1 and self._rng.random() < 0.25:
            b = self._of_shape((*self._broadcasting(shape[:-2]), shape[-1], self._pick(1, *self._sizes[:2])))
            return self._add(lambda m, v, w: v[a] @ v[b] / shape[-1], a)
        labels = "abcd"[: len(shape)]
        others = [n for n in range(len(shape)) if n == axis or self._rng.random() < (0.8 if n < axis else 0.1)]
        b = self._of_shape(tuple(shape[n] for n in others))
        kept = "".join(self._pick(list, list, self._rng.permutation)(list(labels.replace(labels[axis], ""))))
        theirs = "".join(labels[n] for n in others)
        if self._rng.random() < 0.5:
            return self._add(lambda m, v, w: m.einsum(f"n{theirs},n{labels}->n{kept}", v[b], v[a]) * scale, a)
        return self._add(lambda m, v, w: m.einsum(f"n{labels},n{theirs}->n{kept}", v[a], v[b]) * scale, a)

    def _product(self, a):
        """A product with weights along any axis: a matrix, one for each head, or a vector."""
        shape, axis = self.shapes[a], self._axis(a) - 1
        labels = "abcd"[: len(shape)]
        heads = labels[0] if axis and shape[0] < 6 and self._rng.random() < 0.4 else ""
        columns = self._pick("z", "z", "z", "")
        lengths = dict(zip(labels, shape), z=self._pick(*self._sizes))
        theirs = heads + labels[axis] + columns
        weights = self._weight(*[lengths[label] for label in theirs])
        spelling = f"n{labels},{theirs}->n{labels.replace(labels[axis], columns)}"
        return self._add(lambda m, v, w: m.einsum(spelling, v[a], weights(m, w)) * shape[axis] ** -0.5, a)

    def _moved(self, a):
        shape, axis, distance = self.shapes[a], self._axis(a), self._pick(1, -1, 2)
        order, turned = (0, *(self._rng.permutation(len(shape)) + 1).tolist()), self._rng.permutation(shape).tolist()
        function = self._pick(
            *[lambda m, a: m.transpose(a, order)] * 3,
            lambda m, a: m.flip(a, axis),
            lambda m, a: m.roll(a, distance, axis),
            lambda m, a: m.repeat(a, 2, axis),
            lambda m, a: a.reshape(-1, *turned),
            lambda m, a: a.reshape(-1, math.prod(shape[:axis]), math.prod(shape[axis:])),
        )
        return self._add(lambda m, v, w: function(m, v[a]), a)

    def _key(self, a):
        """Slices of some axes, and the shape that they give."""
        key = []
        for length in self.shapes[a]:
            start, stop = sorted(self._rng.choice(length + 1, 2, replace=False).tolist())
            key.append(self._pick(*[slice(None)] * 3, slice(start, stop), slice(start, None, self._pick(1, 2, 3))))
        return (slice(None), *key), np.empty(self.shapes[a])[tuple(key)].shape

    def _sliced(self, a):
        key, _ = self._key(a)
        key = self._pick(key, key, (*key[: self._axis(a)], -1))
        return self._add(lambda m, v, w: v[a][key], a)

    def _joined(self, a):
        shape, axis = self.shapes[a], self._axis(a)
        if self._rng.random() < 0.4:
            b, axis = self._of_shape(shape), axis + self._pick(0, 1)
            return self._add(lambda m, v, w: m.stack([v[a], v[b]], axis), a)
        b = self._of_shape((*shape[: axis - 1], self._pick(1, *self._sizes[:2]), *shape[axis:]))
        key = (*[slice(None)] * axis, slice(self._pick(0, self.shapes[b][axis - 1]), None))  # as a queue moves on
        return self._add(lambda m, v, w: m.concatenate([v[a], v[b]], axis)[key], a)

    def _assigned(self, a):
        key, shape = self._key(a)
        b = self._of_shape(self._broadcasting(shape))

        def function(m, v, w):
            result = m.copy(v[a])
            result[key] = v[b]
            return result

        return self._add(function)


def expected(step, arguments, keywords, seeds_of):
    """The results of ``step(TORCH, ...)`` in a loop, the seeds that ``seeds_of`` draws for them, and the gradients."""
    x, state, weights, constants = (
        [
            torch.tensor(a) if a.dtype.kind == "i" else torch.tensor(a.astype("f8"), requires_grad=True)
            for a in leaves(part)
        ]
        for part in arguments
    )
    shapes = []

    def flat_step(x_t, old):
        x_t = [a.reshape(whole.shape[1:]).to(whole.dtype) for a, whole in zip(x_t, x)]
        old = [a.reshape(first.shape) for a, first in zip(old, state)]
        outputs, new = step(TORCH, x_t, old, dict(zip(arguments[2], weights)), constants)
        shapes[:] = [output.shape for output in outputs]
        return [[a.reshape(len(a), -1) for a in part] for part in (outputs, new)]

    flat = [a.reshape(*a.shape[:2], -1) for a in x], [a.reshape(len(a), -1) for a in state]
    outputs, last = torch_loop(flat_step, *flat, **keywords)
    results = (
        [a.reshape(-1, *shape) for a, shape in zip(outputs, shapes)],
        [a.reshape(first.shape) for a, first in zip(last, state)],
    )
    seeds = seeds_of(results)
    real = [a for a in (*x, *state, *weights, *constants) if a.requires_grad]
    pairs = [(result, seed) for result, seed in zip(leaves(results), leaves(seeds)) if seed is not None]
    loss = sum((result * torch.from_numpy(seed.astype("f8"))).sum() for result, seed in pairs)
    return results, seeds, torch.autograd.grad(loss + real[0].sum() * 0, real, materialize_grads=True)


def check_step(step, arguments, engines=(None,), tolerance=2e-5, seed=0, **keywords):
    """Compares ``scan`` and ``vjp`` of ``step(NUMPY, ...)`` with the oracle. Gives what each engine made."""
    rng = np.random.default_rng([6, seed])

    def seeds_of(results):
        seeds = [[rng.uniform(-1, 1, result.shape).astype("f4") for result in part] for part in results]
        return [[None if seed % 3 == 1 and rng.random() < 0.4 else each for each in part] for part in seeds]

    wanted, seeds, gradients = expected(step, arguments, keywords, seeds_of)
    cell, (x, state, weights, constants) = rnnl.Cell(lambda *given: step(NUMPY, *given)), arguments
    runs = []
    for engine in engines:
        given = keywords | {"constants": constants, "engine": engine}
        assert_agree(cell.scan(x, state, weights, **given), wanted, tolerance, f"scan of cell {seed}")
        results, pullback = cell.vjp(x, state, weights, **given)
        assert_agree(results, wanted, tolerance, f"vjp of cell {seed}")
        dx, *others = pullback(*seeds)
        dx = [gradient for gradient, a in zip(dx, x) if a.dtype.kind != "i"]
        assert_agree([dx, others], gradients, 5 * tolerance, f"gradients of cell {seed}")
        runs.append((results, dx, *others))
    return runs


def check_cell(seed, sizes, engines=(None,), operations=6, steps=None, batch=None, lookups=True, dtype="f4"):
    drawn, rng = CellWithAxes(seed, sizes, operations, lookups), np.random.default_rng([7, seed])
    steps, batch = steps or int(rng.choice([1, 2, 5, 19, 35])), batch or int(rng.choice([1, 1, 2, 3, 7]))
    keywords = random_keywords(rng, steps, batch)
    arguments, tolerance = drawn.arguments(steps, batch, dtype), 2e-5 if dtype == "f4" else 2e-2
    return check_step(drawn.step, arguments, engines, tolerance, seed, **keywords)
