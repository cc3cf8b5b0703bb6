"""Which scales a reorder applies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of
from rnnl.descriptors.tensors import MATRICES, kind_of
from rnnl.engines.contract import precision
from rnnl.engines.contract.precision import Qparams
from rnnl.engines.memory.buffers import Array


class Scaling(NamedTuple):
    """What a reorder does to the values. It does both only between two packed layouts with other scales."""

    dequantize: Qparams | None = None
    quantize: Qparams | None = None

    def applied(self, values: Array, dst: MemoryDesc) -> Array:
        if self.dequantize:
            values = precision.dequantize(values, *self.dequantize)
        return precision.quantize(values, *self.quantize, str(dst.data_type)) if self.quantize else values


def scaling_of(
    src_type: str | None, src: MemoryDesc | None, dst: MemoryDesc, attr: Attributes, arg: str | None
) -> Scaling:
    """The scaling on the way from ``src`` to ``dst``. An array has no ``src``, and may have no type of ours."""
    if not dst:
        return Scaling()
    if arg and (attr.has_static_qparams or attr.dynamic_qparams) and len(kind_of(arg).axes) != len(dst.dims):
        raise mismatch("arg", f"the name of a tensor of dims {dst.dims}", arg)
    have, want = _of_packing(src, attr, arg), _of_packing(dst, attr, arg)
    if have and want and not have.equals(want):
        return Scaling(have, want)
    from_integers, to_integers = src_type in precision.RANGES, dst.data_type in precision.RANGES
    if to_integers and not from_integers:
        return Scaling(quantize=want or _of_attr(attr, arg, dst.dims, str(dst.data_type)))
    if from_integers and not to_integers and dst.data_type != "s32":
        return Scaling(dequantize=have or _of_attr(attr, arg, dst.dims, str(src_type)))
    return Scaling()


def _of_packing(desc: MemoryDesc | None, attr: Attributes, arg: str | None) -> Qparams | None:
    """The scales that a packed layout carries, if any. Raises if ``attr`` has others for it."""
    packing = packing_of(desc) if desc else None
    if not desc or not packing or not packing.scales:
        return None
    own = Qparams(packing.scales.array)
    names = [name for name in _candidates(attr, arg, desc.dims, "s8") if name in MATRICES]
    if names and not any(own.equals(_of_tensor(attr, name, desc.dims)) for name in names):
        raise mismatch("attr", f"the scales that {desc} was made with", "others")
    return own


def _of_attr(attr: Attributes, arg: str | None, dims: tuple[int, ...], data_type: str) -> Qparams | None:
    """The scales that ``attr`` has for a tensor, or None if it has none at all. Raises if they are ambiguous."""
    if not attr.has_static_qparams and not attr.dynamic_qparams:
        return None
    names = _candidates(attr, arg, dims, data_type)
    if not names:
        raise mismatch("attr", f"scales for {arg or 'a tensor'} of dims {dims} and type {data_type}", "none")
    first, *others = (_of_tensor(attr, name, dims) for name in names)
    if not all(map(first.equals, others)):
        raise InvalidArguments(f"arg: expected one of {', '.join(names)}, as attr scales them differently, got None")
    return first


def _candidates(attr: Attributes, arg: str | None, dims: tuple[int, ...], data_type: str) -> list[str]:
    """The tensors of this rank and type that ``attr`` has scales for."""
    names = list(precision.STATES) if attr.data_qparams else []
    names += [name for name in MATRICES if data_type == "s8" and precision.matrix_has_scales(attr, name)]
    return [name for name in names if arg in (None, name) and len(kind_of(name).axes) == len(dims)]


def _of_tensor(attr: Attributes, name: str, dims: tuple[int, ...]) -> Qparams:
    if name in MATRICES:
        return Qparams(precision.matrix_scales(attr, name, dims).array)
    scale, shift = precision.data_qparams(attr)
    return Qparams(np.array(scale, np.float32), shift)
