"""All that depends on the operating system. ``base.System`` has the questions, and ``host`` answers them."""

import sys

from rnnl.engines.system.base import System
from rnnl.engines.system.linux import Linux
from rnnl.engines.system.macos import MacOS
from rnnl.engines.system.posix import Posix
from rnnl.engines.system.windows import Windows

_SYSTEMS: dict[str, type[System]] = {"linux": Linux, "darwin": MacOS, "win32": Windows}

host = _SYSTEMS.get(sys.platform, Posix)()
