"""The base of every recipe section, and the kinds of value that recipes hold."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from boxwright.errors import InputError

# The upper limits are far above any use; they also keep out infinity.
Count = Annotated[int, Meta(ge=0, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=10**9)]
Real = Annotated[float, Meta(ge=-1e9, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Width = Annotated[int, Meta(ge=1, le=4096)]  # channels, or a stride
Depth = Annotated[int, Meta(ge=1, le=64)]  # layers, or other repeated parts
Sizes = Annotated[tuple[Width, ...], Meta(min_length=1, max_length=16)]
Names = Annotated[tuple[Annotated[str, Meta(pattern=r"^\S+( \S+)*\Z")], ...], Meta(min_length=1)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """A typed record in which a misspelt key is an error."""


def explained_key(error: msgspec.ValidationError, within: str = "") -> str:
    """The message, in terms of the keys that the user wrote."""
    message, _, place = str(error).partition(" - at `$.")
    if isinstance(error.__cause__, InputError):
        return message
    section = f"{within}.{place.rstrip('`')}".strip(".")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", message):
        key = f"{section}.{field[2]}".lstrip(".")
        problem = "unknown" if "unknown" in field[1] else "missing"
        return f"{problem} key {key}; `boxwright recipes NAME` prints a recipe with every key"
    return f"{section}: {message}"
