"""The part of a recipe that chooses an image backbone."""

from typing import Annotated

from msgspec import Meta

from boxwright.errors import require
from boxwright.settings import Settings

Side = Annotated[int, Meta(ge=32, le=8192)]  # of an image, in pixels


class BackboneConfig(Settings, frozen=True):
    # A model file names its backbone, so neither the name nor an option may be a path or a URL.
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")] = "resnet50"
    pretrained: bool = True
    weights: str = ""
    options: dict[str, bool | int | float | tuple[int, ...]] = {}  # noqa: RUF012


def check_strides(strides: tuple[int, ...], image_size: tuple[int, int]) -> None:
    require(
        list(strides) == sorted(set(strides)) and not any(s % strides[0] for s in strides),
        "model.strides must rise, in multiples of the first",
    )
    require(
        not any(side % stride for side in image_size for stride in strides),
        f"model.image_size must be in multiples of every stride, such as {strides[-1]}",
    )
