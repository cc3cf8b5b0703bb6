"""The command line's arguments, and its exit codes."""

from __future__ import annotations

import argparse
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from rnnl.base.errors import Error
from rnnl.cells.kinds import CellKind
from rnnl.descriptors.enums import EngineKind, PropKind
from rnnl.frontends.command import exports, kernels, models, programs, warming
from rnnl.frontends.command.problems import TYPES

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141
_STATE = "the initial h, and then an LSTM's c, each (L*D, N, H)"
_MODEL = "a file of rnnl, ONNX or PyTorch (a checkpoint or safetensors; of shards, any one, the index or the folder)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: {_one_line(message)}; see {self.prog} --help\n")


def execute(arguments: Sequence[str], version: str) -> int:
    if arguments and arguments[0] == "exec":  # whose warnings and errors are the program's own
        own, rest = programs.split(arguments[1:])
        options = _parser(version).parse_args(["exec", *own])
        return programs.run(options.script, options.module, rest, options.report)
    options = _parser(version).parse_args(arguments)
    usual = warnings.formatwarning  # it shows a line of our source, which says nothing to the user of a command
    warnings.formatwarning = lambda message, *_, **__: f"rnnl {options.command}: warning: {_one_line(str(message))}\n"
    try:
        options.action(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains when it exits
        return PIPE_CLOSED
    except (Error, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {_cause(error)}"
        print(f"rnnl {options.command}: {_one_line(named or str(error) or 'out of memory')}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        warnings.formatwarning = usual
    return 0


def _cause(error: OSError) -> str | None:
    """In C's words, as Windows has words of its own for some calls, and not for others."""
    return os.strerror(error.errno) if error.errno and getattr(error, "winerror", None) else error.strerror


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 on, got {text!r}")


def _setting(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def _add_layout(command: argparse.ArgumentParser, arrays: str) -> None:
    add = partial(command.add_mutually_exclusive_group().add_argument, dest="batch_first", action="store_const")
    add("--batch-first", const=True, help=f"{arrays} have N before T")
    add("--time-major", const=False, help=f"{arrays} have T before N: the default, unless the source was batch-first")


def _parser(version: str) -> _Parser:
    parser = _Parser(prog="rnnl", description="Inspect, convert, quantize, run and time recurrent networks.")
    parser.add_argument("--version", action="version", version=f"rnnl {version}")
    parser.set_defaults(version=version, engine="cpu", threads=None)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    source, engine = _Parser(add_help=False), _Parser(add_help=False)
    source.add_argument("--node", help="in an ONNX file with several candidates, a node of the one wanted")
    source.add_argument("--prefix", help="in a PyTorch file with several candidates, the name of the one wanted")
    source.add_argument("--nonlinearity", choices=["tanh", "relu"], help="of a plain RNN in a PyTorch file")
    engine.add_argument("--engine", choices=list(map(str, EngineKind)), default="cpu")
    engine.add_argument("--threads", type=_count, help="the most that a call may use (the usable cores)")

    def command(action: Callable[[argparse.Namespace], None], *parents: _Parser) -> argparse.ArgumentParser:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__, parents=parents)
        sub.set_defaults(action=action)
        return sub

    command(kernels.info)

    command(models.inspect).add_argument("model", help=_MODEL)

    sub = command(models.convert, source)
    sub.add_argument("model", help=_MODEL)
    sub.add_argument("output", help="the safetensors file to write")
    sub.add_argument("--dtype", choices=["f32", "bf16", "f16"], help="cast the model")

    sub = command(models.quantize, source, engine)
    sub.add_argument("model", help=_MODEL)
    sub.add_argument("output", help="the file to write: safetensors with --samples, and ONNX with --feeds")
    data = sub.add_mutually_exclusive_group(required=True)
    data.add_argument("--samples", nargs="+", metavar="X.npy", help="typical inputs of the layers, each (T, N, C)")
    data.add_argument(
        "--feeds", nargs="+", action="extend", metavar="A.npz", help="typical inputs of a whole ONNX model, by name"
    )
    sub.add_argument("--max-error", type=_amount, default=0.05, help="bounds the outputs' relative L2 error (0.05)")
    sub.add_argument(
        "--output", action="append", dest="outputs", metavar="NAME", help="with --feeds, an output that counts (all)"
    )
    _add_layout(sub, "the samples")
    sub.add_argument(
        "--state", nargs="+", action="append", metavar="FILE.npy", help=f"{_STATE}; once, or once for each sample"
    )
    sub.add_argument("--lengths", nargs="+", metavar="FILE.npy", help="integers of shape (N,), a file for each sample")

    sub = command(models.run, source, engine)
    sub.add_argument("model", help=_MODEL)
    sub.add_argument("input", help="a .npy file of shape (T, N, C)")
    sub.add_argument("output", help="the .npy file to write: f32, of shape (T, N, D*H)")
    sub.add_argument("--lengths", metavar="FILE.npy", help="integers of shape (N,)")
    sub.add_argument("--mask", metavar="FILE.npy", help="of shape (T, N); nonzero is valid")
    sub.add_argument("--resets", metavar="FILE.npy", help="of shape (T, N); nonzero where a new sequence begins")
    sub.add_argument("--state", nargs="+", metavar="FILE.npy", help=_STATE)
    _add_layout(sub, "the input, output, mask and resets")

    sub = command(exports.export, source)
    sub.add_argument("model", help=_MODEL)
    sub.add_argument("stem", help="the path of the files to write, without their suffixes")
    sub.add_argument("--target", action="append", dest="targets", metavar="SET", help="an instruction set; repeat it")
    sub.add_argument("--whole", action="store_true", help="a whole ONNX model, for ONNX Runtime in any language")
    sub.add_argument("--threads", type=_count, help="with --whole, the threads to divide for (the usable cores)")
    _add_layout(sub, "x and y")

    sub = command(kernels.bench, source, engine)
    sub.add_argument("subject", help=f"{_MODEL}; or a problem string, or a whole line, of RNNL_VERBOSE=1")
    sub.add_argument("--steps", type=_count, help="T (the problem's own, or 100)")
    sub.add_argument("--batch", type=_count, help="N (the problem's own, or 1)")
    sub.add_argument(
        "--input",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="of a whole ONNX model: a .npy file; a shape such as 1x80x300, for noise; or the number of a scalar",
    )
    sub.add_argument(
        "--dim", action="append", type=_setting, default=[], metavar="NAME=SIZE", help="a named dim of its other inputs"
    )
    sub.add_argument("--seconds", type=_amount, default=1.0, help="how long to measure (1)")

    sub = command(warming.warm, source, engine)
    sub.add_argument("subjects", nargs="*", help="models or problem strings, in place of the table of cells")
    sub.add_argument("--cells", nargs="+", choices=list(map(str, CellKind)), help="all by default")
    sub.add_argument("--passes", nargs="+", choices=list(map(str, PropKind)), help="forward_inference by default")
    sub.add_argument("--dtypes", nargs="+", choices=TYPES, help="f32 by default; int8 is the mode of quantize")

    purpose = "Run a Python program, unchanged, with its recurrent layers on rnnl."
    usage = "rnnl exec [-h] [--report] (script | -m module) [argument ...]"
    sub = commands.add_parser("exec", help=purpose, description=purpose, usage=usage)
    sub.add_argument("--report", action="store_true", help="at exit, print what ran on rnnl on standard error")
    program = sub.add_mutually_exclusive_group(required=True)
    program.add_argument("script", nargs="?", help="a file, or a folder or a zip file with a __main__.py")
    program.add_argument("-m", dest="module", metavar="module", help="a module to run, as by python -m")
    return parser
