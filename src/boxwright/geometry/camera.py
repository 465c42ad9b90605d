"""A calibrated pinhole camera."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from boxwright.errors import require
from boxwright.geometry.boxes import BOX_EDGES, wrap_angle
from boxwright.geometry.transforms import Array, as_array, as_matrix, as_pose, transform_points

_NEAR = 0.1  # metres; box edges are cut here before they are projected


@dataclass(frozen=True, eq=False)
class Camera:
    """The camera frame has x right, y down and z forward."""

    image_from_cam: Array  # (3, 4), the fourth column included
    cam_from_lidar: Array  # (4, 4)
    size: tuple[int, int]  # width and height in pixels
    image: Path | Array | None = None  # a file, or (height, width, 3) RGB bytes

    def __post_init__(self) -> None:
        lens = as_matrix(self.image_from_cam, "image_from_cam", (3, 4), (3, 3))
        image = self.image
        size = as_array(self.size, "a camera's size")
        require(size.shape == (2,), "a camera's size is its width and height")
        if image is not None:
            is_file = isinstance(image, str | PathLike)
            image = Path(image) if is_file else as_array(image, "an image")  # type: ignore[arg-type]
        vars(self).update(
            image_from_cam=lens if lens.shape == (3, 4) else np.pad(lens, ((0, 0), (0, 1))),
            cam_from_lidar=as_pose(self.cam_from_lidar, "cam_from_lidar"),
            size=(int(size[0]), int(size[1])),
            image=image,
        )

    @property
    def is_placeholder(self) -> bool:
        """A dataset with no camera may fill its calibration with identity matrices."""
        return bool(abs(self.cam_from_lidar[:3, :3] - np.eye(3)).max() < 1e-6)

    @property
    def image_from_lidar(self) -> Array:
        """(3, 4): a point -> (u * depth, v * depth, depth)."""
        return self.image_from_cam @ self.cam_from_lidar

    def boxes_to_camera(self, boxes: Array) -> Array:
        """(N, 7) LiDAR-frame boxes -> camera boxes, as KITTI has them.

        Those are the bottom face's centre, length, height, width, and the rotation about y. A box
        stands along the LiDAR's z, however the camera is pitched.
        """
        bases = transform_points(self.cam_from_lidar, boxes[:, :3] - boxes[:, 5:6] * [0, 0, 0.5])
        return np.column_stack([bases, boxes[:, [3, 5, 4]], wrap_angle(self._right - boxes[:, 6])])

    def boxes_from_camera(self, boxes: Array) -> Array:
        """The exact inverse of `boxes_to_camera`."""
        bases = transform_points(np.linalg.inv(self.cam_from_lidar), boxes[:, :3])
        centres = bases + boxes[:, 4:5] * [0, 0, 0.5]
        yaws = wrap_angle(self._right - boxes[:, 6])
        return np.column_stack([centres, boxes[:, [3, 5, 4]], yaws])

    @property
    def _right(self) -> float:
        """The yaw of the camera's x axis. For a placeholder, it is that of KITTI's rig."""
        x, y = (0, -1) if self.is_placeholder else self.cam_from_lidar[0, :2]
        return float(np.arctan2(y, x))

    def sees(self, points: Array) -> Array:
        """(N, 3+) LiDAR-frame points -> (N,) whether each falls inside the image."""
        x, y, z = np.ascontiguousarray(points[:, :3].T, np.float32)
        matrix = self.image_from_lidar.astype(np.float32)
        u, v, depth = (a * x + b * y + c * z + d for a, b, c, d in matrix)
        width, height = self.size
        return (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)

    def segments(self, ends: Array) -> Array:
        """(..., 2, 3) LiDAR-frame line segments -> (..., 2, 2) pixels, not clipped.

        Only the part in front of the camera counts. With none, the result is NaN.
        """
        ends = transform_points(self.image_from_lidar, ends)
        others = ends[..., ::-1, :]
        behind = ends[..., 2:] < _NEAR
        both = (ends[..., 2:] < _NEAR).all(-2, keepdims=True)
        span = np.where(behind & ~both, others[..., 2:] - ends[..., 2:], 1)
        ends = ends + behind * (_NEAR - ends[..., 2:]) / span * (others - ends)
        return np.where(both, np.nan, ends[..., :2] / np.maximum(ends[..., 2:], _NEAR))

    def outlines(self, corners: Array) -> Array:
        """(N, 8, 3) LiDAR-frame box corners -> (N, 4) left, top, right, bottom, not clipped.

        Only the part of a box in front of the camera counts. With none, right < left.
        """
        pixels = self.segments(corners[:, BOX_EDGES]).reshape(-1, 2 * len(BOX_EDGES), 2)
        low = np.fmin.reduce(pixels, axis=1, initial=np.inf)
        return np.hstack([low, np.fmax.reduce(pixels, axis=1, initial=-np.inf)])

    def clip(self, outlines: Array) -> Array:
        """Cut (N, 4) outlines to the image. One that lies outside it ends up with no area."""
        return np.clip(outlines, 0, np.tile(self.size, 2) - 1)


def mirrored_projection(image_from_cam: Array, width: int) -> Array:
    """The (3, 4) matrix for an image mirrored left to right, and a scene with x negated."""
    return np.array([[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]]) @ image_from_cam * [-1, 1, 1, 1]


def mirrored_boxes(boxes: Array) -> Array:
    """(N, 7) camera boxes with x negated. Each still faces its own front."""
    return np.column_stack([-boxes[:, 0], boxes[:, 1:6], wrap_angle(np.pi - boxes[:, 6])])
