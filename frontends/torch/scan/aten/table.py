"""All the operators, by name."""

from __future__ import annotations

from rnnl.frontends.torch.scan.aten.lookups import LOOKUPS
from rnnl.frontends.torch.scan.aten.pointwise import POINTWISE
from rnnl.frontends.torch.scan.aten.products import PRODUCTS, convolution
from rnnl.frontends.torch.scan.aten.reductions import REDUCTIONS
from rnnl.frontends.torch.scan.aten.shapes import COPIES, VIEWS
from rnnl.frontends.torch.scan.aten.types import Function

OPERATORS: dict[str, Function] = VIEWS | COPIES | POINTWISE | PRODUCTS | REDUCTIONS | LOOKUPS
OPERATORS["convolution"] = convolution

# Only their first result is made: the others are for PyTorch's backward.
WITH_BY_PRODUCTS = (
    "log_sigmoid_forward",
    "native_layer_norm",
    "native_group_norm",
    "native_batch_norm",
    "_native_batch_norm_legit_no_training",
    "_weight_norm_interface",
)
