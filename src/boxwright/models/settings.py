"""What the `model` section of every recipe tells the rest, without PyTorch."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from boxwright.geometry import Array
from boxwright.plugins import Part
from boxwright.settings import Settings

SCENE_KEYS = tuple(
    f"augment.{key}" for key in ("mirror_x", "mirror_y", "rotation", "scale", "translation")
)
IMAGE_KEYS = tuple(
    f"augment.images.{key}"
    for key in ("zoom", "mirror", "brightness", "contrast", "saturation", "hue")
)


class ModelSettings(Settings, frozen=True, kw_only=True, tag_field="kind"):
    """A subclass has its detector's name as its `tag`, and `classes` as a field or a property."""

    sensors: ClassVar[tuple[str, ...]]  # "lidar", "camera" or both. The first names a frame.
    # The keys of `data`, `augment` and `train` that it uses, beyond those that all detectors do.
    recipe_keys: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:

        @property
        def classes(self) -> tuple[str, ...]: ...

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def parts(self) -> dict[Part, str]:
        """Those that are chosen by name."""
        return {"detector": self.kind}

    @property
    def range_text(self) -> str:
        """For messages about what lies outside it."""
        return ""

    def holds(self, points: Array) -> Array:
        """(N, 3+) -> (N,) whether each is in range."""
        return np.ones(len(points), bool)

    def learns(self, boxes: Array) -> Array:
        """(N, 7) -> (N,) whether each is in range."""
        return self.holds(boxes)

    def require_used_keys(self) -> None:
        """Raise if one of its own keys is set that the others make idle."""
