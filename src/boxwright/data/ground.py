"""Finding the ground in scans, and the motion that takes one ground to another."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from boxwright.data.dataset import Dataset
from boxwright.geometry import Array

SURVEYED = 16  # scans of a dataset
CLEAR_RISE = 0.3  # metres, by which two grounds must differ
MOST_TILT = math.radians(45)  # beyond which boxes that have only a yaw make no sense

_POINTS, _TRIES = 1000, 300
_REACH, _CELL = 30.0, 0.5  # metres. One point stands for each cell, so that area counts.
_ON, _UNDER = 0.12, 0.5  # metres from the plane
_LEAST_ON, _MOST_UNDER = 0.15, 0.1  # shares of the points
_LEAST_SPREAD = 1.0  # metres, as a deviation along the plane's narrower side


class Ground(NamedTuple):
    """The plane on which (x, y, z) · point + offset is 0. That unit normal points up."""

    x: float
    y: float
    z: float
    offset: float

    @classmethod
    def of(cls, coefficients: Array) -> Self:
        return cls(*(coefficients / np.linalg.norm(coefficients[:3])).tolist())

    @property
    def level(self) -> float:
        """Its z at the origin."""
        return -self.offset / self.z

    def heights(self, points: Array) -> Array:
        return points[:, :3] @ np.array(self[:3]) + self.offset

    def angle_to(self, other: "Ground") -> float:
        return math.acos(np.clip(np.dot(self[:3], other[:3]), -1, 1))

    def onto(self, other: "Ground") -> Array:
        """(4, 4): the least turn about the origin, and then a shift along the normal."""
        cross = np.cross(np.eye(3), np.cross(self[:3], other[:3]))
        move = np.eye(4)
        move[:3, :3] += cross + cross @ cross / (1 + np.dot(self[:3], other[:3]))
        move[:3, 3] = (self.offset - other.offset) * np.array(other[:3])
        return move


def ground_in(scan: Array) -> Ground | None:
    """A wide plane that holds much of the scan and has little under it, if there is one."""
    rng = np.random.default_rng(0)
    points = np.asarray(scan[:: len(scan) // 30_000 + 1, :3], float)
    points = points[(abs(points) < _REACH).all(axis=1)]
    # Counted from one of the points, the cells are the same at any height of the sensor.
    cells = ((points - points[:1]) / _CELL).round().astype(np.int64) @ [1, 1 << 10, 1 << 20]
    points = rng.permutation(points[np.unique(cells, return_index=True)[1]])[:_POINTS]
    if len(points) < 100:
        return None
    a, b, c = points[rng.integers(len(points), size=(3, 4 * _TRIES))]
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    tries = np.flatnonzero(abs(normals[:, 2]) > math.cos(MOST_TILT) * lengths + 1e-9)[:_TRIES]
    if not len(tries):
        return None
    normals = normals[tries] / np.copysign(lengths, normals[:, 2])[tries, None]
    heights = normals @ points.T - (normals * a[tries]).sum(1, keepdims=True)
    heights = heights[((abs(heights) < _ON).sum(1) - (heights < -2 * _ON).sum(1)).argmax()]
    for _ in range(3):
        near = points[abs(heights) < _ON]
        variances, axes = np.linalg.eigh(np.cov(near.T))
        normal = axes[:, 0] * np.copysign(1, axes[2, 0])
        ground = Ground.of(np.append(normal, -normal @ near.mean(0)))
        heights = ground.heights(points)
    is_wide = variances[1] > _LEAST_SPREAD**2 and ground.z > math.cos(MOST_TILT)
    is_floor = (heights < -_UNDER).mean() <= _MOST_UNDER
    return ground if is_wide and is_floor and (abs(heights) < _ON).mean() >= _LEAST_ON else None


def common_ground(found: Sequence[Ground | None]) -> Ground | None:
    """The median of some scans' grounds, if most of them have one near it."""
    planes = [ground for ground in found if ground]
    if not planes:
        return None
    median = Ground.of(np.median(planes, axis=0))
    near = [abs(p.offset - median.offset) < 0.5 and p.angle_to(median) < 0.06 for p in planes]
    return median if 2 * sum(near) > len(found) else None


def ground_of(dataset: Dataset) -> Ground | None:
    return common_ground([ground_in(frame.read_points(1)) for frame in dataset.sample(SURVEYED)])
