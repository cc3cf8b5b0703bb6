"""Problem: what a descriptor asks for, in one form for built-in cells and for users' cells.

Primitives and engines read this, so they need not know which kind of descriptor they have, nor parse a tensor's name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rnnl.cells.graph import Graph
from rnnl.cells.tracing.trace import Trace
from rnnl.descriptors.enums import DataType, PropKind
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, dense, detached, parents_of, type_of, with_dims
from rnnl.descriptors.tensors import KINDS, Extent, Role, parse_name

_RESULTS = (Role.dst_layer, Role.dst_iter, Role.dst_iter_c)
_LONG_TAGS = ("tnc", "ldnc", "ldigo")  # row-major layouts, which unlike strides allow runtime dims


class Tensor(NamedTuple):
    """One row of a problem's table. A gradient has the role of the tensor that it is the gradient of."""

    name: str
    role: Role
    is_gradient: bool
    layout: MemoryDesc  # as it was described: the format may be ``any``, and T and N may be RUNTIME_DIM

    @property
    def is_sequence(self) -> bool:
        """Whether its first axes are T and N."""
        return KINDS[self.role].is_sequence

    @property
    def is_weight(self) -> bool:
        """Whether all rows of the batch share it."""
        return KINDS[self.role].is_weight

    @property
    def is_result(self) -> bool:
        """Whether it is what a forward pass makes, or the gradient of that."""
        return self.role in _RESULTS

    def dims_at(self, extent: Extent) -> tuple[int, ...]:
        """Its dims, with this T and N in place of the runtime ones."""
        dims = [extent.batch if dim == RUNTIME_DIM else dim for dim in self.layout.dims]
        if self.is_sequence and self.layout.dims[0] == RUNTIME_DIM:
            dims[0] = extent.steps
        return tuple(dims)

    def layout_at(self, resolved: MemoryDesc, extent: Extent) -> MemoryDesc:
        """The layout that a plan chose for it, with this T and N in place of the runtime dims."""
        return with_dims(resolved, self.dims_at(extent)) if RUNTIME_DIM in resolved.dims else resolved

    def plain_layout(self) -> MemoryDesc:
        """Its layout as described, or for format ``any`` the usual dense one."""
        layout = self.layout
        if layout.format_kind != "any":
            return layout
        for tag in (KINDS[self.role].plain_tag, "nc", "x", *(_LONG_TAGS if RUNTIME_DIM in layout.dims else ())):
            if len(tag) == len(layout.dims):
                return MemoryDesc(layout.dims, layout.data_type, tag)
        return dense(layout.dims, type_of(layout))


class Problem:
    """The graph of a step, how often it runs, and the table of the tensors. Each descriptor makes one, once."""

    def __init__(
        self,
        graph: Graph,
        extent: Extent,
        data_type: DataType,
        prop_kind: PropKind,
        layouts: Mapping[str, MemoryDesc],
        trace: Trace | None = None,
    ) -> None:
        self.graph = graph
        self.extent = extent
        self.data_type = data_type  # that of the input, in which products multiply
        self.trace = trace  # of a user's cell; None for a built-in one
        self.tensors = {name: Tensor(name, *parse_name(name), detached(layout)) for name, layout in layouts.items()}
        self.windows = {name: layout for name, layout in layouts.items() if parents_of(layout)}  # no plan reads these
        if prop_kind == "backward":
            written = [name for name, tensor in self.tensors.items() if tensor.is_gradient and not tensor.is_result]
        else:
            written = [name for name, tensor in self.tensors.items() if tensor.is_result] + ["workspace"]
        self.outputs = frozenset([*written, "scratchpad"])  # the arguments that an execution writes, if it has them
