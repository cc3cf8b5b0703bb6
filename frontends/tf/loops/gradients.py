"""The gradients of the three loops."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rnnl.base.nests import Nest
from rnnl.frontends.tf.loops.backend import rnn, run_rnn
from rnnl.frontends.tf.loops.dynamic import bidirectional_dynamic_rnn, dynamic_rnn, run_dynamic
from rnnl.frontends.tf.support.arrays import absent_like
from rnnl.frontends.tf.support.nest import gradient_of, map_leaves

_LOOPS: dict[Callable[..., Any], Callable[..., Any]] = {
    dynamic_rnn: partial(run_dynamic, ("",)),
    bidirectional_dynamic_rnn: partial(run_dynamic, ("_fw", "_bw")),
    rnn: run_rnn,
}
_SIGNATURES = {loop: inspect.signature(loop) for loop in _LOOPS}


def vjp(loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Nest, Callable[[Nest], dict[str, Nest]]]:
    """Call ``dynamic_rnn``, ``bidirectional_dynamic_rnn`` or ``rnn``, and return its result and a pullback.

    The pullback takes the gradient of the result, in the same structure and with None for any part that is zero. It
    returns a dict of gradients under the names of the loop's arguments; that of a cell or a step function is the
    gradient of its weights. Later changes to the arguments, the weights and the result do not reach it.
    """
    if not callable(loop) or loop not in _LOOPS:
        raise TypeError(f"loop: expected dynamic_rnn, bidirectional_dynamic_rnn or rnn, got {loop!r}")
    call = _SIGNATURES[loop].bind(*args, **kwargs)
    call.apply_defaults()
    result, gradients = _LOOPS[loop](True, **call.arguments)
    returned = map_leaves(lambda leaf: leaf[...], result)  # in nests of its own, which the caller may change
    return returned, lambda d_result: gradients(
        gradient_of("the gradient of the result", result, d_result, absent_like)
    )
