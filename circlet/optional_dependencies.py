"""Imports the libraries that come with circlet's extras."""

import importlib
from types import ModuleType

from circlet.errors import CircletError


def import_optional(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import `module_name`. If it is missing, raise an error with the command that installs `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise CircletError(f"{purpose} requires {module_name}: pip install 'circlet[{extra}]'") from None
