"""Traced: what a step gets in place of an array. NumPy hands every operation on one to ``functions``."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from rnnl.cells.tracing.tracer import StepCall, Tracer

Key = tuple[Any, ...]  # for each axis a number, a slice or a list; None adds an axis


class Symbolic(NDArrayOperatorsMixin):
    """An array that has a shape and a type, but no values."""

    __slots__ = ()
    dtype: np.dtype[Any]
    dims: tuple[int, ...]  # the shape, with 1 for the batch
    row_axis: int | None  # the axis of the batch

    @property
    def _call(self) -> StepCall:
        """The call of a step that the array belongs to."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[Any, ...]:
        dims, axis = self.dims, self.row_axis
        return dims if axis is None else (*dims[:axis], self._call.batch, *dims[axis + 1 :])

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return int(np.prod([int(dim) for dim in self.shape]))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __copy__(self, memo: object = None) -> Any:
        return np.copy(self)

    __deepcopy__ = __copy__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return self._member(name)

    def _member(self, name: str) -> Any:
        """The attribute or method of this name, which an ndarray has."""
        raise NotImplementedError

    def __bool__(self) -> NoReturn:
        self._call.refuse("branching on a value", "use np.where")

    def _refuse_value(self, *_: object, **__: object) -> NoReturn:
        if self.dtype.kind in "iu" and self.row_axis is not None:  # as NumPy does to index a plain array, unseen by us
            instead = "use NumPy's functions and rnnl.ops; to look rows up, take the table from the step's weights"
            self._call.refuse("turning a value into a number or a plain array, or indexing a plain array,", instead)
        self._call.refuse("turning a value into a number or a plain array", "use NumPy's functions and rnnl.ops")

    __array__ = __float__ = __int__ = __index__ = __complex__ = __dlpack__ = _refuse_value

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"


class Traced(Symbolic, ABC):
    """An array whose operations add nodes to its tracer's graph."""

    tracer: Tracer
    is_turned = False  # NumPy may not have its axes in order, as it comes of a transposition

    def check_readable(self) -> None:
        """Refuse an array whose values are not known any more."""
        self.tracer.count(0)

    @property
    def _call(self) -> StepCall:
        return self.tracer

    @abstractmethod
    def picked(self, key: Key) -> Self: ...

    @abstractmethod
    def permuted(self, axes: Sequence[int]) -> Self: ...

    @abstractmethod
    def reshaped(self, dims: tuple[int, ...], row_axis: int | None) -> Self: ...

    @abstractmethod
    def expanded(self, dims: tuple[int, ...]) -> Self:
        """The array, broadcast to these dims."""

    @property
    def T(self) -> Self:
        turned = self.permuted(range(self.ndim)[::-1])
        turned.is_turned = True
        return turned

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.functions.getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.functions.assign(self[key], value, key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return self.tracer.functions.call_ufunc(self.tracer, ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self.tracer.functions.call(self.tracer, function.__name__, args, keywords)

    def _member(self, name: str) -> Any:
        return self.tracer.functions.method(self, name)
