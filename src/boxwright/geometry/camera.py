"""A calibrated pinhole camera."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from boxwright.geometry.boxes import BOX_EDGES
from boxwright.geometry.transforms import Array, transform_points

_NEAR = 0.1  # metres; box edges are cut here before they are projected


@dataclass(frozen=True, eq=False)
class Camera:
    """The camera frame has x right, y down and z forward."""

    image_from_cam: Array  # (3, 4), the fourth column included
    cam_from_lidar: Array  # (4, 4)
    size: tuple[int, int]  # width and height in pixels
    image: Path | None = None

    @property
    def image_from_lidar(self) -> Array:
        """(3, 4): a point -> (u * depth, v * depth, depth)."""
        return self.image_from_cam @ self.cam_from_lidar

    def sees(self, points: Array) -> Array:
        """(N, 3+) LiDAR-frame points -> (N,) whether each falls inside the image."""
        x, y, z = np.ascontiguousarray(points[:, :3].T, np.float32)
        matrix = self.image_from_lidar.astype(np.float32)
        u, v, depth = (a * x + b * y + c * z + d for a, b, c, d in matrix)
        width, height = self.size
        return (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)

    def outlines(self, corners: Array) -> Array:
        """(N, 8, 3) LiDAR-frame box corners -> (N, 4) left, top, right, bottom, not clipped.

        Only the part of a box in front of the camera counts. With none, right < left.
        """
        projected = transform_points(self.image_from_lidar, corners)
        start, end = projected[:, BOX_EDGES[:, 0]], projected[:, BOX_EDGES[:, 1]]
        crosses = (start[..., 2] < _NEAR) != (end[..., 2] < _NEAR)
        share = (_NEAR - start[..., 2]) / np.where(crosses, end[..., 2] - start[..., 2], 1)
        points = np.concatenate([projected, start + share[..., None] * (end - start)], axis=1)
        ahead = np.concatenate([projected[..., 2] >= _NEAR, crosses], axis=1)[..., None]
        pixels = points[..., :2] / np.maximum(points[..., 2:], _NEAR)
        low = pixels.min(axis=1, where=ahead, initial=np.inf)
        return np.hstack([low, pixels.max(axis=1, where=ahead, initial=-np.inf)])

    def clip(self, outlines: Array) -> Array:
        """Cut (N, 4) outlines to the image. One that lies outside it ends up with no area."""
        return np.clip(outlines, 0, np.tile(self.size, 2) - 1)
