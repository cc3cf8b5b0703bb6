"""Judges the operations of a traced or scripted module. Its graphs show every branch, so nothing has to run."""

from __future__ import annotations

import re
from typing import Any

from rnnl.frontends.importers.proof import operations, probe
from rnnl.frontends.importers.proof.watch import Note
from rnnl.frontends.importers.torch.script import forwards

_STOCK_FILE = re.compile(
    r"torch[/\\](nn|ao[/\\]nn[/\\]quantized[/\\]dynamic)[/\\]modules[/\\]rnn\.py|rnnl[/\\]frontends"
)
# A user's own folder may be called torch too.
_PYTORCH_FILE = re.compile(r"[/\\]torch[/\\](\w+[/\\]|(_\w+|functional|overrides)\.py)")
_PLACE = re.compile(r'File "(.+?)", line (\d+)|^(.+?)\((\d+)\): ', re.MULTILINE)  # as scripted, and as traced
_SIZING = ("size", "len", "numel", "NumToTensor", "Int")
_STRUCTURAL = re.compile(r"(Tuple|List)(Construct|Unpack|Index)|unchecked_cast|ConstantChunk|append")
_OF_THE_FORM = ("is", "isnot", "isinstance")
_NARROW_TYPES = (0, 1, 2, 3, 4, 5, 11, 15)  # TorchScript's numbers for the integers, half, bool and bfloat16
_WHOLE_AXIS = 2**62  # the tracer writes an open end as the largest integer


def first_operation(module: Any, source: str) -> str:
    """The first operation of the user's own on the way to a result, if any. Refuses what could hide from a probe."""
    functions = [*module._forward_pre_hooks.values(), *forwards(module), *module._forward_hooks.values()]
    first = ""
    for function in functions:
        graph = function.inlined_graph
        flow = _Flow({value.unique(): Note() for value in list(graph.inputs())[1:]})
        flow.follow(graph)
        note = flow.note_of(graph.outputs()) or Note()
        if objection := flow.objection or (not note.is_provable and note.operation):
            raise probe.refusal(source, f"its results go through {objection}")
        first = first or note.operation
    return first


class _Flow:
    def __init__(self, notes: dict[int, Note]) -> None:
        self.objection = ""  # to a write in place, which needs no way to the outputs to reach them
        self._notes = notes

    def note_of(self, values: Any) -> Note | None:
        return Note.worst(self._notes.get(value.unique()) for value in values)

    def follow(self, block: Any) -> None:
        for node in block.nodes():
            note = self._of_blocks(node) if list(node.blocks()) else self._of_operation(node)
            if note:
                self._notes.update({value.unique(): note for value in node.outputs()})
            is_write = node.kind().endswith("_") and not node.kind().endswith("__")
            if note and not note.is_provable and is_write and self.note_of([node.inputsAt(0)]):
                self.objection = self.objection or note.operation

    def _of_blocks(self, node: Any) -> Note | None:
        """The note of an If, whose input is its condition, or of a Loop, with a count, a condition and a state."""
        is_loop = node.kind() == "prim::Loop"
        inputs = list(node.inputs())
        notes = [self.note_of(inputs)]
        is_written = False
        for block in node.blocks():
            if is_loop:
                self._notes.update({value.unique(): notes[0] or Note() for value in block.inputs()})
            self.follow(block)
            notes.append(self.note_of(block.outputs()))
            is_written |= any(inner.kind().endswith("_") for inner in block.nodes())
        if not is_loop and notes[0] and not _is_stock(node):
            notes[0] = Note(f"a branch at {_place(node)}", is_provable=False)
            if is_written:
                self.objection = self.objection or notes[0].operation
        return Note.worst(notes)

    def _of_operation(self, node: Any) -> Note | None:
        name = node.kind().partition("::")[2].strip("_")
        inputs = list(node.inputs())
        if operations.FILLING.fullmatch(name) or operations.DESCRIBING.fullmatch(name) or name in _OF_THE_FORM:
            return None
        settings = [value.toIValue() for value in inputs if value.node().kind() == "prim::Constant"]
        settings = [setting.item() if getattr(setting, "ndim", None) == 0 else setting for setting in settings]
        if "dropout" in name and not all(settings[:2]):
            name = "identity"
        here = f"{name} at {_place(node)}"
        note = self.note_of(inputs[:1] if name in operations.LIKENING else inputs)
        if operations.DRAWING.search(name) and not _is_stock(node):
            return Note(here, is_provable=False)
        if note is None or not note.is_provable or _is_stock(node) or _STRUCTURAL.fullmatch(name) or name in _SIZING:
            return note
        if name in operations.KEEPING and not any(setting in _NARROW_TYPES for setting in settings[:1]):
            return note
        is_whole = name == "slice" and all(bound in (None, 0) or bound > _WHOLE_AXIS for bound in settings[1:3])
        if is_whole or (name == "slice" and _cuts_channels(node, settings)):
            return note if note.operation else Note(here)
        if name == "split" and not _cuts_channels(node, settings[1:]):
            return Note(here, is_provable=False)
        if not operations.is_provable(name, settings):
            return Note(here, is_provable=False)
        return note if note.operation else Note(here)


def _cuts_channels(node: Any, settings: list[Any]) -> bool:
    """Whether a slice or a split is along the channels, by its first setting. A cell's values are (N, C)."""
    return bool(settings) and (settings[0] == -1 or (settings[0] == 1 and node.inputsAt(0).type().dim() in (2, None)))


def _place(node: Any) -> str:
    """The file and line of a node. A trace records the innermost frame first, which may be PyTorch's own."""
    places = [f"{match[1] or match[3]}:{match[2] or match[4]}" for match in _PLACE.finditer(node.sourceRange())]
    outside = (place for place in places if _STOCK_FILE.search(place) or not _PYTORCH_FILE.search(place))
    return next(outside, "a line that the module does not record")


def _is_stock(node: Any) -> bool:
    return bool(_STOCK_FILE.search(_place(node)))
