"""All that depends on the operating system. ``base.System`` has the questions, and ``host`` answers them."""

import sys

from rnnl.engines.runtime.system.base import System
from rnnl.engines.runtime.system.linux import Linux
from rnnl.engines.runtime.system.macos import MacOS
from rnnl.engines.runtime.system.posix import Posix
from rnnl.engines.runtime.system.windows import Windows

_SYSTEMS: dict[str, type[System]] = {"linux": Linux, "darwin": MacOS, "win32": Windows}

host = _SYSTEMS.get(sys.platform, Posix)()
