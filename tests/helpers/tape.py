"""Reverse-mode differentiation of NumPy expressions, just enough for the oracle.

The functions here take plain arrays too, so one set of equations gives both values and gradients.
"""

import itertools

import numpy as np

_clock = itertools.count()


class Var:
    """A float64 array that remembers its operands, each with the function that passes a gradient on to it."""

    __array_ufunc__ = None  # so that `array * var` comes here

    def __init__(self, value, parents=(), index=...):
        self.value, self.parents, self.index = value, parents, index
        self.grad, self.born = None, next(_clock)

    def __add__(self, other):
        return _derived(self.value + value_of(other), (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other):
        a, b = self.value, value_of(other)
        return _derived(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other):
        return other + self * -1.0

    def __getitem__(self, index):
        return Var(self.value[index], [(self, lambda g: g)], index)

    def receive(self, gradient, index=...):
        if self.grad is None:
            self.grad = np.zeros(self.value.shape)
        target = self.grad[index]
        if gradient.shape != target.shape:  # undo broadcasting
            gradient = gradient.sum(tuple(range(gradient.ndim - target.ndim)))
            gradient = gradient.sum(tuple(axis for axis, size in enumerate(target.shape) if size == 1), keepdims=True)
        target += gradient


def value_of(x):
    return x.value if isinstance(x, Var) else x


def _derived(value, *parents):
    parents = [(operand, rule) for operand, rule in parents if isinstance(operand, Var)]
    return Var(value, parents) if parents else value


def dot(x, w):
    a, b = value_of(x), value_of(w)
    return _derived(a @ b, (x, lambda g: g @ b.T), (w, lambda g: a.T @ g))


def tanh(x):
    y = np.tanh(value_of(x))
    return _derived(y, (x, lambda g: g * (1 - y * y)))


def logistic(x):
    y = 1 / (1 + np.exp(-value_of(x)))
    return _derived(y, (x, lambda g: g * y * (1 - y)))


def where(condition, a, b):
    """A selection, so that NaN on the side not taken reaches neither the value nor a gradient."""
    if condition.size and condition.all():
        return a
    value = np.where(condition, value_of(a), value_of(b))
    return _derived(value, (a, lambda g: np.where(condition, g, 0)), (b, lambda g: np.where(condition, 0, g)))


def assemble(shape, pieces):
    """Zeros of ``shape``, with each ``(index, piece)`` added in."""
    value = np.zeros(shape)
    for index, piece in pieces:
        value[index] += value_of(piece)
    return _derived(value, *[(piece, lambda g, index=index: g[index]) for index, piece in pieces])


def backpropagate(seeds):
    """Give every Var behind the ``(output, gradient)`` pairs its ``grad``."""
    found, pending = {}, []
    for output, gradient in seeds:
        if isinstance(output, Var):
            output.receive(gradient)
            pending.append(output)
    while pending:
        var = pending.pop()
        if var.born not in found:
            found[var.born] = var
            pending += [parent for parent, _ in var.parents]
    for born in sorted(found, reverse=True):
        var = found[born]
        for parent, rule in var.parents:
            parent.receive(rule(var.grad), var.index)
