"""The error that users read, and the import that reports a missing package as one."""

import importlib
import sys
from types import ModuleType


class DDiTError(RuntimeError):
    """A job cannot start or continue. The message gives the cause and the remedy."""


def import_optional(module_name: str, package_name: str = "") -> ModuleType:
    """Return a module that sampling does not need. `package_name` is its name for pip, where that differs."""
    try:
        return importlib.import_module(module_name)
    except Exception as error:  # a version conflict can raise anything
        package_name = package_name or module_name.partition(".")[0]
        raise DDiTError(
            f"This needs the package {package_name}, which did not load ({error}). "
            f'Sampling works without it. To install it, run: "{sys.executable}" -m pip install {package_name}'
        ) from error
