"""Scan, the module. It finds which of PyTorch's tools is at work, and sends the call that tool's way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.summary import summary
from rnnl.frontends.torch.scan import calls, dynamo, generation
from rnnl.frontends.torch.scan.calls import refuse
from rnnl.frontends.torch.scan.plain.cells import checking_shapes, looped
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.support.tools import active_tool_under_dynamo, between_graphs, needs_the_loop
from rnnl.frontends.torch.support.versions import JOINS_GRAPHS, uncompiled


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
        elif not JOINS_GRAPHS:
            results = between_graphs(self._run, x, state, constants, lengths, mask, resets, reverse, batch_first)
        elif active_tool_under_dynamo():
            results = self._loop(x, state, constants, lengths, mask, resets, reverse, batch_first)
        else:
            results = dynamo.in_graph(self, x, state, constants, lengths, mask, resets, reverse, batch_first)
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
        if needs_the_loop():
            return self._loop(x, state, constants, lengths, mask, resets, reverse, batch_first)
        setting, given = calls.recognized(self._traces.settings, x, state, constants)
        validity = calls.validity_of(lengths, mask, resets, given[0], batch_first)
        cell: Any = self._modules["cell"] if self._modules else self.cell  # which is slow to find a module
        program, results = calls.scanned(self._traces, cell, setting, given, validity, bool(reverse))
        return program.output_of(results), program.state_of(results)

    def _loop(self, x: Nest, state: Nest, constants: Nest, *options: Any) -> tuple[Nest, Nest]:
        lengths, mask, resets, reverse, batch_first = options
        with checking_shapes():
            setting, given = calls.checked(x, state, constants)
            validity = calls.validity_of(lengths, mask, resets, given[0], batch_first)
        return looped(self.cell, setting, given, validity, bool(reverse))[:2]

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
        if torch.compiler.is_dynamo_compiling() and JOINS_GRAPHS and active_tool_under_dynamo():
            return generation.by_the_loop(self.cell, x, state, steps, constants, until)
        return self._generate(x, state, steps, constants, until)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _generate(self, *arguments: Any) -> tuple[Nest, Nest, Tensor]:
        if needs_the_loop():
            return generation.by_the_loop(self.cell, *arguments)
        with torch.no_grad():
            return generation.generated(self._traces, self.cell, *arguments)

    def extra_repr(self) -> str:
        if torch.compiler.is_dynamo_compiling():  # vmap asks for it, and Dynamo cannot read what follows
            return ""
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
