"""A spinning LiDAR."""

from typing import NamedTuple

import numpy as np

from boxwright.data.simulator.rays import cast
from boxwright.data.simulator.street import Street
from boxwright.geometry import Array, corners, wrap_angle

_RANGE_NOISE = 0.02  # metres


class Lidar(NamedTuple):
    azimuths: Array  # evenly spaced and rising
    elevations: Array
    max_range: float

    @property
    def rays(self) -> Array:
        """(azimuths, elevations, 3) unit directions in the sensor's frame."""
        flat = np.cos(self.elevations)
        turns = self.azimuths[:, None]
        parts = np.cos(turns) * flat, np.sin(turns) * flat, np.sin(self.elevations)
        return np.stack(np.broadcast_arrays(*parts), axis=-1)


# 64 beams like KITTI's, over the quarter turn ahead; and 32 like nuScenes', all around.
AHEAD = Lidar(
    np.radians(np.linspace(-45, 45, 500)),
    np.radians(np.r_[np.linspace(2, -8.33, 32), np.linspace(-8.83, -24.33, 32)]),
    80.0,
)
AROUND = Lidar(
    np.linspace(-np.pi, np.pi, 512, endpoint=False),
    np.radians(np.linspace(-30.67, 10.67, 32)),
    90.0,
)


class Scan(NamedTuple):
    points: Array  # (N, 4) float32: x, y, z, reflectance
    beams: Array  # (N,)
    counts: Array  # the points on each thing
    visibility: Array  # for each thing, the share of its rays that nothing else stopped


def scan(street: Street, rng: np.random.Generator, lidar: Lidar = AHEAD, tilt: float = 0) -> Scan:
    """From the street's origin, with the sensor turned about its x axis by `tilt` radians."""
    parts, rays, (cos, sin) = street.parts, lidar.rays, (np.cos(tilt), np.sin(tilt))
    level = rays @ np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
    rays = rays.reshape(-1, 3)
    views = views_of(street.boxes, lidar, margin=abs(tilt))
    hits = cast(level, street.ground, parts, street.boxes, views, rng.random(len(rays)))

    reflectances = np.array([thing.reflectance for thing in street.things])[parts.owners]
    shades = np.append(reflectances * parts.shades, rng.uniform(0.15, 0.35))
    reflectance = np.clip(shades[hits.parts] + rng.normal(0, 0.04, len(rays)), 0, 1)
    returned = rng.random(len(rays)) > 0.02 + np.square(np.square(hits.ranges / lidar.max_range))
    ranges = hits.ranges + rng.normal(0, _RANGE_NOISE, len(rays))
    points = np.column_stack([rays * ranges[:, None], reflectance])[returned].astype(np.float32)
    seen, counts = (
        np.bincount(parts.owners[hits.parts[(hits.parts >= 0) & among]], minlength=len(views))
        for among in (True, returned)
    )
    beams = np.flatnonzero(returned) % len(lidar.elevations)
    return Scan(points, beams, counts, seen / np.maximum(hits.aimed, 1))


def views_of(boxes: Array, lidar: Lidar, margin: float) -> Array:
    """The azimuths that each box spans, with all elevations."""
    x, y, _ = np.moveaxis(corners(boxes)[:, :4], -1, 0)
    middle = np.arctan2(boxes[:, 1:2], boxes[:, :1])
    step = np.diff(lidar.azimuths[:2])
    bearings = middle + wrap_angle(np.arctan2(y, x) - middle) - lidar.azimuths[0]
    ends = np.ceil(np.array([bearings.min(1) - margin, bearings.max(1) + margin]) / step)
    if len(lidar.azimuths) * step < 2 * np.pi - 1e-6:
        ends = ends.clip(0, len(lidar.azimuths))
    ends[1, np.hypot(*boxes[:, :2].T) - np.hypot(*boxes[:, 3:5].T) / 2 > lidar.max_range] = -1e9
    rows = np.zeros(len(boxes))
    return np.column_stack([ends[0], rows, ends[1], rows + len(lidar.elevations)]).astype(np.int64)
