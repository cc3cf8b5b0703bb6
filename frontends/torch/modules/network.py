"""Network: runs layers of one form on tensors, forward and backward. A single step counts every line of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, float32, get_num_threads, is_grad_enabled
from torch._C import _current_graph_task_id
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.compiler import is_dynamo_compiling

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import FpmathMode
from rnnl.engines.contract.plan import Addresses
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.engines.memory.engine import Stream
from rnnl.frontends.shared.runner import Runner, runner_of
from rnnl.frontends.shared.stacks import Part, Stack
from rnnl.frontends.torch.modules import stock
from rnnl.frontends.torch.modules.form import Form, Shape, live_levels
from rnnl.frontends.torch.modules.located import Located
from rnnl.frontends.torch.modules.tally import Tally
from rnnl.frontends.torch.support import tensors, tools
from rnnl.frontends.torch.support.tensors import DATA_TYPES, addresses, stream_for, workspace
from rnnl.frontends.torch.support.versions import allows_tf32, any_requires_grad, uncompiled

if TYPE_CHECKING:
    from rnnl.frontends.torch.modules.packed import Packed


class Setting(NamedTuple):
    """What chooses a runner. Calls look theirs up by a plain tuple, which is quicker to make."""

    form: Form  # so that weights that were packed for other sizes are never found
    dtype: torch.dtype
    device: torch.device
    variant: int  # on the CPU the number of threads, and on a GPU whether TF32 is allowed
    state_count: int
    has_lengths: bool
    has_resets: bool

    @property
    def validity(self) -> tuple[str, ...]:
        return ("seq_lengths",) * self.has_lengths + ("resets",) * self.has_resets

    def stack(self, levels: Callable[..., tuple[tuple[Part, ...], ...]]) -> Stack:
        """``levels`` is ``live_levels`` or ``packed_levels``."""
        data_type, engine = DATA_TYPES[self.dtype], tensors.engine_for(self.device, self.variant)
        if self.form.rounds_operands:
            fpmath_mode = FpmathMode.bf16
        elif engine.kind == "gpu" and self.variant and data_type == "f32":
            fpmath_mode = FpmathMode.tf32
        else:
            fpmath_mode = FpmathMode.strict
        parts = levels(self.form, data_type, Attributes(fpmath_mode=fpmath_mode))
        return Stack(parts, engine, (data_type, data_type), "tnc", self.validity, bool(self.state_count))


class Ready(NamedTuple):
    runner: Runner
    stream: Stream | None  # on a GPU, each call asks PyTorch for it
    weights: Addresses

    @staticmethod
    def of(runner: Runner, weights: Addresses) -> Ready:
        engine = runner.stack.engine
        return Ready(runner, stream_for(engine) if engine.kind == "cpu" else None, weights)


def setting_of(form: Form, x: Tensor, state_count: int, has_lengths: bool, has_resets: bool) -> Setting:
    variant = get_num_threads() if x.is_cpu else allows_tf32(form.is_cell)
    return Setting(form, x.dtype, x.device, variant, state_count, has_lengths, has_resets)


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
        # It picks the weights, in the runner's order, from a list that ends with all the parameters.
        self._weights_in = operator.itemgetter(*[row * count + i for row in range(-self._rows, 0) for i in order])
        self._ready: dict[Setting, Ready] = {}

    def locate(self, parameters: Sequence[Any], like: Tensor) -> Located | None:
        """None unless they have the type and device of ``like``, and the kernels can read them where they lie."""
        if len(parameters) != len(self._shapes) or not tensors.has_kernels(like):
            return None
        found = addresses(parameters, self._shapes, like.dtype, like.device)
        return Located(parameters, found) if found else None

    def ready(self, setting: Setting) -> Ready:
        """For live parameters, without their addresses."""
        if setting not in self._ready:
            self._ready[setting] = Ready.of(runner_of(setting.stack(live_levels)), ())
        return self._ready[setting]

    def run(
        self,
        x: Tensor,
        initial: Sequence[Any],
        source: Located | Packed,
        parameters: Sequence[Tensor] = (),
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        reserve: Tensor | None = None,
    ) -> tuple[Tensor, ...] | None:
        """The output, unless it is a cell, and the final states. None if anything needs a closer look, or a copy.

        The caller answers for the weights, the number of states, the lengths and the resets. Autograd is told of the
        call if there are ``parameters``. With ``reserve``, what the backward pass needs goes there instead.
        """
        try:
            shape, dtype, device, count = x.shape, x.dtype, x.device, len(initial)
        except RuntimeError:  # a nested tensor
            return None
        is_cell, h_width, c_width = self._is_cell, self._h, self._c
        shapes: tuple[Shape, ...]
        h_strides: Shape
        c_strides: Shape
        if not is_cell:
            if len(shape) != 3:
                return None
            steps, batch, _ = shape
            shapes = (steps, batch, self._input), (self._rows, batch, h_width), (self._rows, batch, c_width)
            h_strides, c_strides = (batch * h_width, h_width, 1), (batch * c_width, c_width, 1)
        elif len(shape) == 2:
            steps, batch = 1, shape[0]
            shapes = (batch, self._input), (batch, h_width), (batch, c_width)
            h_strides = c_strides = h_width, 1
        else:
            steps, batch, shapes, h_strides, c_strides = 1, 1, ((self._input,), (h_width,), (c_width,)), (1,), (1,)
        if not (found := addresses((x, *initial), shapes, dtype, device)) or not steps * batch:
            if tensors.has_bytes(x) and tensors.has_kernels(x) and not x.is_contiguous():  # as common as x[:, t]
                return self.run(tensors.copied("input", x), initial, source, parameters, lengths, resets, reserve)
            return None

        on_cpu = x.is_cpu
        variant = get_num_threads() if on_cpu else allows_tf32(is_cell)
        setting: Any = self.form, dtype, device, variant, count, lengths is not None, resets is not None
        if (ready := source.ready.get(setting) or self._seated(source, Setting(*setting))) is None:
            return None
        runner, stream, weights = ready
        if stream is None:
            stream = stream_for(runner.stack.engine)
        validity = () if lengths is None is resets else _addresses_of(lengths, resets)

        # The first takes half the time of any other way to a new tensor.
        empty = _empty_strided_cpu if on_cpu and type(x) is Tensor else functools.partial(_empty_beside, x)
        y = h = empty(shapes[1], h_strides, dtype)  # a cell's output is its new h, so both are written to one tensor
        if not is_cell:
            y = empty((steps, batch, self._output), (batch * self._output, self._output, 1), dtype)
        results: tuple[Tensor, ...]
        if c_width:
            c = empty(shapes[2], c_strides, dtype)
            results, final = (h, c) if is_cell else (y, h, c), [h.data_ptr(), c.data_ptr()]
        else:
            results, final = (h,) if is_cell else (y, h), [h.data_ptr()]
        found.insert(1, final[0] if is_cell else y.data_ptr())

        if reserve is not None or (is_grad_enabled() and parameters and any_requires_grad(x, *initial, *parameters)):
            kept = workspace(runner.reserve_size(steps, batch), x) if reserve is None else reserve
            runner.training.run(stream, steps, batch, (*found, *final, *weights, *validity, kept.data_ptr()))
            if reserve is None:
                call = self, ready, shapes[: count + 1], lengths, resets
                loops = count and initial[0].grad_fn and on_cpu and dtype is float32
                tally = source.tally(parameters) if loops else None  # type: ignore[union-attr]
                link = tally and tally.link
                results = _record((call, source, kept, results, tally), link, x, *initial, *parameters)  # type: ignore[no-untyped-call]
        elif runner.needs_spare:
            spare = workspace(runner.spare_size(steps, batch), x)
            runner.inference.run(stream, steps, batch, (*found, *final, *weights, *validity, spare.data_ptr()))
        else:
            runner.inference.run(stream, steps, batch, (*found, *final, *weights, *validity, 0))
        return results

    def _seated(self, source: Located | Packed, setting: Setting) -> Ready | None:
        """Only their owner can pack weights."""
        if not isinstance(source, Located):
            return None
        if not addresses(source.aliases, self._shapes, setting.dtype, setting.device):
            return None
        runner, stream, _ = self.ready(setting)
        ready = source.ready[setting] = Ready(runner, stream, self._weights_in(source.addresses))
        return ready

    def backward(
        self, call: Call, given: Sequence[Tensor], reserve: Tensor, incoming: Incoming, tally: Tally | None = None
    ) -> list[Any] | None:
        """The gradients of ``given``: x, the initial states and the parameters. None if a tensor needs a copy.

        The caller answers for the parameters. Their gradients may go to ``tally`` instead.
        """
        _, (runner, stream, weights), expected, lengths, resets = call
        first, count = expected[0], len(expected)
        if self._is_cell:
            steps, batch = 1, first[0] if len(first) == 2 else 1
            shapes: list[Shape] = [(*first[:-1], self._h)] * 3
            incoming = (incoming[0], None, incoming[1]) if self._c else incoming
        else:
            steps, batch, _ = first
            shapes = [(steps, batch, self._output), (self._rows, batch, self._h), (self._rows, batch, self._c)]
        if len(incoming) > 1 and incoming[1] is None is incoming[-1]:
            incoming = incoming[:1]
        like = given[-1]
        theirs = [like.new_zeros(*shape) if gradient is None else gradient for gradient, shape in zip(incoming, shapes)]
        device = like.device
        found = addresses((*given[:count], *theirs), (*expected, *shapes), like.dtype, device)
        kept = addresses((reserve,), (reserve.shape,), torch.uint8, device)
        if not found or not kept or kept[0] % CACHE_LINE:
            return None

        sums = tally and tally.sums.get(_current_graph_task_id())
        gradients = [*map(torch.empty_like, given[:count] if sums else given)]
        ours = [*map(Tensor.data_ptr, gradients)]
        targets = sums[1] if sums else self._weights_in(ours)
        spare = workspace(runner.spare_size(steps, batch, True), like) if self._rows > 1 else None
        validity = () if lengths is None is resets else _addresses_of(lengths, resets)
        taken = *found[:count], *weights, *validity, kept[0], 0 if spare is None else spare.data_ptr()
        written = ours[0], found[count], *ours[1:count], *found[count + 1 :], *targets
        chain = runner.backward(len(found) > count + 1, bool(sums))
        chain.run(stream or stream_for(runner.stack.engine), steps, batch, taken + written)
        if not tally or not (sums or tally.is_awaited()):
            return gradients
        tally.sums[_current_graph_task_id()] = sums or (gradients[count:], targets)
        return gradients[:count] + [None] * (len(given) - count)

    def careful_backward(
        self, call: Call, given: Sequence[Tensor], reserve: Tensor, incoming: Incoming
    ) -> list[Tensor]:
        """``backward``, with every check and copy. A hook may hand a saved tensor back in any layout."""
        _, (runner, stream, _), expected, lengths, resets = call
        like, name = reserve.new_empty(0, dtype=tensors.TORCH_TYPES[runner.stack.state_types[0]]), "a saved tensor"
        for tensor, shape in zip(given, (*expected, *self._shapes), strict=True):
            tensors.check(name, tensor, shape, like)
        for gradient, shape in zip(incoming, self.form.result_shapes(expected[0]), strict=True):
            if gradient is not None:
                tensors.check("a gradient", gradient, shape, like)
        given, reserve = [tensors.readable(name, tensor) for tensor in given], tensors.readable(name, reserve)
        incoming = [None if it is None else tensors.readable("a gradient", it) for it in incoming]
        reserve = reserve.clone() if reserve.data_ptr() % CACHE_LINE else reserve
        found = [*map(Tensor.data_ptr, given)]
        ready = Ready(runner, stream, self._weights_in(found))
        gradients = self.backward((self, ready, expected, lengths, resets), given, reserve, incoming)
        assert gradients is not None
        return gradients


Call = tuple[Network, Ready, Sequence[Shape], Tensor | None, Tensor | None]  # the shapes of x and the initial states
Incoming = Sequence[Tensor | None]  # the gradients of the results


def _addresses_of(lengths: Tensor | None, resets: Tensor | None) -> list[int]:
    return [tensor.data_ptr() for tensor in (lengths, resets) if tensor is not None]


def _empty_beside(x: Tensor, shape: Shape, *_: object) -> Tensor:
    return x.new_empty(*shape)


class Recurrence(torch.autograd.Function):
    """Tells autograd of a call that has been run."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], link: Tensor | None, *given: Tensor) -> Any:
        ctx.call, located, reserve, results, ctx.tally = done
        ctx.located = located if located.are_parameters else None  # others must be freed with the saved tensors
        ctx.save_for_backward(reserve, *given)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if is_dynamo_compiling():  # compiled autograd
            return tools.outside_the_graph(Recurrence.gradients, ctx, incoming, None)
        return Recurrence.gradients(ctx, incoming, ctx.tally)

    @staticmethod
    @uncompiled
    def gradients(ctx: Any, incoming: Incoming, tally: Tally | None) -> Any:
        call, (reserve, *given) = ctx.call, ctx.saved_tensors
        form, shapes = call[0].form, call[2]
        if incoming[0] is not None or not stock.leaves_a_part_out(form, shapes[0], incoming):
            found = _by_kernels(ctx, given, reserve, incoming, tally)
        elif incoming[-1] is None:
            found = [None] * len(given)
        elif form.projection:  # whose matrix must get None
            found = None
            for tensor in given:
                tensors.check_storage("a saved tensor", tensor)
        else:  # the kernels multiply the unused gate by zeros, which is right unless that gives NaN
            found = _by_kernels(ctx, given, reserve, incoming, None)
            found = None if found and any(gradient.isnan().any() for gradient in found) else found
        return None, None, *(found or stock.gradients(form, given, len(shapes) - 1, call[3], call[4], incoming))


def _by_kernels(
    ctx: Any, given: list[Tensor], reserve: Tensor, incoming: Incoming, tally: Tally | None
) -> list[Any] | None:
    """The gradients of a Recurrence. None if they need PyTorch's operators."""
    if is_grad_enabled() or tools.onlooker():
        return None
    call: Call = ctx.call
    located, network, count = ctx.located, call[0], len(call[2])
    if located and located.holds(given[count:]) and (found := network.backward(call, given, reserve, incoming, tally)):
        return found
    if not all(it is None or (tensors.has_bytes(it) and torch._C._has_storage(it)) for it in incoming):
        return None
    as_run = list(given)
    for position, alias in enumerate(located.aliases if located else (), count):
        if isinstance(given[position], torch.nn.Parameter):  # whose .data may have been assigned to
            as_run[position] = alias
    return network.careful_backward(call, as_run, reserve, incoming)


_record = super(torch.autograd.Function, Recurrence).apply  # past the checks for torch.func
