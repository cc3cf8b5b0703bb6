"""``rnnl exec``: runs a Python program in this process as ``python`` would, with every framework enabled."""

from __future__ import annotations

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType

from rnnl.frontends.shared.usage import usage
from rnnl.frontends.switch.frameworks import enable

_UNREADABLE = 2  # python's exit status for a script that it cannot open
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # python's own; run_module would undo __main__


def split(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The command's own arguments, which end with the script or the module, and the program's."""
    for position, argument in enumerate(arguments):
        if argument.startswith("-m") or argument == "--" or not argument.startswith("-"):
            end = position + (2 if argument in ("-m", "--") else 1)
            return arguments[:end], arguments[end:]
    return arguments, ()


def run(script: str | None, module: str | None, arguments: Sequence[str], reports: bool) -> int:
    """The program's exceptions pass through, so that the interpreter ends as it would for that program."""
    main = sys.modules["__main__"] = ModuleType("__main__")  # for good: threads and exit handlers may pickle from it
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):  # later ones make annotations only when they are asked for
        vars(main).update(__annotations__={})
    sys.argv = ["-m" if script is None else script, *arguments]
    if not sys.flags.safe_path:
        del sys.path[0]  # which python put there for this command
    if reports:
        atexit.register(_report, os.getpid())  # before the program's own handlers, so it runs after them
    enable()
    try:
        if script is not None:
            return _run_path(_absolute(script), main)
        _lead_path_with(os.getcwd())
        _run_as_main(module)
    except SystemExit:
        raise
    except BaseException as error:
        _hide_our_frames(error.__traceback__)
        raise
    return 0


def _absolute(script: str) -> str:
    """As python spells it, which tidies a path on Windows alone."""
    if os.name == "nt" or script in ("", "."):
        return os.path.abspath(script)
    return os.path.join(os.getcwd(), script)


def _run_path(path: str, main: ModuleType) -> int:
    if pkgutil.get_importer(path):  # a folder or a zip file
        _put_first(path)
        _run_as_main("__main__", alter_argv=False)
        return 0
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"rnnl exec: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        return _UNREADABLE
    _lead_path_with(os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if path.endswith(".pyc") else compile(source, path, "exec", dont_inherit=True)
    assert isinstance(code, CodeType)
    exec(code, vars(main))
    return 0


def _lead_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        _put_first(folder)


def _put_first(folder: str) -> None:
    """Leads ``sys.path`` with the folder, and forgets what this command has imported that would hide its modules."""
    sys.path.insert(0, folder)
    names = list(sys.modules)  # in the order in which their imports ended
    ours = names[names.index("site" if "site" in names else "__main__") + 1 :]
    for package in {name for name in ours if "." not in name} - {"__main__", "rnnl"}:
        spec = PathFinder.find_spec(package, [folder])
        if spec and spec.origin and spec.origin != getattr(sys.modules[package], "__file__", spec.origin):
            for name in ours:
                if name.partition(".")[0] == package:
                    del sys.modules[name]


def _hide_our_frames(traceback: TracebackType | None) -> None:
    """Makes the exception that is about to end the interpreter reach the program's hook with its own frames alone."""
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    hook = sys.excepthook

    def without_ours(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = hook, traceback
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = without_ours


def _report(process: int) -> None:
    if os.getpid() == process:  # and not in a forked child
        print(usage(), file=sys.stderr)
