"""``rnnl export``."""

from __future__ import annotations

from argparse import Namespace

from rnnl.base.errors import InvalidArguments
from rnnl.engines.system import forks
from rnnl.frontends.command import models


def export(options: Namespace) -> None:
    """Write a model as a header and an object file for C, or a whole ONNX model with an object file of its nodes."""
    paths = [options.stem + suffix for suffix in (".onnx" if options.whole else ".h", ".o")]
    for path in paths:
        models.check_output(path, options.model)
    if options.whole:
        _export_whole(options)
    elif options.threads:
        raise InvalidArguments("--threads is for --whole: an export for C runs on its caller's thread")
    else:
        model = models.open_model(options.model, options)
        model.export(options.stem, targets=options.targets, batch_first=bool(options.batch_first))
    print("wrote", " and ".join(paths))


def _export_whole(options: Namespace) -> None:
    if (kind := models.format_of(options.model)) != "ONNX":
        raise InvalidArguments(f"--whole is for ONNX files, and {options.model} is one of {kind}")
    if any(getattr(options, name) is not None for name in ("node", "prefix", "nonlinearity", "batch_first")):
        raise InvalidArguments("--whole takes the model as it is, so only --target and --threads go with it")
    models.with_runtime("sessions", "exporting a whole ONNX model")
    session = forks.imported("rnnl.frontends.onnx").InferenceSession(options.model)
    session.export(options.stem, targets=options.targets, threads=options.threads)
