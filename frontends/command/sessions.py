"""The commands that open a whole ONNX model as a session: ``quantize --feeds`` and ``warm``."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import onnxruntime

from rnnl.base.errors import Error, InvalidArguments
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.command.feeds import read_feed
from rnnl.frontends.onnx.session import InferenceSession

_SILENT = 4  # ONNX Runtime's level of logging; its errors come as exceptions too


def settings(threads: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = _SILENT
    return options


def opened(path: str, threads: int | None, kind: Callable[..., Any] = InferenceSession) -> Any:
    try:
        return kind(path, settings(threads), enable_fallback=0)  # which would print the error, and try again
    except (Error, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no base of their own
        raise InvalidArguments(f"ONNX Runtime cannot open {path}: {error}") from None


def quantized(options: Namespace) -> InferenceSession:
    session: InferenceSession = opened(options.model, options.threads)
    feeds = [_tried(session, path) for path in options.feeds]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no product can be int8")  # a file in f32 is not what was asked for
        try:
            return session.quantize(feeds, max_error=options.max_error, outputs=options.outputs)
        except UserWarning as warning:
            raise Error(str(warning)) from None


def _tried(session: InferenceSession, path: str) -> dict[str, Array]:
    """The feed in a file. It is run once here, so that an error can name the file."""
    feed = read_feed(session, path)
    try:
        session.run(None, feed)
    except Exception as error:
        raise InvalidArguments(f"the model does not run on {path}: {error}") from None
    return feed
