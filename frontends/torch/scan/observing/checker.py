"""OperatorChecker: checks each operator of a step on real tensors before it runs, so nothing has to be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnl.frontends.torch.scan.places import DRAWS, HIDDEN, WRITES
from rnnl.frontends.torch.support.internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    _disable_current_modes,
    tree_leaves,
    tree_map_only,
)

MAX_ELEMENTS = 2**26  # of a tensor that is computed from smaller weights


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views alone."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


class OperatorChecker(TorchDispatchMode):
    def __init__(
        self,
        refuse: Callable[[str, str], NoReturn],
        read_only: Callable[[], Iterable[Tensor]],
        rows: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        """``read_only`` gives the tensors that must not be written, and ``rows`` those that must not be read."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._refuse = refuse
        self._read_only = read_only
        self._rows = rows
        self.is_paused = False
        self.has_written = False

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        before = self.is_paused
        self.is_paused = is_paused
        try:
            yield
        finally:
            self.is_paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        with DisableTorchFunction():
            # Autograd detaches what it saves.
            if not self.is_paused and func.namespace != "prim" and func.overloadpacket.__name__ != "detach":
                self._check(func, args, keywords)
            return func(*args, **keywords)

    def _check(self, func: Any, args: Any, keywords: Any) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._refuse(*DRAWS)
        operands = _tensors((args, keywords))
        if not {*map(storage_of, self._rows())}.isdisjoint(map(storage_of, operands)):
            self._refuse(*HIDDEN)
        for target in written_by(func, args, keywords):
            self.has_written = True
            is_borrowed = not target.untyped_storage().resizable()  # as from NumPy
            if is_borrowed or storage_of(target) in map(storage_of, self._read_only()):
                self._refuse(*WRITES)
        largest = max(MAX_ELEMENTS, sum(int(operand.numel()) for operand in operands))
        if not func.is_view and _result_size(func, args, keywords) > largest:
            self._refuse(f"a tensor of more than {MAX_ELEMENTS} elements, which is too large,", "make it outside")


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def written_by(func: Any, args: Any, keywords: Any) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | keywords
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    if given.get("training"):  # batch normalization does not declare these
        names += ["running_mean", "running_var"]
    return _tensors([given.get(name) for name in names])


def _result_size(func: Any, args: Any, keywords: Any) -> int:
    """The elements that an operator would make. 0 where that depends on values, or its arguments are wrong."""
    if "device" in keywords:
        keywords = keywords | {"device": "meta"}
    try:
        with _disable_current_modes():
            args, keywords = tree_map_only(Tensor, _without_data, (args, keywords))
            return sum(result.numel() for result in _tensors(func(*args, **keywords)))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return 0


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty([int(size) for size in tensor.shape], dtype=tensor.dtype, device="meta")
