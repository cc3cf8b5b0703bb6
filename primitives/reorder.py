"""Reorders: copies that convert the layout and the data type, as a primitive and as a function."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import instance, mismatch
from rnnl.descriptors.attr import Attributes, PrimitiveAttr, frozen
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import (
    MAX_RANK,
    RUNTIME_DIM,
    MemoryDesc,
    packing_of,
    parents_of,
    same_layout,
    with_dims,
)
from rnnl.descriptors.tensors import TENSORS, is_public_name
from rnnl.engines.contract.plan import Run
from rnnl.engines.memory import buffers, loans
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, Stream, device_of, engine_holding, same_device
from rnnl.engines.memory.memory import Memory, array_of, borrow, check_unmoved, snapshot, with_loan, wrap
from rnnl.primitives import verbose
from rnnl.primitives.binding import following
from rnnl.primitives.reorder_plan import ReorderPlan, check_bytes, plan_for, transfer
from rnnl.primitives.reorder_scales import scaling_of

_NO_ATTRIBUTES = Attributes()
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int32": "s32", "int8": "s8", "uint8": "u8"}


class Reorder:
    """``reorder`` as a primitive, compiled when it is made. Any number of threads may execute it at once.

    Its arguments are ``src`` and ``dst``. One of them may be a Memory on another engine.
    """

    def __init__(
        self,
        src_desc: MemoryDesc,
        dst_desc: MemoryDesc,
        engine: Engine,
        attr: PrimitiveAttr | None = None,
        *,
        arg: str | None = None,
    ) -> None:
        self._descs = {"src": _resolved("src_desc", src_desc), "dst": _resolved("dst_desc", dst_desc)}
        self._engine = instance("engine", engine, Engine)
        self._attributes = _attributes(attr, arg)
        self._arg = arg
        if src_desc.dims != dst_desc.dims:
            raise mismatch("src_desc", f"the logical dims of dst_desc, {dst_desc.dims}", src_desc.dims)
        # The kernels do not depend on sizes, so any will do for runtime dims.
        dims = [1 if dim == RUNTIME_DIM else dim for dim in dst_desc.dims]
        plan = self._plan(
            *(with_dims(desc, dims) if RUNTIME_DIM in desc.dims else desc for desc in self._descs.values())
        )
        if engine.kind == "cpu":
            plan.compile()

    def execute(self, stream: Stream, args: Mapping[str, object]) -> None:
        """Check ``args``, which maps ``src`` and ``dst`` to a Memory or an array each, and run."""
        start = time.perf_counter()
        src, dst = self._memories(stream, args)
        plan = self._plan(src._desc, dst._desc)
        if self._engine.kind == "cpu":
            plan.compile()
        plan.run(src, dst, stream)
        _report(dst, start)

    def bind(self, stream: Stream, args: Mapping[str, object]) -> Callable[[], None]:
        """Check ``args`` once, and return a function that runs on those buffers and keeps them alive."""
        memories = {}
        for name, memory in zip(self._descs, self._memories(stream, args)):
            given = args[name]
            memories[name] = given if isinstance(given, Memory) else with_loan(memory, given)
        return following(memories, functools.partial(self._bound, stream))

    def _bound(self, stream: Stream, args: Mapping[str, Memory]) -> Run:
        src, dst = self._memories(stream, args)
        run = self._plan(src.desc, dst.desc).bind(src, dst, stream)

        def run_and_report() -> None:
            start = time.perf_counter()
            run()
            _report(dst, start)

        return run_and_report if verbose.level() else run

    def __deepcopy__(self, memo: object) -> Reorder:
        return self

    def __repr__(self) -> str:
        return f"<Reorder {self._descs['src']} to {self._descs['dst']} on {self._engine}>"

    def _plan(self, src: MemoryDesc, dst: MemoryDesc) -> ReorderPlan:
        return plan_for(src, dst, self._attributes, self._arg, self._engine)

    def _memories(self, stream: Stream, args: Mapping[str, object]) -> tuple[Memory, Memory]:
        """The arguments as Memory objects of this reorder's layouts, without a copy."""
        engine = self._engine
        if not same_device(instance("stream", stream, Stream).engine, engine):
            raise mismatch("stream", f"one on {engine}", stream)
        if not isinstance(args, Mapping):
            raise mismatch("args", "a mapping from names to Memory objects or arrays", type(args).__name__)
        if args.keys() != self._descs.keys():
            raise mismatch("args", "exactly src and dst", ", ".join(map(str, args)) or "none")
        src, dst = self._memory("src", args["src"]), self._memory("dst", args["dst"])
        _check_dims(src._desc.dims, dst)
        if not same_device(dst._engine, engine) and not same_device(src._engine, engine):
            raise mismatch("args", f"src or dst on {engine}", f"memory on {src.engine} and {dst.engine}")
        return src, dst

    def _memory(self, name: str, value: object) -> Memory:
        desc = self._descs[name]
        if not isinstance(value, Memory):
            if (packing := packing_of(desc)) and packing.engine != self._engine.kind:
                raise mismatch(name, f"a Memory on a {packing.engine} engine", type(value).__name__)
            memory = wrap(name, desc, self._engine, value)
        else:
            memory = value
        have = memory._desc
        if RUNTIME_DIM in desc.dims and len(have.dims) == len(desc.dims):
            desc = with_dims(desc, [size if dim == RUNTIME_DIM else dim for dim, size in zip(desc.dims, have.dims)])
        if same_layout(have, desc):
            return memory
        if not any(same_layout(have, parent.layout) for parent in parents_of(desc)):
            raise mismatch(name, desc, have)
        parent = snapshot(memory)
        check_unmoved(name, parent)
        return wrap(name, desc, parent.engine, array_of(parent))


def reorder(
    src: object, dst: Memory, *, attr: PrimitiveAttr | None = None, arg: str | None = None, stream: Stream | None = None
) -> Memory:
    """Copy ``src``, a Memory or an array indexed by the logical dims, into ``dst``, and return ``dst``.

    Conversions to an integer type round to even and saturate. Between floats and u8 or s8, packed weights apply their
    own scales, and any other tensor those that ``attr`` gives to the tensor named ``arg``.
    """
    start = time.perf_counter()
    instance("dst", dst, Memory)
    if stream is not None:
        instance("stream", stream, Stream)
    attributes = _attributes(attr, arg)
    source = src if isinstance(src, Memory) else _numbers(src, dst._engine)
    if isinstance(source, Memory):
        _check_dims(source._desc.dims, dst)
        plan_for(source._desc, dst._desc, attributes, arg, dst._engine).run(source, dst, stream)
    else:
        _copy_uncompiled(source, dst, attributes, arg, stream)
    _report(dst, start)
    return dst


def reorder_once(src: object, dst: Memory, *, stream: Stream | None = None) -> Memory:
    """``reorder`` for the weights that a front end prepares. It compiles nothing for the CPU, which would not pay."""
    start = time.perf_counter()
    _copy_uncompiled(src if isinstance(src, Memory) else _numbers(src, dst.engine), dst, _NO_ATTRIBUTES, None, stream)
    _report(dst, start)
    return dst


def _copy_uncompiled(
    src: Memory | Array, dst: Memory, attr: Attributes, arg: str | None, stream: Stream | None
) -> None:
    dst = snapshot(dst)
    if isinstance(src, Memory):
        src = snapshot(src)
        _check_dims(src.desc.dims, dst)
        scaling = scaling_of(src.desc.data_type, src.desc, dst.desc, attr, arg)
    else:
        _check_dims(src.shape, dst)
        scaling = scaling_of(_TYPES.get(src.dtype.name), None, dst.desc, attr, arg)
    check_bytes(src, dst)
    transfer(src, dst, scaling, stream)


def _report(dst: Memory, start: float) -> None:
    if verbose.VARIABLE in verbose.ENVIRONMENT:
        verbose.report_copy(f"{dst.engine.kind}:reorder", dst.desc, start)


def _resolved(name: str, desc: MemoryDesc) -> MemoryDesc:
    if instance(name, desc, MemoryDesc).format_kind == "any":
        raise mismatch(name, "a resolved layout, such as pd.arg_desc(name)", desc)
    return desc


def _attributes(attr: PrimitiveAttr | None, arg: str | None) -> Attributes:
    """The values that ``attr`` has now. Raises if ``arg`` names no tensor."""
    if arg is not None:
        vague = arg == "weights" and attr is None  # more likely a slip than the one array of a user's cell
        if vague or not is_public_name(arg):
            raise mismatch("arg", "one of " + ", ".join(TENSORS), repr(arg))
    return _NO_ATTRIBUTES if attr is None else frozen(instance("attr", attr, PrimitiveAttr))


def _check_dims(dims: tuple[int, ...], dst: Memory) -> None:
    if dims != dst._desc.dims:
        raise mismatch("src", f"the logical dims of dst, {dst.desc.dims}", dims)


@functools.lru_cache(256)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> MemoryDesc | None:
    """The descriptor of such an array, if any fits it."""
    data_type = _TYPES.get(dtype.name)
    if not data_type or dtype != buffers.dtype_of(DataType(data_type)) or not 0 < len(shape) <= MAX_RANK:
        return None
    if any(stride < 0 or stride % dtype.itemsize for stride in strides):
        return None
    return MemoryDesc(shape, data_type, strides=[stride // dtype.itemsize for stride in strides])


def _numbers(src: object, engine: Engine) -> Memory | Array:
    """Whatever the user passed as ``src``: a Memory if a descriptor fits it, or else real numbers on the host."""
    if loans.is_tensor(src):
        src = loans.materialized(src)
    if holder := engine_holding("src", src, engine):
        array = borrow("src", holder, src)
        if layout := _layout(array.shape, array.strides, array.dtype):
            return wrap("src", layout, holder, array)
        src = device_of(holder).to_numpy(array)
    if isinstance(src, list | tuple):
        try:
            src = np.array(src)
        except ValueError:
            raise mismatch("src", "an array", "lists of unequal lengths") from None
    array = buffers.borrow("src", src)
    if engine.kind == "cpu" and (layout := _layout(array.shape, array.strides, array.dtype)):
        return wrap("src", layout, engine, array)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise mismatch("src", "real numbers", array.dtype)
    return array
