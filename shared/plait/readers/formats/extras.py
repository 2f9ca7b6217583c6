"""The libraries of the extra `data`. Each is imported only when its format is read."""

from importlib import import_module
from typing import Any

from plait.errors import DataError


def import_library(module: str, where: str) -> Any:
    """A library's module, or an error with the command that installs it."""
    try:
        return import_module(module)
    except ImportError:
        package = module.replace("_", "-")
        raise DataError(
            f"{where}: reading this format needs a package that is not installed; "
            f"run `pip install {package}` where the file is read"
        ) from None
