"""One call of one of PyTorch's recurrent functions, as an object that takes the modules' own path to the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import PackedSequence

from rnnl.frontends.torch.modules import eager
from rnnl.frontends.torch.modules.calls import CellCall, SequenceCall
from rnnl.frontends.torch.modules.floats import FloatCall
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.weights import LiveWeights, PassingWeights
from rnnl.frontends.torch.support.internals import any_requires_grad
from rnnl.frontends.torch.support.tensors import DATA_TYPES

MALFORMED = AttributeError, IndexError, TypeError, ValueError  # what reading arguments that PyTorch refuses may raise


class Invocation(FloatCall):
    """Where a module would run PyTorch's operator, this gives None, and ``reason`` says why."""

    reason: str | None = None
    batch_sizes: Tensor | None = None
    dropout = 0.0
    mode: str
    x: Any
    hx: Any
    tensors: tuple[Any, ...]  # x, the states and the parameters
    parameters: Sequence[Any]

    if TYPE_CHECKING:

        def eagerly(self) -> Any:
            """What PyTorch's function returns. ``read_form`` comes first."""

        def carefully(self) -> Any:
            """The same, in a way that Dynamo can read."""

    def _take(self, mode: str, x: Any, hx: Any, parameters: Sequence[Any]) -> None:
        if mode == "LSTM":
            h, c = hx if isinstance(hx, (tuple, list)) else ()
            self.hx, self.tensors = (h, c), (x, h, c, *parameters)
        elif hx is None:
            raise TypeError("the state is missing")
        else:
            self.hx, self.tensors = hx, (x, hx, *parameters)
        self.mode, self.x, self.parameters = mode, x, parameters

    def _sizes(self) -> tuple[int, int, int]:
        """The widths of the input, the cell and h. They are the weights', which no tool makes symbolic."""
        rows, inputs = self.parameters[0].shape
        hidden = index(rows) // (4 if self.mode == "LSTM" else 3 if self.mode == "GRU" else 1)
        return index(inputs), hidden, index(self.parameters[1].shape[1])

    def read_form(self) -> Form:
        """The form that the arguments describe. It raises one of MALFORMED for some that describe none."""
        form = self._known_form = self._form()
        return form

    def _attempt(self, form: Form, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
        if self.dropout or ("cpu" if x.is_cpu else x.device.type) not in self.kernel_devices:
            return None
        if not (is_grad_enabled() and any_requires_grad(*self.tensors)):
            return eager.attempt(form, x, initial, PassingWeights(self.parameters))
        live = LiveWeights.in_graphs(form, self.parameters, x)
        return eager.attempt(form, x, initial, live, self.parameters) if live else None

    def _must_fall_back(self, x: Tensor, tool: str | None) -> bool:
        if not super()._must_fall_back(x, tool):
            return False
        if tool:
            self.reason = f"under {tool}"
        elif x.device.type not in self.kernel_devices:
            self.reason = f"on {x.device.type}"
        else:
            self.reason = "an empty input" if x.dtype in DATA_TYPES else str(x.dtype).removeprefix("torch.")
        return True

    def _stock_forward(self, input: Any, hx: Any) -> None:
        return None

    def _names(self) -> Sequence[str]:
        return [f"parameter {position}" for position in range(len(self.parameters))]

    def _current_parameters(self) -> list[Any]:
        return list(self.parameters)

    def _dropout(self) -> float:
        return self.dropout


class SequenceInvocation(Invocation, SequenceCall):
    """Its constructor has the arguments of ``torch.lstm`` and its kin, for a padded input."""

    def __init__(
        self,
        mode: str,
        /,
        input: Any,
        hx: Any,
        params: Any,
        has_biases: Any,
        num_layers: Any,
        dropout: Any,
        train: Any,
        bidirectional: Any,
        batch_first: Any,
    ) -> None:
        are_flags = type(has_biases) is type(train) is type(bidirectional) is type(batch_first) is bool
        if not (are_flags and isinstance(params, (tuple, list)) and 0 <= dropout <= 1 and num_layers > 0):
            raise TypeError("an option is invalid")
        self._take(mode, input, hx, params)
        self._structure = int(has_biases), index(num_layers), 2 if bidirectional else 1
        self.batch_first = batch_first
        if train and num_layers > 1:
            self.dropout = dropout

    def _form(self) -> Form:
        if self.x.dim() != (3 if self.batch_sizes is None else 2):
            raise ValueError("the input has the wrong number of axes")
        inputs, hidden, output = self._sizes()
        bias, layers, directions = self._structure
        projection = output if self.mode == "LSTM" and output != hidden else 0
        return Form(self.mode, inputs, hidden, bias, projection, layers, directions)

    def eagerly(self) -> Any:
        return self._flat(self._eagerly(self.x, self.hx, None))

    def carefully(self) -> Any:
        return self._flat(self._carefully(self.x, self.hx, None))

    def _flat(self, results: Any) -> Any:
        return (results[0], *results[1]) if results is not None and self.mode == "LSTM" else results


class PackedInvocation(SequenceInvocation):
    """The same for the data of a PackedSequence, whose states the caller has put in the order of its rows."""

    def __init__(
        self,
        mode: str,
        /,
        data: Any,
        batch_sizes: Any,
        hx: Any,
        params: Any,
        has_biases: Any,
        num_layers: Any,
        dropout: Any,
        train: Any,
        bidirectional: Any,
    ) -> None:
        super().__init__(mode, data, hx, params, has_biases, num_layers, dropout, train, bidirectional, False)
        if not isinstance(batch_sizes, Tensor) or not batch_sizes.is_cpu:
            raise TypeError("batch_sizes is no tensor on the CPU")
        self.batch_sizes = batch_sizes

    def eagerly(self) -> Any:
        return self.carefully()

    def carefully(self) -> Any:
        results = self._carefully(PackedSequence(self.x, self.batch_sizes), self.hx, None)
        return None if results is None else self._flat((results[0].data, results[1]))


class CellInvocation(Invocation, CellCall):
    """Its constructor has the arguments of ``torch.lstm_cell`` and its kin."""

    def __init__(
        self, mode: str, /, input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
    ) -> None:
        self._take(mode, input, hx, (w_ih, w_hh) if b_ih is None and b_hh is None else (w_ih, w_hh, b_ih, b_hh))

    def _form(self) -> Form:
        if self.x.dim() != 2:
            raise ValueError("the input has the wrong number of axes")
        inputs, hidden, _ = self._sizes()
        return Form(self.mode, inputs, hidden, len(self.parameters) // 4, 0, 1, 1, 1)

    def eagerly(self) -> Any:
        return self._eagerly(self.x, self.hx)

    def carefully(self) -> Any:
        return self._carefully(self.x, self.hx)


def invocation_of(mode: str, is_cell: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    """It raises one of MALFORMED for arguments that fit no overload."""
    if is_cell:
        return CellInvocation(mode, *args, **kwargs)
    is_packed = "batch_first" not in kwargs and (len(args) < 4 or not isinstance(args[3], bool))
    return (PackedInvocation if is_packed else SequenceInvocation)(mode, *args, **kwargs)
