"""Launcher: runs the kernels of one Setting on tensors, forward and backward.

All that does not change from call to call is worked out once, as a cell's step pays for every line that it runs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, compress, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType, FpmathMode
from rnnl.engines.contract.plan import Addresses
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.frontends.shared.runner import Runner, runner_of
from rnnl.frontends.shared.stacks import Gradients, Part, Stack
from rnnl.frontends.torch.modules.form import Form, Shape, live_levels
from rnnl.frontends.torch.modules.tally import Sums, Tally
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.internals import _current_graph_task_id, _empty_strided_cpu
from rnnl.frontends.torch.support.tensors import DATA_TYPES, addresses, stream_for, workspace
from rnnl.frontends.torch.support.versions import allows_tf32

Incoming = Sequence[Tensor | None]  # the gradients of a call's results
Wanted = tuple[bool, ...]  # whether x, each initial state and each parameter needs its gradient

_KEPT_SHAPES = 64
_data_ptr = Tensor.data_ptr


class Setting(NamedTuple):
    """What chooses a launcher. An ordinary call looks its own up by a plain tuple, which is quicker to make."""

    form: Form  # so that weights that were packed for other sizes are never found
    dtype: torch.dtype
    device: torch.device
    variant: int  # on the CPU the number of threads, and on a GPU whether TF32 is allowed
    state_count: int
    has_lengths: bool
    has_resets: bool

    @property
    def validity(self) -> tuple[str, ...]:
        """The primitives' names for the lengths and the resets, as far as the call has them."""
        given = {"seq_lengths": self.has_lengths, "resets": self.has_resets}
        return tuple(name for name, is_given in given.items() if is_given)

    def runner(self, levels: Callable[[Form, DataType, Attributes], tuple[tuple[Part, ...], ...]]) -> Runner:
        """The runner of the parts that ``levels`` makes, which is ``live_levels`` or ``packed_levels``."""
        data_type = DATA_TYPES[self.dtype]
        engine = tensors.engine_for(self.device, self.variant)
        if self.form.rounds_operands:
            fpmath_mode = FpmathMode.bf16
        elif engine.kind == "gpu" and self.variant and data_type == "f32":
            fpmath_mode = FpmathMode.tf32
        else:
            fpmath_mode = FpmathMode.strict
        parts = levels(self.form, data_type, Attributes(fpmath_mode=fpmath_mode))
        stack = Stack(parts, engine, (data_type, data_type), "tnc", self.validity, bool(self.state_count))
        # A cell's y and new h are one tensor, which two blocks of a GPU's launch must not both write.
        return runner_of(stack._replace(writes_final_h=engine.kind == "cpu" or not self.form.is_cell))


def setting_of(form: Form, x: Tensor, state_count: int, has_lengths: bool, has_resets: bool) -> Setting:
    variant = torch.get_num_threads() if x.is_cpu else allows_tf32(form.is_cell)
    return Setting(form, x.dtype, x.device, variant, state_count, has_lengths, has_resets)


class Sizes(NamedTuple):
    """What follows from the shape of a call's input."""

    steps: int
    batch: int
    given: tuple[Shape, ...]  # of x and the initial states
    written: tuple[Shape, ...]  # of y and the final states. A cell's y is its new h
    results: tuple[tuple[Shape, Shape, torch.dtype], ...]  # the shape, strides (CPU) and type of each new tensor
    spare: int  # bytes that inference needs between layers


class ForwardCall(NamedTuple):
    """What a backward pass must know of its forward pass, besides the saved tensors."""

    launcher: Launcher
    sizes: Sizes
    weights: Addresses
    lengths: Tensor | None
    resets: Tensor | None


@functools.lru_cache(maxsize=256)
def live_launcher(setting: Setting) -> Launcher:
    """The launcher that reads parameters where they lie."""
    return Launcher(setting, setting.runner(live_levels))


class Launcher:
    def __init__(self, setting: Setting, runner: Runner) -> None:
        form, engine = setting.form, runner.stack.engine
        self.setting = setting
        self.runner = runner
        self.on_cpu = engine.kind == "cpu"
        self.sizes = functools.lru_cache(_KEPT_SHAPES)(self._sizes)
        self.reserve_size = functools.lru_cache(_KEPT_SHAPES)(runner.reserve_size)
        self._gradients = functools.lru_cache(_KEPT_SHAPES)(self._new_gradients)
        self._stream = stream_for(engine) if self.on_cpu else None  # a GPU's current stream may change
        self._first_state = 0 if form.is_cell else 1  # among the results
        self._has_several_parts = len(runner.parts) > 1

        # Picks the weights, in the runner's order, from a list that ends with all the parameters.
        count = len(form.names)
        biases_last = sorted(range(count), key=lambda index: form.names[index].startswith("bias"))
        rows = range(-form.layers * form.directions, 0)
        self.weights_among = operator.itemgetter(*[row * count + index for row in rows for index in biases_last])

    def _sizes(self, x: Shape) -> Sizes | None:
        """The sizes for an input of this shape. None if it is empty, or has the wrong number of axes."""
        form = self.setting.form
        if len(x) not in ((1, 2) if form.is_cell else (3,)) or 0 in x:
            return None
        leading = tuple(x[:-1])
        steps, batch = (1, 1, *leading)[-2:]
        results = form.result_shapes((*leading, form.input))
        states = results[self._first_state :]
        given = (*leading, form.input), *states[: self.setting.state_count]
        dtype = self.setting.dtype
        new = tuple([(shape, _dense_strides(shape) if self.on_cpu else (), dtype) for shape in results])
        spare = self.runner.spare_size(steps, batch) if self.runner.needs_spare else 0
        return Sizes(steps, batch, given, (results[0], *states), new, spare)

    def forward(
        self, sizes: Sizes, x: Tensor, given: list[int], others: Addresses, reserve: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """New tensors of the output, unless this is a cell, and of the final states.

        ``given`` has the addresses of x and the initial states, and ``others`` those of the weights, the lengths and
        the resets. All have been checked. With ``reserve``, what the backward pass needs is written there.
        """
        steps, batch, _, _, new, spare = sizes
        if self.on_cpu and type(x) is Tensor:  # this takes half the time of any other way to a new tensor
            results = (*starmap(_empty_strided_cpu, new),)
            written = [*map(_data_ptr, results)]
        else:
            results = tuple([x.new_empty(*shape) for shape, _, _ in new])
            written = [result.data_ptr() for result in results]
        given.insert(1, written[0])
        if reserve is None:
            chain = self.runner.inference
            memory = workspace(spare, x) if spare else None
        else:
            chain = self.runner.training
            memory = reserve
        arguments = *given, *written[self._first_state :], *others, 0 if memory is None else memory.data_ptr()
        chain.run(self._stream or stream_for(self.runner.stack.engine, x), steps, batch, arguments)
        return results

    def backward(
        self,
        call: ForwardCall,
        saved: Sequence[Tensor],
        reserve: Tensor,
        incoming: Incoming,
        wanted: Wanted,
        tally: Tally | None,
    ) -> list[Any] | None:
        """The wanted gradients of ``saved``: x, the initial states and the parameters. None if a tensor needs a copy.

        The caller has checked the parameters. Their gradients may go to ``tally``, and are then None here.
        At least one gradient must be incoming, and one wanted.
        """
        _, (steps, batch, given, written, _, _), weights, lengths, resets = call
        count = len(given)
        dtype, device = self.setting.dtype, self.setting.device
        if not self._first_state:  # a cell, whose h counts as y
            incoming = incoming[0], None, *incoming[1:]
        is_batch_first = _is_batch_first(incoming[0])
        if is_batch_first:
            incoming = incoming[0].transpose(0, 1), *incoming[1:]  # type: ignore[union-attr]
            written = (batch, steps, written[0][2]), *written[1:]
        has = tuple([seed is not None for seed in incoming])
        found = addresses((*saved[:count], *compress(incoming, has)), (*given, *compress(written, has)), dtype, device)
        tape = addresses((reserve,), (reserve.shape,), torch.uint8, device)
        if not found or not tape or tape[0] % CACHE_LINE:
            return None

        sums = tally.sums.get(_current_graph_task_id()) if tally else None
        if sums and sums.wanted != wanted[count:]:  # it has no room for these
            tally = sums = None
        owners = saved[:count] if sums else saved
        gradients = [torch.empty_like(tensor) if is_wanted else None for tensor, is_wanted in zip(owners, wanted)]
        new = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        of_weights = sums.addresses if sums else self.weights_among(new)
        dy, *of_final = [found.pop(count) if is_given else 0 for is_given in has]

        spare = workspace(self.runner.spare_size(steps, batch, True), saved[-1]) if self._has_several_parts else None
        validity = () if lengths is None and resets is None else validity_addresses(lengths, resets)
        of_forward = *found, *weights, *validity, tape[0], 0 if spare is None else spare.data_ptr()
        of_gradients = new[0], dy, *new[1:count], *of_final, *of_weights
        chain = self.runner.backward(self._gradients(has, wanted, bool(sums), is_batch_first))
        stream = self._stream or stream_for(self.runner.stack.engine, reserve)
        chain.run(stream, steps, batch, of_forward + of_gradients)

        if tally and (sums or tally.is_awaited()):
            if not sums:
                tally.sums[_current_graph_task_id()] = Sums(gradients[count:], of_weights, wanted[count:])
            return gradients[:count] + [None] * (len(saved) - count)
        return gradients

    def _new_gradients(self, has: tuple[bool, ...], wanted: Wanted, adds: bool, is_batch_first: bool) -> Gradients:
        """What the runner is asked for. ``has`` says whether y and each final state has a gradient."""
        y, h, c, *_ = *has, False
        h_0, c_0, *_ = *wanted[1 : 1 + self.setting.state_count], False, False
        frozen = frozenset(number for number, learns in enumerate(self.weights_among(wanted)) if not learns)
        return Gradients(y, (h, c), wanted[0], (h_0, c_0), frozen, adds, "ntc" if is_batch_first else None)

    def checked_backward(
        self, call: ForwardCall, saved: Sequence[Tensor], reserve: Tensor, incoming: Incoming, wanted: Wanted
    ) -> list[Any]:
        """The same as ``backward``, after every check and copy: a hook may return a saved tensor in any layout."""
        form = self.setting.form
        like = reserve.new_empty(0, dtype=self.setting.dtype)
        for tensor, shape in zip(saved, (*call.sizes.given, *form.parameter_shapes()), strict=True):
            tensors.check("a saved tensor", tensor, shape, like)
        for gradient, (shape, _, _) in zip(incoming, call.sizes.results, strict=True):
            if gradient is not None:
                tensors.check("a gradient", gradient, shape, like)

        *saved, reserve = [tensors.readable("a saved tensor", tensor) for tensor in (*saved, reserve)]
        dy, *of_final = incoming
        if dy is not None and _is_batch_first(dy):
            dy = tensors.readable("a gradient", dy.transpose(0, 1)).transpose(0, 1)
        elif dy is not None:
            dy = tensors.readable("a gradient", dy)
        incoming = [dy, *(None if seed is None else tensors.readable("a gradient", seed) for seed in of_final)]
        if reserve.data_ptr() % CACHE_LINE:
            reserve = reserve.clone()
        call = call._replace(weights=self.weights_among([*map(_data_ptr, saved)]))
        gradients = self.backward(call, saved, reserve, incoming, wanted, None)
        assert gradients is not None
        return gradients


def validity_addresses(lengths: Tensor | None, resets: Tensor | None) -> list[int]:
    return [tensor.data_ptr() for tensor in (lengths, resets) if tensor is not None]


def _is_batch_first(dy: Tensor | None) -> bool:
    """Whether the gradient of a (T, N, C) output lies as (N, T, C), as it does under ``batch_first``."""
    if dy is None or dy.dim() != 3 or not tensors.has_bytes(dy) or dy.is_contiguous():
        return False
    steps, _, width = dy.shape
    return dy.stride() == (width, steps * width, 1)


def _dense_strides(shape: Shape) -> Shape:
    return (*accumulate(shape[:0:-1], operator.mul, initial=1),)[::-1]
