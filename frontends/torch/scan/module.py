"""Scan, the module. It finds which of PyTorch's tools is at work, and sends the call that tool's way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import Proxy

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.summary import summary
from rnnl.frontends.torch.scan import calls, dynamo, generation
from rnnl.frontends.torch.scan.calls import refuse
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.support.internals import _are_functorch_transforms_active, _is_tracing
from rnnl.frontends.torch.support.tools import between_graphs
from rnnl.frontends.torch.support.versions import JOINS_GRAPHS, is_exporting, uncompiled


def _refuse_transforms() -> None:
    if is_exporting():
        refuse("torch.export")
    if _are_functorch_transforms_active():
        refuse("vmap and the other transforms of torch.func")


def _refuse_tools() -> None:
    if is_exporting() or _are_functorch_transforms_active():
        _refuse_transforms()
    if _is_tracing():
        refuse("torch.jit.trace")
    if forward_ad._current_level >= 0:
        refuse("forward-mode autograd")


class Scan(nn.Module):
    """Runs ``cell(x_t, state)`` over a sequence on rnnl's kernels, forward and backward.

    The cell is any callable that gives its new state, whose first tensor is then the output, or ``(output, state)``.
    """

    def __init__(self, cell: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(cell) or isinstance(cell, type):
            raise mismatch("cell", "a module, a method or a function", repr(cell))
        self.cell = cell
        self._traces = Traces()

    def forward(
        self,
        x: Nest,
        state: Nest,
        *,
        constants: Nest = None,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        reverse: bool = False,
        batch_first: bool = False,
    ) -> tuple[Nest, Nest]:
        """The outputs of all the steps of ``x``, which is (T, N, ...), and the final state.

        ``constants`` are (N, ...), and the cell's third argument. With ``batch_first``, N comes before T everywhere.
        """
        if batch_first is not False:
            if isinstance(batch_first, Proxy):
                refuse(calls.SYMBOLIC_TRACE)
            x = calls.with_axes_swapped(x) if batch_first else x
        if not torch.compiler.is_dynamo_compiling():
            results = self._run(x, state, constants, lengths, mask, resets, reverse, batch_first)
        elif JOINS_GRAPHS:
            _refuse_transforms()
            results = dynamo.in_graph(self, x, state, constants, lengths, mask, resets, reverse, batch_first)
        else:
            results = between_graphs(self._run, x, state, constants, lengths, mask, resets, reverse, batch_first)
        return (calls.with_axes_swapped(results[0]), results[1]) if batch_first else results

    @uncompiled
    def _run(
        self,
        x: Nest,
        state: Nest,
        constants: Nest,
        lengths: Any,
        mask: Any,
        resets: Any,
        reverse: bool,
        batch_first: bool,
    ) -> tuple[Nest, Nest]:
        _refuse_tools()
        setting, given = calls.recognized(self._traces.settings, x, state, constants)
        validity = calls.validity_of(lengths, mask, resets, given[0], batch_first)
        cell: Any = self._modules["cell"] if self._modules else self.cell  # which is slow to find a module
        program, results = calls.scanned(self._traces, cell, setting, given, validity, bool(reverse))
        return program.output_of(results), program.state_of(results)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def generate(
        self,
        x: Nest,
        state: Nest,
        *,
        steps: int | None = None,
        constants: Nest = None,
        until: Callable[[Nest, Nest], Any] | None = None,
    ) -> tuple[Nest, Nest, Tensor]:
        """What a call gives, without gradients, and each row's length. ``x`` may be None, and then ``steps`` gives T.

        A row ends with the step at which ``until(output, new state)`` is true. Its later outputs are zeros.
        """
        _refuse_tools()
        with torch.no_grad():
            return generation.generated(self._traces, self.cell, x, state, steps, constants, until)

    def extra_repr(self) -> str:
        lines = []
        for setting, program in list(self._traces.latest.items()):
            lines.append("traced for " + ", ".join(f"{spec.shape} of {spec.dtype}" for spec in setting.given))
            lines += [f"  {line}" for line in summary(passes_of(program.trace.graph), len(program.trace.preludes))]
        return "\n".join(lines)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse("torch.jit.script")

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_traces"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_traces": Traces()})  # type: ignore[no-untyped-call]
