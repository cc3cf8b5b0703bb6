"""An importer proves what it made: the source and the model run on the same seeded input, and must agree.

The model runs on the reference implementation, so a proof compiles nothing. A probe shows only what its values set
off, so a user's own code is also watched as it runs (watch.py), and must hold nothing that could hide from one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from rnnl.base.errors import Error, Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.state import StateLayout

F32_ROUNDING = 2.0**-21  # a few units in the last place, as a long sum has
_MARGIN = 8  # how many times the expected effect of rounding a result may be off
_ROUNDING_SEEDS = 2, 3, 4  # by chance, one nudge may leave a chaotic recurrence near where it was
_STEPS, _BATCH = 5, 3
_MAGNITUDES = (10, 1e3, 1e6)  # of the rows of the large probe
_LONG_STEPS = 40, 1100  # the least and the most of the long probe
_LONG_MULTIPLICATIONS = 500_000_000  # what that probe can afford


class Objection(Exception):
    """What a watch has found in a user's own code. ``prove`` turns it into a refusal that names the source."""


class SourceRunner(Protocol):
    """Calls the source on a probe."""

    is_watching: bool
    operation: str  # the first of the user's own that a watch has seen on the way to a result, with its place
    chunk: int  # the largest size of a split that a probe was too small to fill, or 0

    def __call__(self, probe: Probe, /) -> tuple[Any, Any] | None:
        """``(y, state)`` as the model gives them, with None for what the source does not give.

        None for a probe that the source does not take.
        """


class Probe(NamedTuple):
    """The arguments of a Model's call, with time first."""

    about: str  # completes "differs ..."
    x: Array
    state: Any = None
    lengths: Array | None = None
    mask: Array | None = None


def short_probes(model: Model) -> list[Probe]:
    """Probes enough for a framework's own class: one call from zeros, and one from a given state."""
    rng = np.random.default_rng(0)
    x = _noise(rng, _STEPS, _BATCH, model.input_size)
    return [Probe("on a short sequence", x), Probe("from a given state", -x, _state(model, rng, np.float32(0.5)))]


def probes_of_every_form(model: Model, validity: Literal["lengths", "mask"] | None = None) -> Iterator[Probe]:
    """Probes for a user's own code, which may branch on the form of a call, or keep a state between calls."""
    first, second = short_probes(model)
    yield from (first, Probe("on a second call", second.x), second)
    if validity == "lengths":
        uneven = Probe("on rows of different lengths", first.x, lengths=np.array([2, _STEPS, 1]))
    elif validity == "mask":
        mask = np.array([[1, 0, 1], [1, 1, 0], [1, 1, 1], [0, 0, 1], [0, 1, 1]]) > 0
        uneven = Probe("under a mask", first.x, mask=mask)
    if validity:
        yield from (uneven, uneven._replace(about=f"{uneven.about}, from a given state", state=second.state))
    yield Probe("on a single step", first.x[:1, :1])


def extreme_probes(model: Model) -> Iterator[Probe]:
    """Large and long probes, on which a user's own code may take another branch, or its small terms may grow."""
    rng = np.random.default_rng(1)
    magnitudes = np.array(_MAGNITUDES, np.float32)[:, None]
    x = _noise(rng, _STEPS, _BATCH, model.input_size)
    yield Probe("on large input", x * magnitudes)
    yield Probe("from a large state", x, _state(model, rng, magnitudes))
    each_step = sum(layer.multiplications(layer.matrices) for layer in model.layers)
    steps = int(np.clip(_LONG_MULTIPLICATIONS // each_step, *_LONG_STEPS))
    yield Probe(f"on {steps} steps", _noise(rng, steps, 1, model.input_size))


def chunked_probes(model: Model, chunk: int) -> Iterator[Probe]:
    """Probes for code that splits its input, along time or the batch: two whole chunks and a part of a third."""
    rng = np.random.default_rng(3)
    size = 2 * chunk + 1
    yield Probe(f"on {size} steps", _noise(rng, size, 1, model.input_size))
    yield Probe(f"on {size} rows", _noise(rng, 2, size, model.input_size))


def refusal(source: str, reason: object) -> Unimplemented:
    return Unimplemented(f"{source} does not compute what its weights alone would: {reason}")


def prove(
    model: Model, source: str, run: SourceRunner, probes: Iterable[Probe], rounding: float, is_custom: bool
) -> None:
    """Raise Unimplemented, naming ``source``, unless ``run`` gives the f32 ``model``'s results on every probe.

    ``rounding`` is the relative error of the source's arithmetic. ``is_custom`` says that it has code of the user's.
    """

    def all_probes() -> Iterator[Probe]:
        yield from probes
        if run.chunk:
            yield from chunked_probes(model, run.chunk)
        if is_custom or run.operation:
            run.is_watching = False  # these are the forms of call that were watched already, and a watch is slow
            yield from extreme_probes(model)

    exact = _OnReference(model, model.layers)
    compared = False
    for probe in all_probes():
        try:
            theirs = run(probe)
        except Objection as objection:
            raise refusal(source, objection) from None
        except Error:
            raise
        except Exception as error:  # the user's code may raise anything
            cause = f"{type(error).__name__}: {error}"
            raise Unimplemented(f"{source} could not be run {probe.about} to check the import ({cause})") from error
        if theirs is None:
            continue
        ours = exact.run(probe)
        compared = True
        if _difference(theirs, ours, ours, rounding):
            # A recurrence can amplify rounding without bound, so see how far this one does before blaming the source.
            for seed in _ROUNDING_SEEDS:
                rounded = _OnReference(model, _rounded(model.layers, rounding, seed))
                if not (difference := _difference(theirs, ours, rounded.run(probe), rounding)):
                    break
            else:
                suspect = f"; its results go through {run.operation}" if run.operation else ""
                raise refusal(source, f"{probe.about}, {difference}{suspect}")
    if not compared:
        raise Unimplemented(f"{source} could not be run to check the import")


class _OnReference(Model):
    _on_reference = True

    def __init__(self, like: Model, layers: Iterable[Layer]) -> None:
        super().__init__(list(layers), "cpu", like._finish)

    def run(self, probe: Probe) -> tuple[Array, Any]:
        with np.errstate(all="ignore"):
            return self(probe.x, probe.state, lengths=probe.lengths, mask=probe.mask)


def _noise(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape, np.float32)


def _state(model: Model, rng: np.random.Generator, magnitudes: Any) -> Any:
    layout = StateLayout(model.layers, np.dtype(np.float32))
    return layout.nested([_noise(rng, *array.shape) * magnitudes for array in layout.allocate(_BATCH)])


def _rounded(layers: Iterable[Layer], rounding: float, seed: int) -> Iterator[Layer]:
    rng = np.random.default_rng(seed)
    for layer in layers:
        errors = {name: 1 + rounding * _noise(rng, *array.shape) for name, array in layer.weights.items()}
        yield replace(layer, weights={name: array * errors[name] for name, array in layer.weights.items()})


def _difference(theirs: Any, ours: Any, rounded: Any, rounding: float, name: str = "") -> str | None:
    """In words, the first array of ``theirs`` that is further from ``ours`` than rounding explains."""
    if theirs is None:
        return None
    if isinstance(ours, tuple | list):
        if not isinstance(theirs, tuple | list) or len(theirs) != len(ours):
            return f"its {name or 'result'} does not have {len(ours)} parts"
        names = [name] * len(ours) if name else ["output", "final state"]
        found = (_difference(a, b, c, rounding, part) for a, b, c, part in zip(theirs, ours, rounded, names))
        return next(filter(None, found), None)
    if not isinstance(theirs, np.ndarray) or theirs.shape != ours.shape:
        return f"its {name} is {getattr(theirs, 'shape', type(theirs).__name__)}, not of shape {ours.shape}"
    with np.errstate(all="ignore"):
        size, amplified, error = (
            np.abs(array, dtype=np.float64).max(axis=(0, 2)) for array in (ours, rounded - ours, theirs - ours)
        )
        allowed = _MARGIN * (rounding * np.maximum(size, 1) + amplified)
    wrong = np.isfinite(allowed) & ~(error <= allowed)  # a row that overflows proves nothing
    return f"its {name} differs by {error[wrong].max():.2g}" if wrong.any() else None
