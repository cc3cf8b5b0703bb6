"""The module, and the checks of its arguments. ``torch.compile`` reads all that ``forward`` does here."""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from rnnl.cells import nests
from rnnl.cells.errors import Unimplemented, mismatch
from rnnl.cells.nests import Nest
from rnnl.cells.passes import passes_of
from rnnl.cells.summary import summary
from rnnl.frontends.arguments import checked_validity
from rnnl.frontends.torch.modules import ShapeError
from rnnl.frontends.torch.scan import operators
from rnnl.frontends.torch.scan.steps import Rows
from rnnl.frontends.torch.scan.traces import Interface, Traces, graphed
from rnnl.frontends.torch.scan.tracing import Setting
from rnnl.frontends.torch.tensors import DATA_TYPES, has_bytes
from rnnl.frontends.torch.tools import between_graphs
from rnnl.frontends.torch.versions import JOINS_GRAPHS, is_exporting


class Scan(nn.Module):
    """Runs ``cell(x_t, state)`` over a sequence on rnnl's kernels, forward and backward.

    The cell gives its new state, whose first tensor is then the output, or else ``(output, state)``.
    """

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise mismatch("cell", "a torch.nn.Module", type(cell).__name__)
        self.cell, self._traces = cell, Traces()

    def forward(
        self, x: Nest, state: Nest, *, lengths: Any = None, mask: Any = None, resets: Any = None, reverse: bool = False
    ) -> tuple[Nest, Nest]:
        """The outputs of all the steps of ``x``, which is (T, N, ...), and the final state."""
        if not JOINS_GRAPHS and torch.compiler.is_dynamo_compiling():
            return between_graphs(self._run, x, state, lengths, mask, resets, reverse)  # type: ignore[no-any-return]
        if is_exporting():
            _refuse("torch.export")
        if torch._C._are_functorch_transforms_active():
            _refuse("vmap and the other transforms of torch.func")
        if not torch.compiler.is_dynamo_compiling():
            return self._run(x, state, lengths, mask, resets, reverse)  # type: ignore[no-any-return]
        setting, given = _checked(x, state)
        found = getattr(self._traces, graphed(self, (setting,)))
        arguments = _arguments(found.interface, given, found.weights)
        validity = _validity(lengths, mask, resets, given[0])
        return _nested(found.interface, setting, operators.run_in_graph(found.key, arguments, validity, bool(reverse)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, x: Nest, state: Nest, lengths: Any, mask: Any, resets: Any, reverse: bool) -> tuple[Nest, Nest]:
        if torch._C._is_tracing():
            _refuse("torch.jit.trace")
        if forward_ad._current_level >= 0:
            _refuse("forward-mode autograd")
        setting, given = _checked(x, state)
        entry, weights = self._traces.find(self.cell, setting)
        arguments, validity = _arguments(entry.interface, given, weights), _validity(lengths, mask, resets, given[0])
        if torch._C._len_torch_dispatch_stack() or not all(map(has_bytes, arguments)):  # as under make_fx
            results = operators.run_in_graph(operators.register(entry.program), arguments, validity, bool(reverse))
        else:
            results = operators.run(entry.program, arguments, validity, bool(reverse))
        return _nested(entry.interface, setting, results)

    def extra_repr(self) -> str:
        lines = []
        for setting, program in self._traces.programs().items():
            lines.append("traced for " + ", ".join(f"{rows.shape} of {rows.dtype}" for rows in setting.given))
            lines += [f"  {line}" for line in summary(passes_of(program.trace.graph), len(program.trace.preludes))]
        return "\n".join(lines)

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse("torch.jit.script")

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_traces"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_traces": Traces()})  # type: ignore[no-untyped-call]


def _refuse(tool: str) -> NoReturn:
    raise Unimplemented(f"Scan does not run under {tool}; call its cell in a Python loop there")


def _checked(x: Nest, state: Nest) -> tuple[Setting, list[Tensor]]:
    if state is None:
        raise mismatch("state", "the initial state, such as zeros of shape (N, width)", None)
    (x_form, inputs), (state_form, states) = nests.flattened("src_layer", x), nests.flattened("src_iter", state)
    if not inputs:
        raise mismatch("x", "at least one tensor, which gives T and N", "none")
    first, given = next(iter(inputs.values())), []
    for role, spoken, skipped, found in (("src_layer", "x", 2, inputs), ("src_iter", "state", 1, states)):
        for name, tensor in found.items():
            _check(spoken + name[len(role) :], tensor, skipped, first)
            given.append(Rows(name, tuple([operator.index(dim) for dim in tensor.shape[skipped:]]), tensor.dtype))
    kind = first.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    modes = autocast, torch.is_grad_enabled(), torch.get_default_dtype()
    return Setting((x_form, state_form), tuple(given), first.device, *modes), [*inputs.values(), *states.values()]


def _check(name: str, tensor: Any, skipped: int, first: Tensor) -> None:
    if isinstance(tensor, torch.fx.Proxy):
        _refuse("torch.fx.symbolic_trace, unless it is a leaf module")
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        raise mismatch(name, "a dense tensor", type(tensor).__name__)
    if first.dim() < 2 or tensor.shape[:skipped] != first.shape[2 - skipped : 2] or 0 in tensor.shape[skipped:]:
        axes = ("(N, width)", "(T, N, width)")[skipped - 1]
        known = "" if tensor is first else f" with (T, N) = {tuple(first.shape[:2])}"
        raise ShapeError(f"{name}: expected shape {axes}{known}, got {tuple(tensor.shape)}")
    if tensor.dtype not in DATA_TYPES and (tensor.is_floating_point() or tensor.is_complex()):
        raise Unimplemented(f"{name}: Scan has no kernels for {tensor.dtype}; use float32, bfloat16 or float16")
    if tensor.device != first.device:
        raise ShapeError(f"{name}: expected a tensor on {first.device}, as x is, got one on {tensor.device}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise Unimplemented(f"{name}: Scan has no kernels for {tensor.device}; use the CPU or CUDA")


def _arguments(interface: Interface, given: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    arguments = []
    for position, (tensor, dtype, is_learned) in enumerate(zip(given + weights, interface.types, interface.learned)):
        skipped = 2 if position < interface.inputs else 1
        if position < len(given) and tensor.dim() != skipped + 1:
            tensor = tensor.reshape(*tensor.shape[:skipped], math.prod(tensor.shape[skipped:]))
        elif not tensor.dim():
            tensor = tensor[None]
        arguments.append((tensor if is_learned else tensor.detach()).to(given[0].device, dtype))
    return arguments


def _validity(lengths: Any, mask: Any, resets: Any, x: Tensor) -> dict[str, Tensor]:
    """Each is a new tensor, so that the caller may go on to change them."""
    if mask is not None and lengths is not None:
        raise mismatch("lengths and mask", "at most one of them", "both")
    found = {}
    for name, given in (("lengths", lengths), ("mask", mask), ("resets", resets)):
        if given is None:
            continue
        if not isinstance(given, Tensor) and not torch.compiler.is_dynamo_compiling():
            named: Any = {"lengths": None, "mask": None, "resets": None, name: given}
            (given,) = checked_validity(**named, shape=tuple(x.shape[:2])).values()
        tensor, shape = torch.as_tensor(given), x.shape[name == "lengths" : 2]
        if tensor.shape != shape:
            axes = "(N,)" if name == "lengths" else "(T, N)"
            raise ShapeError(f"{name}: expected shape {axes} = {tuple(shape)}, got {tuple(tensor.shape)}")
        if name != "lengths":
            found[name] = (tensor != 0).to(x.device, torch.uint8)
        elif tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise mismatch(name, "integers", tensor.dtype)
        else:  # the primitive checks their range
            found["seq_lengths"] = tensor.long().clamp(-(2**31), 2**31 - 1).to(x.device, torch.int32)
    return found


def _nested(interface: Interface, setting: Setting, results: list[Tensor]) -> tuple[Nest, Nest]:
    named = {
        name: (tensor if len(shape) == 1 else tensor.reshape((*tensor.shape[:-1], *shape))).to(dtype)
        for (name, shape, dtype), tensor in zip(interface.results, results)
    }
    return nests.rebuilt(interface.output_form, named), nests.rebuilt(setting.forms[1], named)
