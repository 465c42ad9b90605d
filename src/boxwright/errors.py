"""The exceptions that reach a user as a plain message."""

import os
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names it and needs no traceback."""


class NewerFormatError(InputError):
    """A later release wrote this. It is not damaged, and must not be replaced."""


def require_format(name: object, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(
            f"{name}: has format {version}, but this Boxwright reads up to {newest}; upgrade it"
        )


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def switch(variable: str) -> bool | None:
    """An environment variable that is 0 or 1, or None if it is not set."""
    value = os.environ.get(variable, "")
    require(value in ("", "0", "1"), f"{variable} is {value!r}: expected 0 or 1")
    return value == "1" if value else None


def optional(package: str, extra: str) -> Any:
    """Import a package that comes with one of Boxwright's extras."""
    try:
        return import_module(package)
    except ImportError as error:
        remedy = f"install Boxwright with its {extra} extra, as in pip install '.[{extra}]'"
        raise InputError(f"{package} is missing ({error}); {remedy}") from None
