"""The one exception that stands for a user's mistake."""


class InputError(ValueError):
    """A file, setting or argument is wrong. The message names it and needs no traceback."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)
