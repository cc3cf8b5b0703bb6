"""The one operator of this process, and how it gets into a session's options."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from rnnl.engines.cpu.abi.images import Image, new
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.engines.system import forks
from rnnl.hosts import calls
from rnnl.hosts.onnxruntime import library, records
from rnnl.hosts.onnxruntime.records import CustomOp

DOMAIN, NAME, KEY = "ai.rnnl", "Recurrent", "key"

_WORD = ctypes.c_ssize_t
_FOREIGN_NODE = b"a node of ai.rnnl works only in the session that made it: open the original model with rnnl"
_FIELDS = {  # of the operator's table, by the function that they hold
    "compute": "compute",
    "name": "get_name",
    "input_type": "get_input_type",
    "input_count": "get_input_count",
    "output_count": "get_output_count",
    "input_is_optional": "input_is_optional",
    "zero": "get_provider destroy_kernel get_input_memory_type inputs_are_alike outputs_are_alike",
    "one": "get_output_type output_is_optional get_least_inputs get_least_outputs get_first_version get_last_version",
}

# The Node records by their keys. A graph holds a key and not an address, as it may get into a file.
nodes: MutableMapping[int, Array] = weakref.WeakValueDictionary()


compiled = functools.partial(calls.compiled, "onnxruntime.compute")


def table_of(function: Callable[[str], Symbol], create_kernel: int | Symbol) -> CustomOp:
    """The operator as ONNX Runtime reads it. ``function`` gives one of those in ``compute`` by its name."""
    fields = {field: function(name) for name, fields in _FIELDS.items() for field in fields.split()}
    table = new(CustomOp, version=records.API_VERSION, create_kernel=create_kernel, **fields)
    table.name = NAME.encode() + b"\0"
    return table


def _call(table: int, number: int, *arguments: Any) -> int:
    function = ctypes.CFUNCTYPE(_WORD)(_WORD.from_address(table + 8 * number).value)
    return int(function(*[_WORD(value) if isinstance(value, int) else value for value in arguments]))


def _address(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


class Operator:
    """The custom operator, never freed, as ONNX Runtime points into it. Its first registration sets ``api``."""

    def __init__(self) -> None:
        self.api = 0
        self._domain = _WORD()
        self._registered: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_register = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(self._add_domain)
        self._on_create = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD)(self._create_kernel)
        self._library = library.exporting("RegisterCustomOps", _address(self._on_register))
        self._table = Image(table_of(compiled, _address(self._on_create))).copy()

    def register(self, options: Any) -> None:
        """A second registration would make the options fail in every later session."""
        with forks.undisturbed():
            if options not in self._registered:
                options.register_custom_ops_library(self._library)
                self._registered.add(options)

    def call(self, number: int, *arguments: Any) -> int:
        return _call(self.api, number, *arguments)

    def _add_domain(self, options: int, base: int) -> int:
        self.api = _call(base, 0, records.API_VERSION)
        status = 0
        if not self._domain:
            status = self.call(records.CREATE_DOMAIN, DOMAIN.encode(), ctypes.byref(self._domain))
            status = status or self.call(records.ADD_TO_DOMAIN, self._domain, address_of(self._table))
        return status or self.call(records.ADD_DOMAIN, options, self._domain)

    def _create_kernel(self, table: int, api: int, info: int, result: int) -> int:
        key = ctypes.c_int64()
        if status := self.call(records.GET_ATTRIBUTE, info, KEY.encode(), ctypes.byref(key)):
            return status
        if (node := nodes.get(key.value)) is None:
            return self.call(records.CREATE_STATUS, records.FAIL, _FOREIGN_NODE)
        _WORD.from_address(result).value = address_of(node)
        return 0


_operators: list[Operator] = []


def operator() -> Operator:
    with forks.undisturbed():
        if not _operators:
            _operators.append(Operator())
    return _operators[0]
