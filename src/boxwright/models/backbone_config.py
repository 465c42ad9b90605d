"""The section of a recipe that chooses an image backbone."""

from typing import Annotated

from msgspec import Meta

from boxwright.settings import Settings


class BackboneConfig(Settings, frozen=True):
    # A model file names its backbone, so neither the name nor an option may be a path or a URL.
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")] = "resnet50"
    pretrained: bool = True
    weights: str = ""
    options: dict[str, bool | int | float | tuple[int, ...]] = {}  # noqa: RUF012
