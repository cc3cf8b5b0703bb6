"""What was made of a cell, in words."""

from collections.abc import Iterator

from rnnl.cells.compiler.passes import Passes
from rnnl.cells.compiler.program import Phase, Program, Stage


def summary(passes: Passes, preludes: int) -> Iterator[str]:
    if preludes:
        yield f"once a call: {_count(preludes, 'pass')} over weights alone"
    yield from _sections(passes.inference)
    yield f"tape: {_count(passes.training.tape_floats(), 'float')} for each step of each row"
    yield f"backward: {_count(len(passes.backward.step), 'phase')} a step"


def _sections(program: Program) -> Iterator[str]:
    titles = ("hoisted before the steps", "each step", "after the steps")
    for title, phases in zip(titles, (program.before, program.step, program.after)):
        yield from (f"{title}, phase {number}: {_phase(phase)}" for number, phase in enumerate(phases, 1))


def _phase(phase: Phase) -> str:
    stages = [_stage(stage) for stage in phase.stages]
    counted = [
        f"{stages.count(stage)} x ({stage})" if stages.count(stage) > 1 else stage for stage in dict.fromkeys(stages)
    ]
    return ("by rows, " if phase.by_rows else "") + "; ".join(counted)


def _stage(stage: Stage) -> str:
    shapes = [(product.weights.tensor, product.weights.shape) for product in stage.products]
    parts = [f"product with {name} ({depth}, {planes * units})" for name, (_, depth, planes, units) in shapes]
    if stage.kernel:
        parts.append(f"kernel of {_count(len(stage.kernel.code), 'operation')} on {_count(stage.units, 'unit')}")
    return ", ".join(parts)


def _count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number} {noun if number == 1 else plural}"
