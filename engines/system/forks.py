"""What neither a fork nor a signal may cut in two: the compiler and late imports.

Their locks would stay held in a child for ever, and a package that Ctrl-C has left half imported never loads again.
"""

import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rnnl.engines import system

lock = threading.RLock()
system.host.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """A context whose end forks wait for, and so do Python's signal handlers, as any of them may raise."""
    with lock, contextlib.ExitStack() as postponed, contextlib.ExitStack() as restore:
        arrived: set[int] = set()

        def postpone(number: int, frame: FrameType | None) -> None:
            if number not in arrived:
                arrived.add(number)
                postponed.callback(handlers[number], number, frame)

        handlers = _python_handlers()
        for number, handler in handlers.items():
            restore.callback(_replace_handler, number, handler)
            _replace_handler(number, postpone)
        yield


def imported(name: str) -> Any:
    """The module of this name, imported where no fork or signal can interrupt it."""
    if name in sys.modules:
        return importlib.import_module(name)  # which waits if another thread is still at it
    with undisturbed():
        return importlib.import_module(name)


def _python_handlers() -> dict[int, Callable[..., object]]:
    """The signal handlers that could run in this thread, by signal."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    return {number: handler for number in numbers if callable(handler := signal.getsignal(number))}


def _replace_handler(number: int, handler: Callable[..., object]) -> None:
    """Replace a handler in Python's table alone. The system keeps its flags, and any handler that C code has set."""
    with system.host.keeping_handler(number):
        signal.signal(number, handler)
