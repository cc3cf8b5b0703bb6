"""The optional packages, imported on first use."""

import re
from typing import Any

from rnnl.base.errors import Error
from rnnl.engines.system import forks


class MissingPackage(Error, ImportError):
    """An optional package is not installed, or is too old."""


def require(package: str, purpose: str) -> Any:
    try:
        return forks.imported(package)
    except ImportError as error:
        reason = "is not installed" if error.name == package else f"does not load ({error})"
        raise MissingPackage(f"{purpose} needs {package}, which {reason}: pip install {package}") from None


def release_of(package: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))


def require_release(package: Any, least: tuple[int, int], purpose: str, advice: str = "") -> None:
    if release_of(package) < least:
        name, wanted = package.__name__, ".".join(map(str, least))
        raise MissingPackage(f"{purpose} needs {name} {wanted} or later, and this is {package.__version__}{advice}")
