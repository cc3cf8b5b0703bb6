"""What some tests need beyond the test extra. They skip without it, unless RNNL_TEST_ALL is set, as in CI."""

import os
import sys
from importlib import metadata
from pathlib import Path

import pytest


def _missing(what):
    (pytest.fail if os.environ.get("RNNL_TEST_ALL") else pytest.skip)(
        f"needs {what}, which scripts/setup-heavy installs"
    )


def package_file(package, name=""):
    """A file of an installed package, which is not imported."""
    try:
        return Path(metadata.distribution(package).locate_file(name))
    except metadata.PackageNotFoundError:
        _missing(package)


def speech_folder():
    folders = [Path(prefix, "share/pocketsphinx/test/data") for prefix in (sys.prefix, "/usr")]
    return next(filter(Path.is_dir, folders), None) or _missing("pocketsphinx-testdata")


def needs_release(package, least):
    """A mark for the test of a feature that says so when the package is older."""
    found = tuple(map(int, metadata.version(package).split(".")[:2]))
    return pytest.mark.skipif(found < least, reason=f"needs {package} {'.'.join(map(str, least))} or later")
