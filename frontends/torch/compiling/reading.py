"""Reading: Dynamo's graph as a list of operations on tensors, with the shape and the memory of each value.

Dynamo leaves out some nodes that are not used, and makes others only once. So those that merely name a value, work out
a number or make a constant are not listed, and the steps of a loop then have the same operations.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnnl.base.lazy import lazy
from rnnl.frontends.torch.compiling.examples import SYMBOLS, example_of, kind_of, part_of, tensors_in
from rnnl.frontends.torch.compiling.forwarding import forwarded
from rnnl.frontends.torch.scan.observing.checker import storage_of
from rnnl.frontends.torch.scan.places import line_of
from rnnl.frontends.torch.support.internals import _enter_autocast, _exit_autocast, _set_grad_enabled

_PLAIN = int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format
HOOKS = "register_hook", "retain_grad"

_OF_NUMBERS = "_operator", "builtins", "math", "torch"
_FILLS = {f"{new}{fill}{like}" for fill in ("zeros", "ones", "full") for new in ("", "new_") for like in ("", "_like")}


@dataclass(frozen=True)
class Value:
    """A node's result, or one part of it."""

    node: fx.Node
    path: tuple[int, ...] = ()

    @property
    def example(self) -> Any:
        """The fake tensor or the number that Dynamo had for it."""
        return part_of(example_of(self.node), self.path)


class Modes(NamedTuple):
    follows_gradients: bool
    autocasts: tuple[tuple[Any, ...], ...]  # the arguments of those that the graph has entered


@dataclass(eq=False)
class Operation:
    node: fx.Node
    number: int  # in the list
    modes: Modes
    leaves: list[Any]  # of its arguments: Values and literals
    form: Hashable  # all but the leaves: the function, the modes, how the leaves are nested, and the shapes
    literals: tuple[Hashable, ...]  # the keys of the leaves, with None for a Value

    @property
    def outline(self) -> Hashable:
        """All of it but where its values come from."""
        return self.form, self.literals

    @property
    def values(self) -> list[Value]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Value)]

    @property
    def name(self) -> str:
        return name_of(self.node)

    @lazy
    def place(self) -> str:
        """The user's innermost line."""
        return line_of(self.node) or "the model"

    def arguments(self, leaves: list[Any]) -> tuple[Any, dict[str, Any]]:
        """Its positional and keyword arguments, with other leaves."""
        remaining = iter(leaves)
        arguments: Any = fx.node.map_aggregate((self.node.args, self.node.kwargs), lambda _: next(remaining))
        return arguments[0], dict(arguments[1])


class Reading:
    def __init__(self, module: fx.GraphModule, modes: Modes) -> None:
        self.module = module
        self.position = {node: position for position, node in enumerate(module.graph.nodes)}
        self.operations: list[Operation] = []
        self.operation_of: dict[fx.Node, Operation] = {}
        self.modes: dict[fx.Node, Modes] = {}  # in force just after each node
        self.readers: dict[Value, list[Operation]] = defaultdict(list)
        self.maker: dict[int, fx.Node] = {}  # of each storage
        self.written: set[int] = set()  # the storages whose tensors any node changes
        self.reshaped: set[int] = set()  # those of them for which that is a shape, a history or a hook
        self.constants: dict[fx.Node, Hashable] = {}  # the nodes that can run at any time; equal ones have equal keys
        self._values: dict[fx.Node, Value] = {}
        self._numbers: dict[str, Value] = {}  # the first that has each symbolic expression
        for node in self.position:
            modes = self.modes[node] = _modes_after(node, modes)
            self._note_storages(node)
        fetches = forwarded(list(self.position), {node: modes.follows_gradients for node, modes in self.modes.items()})
        for node in self.position:
            self._values[node] = self._values[fetches[node]] if node in fetches else self._value_of(node)
            if node not in fetches and self._is_listed(node):
                self._list(node, self.modes[node])

    def value(self, node: fx.Node) -> Value:
        """The first name of what a node gives."""
        return self._values[node]

    def key(self, leaf: Any) -> Hashable:
        """Something that is equal for leaves that mean the same."""
        if isinstance(leaf, Value):
            return (self.constants[leaf.node], leaf.path) if leaf.node in self.constants else leaf
        return _key_of_literal(leaf)

    def _note_storages(self, node: fx.Node) -> None:
        for tensor in tensors_in(example_of(node)):
            self.maker.setdefault(storage_of(tensor), node)
            if tensor.is_inference() or tensor._version:
                self.written.add(storage_of(tensor))
        if changes_the_view(node) or name_of(node) in HOOKS:
            storages = {
                storage_of(tensor) for source in node.all_input_nodes for tensor in tensors_in(example_of(source))
            }
            self.reshaped |= storages
            self.written |= storages

    def _value_of(self, node: fx.Node) -> Value:
        example = example_of(node)
        if isinstance(example, SYMBOLS):
            return self._numbers.setdefault(_text_of(example), Value(node))
        if not node.args or not isinstance(node.args[0], fx.Node) or node.op == "output":
            return Value(node)
        first = self._values[node.args[0]]
        if node.target is operator.getitem and isinstance(first.example, tuple | list) and type(node.args[1]) is int:
            return Value(first.node, (*first.path, node.args[1] % len(first.example)))
        if isinstance(example, Tensor) and example is first.example and name_of(node) != "contiguous":
            return first  # an operation in place, or one that had nothing to do
        return Value(node)

    def _is_listed(self, node: fx.Node) -> bool:
        """Whether a node is an operation. One that is a constant instead is noted as such."""
        example = example_of(node)
        if node.op == "placeholder" or node.target is _set_grad_enabled:
            return False
        if node.op == "get_attr":
            self.constants[node] = _key_of_attribute(self.module, node)
            return False
        sources = [self._values[source] for source in node.all_input_nodes]
        if node.target is operator.getitem and isinstance(sources[0].example, tuple | list) and self.value(node).path:
            return False
        are_ready = all(self._is_ready(source) for source in sources)
        if _is_number(node):
            if are_ready:
                self.constants[node] = _text_of(example) if isinstance(example, SYMBOLS) else self._key_of_call(node)
            return False
        is_fill = name_of(node) in _FILLS and _is_of_torch(node) and isinstance(example, Tensor)
        if is_fill and are_ready and storage_of(example) not in self.written and not example.requires_grad:
            self.constants[node] = self._key_of_call(node)
            return False
        return True

    def _is_ready(self, value: Value) -> bool:
        """Whether a value can be had anywhere in the graph, and is the same everywhere."""
        is_steady = all(storage_of(tensor) not in self.written for tensor in tensors_in(value.example))
        return is_steady and (value.node.op == "placeholder" or value.node in self.constants)

    def _key_of_call(self, node: fx.Node) -> Hashable:
        leaves, form = self._flattened(node)
        return node.target, form, tuple(map(self.key, leaves))

    def _flattened(self, node: fx.Node) -> tuple[list[Any], str]:
        leaves: list[Any] = []
        form = fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
        return [self._values[leaf] if isinstance(leaf, fx.Node) else leaf for leaf in leaves], repr(form)

    def _list(self, node: fx.Node, modes: Modes) -> None:
        leaves, nesting = self._flattened(node)
        kinds = [kind_of(value.example) for value in (Value(node), *leaves) if isinstance(value, Value)]
        literals = tuple(None if isinstance(leaf, Value) else _key_of_literal(leaf) for leaf in leaves)
        form = node.target, modes, nesting, *kinds
        operation = self.operation_of[node] = Operation(node, len(self.operations), modes, leaves, form, literals)
        self.operations.append(operation)
        for value in operation.values:
            self.readers[value].append(operation)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def storages_of(value: Value) -> set[int]:
    return set(map(storage_of, tensors_in(value.example)))


def _key_of_literal(leaf: Any) -> Hashable:
    return repr(leaf) if isinstance(leaf, _PLAIN) else id(leaf)  # as text, 1 is not 1.0, and 0.0 is not -0.0


def _text_of(symbol: Any) -> str:
    return f"{type(symbol).__name__} {symbol.node.expr}"


def _is_of_torch(node: fx.Node) -> bool:
    return node.op == "call_method" or node.target is getattr(torch, name_of(node), None)


def _is_number(node: fx.Node) -> bool:
    """Whether a node only works out a size, a number or a truth value."""
    if "example_value" not in node.meta:
        return node.target in (operator.eq, operator.ne)  # as a comparison with None
    is_plain = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(_OF_NUMBERS)
    return is_plain and isinstance(example_of(node), (*SYMBOLS, int, float, torch.Size))


def changes_the_view(node: fx.Node) -> bool:
    """Whether a node changes a tensor's shape or history in place, as ``unsqueeze_`` and ``detach_`` do."""
    name = name_of(node)
    overloads = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    if overloads is None or name in ("requires_grad_", "detach_"):
        return overloads is not None
    return any(torch.Tag.inplace_view in getattr(overloads, overload).tags for overload in overloads.overloads())


def _modes_after(node: fx.Node, modes: Modes) -> Modes:
    if node.target is _set_grad_enabled:
        return modes._replace(follows_gradients=bool(node.args[0]))
    if node.target is _enter_autocast:
        return modes._replace(autocasts=(*modes.autocasts, tuple(node.args)))
    return modes._replace(autocasts=modes.autocasts[:-1]) if node.target is _exit_autocast else modes


def _key_of_attribute(module: fx.GraphModule, node: fx.Node) -> Hashable:
    """Dynamo makes new graphs of an ``autograd.Function`` at each step, so a graph counts by what it does."""
    attribute = operator.attrgetter(str(node.target))(module)
    if not isinstance(attribute, fx.GraphModule):
        return id(attribute)
    numbers = {each: number for number, each in enumerate(attribute.graph.nodes)}
    lines: list[Hashable] = []
    for each in numbers:
        leaves: list[Any] = []
        form = repr(fx.node.map_aggregate((each.args, each.kwargs), leaves.append))
        keys = [(numbers[leaf],) if isinstance(leaf, fx.Node) else _key_of_literal(leaf) for leaf in leaves]
        target = _key_of_attribute(attribute, each) if each.op == "get_attr" else each.target
        lines.append((each.op, None if each.op == "placeholder" else target, form, *keys))
    return tuple(lines)
