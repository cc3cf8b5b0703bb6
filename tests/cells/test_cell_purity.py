"""A step that provably reads only its arguments is recorded once. One that only looks so is recorded at every call."""

import collections
import functools
import gc
import math
import types
import typing
import weakref

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, drawn, loop

import rnnl
from rnnl.cells.recording import records

X, H, W = drawn((4, 3, 6), (3, 6), (6, 6))
Pair = collections.namedtuple("Pair", "h c")

pytestmark = pytest.mark.usefixtures("reference")


def program(source):
    """The globals of a module with this source."""
    names = {"np": np, "rnnl": rnnl, "math": math, "types": types, "config": types.ModuleType("config")}
    exec(source, names)
    return names


@pytest.fixture
def runs(monkeypatch):
    """Grows by one whenever a step is recorded."""
    seen, recorded = [], records._recorded
    monkeypatch.setattr(records, "_recorded", lambda *given: seen.append(1) or recorded(*given))
    return seen


def helper(z, gain=0.5, *, cuts=(2, 4)):
    return np.concatenate([rnnl.ops.sigmoid(part) * gain for part in np.split(z, cuts, -1)], -1) / math.sqrt(2)


def test_a_pure_step_is_recorded_once_for_any_extent(runs):
    def step(x, state, w):
        h = helper(x @ w["u"].T + state.h) + state.c.mean(-1, keepdims=True)
        return {"y": h}, Pair(h, np.tanh(state.c))

    def listed(x, state, w):  # the oracle makes lists of tuples
        return step(x, Pair(*state), w)

    cell = rnnl.Cell(step)
    cell.scan(X, Pair(H, H), {"u": W})
    runs.clear()
    for steps, rows in ((4, 3), (2, 3), (3, 1)):
        given = X[:steps, :rows].copy(), Pair(H[:rows], -H[:rows]), {"u": W * steps}
        assert_near(cell.scan(*given), loop(listed, *given))
        assert_near(cell.vjp(*given, lengths=[steps] * rows)[0], loop(listed, *given))
    assert not runs


def test_objects_that_only_hold_functions_and_numbers_are_pure(runs):
    class Settings:
        def __init__(self):
            self.gain, self.unread = 0.5, X

    def squashed(library, z):
        return library.tanh(library.times(z, z))

    settings, library = Settings(), types.SimpleNamespace(tanh=np.tanh, times=functools.partial(np.einsum, "nc,nc->nc"))

    def step(x, h, w):
        return h, squashed(library, h @ w + x) * settings.gain

    cell = rnnl.Cell(step)
    cell.scan(X, H, W)
    runs.clear()
    assert_near(cell.scan(X, H, W), loop(step, X, H, W))
    assert not runs


class Typed(typing.NamedTuple):
    h: np.ndarray
    c: np.ndarray


@pytest.mark.parametrize(
    "lines",
    [
        "assert x.ndim == 2",
        "h = h * all(n > 0 for n in (1, 2)) * any(n for n in (0, 1))",
        "h = np.concatenate(tuple(part for part in (h[:, :2], h[:, 2:])), -1)",
        "h = sum([h * n for n in range(3) if n]) + {n: h for n in 'ab'}['a']",
        "for n in range(5):\n  if n == 2: break\n  h = h * 0.5",
        "n = 2\n while n and not n < 0:\n  h, n = -h, n - 1",
        "first, *rest = [h, x, x]; h = np.add(*rest) + (lambda *a, k=1, **b: a[0] * k)(first, **{'k': 2})",
        "h = Typed(h=h, c=x)[1] if w is not None else h",
        "def inner(z: float) -> float: return z * gain\n gain = 0.5; h = inner(h)",
    ],
)
def test_the_proof_knows_each_pythons_bytecode(lines, runs):
    names = program(f"def step(x, h, w):\n {lines}\n return h, np.tanh(h @ w + x)")
    names["Typed"] = Typed
    cell = rnnl.Cell(names["step"])
    cell.scan(X, H, W)
    runs.clear()
    assert_near(cell.scan(X, H, W), loop(names["step"], X, H, W))
    assert not runs


SCALED = "def step(x, h, w): h = np.tanh(h @ w + x) * {}; return h, h\n"
CLOSED = (
    "def make():\n g = {}\n def change():\n  nonlocal g\n  g = 2.0\n {}\n return step, change\nstep, change = make()"
)
HELD = "class G: pass\ng = G(); g.gain = 1.0\n"
CHANGES = {
    "a global": ("g = 1.0\n" + SCALED.format("g"), "g = 2.0"),
    "the sign of a zero": ("g = 0.0\n" + SCALED.format("math.copysign(1, g)"), "g = -0.0"),
    "a closure": (CLOSED.format(1.0, SCALED.format("g")), "change()"),
    "a default": ("def f(g=1.0): return g\n" + SCALED.format("f()"), "f.__defaults__ = (2.0,)"),
    "a keyword's default": ("def f(*, g=1.0): return g\n" + SCALED.format("f()"), "f.__kwdefaults__['g'] = 2.0"),
    "a helper's code": ("def f(): return 1.0\n" + SCALED.format("f()"), "f.__code__ = (lambda: 2.0).__code__"),
    "a helper's global": ("g = 1.0\nf = (lambda: g,)\n" + SCALED.format("f[0]()"), "g = 2.0"),
    "a comprehension's global": ("g = 1.0\n" + SCALED.format("sum(g for _ in range(2))"), "g = 2.0"),
    "a module's attribute": ("config.g = 1.0\n" + SCALED.format("config.g"), "config.g = 2.0"),
    "a module by another name": ("config.T = 1.0\n" + SCALED.format("[config][0].T"), "config.T = 2.0"),
    "a module that is chosen": ("config.T = 1.0\n" + SCALED.format("(config if w.ndim else np).T"), "config.T = 2.0"),
    "a builtin that is shadowed": (SCALED.format("abs(-1.0)"), "abs = lambda g: 2.0"),
    "a function's attribute": ("def f(): pass\nf.size = 1.0\n" + SCALED.format("f.size"), "f.size = 2.0"),
    "a function's globals": ("g = 1.0\n" + SCALED.format("(lambda: 0).__globals__['g']"), "g = 2.0"),
    "globals()": ("g = 1.0\n" + SCALED.format("globals()['g']"), "g = 2.0"),
    "a list in a tuple": ("g = ([1.0],)\n" + SCALED.format("g[0][0]"), "g[0][0] = 2.0"),
    "a list as a default": ("def f(g=[1.0]): return g[0]\n" + SCALED.format("f()"), "f.__defaults__[0][0] = 2.0"),
    "an array": ("g = np.ones(6)\n" + SCALED.format("g"), "g[2] = 2.0"),
    "a record of an array": ("a = np.ones(1, 'f4,f4'); g = a[0]\n" + SCALED.format("g[0]"), "a[0] = 2, 2"),
    "an object": ("g = types.SimpleNamespace(T=1.0)\n" + SCALED.format("g.T"), "g.T = 2.0"),
    "an object that is passed on": (HELD + "def f(it): return it.gain\n" + SCALED.format("f(g)"), "g.gain = 2.0"),
    "an object's new attributes": (HELD + SCALED.format("g.gain"), "g.__dict__ = {'gain': 2.0}"),
    "an object's new property": (HELD + SCALED.format("g.gain"), "G.gain = property(lambda _: 2.0)"),
    "an object's new class": (
        HELD + SCALED.format("g.gain"),
        "class K: gain = property(lambda _: 2.0)\ng.__class__ = K",
    ),
    "an object's new truth": (HELD + SCALED.format("(1.0 if g else 2.0)"), "G.__len__ = lambda _: 0"),
    "an object's list": (HELD + "g.gain = [1.0]\n" + SCALED.format("g.gain[0]"), "g.gain[0] = 2.0"),
    "an object's object": (HELD + "g.inner = G(); g.inner.k = 1.0\n" + SCALED.format("g.inner.k"), "g.inner.k = 2.0"),
    "namespaces that are compared": (
        "a, b = (types.SimpleNamespace(k=1) for _ in 'ab')\n" + SCALED.format("(1.0 if a == b else 2.0)"),
        "a.other = 1",
    ),
    "a partial's keyword": (
        "import functools\nf = functools.partial(lambda g=1.0: g)\n" + SCALED.format("f()"),
        "f.keywords['g'] = 2.0",
    ),
    "a class": ("class G: T = 1.0\n" + SCALED.format("G.T"), "G.T = 2.0"),
    "a bound method": ("g = {0: 1.0}; f = g.get\n" + SCALED.format("f(0)"), "g[0] = 2.0"),
    "a ufunc of Python's": ("g = [1.0]; f = np.frompyfunc(lambda i: g[i], 1, 1)\n" + SCALED.format("f(0)"), "g[0] = 2"),
    "a kind of float": ("class G(float):\n __neg__ = lambda _: k\ng = G(); k = 1.0\n" + SCALED.format("-g"), "k = 2.0"),
}


@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(source, change):
    names = program(source)
    cell = rnnl.Cell(names["step"])
    before = [cell.scan(X, H, W) for _ in range(2)][1]
    exec(change, names)
    after = cell.scan(X, H, W)
    assert_near(after, loop(names["step"], X, H, W))
    assert not np.allclose(before[0], after[0])


def test_a_function_of_numpy_may_be_replaced(monkeypatch):
    step, gain = program(SCALED.format(1))["step"], [1.0]
    cell, tanh = rnnl.Cell(step), np.tanh
    cell.scan(X, H, W)
    monkeypatch.setattr(np, "tanh", lambda z: tanh(z) * gain[0])
    for gain[0] in (2.0, 0.5):
        assert_near(cell.scan(X, H, W), loop(step, X, H, W))


def test_a_name_that_is_deleted_is_missed():
    names = program("config.g = 1.0\n" + SCALED.format("config.g"))
    cell = rnnl.Cell(names["step"])
    cell.scan(X, H, W)
    del names["config"].g
    with pytest.raises(AttributeError, match="'g'"):
        cell.scan(X, H, W)


def test_a_nest_with_code_of_its_own_is_asked_again():
    gain = [1.0]

    class Weights(collections.namedtuple("Weights", "u")):
        T = property(lambda self: self.u * gain[0])

    cell = rnnl.Cell(lambda x, h, w: (x @ w.T, h))
    for gain[0] in (1.0, 2.0, 3.0):
        assert_near(cell.scan(X, H, Weights(W))[0], X @ W * gain[0])


@pytest.mark.parametrize("effect", ["print(end='')", "global g; g = 1", "config.g = 1", "import os", "np.random.seed"])
def test_a_step_with_an_effect_runs_at_every_call(effect, runs):
    cell = rnnl.Cell(program(f"def step(x, h, w):\n {effect}\n return x, h")["step"])
    cell.scan(X, H, W)
    runs.clear()
    cell.scan(X, H, W)
    assert runs


def test_a_kept_record_keeps_no_weights():
    cell, weights = rnnl.Cell(program(SCALED.format(0.5))["step"]), W.copy()
    cell.scan(X, H, weights)
    alive = weakref.ref(weights)
    del weights
    gc.collect()
    assert alive() is None
