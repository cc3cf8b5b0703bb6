"""The names of the built-in cells and of their activations."""

import re
from enum import StrEnum, auto
from typing import Self

from rnnl.base.errors import mismatch


class Choice(StrEnum):
    """Each member equals its string, and a wrong string is answered with the right ones."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str) and value in cls.__members__:  # an alias
            return cls[value]
        argument = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        raise mismatch(argument, "one of " + ", ".join(cls.__members__), repr(value))

    def __repr__(self) -> str:
        return repr(self.value)


class CellKind(Choice):
    vanilla_rnn = auto()
    lstm = auto()
    gru = auto()
    lbr_gru = auto()
    augru = auto()
    lbr_augru = auto()


class Activation(Choice):
    relu = auto()
    tanh = auto()
    logistic = auto()
    hard_sigmoid = auto()  # clip(x / 5 + 1/2, 0, 1), as in Keras 2 and ONNX
    hard_sigmoid6 = auto()  # clip(x / 6 + 1/2, 0, 1), as in Keras 3 and PyTorch
    identity = auto()
