"""The base of every recipe section, and the kinds of value that recipes hold."""

from typing import Annotated

from msgspec import Meta, Struct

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
