"""Proves from its bytecode that a step reads nothing but its arguments, constants, NumPy and ``rnnl.ops``.

Such a step does the same on the same stand-ins, so one record serves as long as every name that it reads is bound to
the same object. All that it can reach from outside is immutable, or an object whose attributes it can only read. So it
may change only what it has made itself.
Everything here is a list of what is allowed: where the proof fails, the step is recorded, which is only slower.
"""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.nests import Form
from rnnl.cells.recording import ops
from rnnl.cells.recording.holders import ABSENT, with_inner


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Those of Python 3.11 to 3.14 that work only on the stack and on locals. None imports, catches or formats.
_LOCAL_OPCODES = _words("""
    BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SLICE BUILD_TUPLE CALL
    CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_KW COMPARE_OP CONTAINS_OP COPY COPY_FREE_VARS DELETE_FAST DICT_MERGE
    DICT_UPDATE END_FOR EXTENDED_ARG FOR_ITER GET_ITER IS_OP JUMP_BACKWARD JUMP_FORWARD JUMP_IF_FALSE_OR_POP
    JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_SMALL_INT MAKE_CELL MAKE_FUNCTION
    MAP_ADD NOP NOT_TAKEN POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PRECALL
    PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_FUNCTION_ATTRIBUTE STORE_FAST
    STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE
    UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE YIELD_VALUE
""")
# Of arrays, lists and dicts. None of these leads to a module, a frame, a file or an address.
_ATTRIBUTES = _words("""
    T all any append argmax argmin astype clip copy cumsum dot dtype extend flatten get items keys mT max mean min
    ndim prod ravel repeat reshape shape size squeeze std sum swapaxes take transpose values var
""")
_NUMPY_FUNCTIONS = _words("""
    all any arange argmax argmin array array_split asarray bool_ broadcast_to clip concatenate copy count_nonzero
    cumsum diag dot einsum expand_dims eye flip float16 float32 float64 full full_like hsplit hstack int32 int64
    linspace matrix_transpose max mean min moveaxis ndim ones ones_like outer prod repeat reshape roll round shape
    split squeeze stack std sum swapaxes take take_along_axis tile transpose tril triu var where zeros zeros_like
""")
_BUILTINS = _words("abs all any bool dict divmod enumerate float int len list map max min pow range reversed round")
_BUILTINS |= _words("slice sorted sum tuple zip")
_OPS = _words("categorical gelu layer_norm log_sigmoid relu rms_norm sigmoid silu softmax softplus stop_gradient")
_CONSTANT_TYPES = frozenset((type(None), type(...), bool, int, float, complex, str, bytes, range))
_CONSTANT_TYPES |= {np.dtype(code).type for code in "?bhilqBHILQefd"}
# What a class statement adds unasked, in one Python or another.
_CLASS_NOTES = _words("""
    __annotate_func__ __annotations__ __annotations_cache__ __classdictcell__ __firstlineno__ __static_attributes__
""")
_NAMED_TUPLE_MEMBERS = {*vars(collections.namedtuple("Empty", "")), *_CLASS_NOTES, "__orig_bases__"}
_HARMLESS_MEMBERS = _CLASS_NOTES | _words("__dict__ __doc__ __init__ __module__ __weakref__")
_MAX_BINDINGS = 256  # more would take as long to check as the step takes to record


class Proof:
    """The bindings on which the purity of a step rests."""

    def __init__(self, readers: Iterable[Callable[[], object]], values: Iterable[object]) -> None:
        self._readers = tuple(readers)
        self._values = tuple(values)

    def holds(self) -> bool:
        """Whether each is still bound to the same object."""
        try:
            return all(map(operator.is_, map(operator.call, self._readers), self._values))
        except (AttributeError, ValueError):  # it has been deleted
            return False


def proof_of(functions: Sequence[Any], forms: Iterable[Form | str | None]) -> Proof | None:
    """The proof that a step and any condition are pure on nests of these forms, or None if there is none."""
    prover = _Prover()
    if any(type(function) is not FunctionType for function in functions):
        return None
    try:
        is_pure = all(map(prover.is_plain, forms)) and all(map(prover.is_pure, functions))
        is_pure = is_pure and prover.reads_only_pure_attributes()
    except (AttributeError, ValueError, RecursionError):  # a name is not bound, or tuples are nested very deeply
        return None
    return Proof(prover.readers, prover.values) if is_pure and len(prover.readers) <= _MAX_BINDINGS else None


def likeness_of(function: Any) -> Hashable:
    """A key that a new lambda shares with an earlier one if it has the same code, and holds the same objects.

    The proof of the earlier one then serves both. It keeps those objects alive, so no other can have their ids.
    """
    if type(function) is not FunctionType:
        return None
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable is not bound yet
        return None
    held += function.__defaults__ or ()
    for name, value in (function.__kwdefaults__ or {}).items():
        held += name, value
    return id(function.__code__), id(function.__globals__), *map(id, held)


class _Reads(NamedTuple):
    """What some code reads, with that of the functions that it defines."""

    paths: frozenset[tuple[str, ...]]  # a global, and the attributes that are taken of it at once
    attributes: frozenset[str]  # of anything else


class _Prover:
    """Judges values, and collects the bindings that it reads on the way."""

    def __init__(self) -> None:
        self.readers: list[Callable[[], object]] = []
        self.values: list[object] = []
        self._bound: dict[tuple[int, str], Any] = {}
        self._attributes = set(_ATTRIBUTES)  # that are allowed
        self._read: set[str] = set()  # the attributes that any of the code reads, of whatever object
        self._functions: dict[int, Any] = {}  # by id, as are the next
        self._holders: dict[int, Any] = {}

    def reads_only_pure_attributes(self) -> bool:
        """Whether each attribute that is read is allowed, or is a holder's, and is pure in all holders that have it.

        Nothing follows a holder through the code, so any name may be read of any of them.
        """
        judged: set[tuple[int, str]] = set()
        while waiting := {(key, name) for key in self._holders for name in self._read} - judged:
            judged |= waiting
            if not all(self._is_pure_attribute(self._holders[key], name) for key, name in waiting):
                return False
        kept = {name for function in self._functions.values() for name in getattr(function, "__dict__", ())}
        return self._read <= self._attributes and self._read.isdisjoint(kept)  # nobody keeps a value on a function

    def is_plain(self, form: Form | str | None) -> bool:
        """Whether a nest has no code of the user's. The fields of a named tuple become attributes that are allowed."""
        if not isinstance(form, Form):
            return True
        kind: Any = form.kind
        if kind not in (tuple, list, dict):
            if not self._is_named_tuple(kind):
                return False
            self._attributes.update(kind._fields)
        return all(type(key) in (str, int) for key in form.keys) and all(map(self.is_plain, form.parts))

    def is_pure(self, value: Any) -> bool:
        """Whether a value is an immutable constant, or a function that reads only its arguments and such values."""
        kind = type(value)
        if kind in _CONSTANT_TYPES:
            return True
        if kind is tuple:
            return all(map(self.is_pure, value))
        if kind is slice:
            return self.is_pure((value.start, value.stop, value.step))
        if issubclass(kind, np.dtype):
            return value.type in _CONSTANT_TYPES
        if kind is type and self._is_named_tuple(value):
            return True
        if id(value) in self._functions or id(value) in self._holders:
            return True
        if id(value) in _known_functions() or kind in (FunctionType, functools.partial):
            if kind is not type:
                self._functions[id(value)] = value
            return id(value) in _known_functions() or self._is_pure_function(value)
        self._holders[id(value)] = value
        return self._is_holder(value)

    def _is_holder(self, value: object) -> bool:
        """Whether an object only holds attributes: its class has no base, and takes part in no operation."""
        kind = type(value)
        if kind is SimpleNamespace:  # all its attributes count, as == compares them
            self._watch(functools.partial(len, vars(value)))
            return all(self.is_pure(self._attribute(value, name)) for name in vars(value))
        special = {name for name in vars(kind) if name.startswith("__")}
        if type(kind) is not type or kind.__bases__ != (object,) or not {"__dict__"} <= special <= _HARMLESS_MEMBERS:
            return False
        self._watch(functools.partial(len, vars(kind)))  # one may be added
        self._watch(functools.partial(type, value))
        return True

    def _is_pure_attribute(self, holder: object, name: str) -> bool:
        """A method or a property is not followed, so it fails the proof."""
        if name.startswith("_") or name in vars(type(holder)):
            return False
        value = self._binding(holder, name, functools.partial(getattr, holder, name, ABSENT))
        if value is not ABSENT:
            self._attributes.add(name)
        return value is ABSENT or self.is_pure(value)

    def _is_named_tuple(self, kind: type) -> bool:
        """Whether a class is a named tuple with nothing added, and no defaults that can change."""
        members = vars(kind)
        fields = members.get("_fields", ())
        if kind.__bases__ != (tuple,) or not fields or members.keys() - _NAMED_TUPLE_MEMBERS - set(fields):
            return False
        self._watch(functools.partial(len, members))  # one may be added
        new = self._attribute(kind, "__new__")
        is_generated = type(new) is FunctionType and "_tuple_new" in new.__globals__
        has_fields = all(type(self._attribute(kind, field)) is type(vars(Form)["kind"]) for field in fields)
        return is_generated and has_fields and self.is_pure(self._attribute(new, "__defaults__"))

    def _is_pure_function(self, function: Any) -> bool:
        if type(function) is functools.partial:
            keywords = self._attribute(function, "keywords")
            self._watch(functools.partial(len, keywords))
            given = [self._attribute(function, "func"), self._attribute(function, "args")]
            return all(map(self.is_pure, [*given, *(self._item(keywords, name) for name in keywords)]))
        reads = _reads_of(self._attribute(function, "__code__"))
        if reads is None:
            return False
        self._read |= reads.attributes
        held = [self._attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        held.append(self._attribute(function, "__defaults__"))
        if by_keyword := self._attribute(function, "__kwdefaults__"):
            held += [self._item(by_keyword, name) for name in by_keyword]
        return all(map(self.is_pure, held)) and all(self._is_pure_path(function, *path) for path in reads.paths)

    def _is_pure_path(self, function: Any, name: str, *attributes: str) -> bool:
        """A module itself is never pure: under another name, any of its attributes could be read."""
        value = self._item(function.__globals__, name)
        if value is ABSENT:
            value = self._item(function.__builtins__, name)
        rest = list(attributes)
        while rest and type(value) is ModuleType and rest[0] in vars(value):
            value = self._attribute(value, rest.pop(0))
        self._read.update(rest)
        return self.is_pure(value)

    def _attribute(self, holder: object, name: str) -> Any:
        return self._binding(holder, name, functools.partial(getattr, holder, name))

    def _item(self, namespace: Any, name: str) -> Any:
        if type(namespace) is not dict:
            raise ValueError("a namespace that may make up its items")
        return self._binding(namespace, name, functools.partial(namespace.get, name, ABSENT))

    def _binding(self, holder: object, name: str, reader: Callable[[], object]) -> Any:
        if (id(holder), name) not in self._bound:
            self._bound[id(holder), name] = self._watch(reader)
        return self._bound[id(holder), name]

    def _watch(self, reader: Callable[[], object]) -> object:
        self.values.append(reader())
        self.readers.append(reader)
        return self.values[-1]


@functools.lru_cache(maxsize=256)
def _reads_of(code: CodeType) -> _Reads | None:
    """None if the code has an instruction that is not allowed."""
    paths: list[list[str]] = []
    attributes = set()
    for part in with_inner(code):
        path = None  # the one whose value is on top of the stack
        for instruction in dis.get_instructions(part):
            opcode, name = instruction.opname, instruction.argval
            if opcode == "LOAD_GLOBAL":
                paths.append(path := [name])
            elif opcode in ("LOAD_ATTR", "LOAD_METHOD"):
                if path and not instruction.is_jump_target:
                    path.append(name)
                else:
                    attributes.add(name)
                    path = None
            elif opcode in _LOCAL_OPCODES or (opcode == "STORE_DEREF" and name not in code.co_freevars):
                path = None
            else:
                return None
    return _Reads(frozenset(map(tuple, paths)), frozenset(attributes))


@functools.cache
def _known_functions() -> dict[int, object]:
    """The pure functions of the libraries, by id. One that someone has put in the place of such a one is left out."""
    known: list[object] = [it for it in vars(np).values() if type(it) is np.ufunc and it.__name__.isidentifier()]
    known += [value for value in vars(math).values() if type(value) is BuiltinFunctionType and value.__self__ is math]
    for module, names in ((np, _NUMPY_FUNCTIONS), (builtins, _BUILTINS), (ops, _OPS)):
        known += [value for name in names if _is_original(value := getattr(module, name), name, module)]
    return {id(value): value for value in known}


def _is_original(value: Any, name: str, module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if type(value) is FunctionType:  # whose own names ``functools.wraps`` may have copied
        return bool(value.__globals__.get("__name__", "").partition(".")[0] == package)
    is_native = type(value) in (type, BuiltinFunctionType, type(np.concatenate))
    return is_native and str(value.__module__).partition(".")[0] == package and value.__name__ in (name, "bool")
