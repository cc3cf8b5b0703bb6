"""Products, and convolutions along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnl.cells.tracing.arrays import Traced
from rnnl.frontends.torch.scan.aten.pointwise import scaled
from rnnl.frontends.torch.scan.aten.shapes import pad_with
from rnnl.frontends.torch.scan.aten.types import Function

_FEW_POSITIONS = 16


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return input @ weight.T if bias is None else input @ weight.T + bias


def _addmm(bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    return scaled(a @ b, alpha) + (scaled(bias, beta) if isinstance(beta, Traced) or beta else 0)


def convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    if transposed or x.ndim != 3:
        x.tracer.refuse("a convolution that is transposed, or along several axes,", "use conv1d, or slices")
    (step,), (margin,), (gap,) = stride, padding, dilation
    outputs, inputs, taps = weight.dims
    count = (x.dims[2] + 2 * margin - gap * (taps - 1) - 1) // step + 1
    x = x.reshape(x.shape[0], groups, inputs, -1)
    weight = weight.reshape(groups, -1, inputs, taps)
    if outputs == groups and inputs == 1 and count <= _FEW_POSITIONS:
        # Each position is made apart, as a step often takes only one, and the others then cost nothing.
        starts = [position * step - margin for position in range(count)]
        positions = [_depthwise_at(x[:, :, 0], weight[:, 0, 0], start, gap) for start in starts]
        return np.swapaxes(np.stack([y if bias is None else y + bias for y in positions], 1), 1, 2)
    x = pad_with(x, (margin, margin))
    met = [x[..., tap * gap :: step][..., :count] for tap in range(taps)]
    y = np.einsum("ngikl,goik->ngol", np.stack(met, 3), weight).reshape(x.shape[0], outputs, count)
    return y if bias is None else y + bias[:, None]


def _depthwise_at(x: Any, weight: Any, start: int, gap: int) -> Any:
    """One position of a depthwise convolution, whose first tap is at ``start``. Taps outside x meet zeros."""
    inside = [tap for tap in range(weight.dims[1]) if 0 <= start + tap * gap < x.dims[2]]
    terms = [x[:, :, start + tap * gap] * weight[:, tap] for tap in inside]
    return sum(terms[1:], terms[0]) if terms else np.zeros_like(x[:, :, 0])


PRODUCTS: dict[str, Function] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda input, other: input @ other),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _addmm),
    "linear": _linear,
    "einsum": lambda equation, operands: np.einsum(equation, *operands),
}
