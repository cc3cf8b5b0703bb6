"""The ``rnnl`` command."""

import sys

from rnnl import __version__
from rnnl.frontends.command.parser import execute


def main() -> int:
    return execute(sys.argv[1:], __version__)


if __name__ == "__main__":
    sys.exit(main())
