"""The operations that a user's own code may apply to the data of a call, by their names in any framework.

A probe can vouch only for code that acts alike on all values: moving elements, and the smooth arithmetic of a cell.
Whatever is not named here is refused, so a gap in these tables costs a refusal and never a wrong result.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They give the values of their first operand, if its type or a wide one is kept.
KEEPING = _names(
    "identity alias clone copy deepcopy contiguous detach data value stop_gradient requires_grad cpu "
    "to type type_as float double cast astype convert_to_tensor as_tensor"
)
# Their bounds are clipped to the size of an axis, so a large one would act only on longer input than a probe's.
CUTTING = _names("getitem split")
_MOVING = CUTTING | _names(
    "t T mT transpose permute swapaxes movedim moveaxis view view_as reshape reshape_as flatten unflatten squeeze "
    "unsqueeze expand_dims expand expand_as select narrow unbind unstack chunk unsafe_chunk split_with_sizes "
    "cat concat concatenate stack index_select pack_padded_sequence pad_packed_sequence"
)
_ARITHMETIC = _names(
    "add radd iadd sub rsub isub subtract neg negative mul rmul imul multiply addcmul lerp bias_add "
    "matmul rmatmul mm bmm addmm dot einsum linear sigmoid tanh relu hard_sigmoid "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
)
_CELL_NUMBERS = (0, 1, -1, 2, 0.5)  # any other could scale an effect down until no probe shows it
_RECURRENT = re.compile(r"lstm|gru|rnn_")

# They take only the shape and the type of their operands.
FILLING = re.compile(r"(new_)?(zeros|ones|full|empty)(_like)?")
# They take only the first operand's values, and the shape or the type of the others.
LIKENING = _names("to type_as view_as reshape_as expand_as")
COUNTING = _names("arange range linspace logspace")
DRAWING = re.compile(r"rand|bernoulli|multinomial|dropout|^(truncated_)?normal$|uniform")
# They tell nothing of a tensor's values, nor of T and N.
DESCRIBING = re.compile(r"dim|ndim|ndimension|dtype|device|layout|type|requires_grad|grad_fn|hash|is_(?!nonz|same).*")


def is_provable(name: str, settings: Iterable[Any]) -> bool:
    """Whether a probe would show what the operation does. ``settings`` are its arguments other than tensors."""
    if name not in _ARITHMETIC:
        return name in _MOVING
    scalars: list[Any] = [setting for setting in settings if isinstance(setting, numbers.Number)]
    return bool(_RECURRENT.match(name)) or all(scalar in _CELL_NUMBERS for scalar in scalars)


def cuts_past_the_end(shape: Sequence[int], index: Any) -> bool:
    """Whether a slice in ``tensor[index]`` has a bound outside its axis."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    gap = next((position for position, part in enumerate(parts) if part is Ellipsis), len(parts))
    pairs = [*zip(parts[:gap], shape), *zip(reversed(parts[gap + 1 :]), reversed(shape))]
    return any(
        abs(bound) > size
        for part, size in pairs
        if isinstance(part, slice)
        for bound in (part.start, part.stop, part.step)
        if isinstance(bound, int)
    )
