"""The function that ``torch.compile(model, backend="rnnl")`` finds by its entry point."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from rnnl.frontends.torch.compiling.choosing import chosen
from rnnl.frontends.torch.compiling.reading import Reading
from rnnl.frontends.torch.compiling.rewriting import rewritten
from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.internals import dynamo_config

dynamo_config.allow_rnn = True  # or Dynamo would break the graph at each of torch.nn's recurrent layers


def compiled(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """The graph, with its time loops and its recurrent layers on rnnl."""
    if options:
        warnings.warn(f"rnnl's back end has no options, and ignores {', '.join(options)}", stacklevel=2)
    reading = Reading(module)
    choices = chosen(reading)
    if choices or any(operation.node.target in functions.COUNTED for operation in reading.operations):
        module = rewritten(reading, choices)
    return module.forward
