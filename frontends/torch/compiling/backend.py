"""The function that ``torch.compile(model, backend="rnnl")`` finds by its entry point."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from rnnl.frontends.shared import usage
from rnnl.frontends.torch.compiling.choosing import chosen
from rnnl.frontends.torch.compiling.reading import Modes, Reading
from rnnl.frontends.torch.compiling.rewriting import rewritten
from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.internals import dynamo_config

dynamo_config.allow_rnn = True  # or Dynamo would break the graph at each of torch.nn's recurrent layers


def compiled(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """The graph, with its time loops and its recurrent layers on rnnl."""
    if options:
        warnings.warn(f"rnnl's back end has no options, and ignores {', '.join(options)}", stacklevel=2)
    return _on_rnnl(module, Modes(torch.is_grad_enabled(), ())).forward


def _on_rnnl(module: fx.GraphModule, modes: Modes) -> fx.GraphModule:
    try:
        reading = Reading(module, modes)
        for operation in reading.operations:
            if operation.name == "tag_activation_checkpoint":  # which holds a graph of its own
                name = str(operation.values[0].node.target)
                setattr(module, name, _on_rnnl(module.get_submodule(name), operation.modes))  # type: ignore[arg-type]
        choices = chosen(reading)
        if not choices and not any(operation.node.target in functions.COUNTED for operation in reading.operations):
            return module
        new = rewritten(reading, choices)
    except Exception as error:  # of any kind: the graph itself is sound, and the program must go on
        usage.count("torch", "graph", f"rnnl could not rewrite it: {error!r}")
        return module
    new.meta.update(module.meta)
    return new
