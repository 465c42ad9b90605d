"""Random changes to a whole scene: mirror, rotation, scale and translation."""

import math
from dataclasses import replace

import numpy as np

from boxwright.data.objects import ObjectsConfig
from boxwright.errors import require
from boxwright.geometry import Array, Boxes, rotation_z
from boxwright.ops.cpu import kernel
from boxwright.settings import Count, NonNegative, Positive, Settings, Share


class AugmentConfig(Settings, frozen=True):
    mirror_y: Share = 0.5
    mirror_x: Share = 0.0
    rotation: NonNegative = math.pi / 4
    scale: tuple[Positive, Positive] = (0.95, 1.05)
    translation: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 0.0)
    paste: dict[str, Count] = {}  # noqa: RUF012 (msgspec copies an empty default)
    paste_until: Share = 0.9
    paste_on_ground: bool = True
    objects: ObjectsConfig = ObjectsConfig()

    def __post_init__(self) -> None:
        require(self.scale[0] <= self.scale[1], "augment.scale is the least, then the greatest")


def move_scene(
    points: Array, boxes: Boxes, config: AugmentConfig, rng: np.random.Generator
) -> tuple[Array, Boxes]:
    """Apply one random similarity to points, boxes and velocities. The inputs are left alone."""
    signs = np.where(rng.random(3) < (config.mirror_x, config.mirror_y, 0), -1, 1)
    scale = rng.uniform(*config.scale)
    linear = scale * rotation_z(rng.uniform(-config.rotation, config.rotation)) * signs
    shift = rng.normal(0, config.translation)

    geometry = _move(boxes.geometry, linear, shift)
    geometry[:, 3:6] *= scale
    x, y = linear[:2, :2] @ [np.cos(geometry[:, 6]), np.sin(geometry[:, 6])]
    geometry[:, 6] = np.arctan2(y, x)
    velocities = None if boxes.velocities is None else boxes.velocities @ linear[:2, :2].T
    return _move(points, linear, shift), replace(boxes, geometry=geometry, velocities=velocities)


@kernel
def _move(rows: Array, linear: Array, shift: Array) -> Array:
    """A copy of the rows with their first three columns transformed."""
    out = rows.copy()
    for i in range(len(rows)):
        x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
        for k in range(3):
            out[i, k] = linear[k, 0] * x + linear[k, 1] * y + linear[k, 2] * z + shift[k]
    return out
