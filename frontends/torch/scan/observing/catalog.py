"""Catalog: the kinds of tensor and the operations that a step's runs have met, so that later runs only look them up."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.frontends.torch.scan import places
from rnnl.frontends.torch.scan.dispatch import Recorder
from rnnl.frontends.torch.scan.records import TENSOR, Operation, StepSetting, TensorKind
from rnnl.frontends.torch.scan.symbols import BATCH, Symbols, with_batch
from rnnl.frontends.torch.scan.tracing import faking, replayed
from rnnl.frontends.torch.support.internals import FakeTensor, FunctionalTensor, _disabled_torch_function_impl
from rnnl.frontends.torch.support.tensors import has_bytes

_MOST_OPERATIONS = 50_000
_ANSWERS = (type(None), type(NotImplemented), int, str, torch.SymInt, torch.dtype, torch.device, torch.layout)


class Role(enum.Enum):
    """What the observer must know of a function before it runs."""

    ANY = enum.auto()
    ASKS = enum.auto()  # for a size or a type
    VIEWS = enum.auto()
    INDEXES = enum.auto()
    ARITHMETIC = enum.auto()  # its integers are operands, and no axes or sizes
    TAKES_TYPE_OF_SELF = enum.auto()
    TAKES_TYPE_OF_OTHER = enum.auto()
    READS = enum.auto()  # a tensor's values
    READS_NODE = enum.auto()
    CHANGES_AUTOGRAD = enum.auto()


# A function that is missing from the first five is only slower.
_NAMES = {
    Role.ASKS: "shape size dim ndim numel dtype device is_cuda requires_grad is_floating_point _set_grad_enabled",
    Role.VIEWS: "T mT t transpose permute view reshape flatten unflatten squeeze unsqueeze expand chunk split narrow "
    "select unbind",
    Role.INDEXES: "getitem setitem",
    Role.ARITHMETIC: "add sub rsub mul div rdiv truediv floordiv rfloordiv floor_divide pow rpow eq ne lt le gt ge "
    "clamp clip clamp_min clamp_max where masked_fill fill full_like lerp addcmul addcdiv hardtanh threshold",
    Role.TAKES_TYPE_OF_SELF: "new new_zeros new_ones new_full new_empty new_tensor",
    Role.TAKES_TYPE_OF_OTHER: "to type_as",
    Role.READS: "numpy tolist item array dlpack data_ptr untyped_storage storage",
    Role.READS_NODE: "grad_fn",
    Role.CHANGES_AUTOGRAD: "register_hook retain_grad backward",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__")


@functools.lru_cache(maxsize=4096)
def role_of(function: Any) -> Role:
    name = places.name_of(function)
    is_setter = getattr(function, "__name__", "") == "__set__"
    if is_setter or name in ("requires_grad_", "detach_") or function is torch.autograd.grad:
        return Role.CHANGES_AUTOGRAD
    if name in _CONVERSIONS:
        return Role.READS
    role = _ROLES.get(name) or _ROLES.get(name.strip("_"), Role.ANY)
    is_in_place = name.endswith("_") and not name.endswith("__")
    return Role.ANY if is_in_place and role is not Role.ARITHMETIC else role


class Catalog:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self.on_rows: dict[object, Operation] = {}
        self.on_weights: dict[object, bool] = {}  # whether each call wrote anything
        self._kinds: dict[object, TensorKind] = {}
        self._weights: dict[object, TensorKind | None] = {}
        self._given: dict[StepSetting, list[TensorKind]] = {}

    def is_spent(self) -> bool:
        """Whether a step has bound the batch's symbol, or has met so much that it is better to start again."""
        if len(self.on_weights) > _MOST_OPERATIONS // 10:  # as with an annealed number. Nothing refers to these
            self.on_weights.clear()
        return len(self.on_rows) > _MOST_OPERATIONS or not self.symbols.are_free()

    def given(self, setting: StepSetting) -> list[TensorKind]:
        """The kinds of the tensors of x, the state and the constants."""
        kinds = self._given.get(setting)
        if kinds is None:
            kinds = self._given[setting] = [
                self._kind_of_rows((BATCH, *spec.shape), spec.dtype, setting.device, setting) for spec in setting.given
            ]
        return kinds

    def kind_of_weight(self, tensor: Tensor) -> TensorKind | None:
        """The kind of a weight. None for a tensor whose bytes or operations are not those of a plain one."""
        key = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, type(tensor), tensor.layout
        try:
            return self._weights[key]
        except (KeyError, TypeError):  # under a tracer, sizes may be symbols, which have no hash
            shape = tuple(map(int, tensor.shape))
        kind = self._kind(shape, tensor.dtype, tensor.device, tensor.requires_grad, True) if _is_plain(tensor) else None
        return self._weights.setdefault((shape, *key[1:]), kind)

    def completed(
        self, operation: Operation, operands: Sequence[TensorKind], numbers: Sequence[Any], setting: StepSetting
    ) -> Operation:
        """The operation with what it gives, found by running it on fake tensors. Raises if Scan cannot take it."""
        recorder = Recorder(self.symbols, setting.follows_gradients, places.present_place(operation.function))
        with faking():
            tensors = [recorder.operand(f"{position}", kind, kind.is_weight) for position, kind in enumerate(operands)]
            result = replayed(recorder, operation, tensors, iter(numbers), setting)
            operation.writes = recorder.has_written
            operation.draws = bool(recorder.step.draws)
            results = [result] if isinstance(result, Tensor) else result if isinstance(result, tuple | list) else []
            if operation.writes and tensors and (result is None or result is tensors[0]):
                operation.answer = None if result is None else TENSOR
            elif results and all(isinstance(tensor, Tensor) for tensor in results):
                operation.results = tuple(
                    self._kind_of_result(tensor, operation, recorder, setting) for tensor in results
                )
                operation.container = None if isinstance(result, Tensor) else type(result)
            elif all(isinstance(part, _ANSWERS) for part in (results if isinstance(result, tuple) else [result])):
                operation.answer = result
            else:
                recorder.refuse(*places.UNKNOWN)
        return operation

    def _kind_of_result(
        self, tensor: Tensor, operation: Operation, recorder: Recorder, setting: StepSetting
    ) -> TensorKind:
        shape = tuple(map(recorder.argument, tensor.shape))
        if operation.is_view:
            return self._kind(shape, tensor.dtype, tensor.device, tensor.requires_grad, True)
        return self._kind_of_rows(shape, tensor.dtype, tensor.device, setting)

    def _kind_of_rows(
        self, shape: tuple[Any, ...], dtype: torch.dtype, device: torch.device, setting: StepSetting
    ) -> TensorKind:
        """The kind of a row value. Any float may come to have a gradient, by a write into it or at a later step."""
        return self._kind(shape, dtype, device, setting.follows_gradients and dtype.is_floating_point, False)

    def _kind(self, shape: tuple[Any, ...], *traits: Any) -> TensorKind:
        one_row = tuple(with_batch(size, 1) for size in shape)
        dtype, device, requires_grad, is_weight = traits
        return self._kinds.setdefault(
            (shape, *traits), TensorKind(shape, dtype, device, requires_grad, is_weight, one_row)
        )


def _is_plain(tensor: Tensor) -> bool:
    handler = type(tensor).__torch_function__
    is_inherited = getattr(handler, "__func__", None) is vars(Tensor)["__torch_function__"].__func__
    has_no_handler = is_inherited or handler is _disabled_torch_function_impl
    return has_no_handler and (has_bytes(tensor) or isinstance(tensor, FakeTensor | FunctionalTensor))
