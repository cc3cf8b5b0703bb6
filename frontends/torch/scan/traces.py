"""Traces: the programs of one Scan, looked up at each call by a record of what its cell does now."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rnnl.base.errors import Error
from rnnl.cells.recording.draws import UNSTEADY, EffectGuard, Effects, held_by, recurring_effects
from rnnl.frontends.torch.scan import places
from rnnl.frontends.torch.scan.numbers import with_variables
from rnnl.frontends.torch.scan.observing.builder import RecordBuilder
from rnnl.frontends.torch.scan.observing.catalog import Catalog
from rnnl.frontends.torch.scan.observing.observer import is_watched, observed
from rnnl.frontends.torch.scan.observing.replay import replayed
from rnnl.frontends.torch.scan.observing.script import Script
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.records import Record, StepSetting
from rnnl.frontends.torch.scan.steps import Step
from rnnl.frontends.torch.scan.tracing import step_of
from rnnl.frontends.torch.support.internals import _disable_current_modes, _len_torch_dispatch_stack
from rnnl.frontends.torch.support.tensors import has_bytes

_KEPT = 256  # each length of an attention's memory is a setting of its own
_NO_SCRIPT = None, None
_FUNCTIONS = FunctionType, MethodType, functools.partial


class Traces:
    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._known: dict[object, _Variants] = {}  # by setting and signature
        self._scripts: dict[StepSetting, tuple[Script, _Variants]] = {}  # a run takes its own out, as threads may meet
        self.settings: dict[object, Any] = {}  # of calls that have passed the checks, each with its guards
        self._last_program: Program | None = None
        self.latest: dict[StepSetting, Program] = {}

    def find(
        self, cell: Callable[..., Any], setting: StepSetting, given: Sequence[Tensor]
    ) -> tuple[Program, list[Tensor]]:
        """The program of what the cell does now, and its weights."""
        if self._catalog is None or self._catalog.is_spent():
            with _disable_current_modes():
                self._catalog = Catalog()
                self._known = {}
                self._scripts = {}
        catalog = self._catalog
        record, variants = self._record(cell, setting, given, catalog)
        if variants.changes_types:
            record, variants = self._record_of_later_steps(cell, setting, given, catalog, record, variants)
        program, numbers = variants.program(record)
        if program is not self._last_program:
            self._last_program = program
            remember(self.latest, setting, program)
        return program, record.weights + numbers

    def _record_of_later_steps(
        self,
        cell: Callable[..., Any],
        setting: StepSetting,
        given: Sequence[Tensor],
        catalog: Catalog,
        record: Record,
        variants: _Variants,
    ) -> tuple[Record, _Variants]:
        """The record in the types at which the state settles, given that of the first step."""
        while (wider := _widened(setting, variants.step)) is not setting:
            _refuse_sums_of_truths(variants.step, setting, wider)
            setting = wider
            record, variants = self._record(cell, setting, given, catalog)
        narrower = _with_new_truths(setting, variants.step)
        if narrower is not setting:
            _, with_truths = self._record(cell, narrower, given, catalog)
            _refuse_sums_of_truths(with_truths.step, narrower, setting)
        return record, variants

    def _record(
        self, cell: Callable[..., Any], setting: StepSetting, given: Sequence[Tensor], catalog: Catalog
    ) -> tuple[Record, _Variants]:
        """A record that stands for all the steps of the loop, and what has been made of such records."""
        owners = _modules_of(cell) if isinstance(cell, nn.Module) else _parts_of(cell)
        first = EffectGuard(owners)
        may_replay = not is_watched(setting)
        script, variants = self._scripts.pop(setting, _NO_SCRIPT) if may_replay else _NO_SCRIPT
        if script and script.catalog is catalog:
            record = replayed(cell, script)
        else:
            builder = RecordBuilder(setting, catalog, None if self._known else _row_of(given, setting, 0))
            script, variants = Script(builder) if may_replay and self._known else None, None
            record = observed(cell, builder, script)
        effects = first.effects()
        if not (variants and script and script.is_usable):
            variants = self._known.get((setting, record.signature()))
        if variants and not (effects or record.is_novel or variants.counts) and variants.has_numbers_of(record):
            if script and script.is_usable:
                remember(self._scripts, setting, (script, variants))
            return record, variants

        def repeat() -> None:
            is_careful = not variants and not repeats
            with _disable_current_modes() if all(map(has_bytes, record.tensors)) else contextlib.nullcontext():
                row = _row_of(given, setting, 1) if is_careful else None
                again = observed(cell, RecordBuilder(setting, catalog, row))
            if not record.agrees_with(again):
                raise places.refusal(places.place_of(cell), *UNSTEADY)
            repeats.append(again.places)

        repeats: list[list[str]] = []
        buffers = [owner._buffers for owner in owners if isinstance(owner, nn.Module)]
        effects = recurring_effects(repeat, lambda: EffectGuard([*owners, *buffers], ()), effects, given[0].shape[0])
        if Effects.DREW in effects:
            raise places.refusal(places.place_of(cell), *UNSTEADY)
        record.places = repeats[0]
        if not variants:
            own = inspect.unwrap(cell)
            name = getattr(own, "__name__", type(own).__name__)
            variants = _Variants(name, places.place_of(cell), record, setting, catalog)
            remember(self._known, (setting, record.signature()), variants)
        variants.counts = Effects.COUNTED in effects
        return record, variants


def _modules_of(cell: nn.Module) -> list[Any]:
    """What ``cell.modules()`` gives, in a third of the time."""
    modules = [cell]
    seen = {id(cell), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return modules


def _parts_of(cell: Callable[..., Any]) -> list[Any]:
    """A cell that is no module, and the modules and the user's functions that it names: any may count its calls."""
    parts, modules = [cell], {}
    for part in parts:
        for value in held_by(part):
            if isinstance(value, nn.Module):
                modules.update({id(module): module for module in _modules_of(value)})
            elif isinstance(value, _FUNCTIONS) and not places.is_of_library(value) and value not in parts:
                parts.append(value)
    return [*parts, *modules.values()]


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    table[key] = value
    if len(table) > _KEPT:
        table.pop(next(iter(list(table))), None)


def _row_of(given: Sequence[Tensor], setting: StepSetting, run: int) -> list[Tensor]:
    """The values for a careful run: none under a tracer, and other ones in the second run.

    A weight that was secretly computed from the row then differs between the two.
    """
    if _len_torch_dispatch_stack() or not all(map(has_bytes, given)):
        return []
    row = []
    for spec, tensor in zip(setting.given, given):
        values = tensor.detach()[(0,) * (tensor.dim() - len(spec.shape))] if tensor.numel() else tensor.new_ones(())
        row.append(0.25 - 0.5 * values if run and values.is_floating_point() else values)
    return row


def _widened(setting: StepSetting, step: Step) -> StepSetting:
    """The setting of the later steps, if the first makes a state's type wider; otherwise the same object."""
    new = {spec.name: spec.dtype for spec in step.results}
    given = tuple(
        spec._replace(dtype=torch.promote_types(spec.dtype, new.get(spec.name, spec.dtype))) for spec in setting.given
    )
    return setting if given == setting.given else setting._replace(given=given)


def _with_new_truths(setting: StepSetting, step: Step) -> StepSetting:
    """The setting of the later steps, if the first makes truth values of a state; otherwise the same object."""
    truths = {spec.name for spec in step.results if spec.dtype is torch.bool}
    if not any(spec.name in truths and spec.dtype is not torch.bool for spec in setting.given):
        return setting
    given = [spec._replace(dtype=torch.bool) if spec.name in truths else spec for spec in setting.given]
    return setting._replace(given=tuple(given))


def _refuse_sums_of_truths(step: Step, own: StepSetting, wider: StepSetting) -> None:
    """Raises if a sum would tell truth values from the ones and zeros of the wider type, in which all steps run."""
    if any(ours.dtype is torch.bool and ours != theirs for ours, theirs in zip(own.given, wider.given)):
        for call in step.calls:
            if call.name == "add" and call.types == (torch.bool,):
                what = "a sum of truth values, in a cell whose state is bool at only some steps,"
                raise places.refusal(call.place, what, "give the state the type that the cell returns")


class _Variants:
    """The programs of records with one signature. A number is compiled in until it has been seen to change."""

    def __init__(self, name: str, place: str, record: Record, setting: StepSetting, catalog: Catalog) -> None:
        self._name = name
        self._setting = setting
        plan = Record(record.entries, result_form=record.result_form, result=record.result, places=record.places)
        self._trace = functools.partial(
            step_of, plan, setting=setting, given=catalog.given(setting), symbols=catalog.symbols, place=place
        )
        self.step = self._trace(record.numbers)
        new_types = {spec.name: spec.dtype for spec in self.step.results}
        self.changes_types = any(new_types.get(spec.name, spec.dtype) is not spec.dtype for spec in setting.given)
        self.numbers = self._traced_numbers = record.spelled_numbers()  # of the latest call
        self.counts = False  # the step keeps a counter, so that no call may trust a single run
        self._varying: tuple[int, ...] = ()
        self._fixed: set[int] = set()  # these change, but decide what the operators are
        self._programs: dict[object, Program] = {}
        self._latest: tuple[list[float] | None, Any] = None, None  # a record's numbers, and what program() gave

    def has_numbers_of(self, record: Record) -> bool:
        """Whether a record's numbers are those of the latest call. Replays of a script share one list of them."""
        return record.numbers is self._latest[0] or record.spelled_numbers() == self.numbers

    def program(self, record: Record) -> tuple[Program, list[Tensor]]:
        """The program for a record, and the numbers that it takes at run time."""
        latest = self._latest
        if record.numbers is not latest[0]:
            latest = self._latest = record.numbers, self._looked_up(record)
        return latest[1]  # type: ignore[no-any-return]

    def _looked_up(self, record: Record) -> tuple[Program, list[Tensor]]:
        numbers = record.spelled_numbers()
        if numbers != self.numbers:
            changed = {position for position, number in enumerate(numbers) if number != self.numbers[position]}
            self._vary(record, changed - self._fixed - set(self._varying))
            self.numbers = numbers
        varying = self._varying
        key = varying, *(number for position, number in enumerate(numbers) if position not in varying)
        program = self._programs.get(key) or self._compiled(record, varying)
        assert program, "these numbers were found to be variables"
        remember(self._programs, key, program)
        return program, [torch.tensor(record.numbers[position]) for position in varying]

    def _vary(self, record: Record, changed: set[int]) -> None:
        """Makes variables of as many of these numbers as can be."""
        for group in (changed, *({position} for position in sorted(changed))):
            varying = tuple(sorted({*self._varying, *group}))
            if varying != self._varying and self._compiled(record, varying):
                self._varying = varying
        self._fixed |= changed - set(self._varying)

    def _compiled(self, record: Record, varying: tuple[int, ...]) -> Program | None:
        with _disable_current_modes(), torch.inference_mode(False):
            if not varying:
                is_traced = record.spelled_numbers() == self._traced_numbers
                return Program(self._name, self.step if is_traced else self._trace(record.numbers), self._setting)
            try:
                step = with_variables(self._trace, record.numbers, varying)
                return Program(self._name, step, self._setting) if step else None
            except (Error, RuntimeError, ValueError):  # of a mark, as the order of a norm or a dropout's p
                return None
