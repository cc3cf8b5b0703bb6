"""The back ends' packed layouts in pickles: as plain values, and as the classes of release 0.1.0 held them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rnnl.cells.windows import Window
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.pickling import Codec
from rnnl.descriptors.scales import Scales
from rnnl.engines.contract.strips import Section, Strips, Weave
from rnnl.engines.system import forks


def _dump(packing: Any, *numbers: Any) -> tuple[Any, ...]:
    sections = [
        (window.tensor, window.origin, window.shape, window.steps, transposed)
        for window, transposed in packing.sections
    ]
    return sections, packing.scales and (packing.scales.shape, packing.scales.data), *numbers


def _strips(sections: Any, scales: Any, *weave: Any) -> Strips:
    return Strips(_sections(sections), Weave(*weave), scales and Scales(*scales))


def _fragments(sections: Any, scales: Any, stored: DataType) -> Any:
    return _gpu_layout()(_sections(sections), stored, scales and Scales(*scales))


def _sections(rows: Any) -> tuple[Section, ...]:
    return tuple(Section(Window(*window), transposed) for *window, transposed in rows)


def _gpu_layout() -> Any:
    """The class of the GPU's packed layouts, whose engine is not imported with rnnl."""
    return forks.imported("rnnl.engines.cuda.plan.packing").Fragments


CODECS = {
    "cpu": Codec(lambda strips: _dump(strips, *strips.weave), _strips),
    "gpu": Codec(lambda fragments: _dump(fragments, fragments.stored), _fragments),
}


class OldSection(NamedTuple):
    gates: tuple[int, ...]  # consecutive
    transposed: bool


class OldStrips:
    sections: tuple[OldSection, ...]
    weave: Weave
    scales: Scales | None

    def upgraded(self, dims: tuple[int, ...], data_type: DataType) -> Strips:
        return Strips(_of_gates(self.sections, dims), self.weave, self.scales)


class OldTiles:
    forward: bool
    transposed: bool
    scales: Scales | None

    def upgraded(self, dims: tuple[int, ...], data_type: DataType) -> Any:
        gates = tuple(range(dims[3] if len(dims) == 5 else 1))
        sections = [OldSection(gates, transposed=True)] if self.transposed else []
        if self.forward:
            sections.append(OldSection(gates, transposed=False))
        return _gpu_layout()(_of_gates(sections, dims), data_type, self.scales)


def _of_gates(sections: Sequence[OldSection], dims: tuple[int, ...]) -> tuple[Section, ...]:
    """Today's sections for those of 0.1.0, which did not name their matrix, so its name is guessed from the dims.

    With the wrong name a layout still serves reorders, but no primitive.
    """
    if len(dims) == 4:
        whole = Window.whole("weights_projection", dims[2:]).with_axes([None, 0, None, 1])
    else:
        whole = Window.whole("weights_iter" if dims[2] == dims[4] else "weights_layer", dims[2:])
        whole = whole.with_axes([None, 0, 1, 2])
    result = []
    for gates, transposed in sections:
        window = whole.part(2, gates[0], len(gates)).with_axes([None, 1, 2 if len(gates) > 1 else None, 3])
        result.append(Section(window.with_axes([2, 3, 0, 1]) if transposed else window, transposed))
    return tuple(result)
