"""Keras on TensorFlow: a Recurrence as a Python operation with a custom gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.tensors import is_weight
from rnnl.frontends.keras.back_ends import Attempt, arrays
from rnnl.frontends.shared.recurrence import Recurrence

FLOAT = tf.float32

_UNSAVEABLE = (
    "A concrete function was traced with a recurrent layer on rnnl, and would not run in another process. "
    'Save the tf.function itself, or get the concrete function after rnnl.disable("keras").'
)


def guarded(attempt: Attempt, described: Callable[[Any], str]) -> Attempt:
    return tf.autograph.experimental.do_not_convert(attempt)  # type: ignore[no-any-return]


def threads() -> int | None:
    return tf.config.threading.get_intra_op_parallelism_threads() or None


def checked(values: Sequence[Any]) -> list[Any]:
    if save_context.in_save_context():
        raise Unimplemented("under tf.saved_model.save")
    if not tf.executing_eagerly():
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise Unimplemented("in a graph of TensorFlow 1")
        if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            raise Unimplemented("under jit_compile")
    if not all(isinstance(value, tf.Tensor | tf.Variable) and value.shape.rank is not None for value in values):
        raise Unimplemented("an argument is no dense tensor of known rank")
    tensors = [tf.convert_to_tensor(value) for value in values]
    others = [device.device_type for device in tf.config.list_logical_devices() if device.device_type != "CPU"]
    if others and not all("CPU" in tensor.device for tensor in tensors):
        raise Unimplemented(f"on a {others[0]}")
    if forwardprop_util.pack_tangents(tensors).tangents:
        raise Unimplemented("under a ForwardAccumulator")
    return tensors


def apply(
    recurrence: Recurrence, tensors: Sequence[Any], reference: Callable[..., Any], on_fallback: Callable[[str], None]
) -> Sequence[Any]:
    watched = [name for name, tensor in zip(recurrence.arguments, tensors) if record.should_record_backprop([tensor])]
    operation = _Operation(recurrence, watched, reference, on_fallback)
    if tf.executing_eagerly():
        return tf.custom_gradient(operation.forward)(*tensors) if watched else operation.forward(*tensors)[0]
    tf.compat.v1.get_default_graph().mark_as_unsaveable(_UNSAVEABLE)
    x, *rest = tensors
    rest = [
        tensor if is_weight(name) else _with_rows_of(x, tensor) for name, tensor in zip(recurrence.arguments[1:], rest)
    ]
    return tf.custom_gradient(operation.forward)(x, *rest)  # type: ignore[no-any-return]


def _with_rows_of(x: Any, tensor: Any) -> Any:
    """Keras' loop broadcasts a single row, which a graph with an unknown batch size may yet be given."""
    if x.shape[0] is not None and tensor.shape[0] is not None:
        return tensor
    return tf.broadcast_to(tensor, tf.concat([tf.shape(x)[:1], tf.shape(tensor)[1:]], 0))


class _Operation:
    """One call. A custom gradient is not told which are wanted, so ``watched`` has those that a tape watches."""

    def __init__(
        self,
        recurrence: Recurrence,
        watched: Sequence[str],
        reference: Callable[..., Any],
        on_fallback: Callable[[str], None],
    ) -> None:
        self._recurrence = recurrence
        self._watched = watched
        self._reference = reference
        self._on_fallback = on_fallback
        # A graph may also be differentiated as a whole, later. If it is not, the operation for the others never runs.
        others = [name for name in recurrence.arguments if name not in watched and name != "mask"]
        self._groups = [group for group in (watched, [] if tf.executing_eagerly() else others) if group]

    def forward(self, *tensors: Any) -> tuple[list[Any], Callable[..., Any]]:
        recurrence, ticket = self._recurrence, arrays.NO_TICKET
        types = [FLOAT] * len(recurrence.results)
        if self._watched:
            *results, ticket = _call(partial(arrays.train, recurrence), tensors, [*types, tf.int64])
        else:
            results = _call(partial(arrays.infer, recurrence), tensors, types)

        def gradients(*seeds: Any) -> list[Any]:
            found: dict[str, Any] = {}
            # A second derivative may use only tensors of the gradient's graph, which is not always that of the call.
            given = [tf.identity(tensor) for tensor in (*tensors, *map(tf.convert_to_tensor, seeds))]
            for group in self._groups:
                backward = partial(self._backward, group, ticket)
                found |= zip(group, tf.custom_gradient(_named(backward))(*given))
            return [found.get(name) for name in recurrence.arguments]

        return self._shaped(recurrence.results, results, tensors[0]), gradients

    def _backward(self, wanted: Sequence[str], ticket: Any, *given: Any) -> tuple[list[Any], Callable[..., Any]]:
        """``given`` has the arguments, and then the results' gradients."""
        found = _call(partial(arrays.differentiate, self._recurrence, wanted), [ticket, *given], [FLOAT] * len(wanted))
        return self._shaped(wanted, found, given[0]), lambda *seeds: self._second_order(wanted, given, seeds)

    def _second_order(self, wanted: Sequence[str], given: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        self._on_fallback("a gradient that is differentiated again")
        names = self._recurrence.arguments
        aliases = [tf.identity(tensor) for tensor in given]  # as one tensor may be given twice
        floats = [alias for alias in aliases if alias.dtype == FLOAT]
        # While a ForwardAccumulator is at work, a new tape records nothing unless that state is put aside.
        with forwardprop_util.push_forwardprop_state(), tf.GradientTape() as outer:
            outer.watch(floats)
            with tf.GradientTape() as inner:
                inner.watch(floats)
                results = self._reference(*aliases[: len(names)])
            sources = [aliases[names.index(name)] for name in wanted]
            first = inner.gradient(results, sources, aliases[len(names) :])
        if any(gradient is None for gradient in first):  # zeros would be wrong
            raise Unimplemented('TensorFlow lets no tape record this derivative: take it after rnnl.disable("keras")')
        second = iter(outer.gradient(first, floats, list(seeds), unconnected_gradients="zero"))
        return [next(second) if alias.dtype == FLOAT else None for alias in aliases]

    def _shaped(self, names: Sequence[str], values: Sequence[Any], x: Any) -> list[Any]:
        tensors = [tf.convert_to_tensor(value) for value in values]
        for name, tensor in zip(names, tensors):
            tensor.set_shape(self._recurrence.shape(name, *self._recurrence.extent(x.shape)))
        return tensors


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A custom gradient needs a function with a name."""

    def backward(*arguments: Any) -> Any:
        return function(*arguments)

    return backward


def _call(function: Callable[..., Any], tensors: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """In a graph, the tensors of an operation. Otherwise the function's own arrays, with no copy either way."""
    if tf.executing_eagerly():
        return list(function(*[np.asarray(memoryview(tensor)) for tensor in tensors]))
    with record.stop_recording():
        return list(tf.numpy_function(function, tensors, types, stateful=False, name="rnnl"))
