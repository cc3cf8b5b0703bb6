"""Network: runs layers of one form on tensors, forward and backward. A single step counts every line of it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _any_requires_grad  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import FpmathMode
from rnnl.engines.runtime.buffers import CACHE_LINE
from rnnl.engines.runtime.engine import Stream
from rnnl.frontends.stacks.parts import Stack
from rnnl.frontends.stacks.runner import Addresses, Runner, Tensors, runner_of
from rnnl.frontends.torch import stock, tensors, tools
from rnnl.frontends.torch.form import Form, live_levels
from rnnl.frontends.torch.tensors import DATA_TYPES, addresses, allows_tf32, stream_for, workspace


class Setting(NamedTuple):
    """What chooses a runner. Calls look theirs up by a plain tuple, which is quicker to make."""

    dtype: torch.dtype
    device: torch.device
    variant: int  # on the CPU the number of threads, and on a GPU whether TF32 is allowed
    state_count: int
    has_lengths: bool
    has_resets: bool

    @property
    def validity(self) -> tuple[str, ...]:
        return ("seq_lengths",) * self.has_lengths + ("resets",) * self.has_resets

    def stack(self, form: Form, levels: Any) -> Stack:
        """``levels`` is ``live_levels`` or ``packed_levels``."""
        data_type, engine = DATA_TYPES[self.dtype], tensors.engine_for(self.device, self.variant)
        is_loose = engine.kind == "gpu" and self.variant and data_type == "f32"
        attr = Attributes(fpmath_mode=FpmathMode.tf32 if is_loose else FpmathMode.strict)
        parts = levels(form, data_type, attr)
        return Stack(parts, engine, (data_type, data_type), "tnc", self.validity, bool(self.state_count))


class Ready(NamedTuple):
    runner: Runner
    stream: Stream | None  # on a GPU, each call asks PyTorch for it
    weights: Sequence[Addresses] = ()  # if they are packed

    @staticmethod
    def of(runner: Runner, weights: Sequence[Addresses] = ()) -> Ready:
        engine = runner.stack.engine
        return Ready(runner, Stream(engine) if engine.kind == "cpu" else None, weights)


def setting_of(form: Form, x: Tensor, state_count: int, has_lengths: bool, has_resets: bool) -> Setting:
    variant = get_num_threads() if x.is_cpu else allows_tf32(form.is_cell)
    return Setting(x.dtype, x.device, variant, state_count, has_lengths, has_resets)


@functools.lru_cache(maxsize=256)
def network_of(form: Form) -> Network:
    return Network(form)


class Network:
    def __init__(self, form: Form) -> None:
        self.form, self._is_cell, self._shapes = form, form.is_cell, form.parameter_shapes()
        self._input, self._output, self._rows = form.input, form.output, form.layers * form.directions
        self._h, self._c = (*form.state_widths, 0)[:2]
        count = len(form.names)
        order = sorted(range(count), key=lambda index: form.names[index].startswith("bias"))  # the primitives'
        self._parts = [
            operator.itemgetter(*[row * count + i - len(self._shapes) for i in order]) for row in range(self._rows)
        ]
        self._ready: dict[tuple[Any, ...], Ready] = {}

    def run(
        self,
        x: Tensor,
        initial: Sequence[Any],
        parameters: Sequence[Any],
        packed: Mapping[Any, Ready] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        reserve: Tensor | None = None,
    ) -> tuple[Tensor, ...] | None:
        """The output, unless it is a cell, and the final states. None if anything needs a closer look, or a copy.

        The caller answers for the number of states, and for lengths and resets. With ``packed`` there are no
        parameters, and no gradients. With ``reserve``, what the backward pass needs goes there, and not to autograd.
        """
        try:
            shape, dtype, device, count = x.shape, x.dtype, x.device, len(initial)
        except RuntimeError:  # a nested tensor
            return None
        if not self._is_cell:
            if len(shape) != 3:
                return None
            steps, batch, _ = shape
            shapes = [(steps, batch, self._input), (self._rows, batch, self._h), (self._rows, batch, self._c)]
        elif len(shape) == 2:
            steps, batch = 1, shape[0]
            shapes = [(batch, self._input), (batch, self._h), (batch, self._c)]
        else:
            steps, batch, shapes = 1, 1, [(self._input,), (self._h,), (self._c,)]
        given, expected = (x, *initial, *parameters), shapes[: count + 1]
        if packed is None:
            expected += self._shapes
        if len(given) != len(expected) or not steps * batch:
            return None
        if not (found := addresses(given, expected, dtype, device)):
            if tensors.has_bytes(x) and tensors.has_kernels(x) and not x.is_contiguous():  # as common as x[:, t]
                return self.run(tensors.readable("input", x), initial, parameters, packed, lengths, resets, reserve)
            return None

        variant = get_num_threads() if x.is_cpu else allows_tf32(self._is_cell)
        setting = dtype, device, variant, count, lengths is not None, resets is not None
        if packed is None:
            ready = self._ready.get(setting) or (self.ready(Setting(*setting)) if tensors.has_kernels(x) else None)
        else:
            ready = packed.get(setting)
        if ready is None:
            return None
        runner, stream, weights = ready
        if stream is None:
            stream = stream_for(runner.stack.engine)
        validity = () if lengths is None is resets else _addresses_of(lengths, resets)

        # A cell's output is its new h, so both are written to one tensor.
        empty = x.new_empty
        h = empty(*shapes[1])
        y = h if self._is_cell else empty(steps, batch, self._output)
        results: tuple[Tensor, ...]
        if self._c:
            c = empty(*shapes[2])
            results, final = (h, c) if y is h else (y, h, c), [h.data_ptr(), c.data_ptr()]
        else:
            results, final = (h,) if y is h else (y, h), [h.data_ptr()]

        if packed is None:
            weights = [self._parts[0](found)] if self._rows == 1 else [part(found) for part in self._parts]
            records = is_grad_enabled() and _any_requires_grad(*given)
            if records or reserve is not None:
                kept = workspace(runner.reserve_size(steps, batch), x) if reserve is None else reserve
                call = Tensors(found[0], y.data_ptr(), found[1 : count + 1], final, weights)
                runner.train(stream, steps, batch, call, validity, kept.data_ptr())
                if reserve is None:
                    return _record((self, ready, expected, lengths, resets, kept, results), *given)  # type: ignore[no-any-return]
                return results
        spare = workspace(runner.spare_size(steps, batch), x) if runner.needs_spare else None
        room = 0 if spare is None else spare.data_ptr()
        runner.infer(stream, steps, batch, found[0], y.data_ptr(), found[1 : count + 1], final, weights, validity, room)
        return results

    def ready(self, setting: Setting) -> Ready:
        if setting not in self._ready:
            self._ready[setting] = Ready.of(runner_of(setting.stack(self.form, live_levels)))
        return self._ready[setting]

    def backward(
        self,
        ready: Ready,
        given: Sequence[Tensor],
        expected: Sequence[Sequence[int]],
        lengths: Tensor | None,
        resets: Tensor | None,
        reserve: Tensor,
        incoming: Sequence[Tensor | None],
    ) -> list[Tensor] | None:
        """The gradients of ``given``: x, the initial states and the parameters. None if any tensor needs a copy."""
        x, first, states = given[0], expected[0], len(given) - len(self._shapes)
        runner, stream, _ = ready
        if self._is_cell:
            steps, batch = 1, first[0] if len(first) == 2 else 1
            shapes: list[Sequence[int]] = [(*first[:-1], self._h)] * 3
            incoming = (incoming[0], None, incoming[1]) if self._c else incoming
        else:
            steps, batch, _ = first
            shapes = [(steps, batch, self._output), (self._rows, batch, self._h), (self._rows, batch, self._c)]
        if len(incoming) > 1 and incoming[1] is None is incoming[-1]:
            incoming = incoming[:1]
        theirs = [x.new_zeros(*shape) if gradient is None else gradient for gradient, shape in zip(incoming, shapes)]
        dtype, device = _TORCH_TYPES[runner.stack.state_types[0]], reserve.device
        found, outer = addresses(given, expected, dtype, device), addresses(theirs, shapes, dtype, device)
        kept = addresses((reserve,), (reserve.shape,), torch.uint8, device)
        if not found or not outer or not kept or kept[0] % CACHE_LINE:
            return None

        gradients = [*map(torch.empty_like, given)]
        ours = [*map(Tensor.data_ptr, gradients)]
        spare = workspace(runner.spare_size(steps, batch, True), x) if self._rows > 1 else None
        runner.backward(
            stream or stream_for(runner.stack.engine),
            steps,
            batch,
            Tensors(found[0], 0, found[1:states], (), [part(found) for part in self._parts]),
            Tensors(ours[0], outer[0], ours[1:states], outer[1:], [part(ours) for part in self._parts]),
            () if lengths is None is resets else _addresses_of(lengths, resets),
            kept[0],
            0 if spare is None else spare.data_ptr(),
        )
        return gradients

    def careful_backward(
        self,
        ready: Ready,
        given: Sequence[Tensor],
        expected: Sequence[Sequence[int]],
        lengths: Tensor | None,
        resets: Tensor | None,
        reserve: Tensor,
        incoming: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """``backward``, with the copies that it needs. A hook may hand a saved tensor back in any layout."""
        like, name = reserve.new_empty(0, dtype=_TORCH_TYPES[ready.runner.stack.state_types[0]]), "a saved tensor"
        for tensor, shape in zip(given, expected):
            tensors.check(name, tensor, shape, like)
        for gradient, shape in zip(incoming, self.form.result_shapes(tuple(expected[0]))):
            if gradient is not None:
                tensors.check("a gradient", gradient, shape, like)
        given, reserve = [tensors.readable(name, tensor) for tensor in given], tensors.readable(name, reserve)
        incoming = [None if it is None else tensors.readable("a gradient", it) for it in incoming]
        reserve = reserve.clone() if reserve.data_ptr() % CACHE_LINE else reserve
        gradients = self.backward(ready, given, expected, lengths, resets, reserve, incoming)
        assert gradients is not None
        return gradients


_TORCH_TYPES = {ours: theirs for theirs, ours in DATA_TYPES.items()}


def _addresses_of(lengths: Tensor | None, resets: Tensor | None) -> list[int]:
    return [tensor.data_ptr() for tensor in (lengths, resets) if tensor is not None]


class Recurrence(torch.autograd.Function):
    """Tells autograd of a call that has been run."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *given: Tensor) -> Any:
        ctx.call = call[:5]
        ctx.leaves = [(it.untyped_storage(), it.storage_offset()) if type(it) is _Parameter else None for it in given]
        ctx.save_for_backward(call[5], *given)
        ctx.set_materialize_grads(False)
        return call[6]

    @staticmethod
    @tools.uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if is_dynamo_compiling():  # compiled autograd
            return tools.outside_the_graph(Recurrence.backward, ctx, *incoming)
        (network, ready, expected, lengths, resets), (reserve, *given) = ctx.call, ctx.saved_tensors
        for position, leaf in enumerate(ctx.leaves):
            if leaf and type(it := given[position]) is _Parameter and it.untyped_storage() is not leaf[0]:
                given[position] = _as_it_was(it, *leaf, expected[position])
        if not is_grad_enabled() and not tools.onlooker():
            if gradients := network.backward(ready, given, expected, lengths, resets, reserve, incoming):
                return None, *gradients
            if all(it is None or (tensors.has_bytes(it) and torch._C._has_storage(it)) for it in incoming):
                return None, *network.careful_backward(ready, given, expected, lengths, resets, reserve, incoming)
        state_count = len(given) - 1 - len(network._shapes)
        return None, *stock.gradients(network.form, given, state_count, lengths, resets, incoming)


_Parameter = torch.nn.Parameter
_record = super(torch.autograd.Function, Recurrence).apply  # type: ignore[misc]  # past the checks for torch.func


def _as_it_was(parameter: Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int]) -> Tensor:
    """Assigning to a parameter's ``.data`` must not change what the backward pass finds there."""
    if is_grad_enabled() or storage.nbytes() < (offset + math.prod(shape)) * parameter.itemsize:
        return parameter
    return parameter.new_empty(0).set_(storage, offset, shape)
