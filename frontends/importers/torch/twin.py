"""Runs a user's module without leaving a trace: on a copy, and with the random generators put back."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Inside, PyTorch computes on the CPU in full precision, whatever the caller has set."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        onednn: Any = torch.backends.mkldnn
        if hasattr(onednn, "rnn"):
            precisions = {onednn.matmul.fp32_precision, onednn.rnn.fp32_precision}
        else:  # an earlier release, with one switch for all
            precisions = {torch.get_float32_matmul_precision()}
        if precisions - {"none", "ieee", "highest"}:
            stack.callback(setattr, onednn, "enabled", onednn.enabled)
            onednn.enabled = False
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            yield


def twin_of(module: nn.Module) -> Any:
    """A copy in eval mode on the CPU, in float32 unless it is in float64."""
    return _Copier().copy(module).eval()


class _Copier:
    """A deepcopy that takes derived weights, follows closures, and shares what it does not know, such as a lock."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id taken

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, Tensor):
            return self._keep(value, _tensor_copy(value))
        if isinstance(value, torch.jit.ScriptModule):
            return self._keep(value, copy.deepcopy(value)._apply(_tensor_copy))  # type: ignore[no-untyped-call]
        if isinstance(value, _GENERATORS):
            return self._keep(value, copy.deepcopy(value))
        if isinstance(value, nn.Module):
            twin = self._keep(value, object.__new__(type(value)))
            vars(twin).update({name: self.copy(item) for name, item in vars(value).items()})
            vars(twin).update(training=False, _compiled_call_impl=None)
            if hasattr(type(twin), "_uses_kernels"):  # one of ours, which need not compile anything for this
                twin._uses_kernels = False
            return twin
        if type(value) in (dict, OrderedDict, defaultdict, list, deque):
            container = self._keep(value, copy.copy(value))
            container.clear()
            if isinstance(value, dict):
                container.update(map(self.copy, list(value.items())))  # a hook may look its module up
            else:
                container.extend(map(self.copy, value))
            return container
        if type(value) in (tuple, set):
            return type(value)(map(self.copy, value))
        return self._callable(value)

    def _callable(self, value: Any) -> Any:
        """A copy of a function, as a hook or a patched forward may hold the module and must reach the copy."""
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if type(value) is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if not isinstance(value, FunctionType) or not (value.__closure__ or value.__defaults__):
            return value
        cells = tuple(CellType() for _ in value.__closure__ or ())
        function = self._keep(value, FunctionType(value.__code__, value.__globals__, value.__name__, None, cells))
        function.__defaults__, function.__kwdefaults__ = self.copy((value.__defaults__, value.__kwdefaults__))
        for cell, original in zip(cells, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty one
                cell.cell_contents = self.copy(original.cell_contents)
        return function

    def _keep(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin


def _tensor_copy(tensor: Tensor) -> Tensor:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return tensor
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    twin = tensor.detach().to("cpu", torch.float32 if is_narrow else tensor.dtype, copy=True)
    return nn.Parameter(twin, requires_grad=False) if isinstance(tensor, nn.Parameter) else twin
