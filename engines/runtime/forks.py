"""What a fork waits for: the compiler and late imports, whose own locks would stay held in the child for ever."""

import functools
import importlib
import os
import threading
from typing import Any

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def imported(name: str) -> Any:
    with lock:
        return importlib.import_module(name)
