"""What an operation does beside giving its result. It is run on fake tensors, and its operators are watched."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnnl.frontends.torch.compiling.examples import hint_of, tensors_in
from rnnl.frontends.torch.compiling.reading import HOOKS, Operation, Reading, Value, changes_the_view
from rnnl.frontends.torch.scan.observing.checker import storage_of, written_by
from rnnl.frontends.torch.scan.tracing import faking
from rnnl.frontends.torch.support.internals import FakeTensor, FakeTensorMode, TorchDispatchMode


class Effects(NamedTuple):
    writes: tuple[int, ...] = ()  # into these of its leaves
    draws: bool = False
    has_own_gradient: bool = False  # which may not be linear, so that it must run once for each step
    is_pointwise: bool = False

    @property
    def are_none(self) -> bool:
        return not (self.writes or self.draws or self.has_own_gradient)


def effects_of(reading: Reading, operation: Operation) -> Effects | None:
    """None if the operation may do anything else: change a mode, add a hook, or run code that cannot be watched."""
    node = operation.node
    is_function = operation.name == "autograd_function_apply"
    gives_tensors = tensors_in(Value(node).example) or node.target is operator.setitem
    if not gives_tensors or changes_the_view(node) or not (is_function or _is_an_operator(node)):
        return None
    examples = [tensor for value in (Value(node), *operation.values) for tensor in tensors_in(value.example)]
    if not all(type(tensor) is FakeTensor and tensor.layout == torch.strided for tensor in examples):
        return None
    try:
        with on_fake_tensors(operation.modes.autocasts):
            leaves = [like(reading, leaf) if isinstance(leaf, Value) else leaf for leaf in operation.leaves]
            with _Watcher() as watcher:
                called(node, *operation.arguments(leaves))
    except Exception:  # of any kind, as with a size that depends on values
        return None
    writes = [place for place, leaf in enumerate(leaves) if watcher.written & {*map(storage_of, tensors_in(leaf))}]
    return Effects(
        tuple(writes), watcher.draws, is_function or watcher.has_foreign_operator, watcher.are_pointwise == [True]
    )


def _is_an_operator(node: fx.Node) -> bool:
    """Whether a node is PyTorch's or Python's own, and holds no graph. Any other function may have side effects."""
    if node.op != "call_function":
        return node.op == "call_method" and node.target not in HOOKS
    package = str(getattr(node.target, "__module__", None)).partition(".")[0]
    is_operator = node.target in (getattr, abs) or package in ("torch", "_operator", "einops")
    return is_operator and getattr(node.target, "namespace", "") != "higher_order"


def called(node: fx.Node, args: Any, keywords: dict[str, Any]) -> Any:
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **keywords)
    return node.target(*args, **keywords)


@contextmanager
def autocasting(autocasts: tuple[tuple[Any, ...], ...]) -> Iterator[None]:
    with ExitStack() as stack:
        for arguments in autocasts:
            stack.enter_context(torch.autocast(*arguments))
        yield


@contextmanager
def on_fake_tensors(autocasts: tuple[tuple[Any, ...], ...] = ()) -> Iterator[None]:
    with faking(), torch.no_grad(), autocasting(autocasts), FakeTensorMode(allow_non_fake_inputs=True):
        yield


def like(reading: Reading, value: Value) -> Any:
    """A new value of the same kind, at the sizes that Dynamo met. Tensors are zeros."""
    if value.node.op == "get_attr" and value.example is None:
        return operator.attrgetter(str(value.node.target))(reading.module)
    return _like(value.example)


def _like(example: Any) -> Any:
    if isinstance(example, Tensor):
        return torch.zeros([*map(hint_of, example.shape)], dtype=example.dtype, device=example.device)
    if isinstance(example, tuple | list):
        return [*map(_like, example)]
    return 0.5 if isinstance(example, torch.SymFloat) and hint_of(example) is None else hint_of(example)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[int] = set()
        self.draws = False
        self.has_foreign_operator = False
        self.are_pointwise: list[bool] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if func.namespace != "prim":
            self.written.update(map(storage_of, written_by(func, args, keywords)))
            self.draws |= torch.Tag.nondeterministic_seeded in func.tags
            self.has_foreign_operator |= func.namespace != "aten"
            self.are_pointwise.append(torch.Tag.pointwise in func.tags)
        return func(*args, **keywords)
