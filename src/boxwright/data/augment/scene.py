"""Random changes to a whole scene: mirror, rotation, scale and translation."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from boxwright.data.augment.images import ImagesConfig
from boxwright.data.objects import ObjectsConfig
from boxwright.errors import require
from boxwright.geometry import Array, Boxes, rotation_z
from boxwright.ops.cpu.compiling import kernel
from boxwright.settings import NonNegative, Positive, Settings, Share


class AugmentConfig(Settings, frozen=True):
    mirror_y: Share = 0.5
    mirror_x: Share = 0.0
    rotation: NonNegative = math.pi / 4
    scale: tuple[Positive, Positive] = (0.95, 1.05)
    translation: tuple[NonNegative, NonNegative, NonNegative] = (0.0, 0.0, 0.0)
    paste: dict[str, Annotated[int, Meta(ge=0, le=10_000)]] = {}  # noqa: RUF012 (msgspec copies it)
    paste_until: Share = 0.9
    paste_on_ground: bool = True
    objects: ObjectsConfig = ObjectsConfig()
    images: ImagesConfig = ImagesConfig()

    def __post_init__(self) -> None:
        require(self.scale[0] <= self.scale[1], "augment.scale is the least, then the greatest")


def random_move(config: AugmentConfig, rng: np.random.Generator) -> Array:
    """A (4, 4) similarity: a mirror, a turn about z, a scale and a shift."""
    signs = np.where(rng.random(3) < (config.mirror_x, config.mirror_y, 0), -1, 1)
    move = np.eye(4)
    scale = rng.uniform(*config.scale)
    move[:3, :3] = scale * rotation_z(rng.uniform(-config.rotation, config.rotation)) * signs
    move[:3, 3] = rng.normal(0, config.translation)
    return move


def move_boxes(boxes: Boxes, move: Array) -> Boxes:
    """The boxes and their velocities under a `random_move`."""
    geometry = _move(boxes.geometry, move)
    flat = move[:2, :2]
    geometry[:, 3:6] *= move[2, 2]
    x, y = flat @ [np.cos(geometry[:, 6]), np.sin(geometry[:, 6])]
    geometry[:, 6] = np.arctan2(y, x)
    velocities = None if boxes.velocities is None else boxes.velocities @ flat.T
    return replace(boxes, geometry=geometry, velocities=velocities)


def move_scene(
    points: Array, boxes: Boxes, config: AugmentConfig, rng: np.random.Generator
) -> tuple[Array, Boxes]:
    """Apply one random similarity to points, boxes and velocities. The inputs are left alone."""
    move = random_move(config, rng)
    return _move(points, move), move_boxes(boxes, move)


@kernel
def _move(rows: Array, move: Array) -> Array:
    """A copy of the rows with their first three columns transformed."""
    out = rows.copy()
    for i in range(len(rows)):
        x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
        for k in range(3):
            out[i, k] = move[k, 0] * x + move[k, 1] * y + move[k, 2] * z + move[k, 3]
    return out
