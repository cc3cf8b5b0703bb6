"""The optional packages, imported on first use."""

from typing import Any

from rnnl.cells.errors import Error
from rnnl.engines.runtime import forks


class MissingPackage(Error, ImportError):
    """An optional package is not installed."""


def require(package: str, purpose: str) -> Any:
    try:
        return forks.imported(package)
    except ImportError as error:
        reason = "is not installed" if error.name == package else f"does not load ({error})"
        raise MissingPackage(f"{purpose} needs {package}, which {reason}: pip install {package}") from None
