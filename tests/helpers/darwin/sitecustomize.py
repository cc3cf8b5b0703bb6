"""With this folder on PYTHONPATH, ``platform.system`` tells rnnl and its tests that this is macOS.

Other packages hear the truth, as they would look for libraries that are not here.
"""

import platform
import sys

_true_system = platform.system


def _system():
    asker = sys._getframe(1).f_globals.get("__name__", "")
    return "Darwin" if asker.startswith(("rnnl.", "helpers.", "test_")) else _true_system()


platform.system = _system
