"""The one exception that stands for a user's mistake."""

from importlib import import_module
from typing import Any


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names it and needs no traceback."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def optional(package: str, extra: str) -> Any:
    """Import a package that comes with one of Boxwright's extras."""
    try:
        return import_module(package)
    except ImportError as error:
        remedy = f"install Boxwright with its {extra} extra, as in pip install '.[{extra}]'"
        raise InputError(f"{package} is missing ({error}); {remedy}") from None
