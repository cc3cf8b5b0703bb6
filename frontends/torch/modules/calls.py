"""The call of a module or of a drop-in function, in all its forms, whatever its weights are.

An ordinary call goes straight to ``_attempt``. If that declines, ``_carefully`` finds out why: it raises, makes the
copies, or falls back to PyTorch's operators. It is also what ``torch.compile`` reads.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.frontends.shared.arguments import check_validity, real_array
from rnnl.frontends.torch.modules import autocasting
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.padding import Padding
from rnnl.frontends.torch.modules.weights import LiveWeights, PackedWeights
from rnnl.frontends.torch.support import tensors, tools
from rnnl.frontends.torch.support.internals import _is_any_autocast_enabled
from rnnl.frontends.torch.support.tensors import ShapeError
from rnnl.frontends.torch.support.tools import active_tool
from rnnl.frontends.torch.support.versions import FUSES_EVEN_PACKS, JOINS_GRAPHS, is_exporting, uncompiled

_OF_THE_FORM = {*nn.RNNBase.__constants__, "nonlinearity"}
_SIZES = "input_size", "hidden_size", "proj_size", "num_layers"


class Call:
    """What all calls share. A subclass has the methods that are declared for the type checker."""

    _known_form: Form | None = None  # that of the present attributes, once a call has needed it
    _packed: PackedWeights | None = None
    kernel_devices: tuple[str, ...] = ("cpu",)  # the types of device on which it runs rnnl's kernels
    _needs_float32 = False  # its kernels take no other type
    _uses_kernels = True  # from_torch turns it off in the copy that it runs
    _loops_under_vmap = True  # for which PyTorch's operators on sequences, and its LSTM cell, have no rule

    if TYPE_CHECKING:

        def _form(self) -> Form: ...

        def _attempt(self, form: Form, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
            """The results of an ordinary call. None if the call needs a closer look."""

        def _must_fall_back(self, x: Tensor, tool: str | None) -> bool:
            """Whether the call needs PyTorch's own operators."""

        def _run(
            self,
            form: Form,
            x: Tensor,
            initial: Sequence[Tensor],
            padding: Padding | None,
            resets: Tensor | None,
            casts: bool,
            on_stock: bool,
        ) -> Sequence[Tensor]:
            """The results, for checked tensors. x is (T, N, C), packed data, or a cell's input."""

        def _stock_forward(self, input: Any, hx: Any) -> Any: ...

    def _remembered_form(self) -> Form:
        form = vars(self)["_known_form"] = self._form()
        return form

    def _needs_stock(self, x: Any) -> bool:
        if not isinstance(x, Tensor):
            raise mismatch("input", "a tensor", type(x).__name__)
        if is_dynamo_compiling():
            scan = "a compiled Scan" if tools.is_in_a_compiled_scan() else None
            return self._must_fall_back(x, tools.active_tool_under_dynamo() or scan)
        tool = active_tool()
        return self._must_fall_back(
            x, tool or (None if tensors.has_bytes(x) and not x.is_nested else "a tensor subclass")
        )

    def _checked_call(
        self, form: Form, x: Tensor, initial: list[Tensor], batch: Sequence[int], on_stock: bool, is_ragged: bool
    ) -> tuple[Form, Tensor, list[Tensor], list[torch.dtype]]:
        """The form and the tensors to compute with, and under autocast the types to give the results."""
        if not on_stock and not is_dynamo_compiling():
            for name, tensor in zip(("input", "h_0", "c_0"), (x, *initial)):
                if tensor.device == x.device:  # the other case has a better message below
                    tensors.check_storage(name, tensor)
        types = autocasting.result_types(form, x, initial, is_ragged) if autocasting.is_autocast(x) else []
        if types:
            dtype = torch.float32 if self._needs_float32 else types[-1]  # the last state's is the widest
            x, *initial = [autocasting.cast(tensor, dtype) for tensor in (x, *initial)]
            if dtype == torch.float32 and torch.get_autocast_dtype(x.device.type) == torch.bfloat16:
                form = Form(*form[:-1], rounds_operands=1)
        for name, state, shape in zip(("h_0", "c_0"), initial, form.state_shapes(tuple(batch))):
            tensors.check(name, state, shape, x)
        return form, x, initial, types


class SequenceCall(Call):
    mode: str
    batch_first: bool

    def forward(self, input: Any, hx: Any = None, *, resets: Any = None) -> Any:
        """``resets`` is (T, N), or as the input's first axes are, and nonzero where a new sequence begins."""
        if not is_dynamo_compiling():
            return self._eagerly(input, hx, resets)
        if not JOINS_GRAPHS:
            return tools.between_graphs(self._eagerly, input, hx, resets)
        if isinstance(input, PackedSequence) and not is_exporting():  # its values choose the shapes
            return tools.outside_the_graph(self._eagerly, input, hx, resets)
        return self._carefully(input, hx, resets)

    @uncompiled
    def _eagerly(self, input: Any, hx: Any, resets: Any) -> Any:
        if type(input) is Tensor and resets is None and not active_tool() and not _is_any_autocast_enabled():
            is_lstm = self.mode == "LSTM"
            is_swapped = self.batch_first and input.dim() == 3 and not input.is_nested
            initial = () if hx is None else hx if is_lstm else (hx,)
            if hx is None or not is_lstm or (type(hx) is tuple and len(hx) == 2):
                x = input.transpose(0, 1) if is_swapped else input
                results = self._attempt(self._known_form or self._remembered_form(), x, initial)
                if results:
                    y = _batch_first(results[0]) if is_swapped else results[0]
                    return y, results[1:] if is_lstm else results[1]
        return self._carefully(input, hx, resets)

    def _carefully(self, input: Any, hx: Any, resets: Any) -> Any:
        is_packed = isinstance(input, PackedSequence)
        x = input.data if is_packed else input
        on_stock = self._needs_stock(x)
        if on_stock and resets is None and (is_packed or not (self._loops_under_vmap and tools.is_under_vmap())):
            return self._stock_forward(input, hx)
        form = self._form()
        if x.shape[-1:] != (form.input,) or x.dim() not in ((2,) if is_packed else (2, 3)):
            forms = "(T, N, C), (N, T, C) with batch_first, or (T, C) if unbatched or packed"
            raise ShapeError(f"input: expected {forms}, with C = input_size = {form.input}, got {tuple(x.shape)}")
        is_swapped = self.batch_first and x.dim() == 3
        is_single = x.dim() == 2 and not is_packed
        padding = _padding(input) if is_packed else None
        axes = (padding.steps, padding.batch) if padding else x.shape[:-1]
        batch = axes[:1] if is_swapped else axes[1:]
        is_ragged = padding is not None and (len(x) < padding.steps * padding.batch or not FUSES_EVEN_PACKS)
        form, x, initial, types = self._checked_call(form, x, _states(form, hx), batch, on_stock, is_ragged)
        resets = None if resets is None else _flags(resets, axes, x.device)
        if is_swapped:
            x = x.transpose(0, 1)
            resets = None if resets is None else resets.t()
        elif is_single:
            x = x[:, None]
            initial = [state[:, None] for state in initial]
            resets = None if resets is None else resets[:, None]
        if not is_packed and not x.shape[0]:
            raise ShapeError("input: expected at least one step, got none")
        y, *final = _in_types(self._run(form, x, initial, padding, resets, bool(types), on_stock), types)
        if is_single:
            y, *final = [result.squeeze(1) for result in (y, *final)]
        elif is_swapped:
            y = y.transpose(0, 1) if on_stock or is_dynamo_compiling() else _batch_first(y)
        elif is_packed:
            y = input._replace(data=y)
        return y, tuple(final) if form.mode == "LSTM" else final[0]


class CellCall(Call):
    def _under_dynamo(self, input: Any, hx: Any) -> Any:
        return self._carefully(input, hx) if JOINS_GRAPHS else tools.between_graphs(self._eagerly, input, hx)

    @uncompiled
    def _eagerly(self, input: Any, hx: Any) -> Any:
        if type(input) is Tensor and not active_tool() and not _is_any_autocast_enabled():
            form = self._known_form or self._remembered_form()
            if form.mode != "LSTM":
                results = self._attempt(form, input, () if hx is None else (hx,))
                if results:
                    return results[0]
            elif hx is None or (type(hx) is tuple and len(hx) == 2):
                results = self._attempt(form, input, hx or ())
                if results:
                    return results
        return self._carefully(input, hx)

    def _carefully(self, input: Any, hx: Any) -> Any:
        on_stock = self._needs_stock(input)
        if on_stock and not (self._loops_under_vmap and tools.is_under_vmap() and self._form().mode == "LSTM"):
            return self._stock_forward(input, hx)
        form = self._form()
        if input.shape[-1:] != (form.input,) or input.dim() > 2:
            forms = f"(N, C), or (C,) if unbatched, with C = input_size = {form.input}"
            raise ShapeError(f"input: expected {forms}, got {tuple(input.shape)}")
        form, x, initial, types = self._checked_call(form, input, _states(form, hx), input.shape[:-1], on_stock, False)
        results = _in_types(self._run(form, x, initial, None, None, bool(types), on_stock), types)
        return tuple(results) if form.mode == "LSTM" else results[0]


class RecurrentModule(Call, nn.Module):
    """What the float and the int8 modules share."""

    _live: LiveWeights | None = None
    _transient: tuple[str, ...] = ("_known_form", "_live", "_packed", "__module__")

    def _changed(self) -> None:
        # torch.fx keeps a module whole, as it must keep these, if this attribute of the object names torch.nn.
        vars(self).update(_known_form=None, _live=None, __module__="torch.nn")
        for name in _SIZES:  # Dynamo would take a NumPy integer or a tensor for data
            with contextlib.suppress(KeyError, TypeError):
                vars(self)[name] = operator.index(vars(self)[name])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OF_THE_FORM:
            self._changed()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in self._transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._changed()


def _batch_first(y: Tensor) -> Tensor:
    """In place, as PyTorch does it: a view refuses ``detach_``, and gradients if it was made under ``no_grad``."""
    return y.transpose_(0, 1)


def _in_types(results: Sequence[Tensor], types: Sequence[torch.dtype]) -> Sequence[Tensor]:
    return [result.to(dtype) for result, dtype in zip(results, types)] if types else results


def _states(form: Form, hx: Any) -> list[Tensor]:
    if hx is None:
        return []
    if form.mode == "LSTM" and (not isinstance(hx, (tuple, list, Tensor)) or len(hx) != 2):
        raise mismatch("hx", "a pair of tensors, (h, c)", type(hx).__name__)
    named = {"hx[0]": hx[0], "hx[1]": hx[1]} if form.mode == "LSTM" else {"hx": hx}
    for name, state in named.items():
        if not isinstance(state, Tensor):
            raise mismatch(name, "a tensor", type(state).__name__)
    return list(named.values())


def _padding(sequence: PackedSequence) -> Padding:
    tool = tools.active_tool_under_dynamo() if is_dynamo_compiling() else active_tool()
    if tool:
        raise Unimplemented(f"a PackedSequence with resets does not run under {tool}: pass the padded tensor")
    return Padding(sequence)


def _flags(resets: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """The resets as truth values in a new tensor, so that the caller may go on to change theirs."""
    if not isinstance(resets, Tensor):
        resets = torch.as_tensor(resets if is_dynamo_compiling() else real_array("resets", resets) != 0)
    elif not is_dynamo_compiling() and not active_tool():
        tensors.check_storage("resets", resets)
    axes = "(T, N), (N, T) with batch_first, or (T,) if unbatched"
    check_validity("resets", resets.shape, resets.dtype, axes, shape, ShapeError)
    return (resets != 0).to(device)  # type: ignore[no-any-return]
