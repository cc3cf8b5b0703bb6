"""Traces: the programs of one Scan, each for a setting and a state of the cell."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from rnnl.cells.errors import Unimplemented
from rnnl.cells.nests import Form
from rnnl.frontends.torch.scan import operators
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.snapshot import Snapshot
from rnnl.frontends.torch.scan.steps import Rows
from rnnl.frontends.torch.scan.tracing import Setting, recorded

_KEPT = 16
_numbers = itertools.count()


class Interface(NamedTuple):
    """What a call needs to know of a program, as plain values that ``torch.compile`` can read."""

    inputs: int  # how many tensors x has
    types: tuple[torch.dtype, ...]  # of the arguments
    learned: tuple[bool, ...]
    output_form: Form | str | None
    results: tuple[Rows, ...]


class Entry(NamedTuple):
    program: Program
    interface: Interface
    positions: list[int]  # of the weights, among a snapshot's tensors
    held: list[Any]  # the objects whose ids are in the signature


class Graphed:
    """What a compiled graph reads. Its guard puts the cell's present tensors in ``weights``."""

    def __init__(self, entry: Entry, weights: list[Tensor]) -> None:
        self.interface, self.weights, self.key = entry.interface, weights, operators.register(entry.program)


class Traces:
    def __init__(self) -> None:
        self._by_signature: dict[object, dict[Setting, Entry]] = {}
        self._latest: tuple[Snapshot, dict[Setting, Entry]] | None = None

    def find(self, cell: nn.Module, setting: Setting) -> tuple[Entry, list[Tensor]]:
        """With the cell's present weights."""
        snapshot, entries = self._present(cell)
        if setting not in entries:
            step = recorded(snapshot, setting)
            weights = [snapshot.tensors[position] for position in step.weights]
            with _disable_current_modes(), torch.inference_mode(False):
                program = Program(type(cell).__name__, step, setting, weights)
            types = tuple(program.types[name] for name in program.arguments)
            inputs = sum(rows.name.startswith("src_layer") for rows in setting.given)
            interface = Interface(inputs, types, program.learned, step.output_form, tuple(step.results))
            snapshot, entries = self._present(cell)  # forward may have changed things outside the cell
            positions = {id(tensor): position for position, tensor in enumerate(snapshot.tensors)}
            entries[setting] = Entry(program, interface, [positions[id(it)] for it in weights], snapshot.identified)
        return entries[setting], [snapshot.tensors[position] for position in entries[setting].positions]

    def programs(self) -> dict[Setting, Program]:
        return {setting: entry.program for setting, entry in self._latest[1].items()} if self._latest else {}

    def _present(self, cell: nn.Module) -> tuple[Snapshot, dict[Setting, Entry]]:
        latest = self._latest
        if latest is None or latest[0].cell is not cell or not latest[0].holds():
            snapshot = Snapshot(cell)
            entries = self._by_signature.pop(snapshot.signature, {})
            self._by_signature = dict(list(self._by_signature.items())[-_KEPT:]) | {snapshot.signature: entries}
            latest = self._latest = snapshot, entries
        return latest


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def graphed(scan: Any, wrapped: tuple[Setting]) -> str:
    """Runs when ``torch.compile`` meets a Scan. Gives the name under which ``scan._traces`` then has a Graphed.

    The setting comes in a plain tuple, as Dynamo passes a bare named one without its fields.
    """
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    traces, (setting,), name = scan._traces, wrapped, f"graphed_{next(_numbers)}"
    entry, weights = traces.find(scan.cell, setting)
    effects = InstructionTranslator.current_tx().output.side_effects
    if any(it in effects and effects.is_modified(effects[it]) for it in traces._latest[0].objects):
        raise Unimplemented("Scan cannot see a change to its cell inside a compiled function; make it before the call")
    setattr(traces, name, Graphed(entry, weights))
    owner, key = weakref.ref(scan), entry.program.key

    def is_current(_: object) -> bool:
        if (alive := owner()) is None or not hasattr(alive._traces, name):
            return False
        snapshot, entries = alive._traces._present(alive.cell)
        if (found := entries.get(setting)) is None or found.program.key != key:
            return False
        getattr(alive._traces, name).weights[:] = [snapshot.tensors[position] for position in found.positions]
        return True

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(is_current, ["the cell of an rnnl Scan has changed"], None)

    install_guard(GlobalStateSource().make_guard(add))
    return name
