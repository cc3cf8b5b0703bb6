"""What ``rnnl.enable`` does to PyTorch. Its modules look their functions up at each call, so their classes can stay."""

from __future__ import annotations

from collections.abc import Callable

from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.internals import _VF


def switch_on() -> Callable[[], None]:
    return functions.install(functions.COUNTED, _VF)
