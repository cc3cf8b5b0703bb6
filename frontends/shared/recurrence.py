"""Recurrence: a traced cell as a function of dense f32 tensors on the CPU, which a framework's operator can wrap."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.base.lazy import lazy
from rnnl.cells.tracing.trace import Example, target_of, traced
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import is_sequence
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.shared.scanner import Options, Pass, Scanner, Tensor, leading_dims


class Recurrence:
    """It serves every T and N. Its callers check that their tensors have the shapes that ``shape`` gives.

    A pass takes the tensors of its ``args`` by name: ``arguments``, ``captured``, "workspace", ``results``, and the
    gradients by ``gradient_name``. All are f32 but the mask, which has a byte for each step of each row.
    """

    def __init__(
        self,
        name: str,
        step: Callable[..., Any],
        example: Example,
        *,
        reverse: bool = False,
        batch_first: bool = False,
        masked: bool = False,
        repeats: bool = False,
        left_out: Sequence[str] = (),
        engine: Engine | None = None,
    ) -> None:
        """``step`` runs on traced arrays. With ``repeats``, a masked step gives the last output in place of zeros."""
        self.trace = trace = traced(step, example)
        shapes = {leaf.name: leaf.shape for leaf in example.leaves} | trace.output_shapes
        tensors = {name: Tensor(shape, DataType.f32) for name, shape in shapes.items()}
        self._scanner = Scanner(name, trace, DataType.f32, tensors)
        self._shapes: Mapping[str, tuple[int, ...]] = shapes | {target_of(name): shapes[name] for name in shapes}
        validity, flags = ("mask",) * masked, ("masked_output_repeat",) * repeats
        self.engine = checked_engine(engine)
        self._options = Options(self.engine, reverse, validity, flags, 0, None, batch_first, tuple(left_out))
        self.arguments = (*self._scanner.arguments, *validity)  # the example's leaves, in order, and any mask
        self.results = tuple(name for name in self._scanner.results if name not in left_out)  # outputs, then states
        self._captured: list[Array] = [np.array(array, np.float32, order="C") for array in trace.captured.values()]

    @lazy
    def captured(self) -> dict[str, int]:
        """The addresses of the arrays that the step took from outside."""
        return dict(zip(self.trace.captured, map(address_of, self._captured)))

    def shape(self, name: str, steps: int, batch: int) -> tuple[int, ...]:
        """That of an argument or a result, and so of its gradient."""
        is_turned = self._options.batch_first and is_sequence(name)
        return (*((batch, steps) if is_turned else leading_dims(name, steps, batch)), *self._shapes.get(name, ()))

    def batch_axis(self, name: str) -> int:
        """That of any tensor but a weight."""
        return int(is_sequence(name) and not self._options.batch_first)

    def extent(self, first_shape: Sequence[int]) -> tuple[int, int]:
        """T and N, from the shape of the first argument, which must be a sequence."""
        first, second, *_ = first_shape
        return (second, first) if self._options.batch_first else (first, second)

    def inference(self, results: Sequence[str] | None = None) -> Pass:
        """It computes only ``results``, which are all by default."""
        left_out = tuple(name for name in self._scanner.results if name not in (results or self.results))
        return self._scanner.forward(self._options._replace(left_out=left_out), False)

    def training(self) -> Pass:
        """It also fills a workspace, which starts on a cache line."""
        return self._scanner.forward(self._options, True)

    def backward(self, seeded: Sequence[str], wanted: Sequence[str]) -> Pass:
        """From the gradients of the results in ``seeded`` to those of the arguments in ``wanted``. Neither is empty."""
        return self._scanner.backward(self._options, tuple(seeded), tuple(wanted))
