"""Records: runs a user's step at every call, and finds the program for what it did this time."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import Unimplemented
from rnnl.cells.recording.draws import UNSTEADY, Effects, Look, lasting_effects
from rnnl.cells.recording.holders import Holdings
from rnnl.cells.recording.programs import Array, Program, Run, program_of
from rnnl.cells.recording.recorder import Recorder, Root
from rnnl.cells.recording.stand_ins import StandIn
from rnnl.cells.tracing.trace import Example

_MAX_PROGRAMS = 64
_MAX_NOTES = 100_000
_MAX_OWNERS = 32


class Unsteady(Unimplemented):
    """A step does not do the same at every call."""


class Step(NamedTuple):
    """A user's step, for one call."""

    owner: Any  # the user's function or cell
    run: Callable[..., Any]  # calls it, on the arguments of the example
    key: Hashable  # equal only for equal examples
    example: Callable[[], Example]
    weights: dict[str, Array]  # by their names in the example
    length: int  # the steps of the loop


class Record(NamedTuple):
    """The program for one call."""

    program: Program
    run: Run
    captured: dict[str, Array]  # the values of the trace's captured tensors


class _Last(NamedTuple):
    owner: weakref.ref[Any]
    ending: Hashable
    values: object
    program: Program
    captured: dict[str, Array]


class _Memory:
    """All that is known of earlier runs. It is dropped as a whole, as its endings hold the ids of its notes."""

    def __init__(self) -> None:
        self.roots: dict[Hashable, Root] = {}
        self.programs: dict[Hashable, Program] = {}  # by ending
        self.last: dict[Hashable, _Last] = {}
        self.notes = 0


class Records:
    """Threads may share it."""

    def __init__(self) -> None:
        self._memory = _Memory()

    def programs(self) -> list[Program]:
        return list(self._memory.programs.values())

    def record(self, step: Step) -> Record:
        memory = self._memory
        if len(memory.programs) >= _MAX_PROGRAMS or memory.notes >= _MAX_NOTES:
            memory = self._memory = _Memory()
        root = _root(memory, step.key, step.example)
        run, last = _steady_run(memory, root, step)
        while root.has_narrow_states and (later := _widened(run)) != root.example:
            root = _root(memory, (step.key, later), lambda: later)
            run, last = _steady_run(memory, root, step)
        if last:
            return Record(last.program, run, last.captured)
        program = _program(memory, run)
        captured = program.captured(run.recorder.numbers, run.arrays())
        _remember(memory, step, run, program, captured)
        return Record(program, run, captured)


def _root(memory: _Memory, key: Hashable, example: Callable[[], Example]) -> Root:
    if not (root := memory.roots.get(key)):
        root = memory.roots.setdefault(key, Root(example()))
        memory.notes += len(root.layouts)
    return root


def _widened(run: Run) -> Example:
    """The example of the later steps: a state that this run makes wider keeps that type. Otherwise it is the run's."""
    example, result = run.recorder.root.example, run.result
    if not isinstance(result, tuple | list) or len(result) != 2:
        return example  # and tracing says what is wrong
    states = nests.matched("the step's new state", example.forms[1], result[1])
    types = {name: state.dtype for name, state in states.items() if type(state) is StandIn}
    leaves = [leaf._replace(dtype=_wider(leaf.dtype, types.get(leaf.name, leaf.dtype))) for leaf in example.leaves]
    return example._replace(leaves=tuple(leaves))


def _wider(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any]:
    """A type that holds the values of both, as far as the kernels do."""
    if first == second or first.char in "fd":
        return first
    if first.kind in "biu":
        return np.result_type(first, second) if second.kind in "biu" else second
    return first if second.kind in "biu" else np.dtype("f4")


def _program(memory: _Memory, run: Run) -> Program:
    """A number is compiled in until it has been seen to change."""
    if not (program := memory.programs.get(run.ending)):
        program = memory.programs.setdefault(run.ending, program_of(run, set(range(len(run.recorder.numbers)))))
    if changed := program.changed_literals(run):
        program = memory.programs[run.ending] = program_of(run, program.literals.keys() - changed)
    return program


def _steady_run(memory: _Memory, root: Root, step: Step) -> tuple[Run, _Last | None]:
    """A run that stands for all the steps of a loop, and the owner's last call if that did the same."""
    first = Look([step.owner])
    run = _run(memory, root, step)
    effects = first.effects()
    owner = _lasting(step.owner)
    last = memory.last.get((id(owner), id(root)))
    if last and not effects and (last.ending, last.values) == (run.ending, run.values) and last.owner() is owner:
        return run, last

    held: list[Any] = []
    weights: list[Array] = []
    if run.ending not in memory.programs:  # a new program is worth a closer look
        held = Holdings(step.owner).values
        weights = list(step.weights.values())
    contents = [np.asarray(weight).tobytes() for weight in weights]

    def repeat() -> None:
        if not _run(memory, root, step).repeats(run) or contents != [np.asarray(it).tobytes() for it in weights]:
            raise Unsteady(_unsteady(step))

    effects = lasting_effects(repeat, lambda: Look([step.owner], held), effects, step.length)
    if Effects.DREW in effects:
        raise Unsteady(_unsteady(step))
    run.counts = Effects.COUNTED in effects
    return run, None


def _run(memory: _Memory, root: Root, step: Step) -> Run:
    recorder = Recorder(root, step.weights)
    try:
        run = Run(recorder, step.run(*[nests.rebuilt(form, recorder.arguments) for form in root.example.forms]))
    except Exception as error:
        if recorder.refusal in (None, error):
            raise
    finally:
        recorder.close()
        memory.notes += recorder.new_notes
    if recorder.refusal:
        raise recorder.refusal from None
    return run


def _remember(memory: _Memory, step: Step, run: Run, program: Program, captured: dict[str, Array]) -> None:
    owner = _lasting(step.owner)
    if len(memory.last) >= _MAX_OWNERS:
        memory.last.clear()
    if type(owner).__weakrefoffset__ and not run.counts:  # any other runs again at each call
        last = _Last(weakref.ref(owner), run.ending, run.values, program, captured)
        memory.last[id(owner), id(run.recorder.root)] = last


def _lasting(owner: Any) -> Any:
    """A method is a new object each time that it is named."""
    return getattr(owner, "__self__", owner)


def _unsteady(step: Step) -> str:
    return f"{place_of(step.owner)}: {' cannot be compiled; '.join(UNSTEADY)}"


def place_of(step: Any) -> str:
    """The file that defines a function or a cell."""
    for function in (getattr(step, "call", None), inspect.unwrap(step), getattr(step, "func", None), step.__call__):
        if code := getattr(function, "__code__", None):
            return str(code.co_filename)
    return repr(step)
