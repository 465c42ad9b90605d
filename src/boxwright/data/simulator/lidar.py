"""A 64-beam LiDAR like KITTI's, cast against a street over the quarter turn ahead."""

from typing import NamedTuple

import numpy as np

from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, WHEEL
from boxwright.data.simulator.street import Street
from boxwright.geometry import Array, corners
from boxwright.ops.cpu import kernel

_ELEVATIONS = np.radians(np.r_[np.linspace(2, -8.33, 32), np.linspace(-8.83, -24.33, 32)])
_AZIMUTHS = np.radians(np.linspace(-45, 45, 500))
_RAYS = np.stack(
    np.broadcast_arrays(
        np.cos(_AZIMUTHS)[:, None] * np.cos(_ELEVATIONS),
        np.sin(_AZIMUTHS)[:, None] * np.cos(_ELEVATIONS),
        np.sin(_ELEVATIONS),
    ),
    axis=-1,
).reshape(-1, 3)
_MAX_RANGE = 80.0
_RANGE_NOISE = 0.02  # metres


class Scan(NamedTuple):
    points: Array  # (N, 4) float32: x, y, z, reflectance
    counts: Array  # the points on each thing
    visibility: Array  # for each thing, the share of its rays that nothing else stopped


def scan(street: Street, rng: np.random.Generator) -> Scan:
    things, parts = street.things, [part for thing in street.things for part in thing.parts]
    owners = np.repeat(np.arange(len(things)), [len(thing.parts) for thing in things])
    boxes = np.array([thing.box for thing in things])[owners]
    reflectances = np.array([thing.reflectance for thing in things])[owners]

    # Each part is a unit solid in a frame of its own, and only some azimuths can reach it.
    spans = np.array([(part.x, part.y, part.z) for part in parts]) - [[0], [0], [0.5]]
    halves = np.diff(spans)[..., 0] / 2 * boxes[:, 3:6]
    cos, sin, zero = np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), np.zeros(len(boxes))
    turns = np.column_stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1]).reshape(
        -1, 3, 3
    )
    origins = -(turns @ boxes[:, :3, None])[..., 0] - spans.mean(-1) * boxes[:, 3:6]
    x, y, _ = np.moveaxis(corners(boxes), -1, 0)
    bearings = np.arctan2(y, np.maximum(x, 1e-3))
    reach = np.searchsorted(_AZIMUTHS, [bearings.min(1), bearings.max(1)]).T * len(_ELEVATIONS)

    descent = _RAYS[:, 2] - (_RAYS[:, :2] * street.ground[:2]).sum(1)
    ranges = street.ground[2] / np.minimum(descent, -1e-9)
    struck, aimed = _cast(
        _RAYS,
        np.array([part.kind for part in parts]),
        np.array([(*part.taper, part.returns) for part in parts]),
        turns / halves[..., None],
        origins / halves,
        reach.copy(),
        owners,
        rng.random(len(_RAYS)),
        ranges,
    )

    shades = np.append(reflectances * [part.shade for part in parts], rng.uniform(0.15, 0.35))
    reflectance = np.clip(shades[struck] + rng.normal(0, 0.04, len(ranges)), 0, 1)
    returned = rng.random(len(ranges)) > 0.02 + (ranges / _MAX_RANGE) ** 4
    ranges += rng.normal(0, _RANGE_NOISE, len(ranges))
    points = np.column_stack([_RAYS * ranges[:, None], reflectance])[returned].astype(np.float32)
    seen, counts = (
        np.bincount(owners[struck[(struck >= 0) & among]], minlength=len(things))
        for among in (True, returned)
    )
    return Scan(points, counts, seen / np.maximum(aimed, 1))


@kernel
def _cast(
    rays: Array,
    kinds: Array,
    surfaces: Array,
    unit_from_world: Array,
    origins: Array,
    reach: Array,
    owners: Array,
    luck: Array,
    ranges: Array,
) -> tuple[Array, Array]:
    """Shorten `ranges` to the nearest part. Returns each ray's part, or -1 for the ground, and
    for each thing the number of rays that would strike it if it stood alone.
    """
    struck, last_owner = np.full(len(rays), -1), np.full(len(rays), -1)
    aimed = np.zeros(owners[-1] + 1, np.int64)
    for part in range(len(kinds)):
        m, o, owner = unit_from_world[part], origins[part], owners[part]
        for i in range(reach[part, 0], reach[part, 1]):
            if (luck[i] + 0.618 * owner) % 1 > surfaces[part, 2]:
                continue
            dx = m[0, 0] * rays[i, 0] + m[0, 1] * rays[i, 1]
            dy = m[1, 0] * rays[i, 0] + m[1, 1] * rays[i, 1]
            ray = o[0], o[1], o[2], dx, dy, m[2, 2] * rays[i, 2]
            near, far = _crossing(kinds[part], surfaces[part, 0], surfaces[part, 1], ray)
            if 0 < near < far:
                aimed[owner] += last_owner[i] != owner
                last_owner[i] = owner
                if near < ranges[i]:
                    ranges[i], struck[i] = near, part
    return struck, aimed


@kernel
def _crossing(
    kind: int, taper_x: float, taper_y: float, ray: tuple[float, ...]
) -> tuple[float, float]:
    """The distances at which a ray enters and leaves the unit solid; near >= far if it misses."""
    x, y, z, dx, dy, dz = ray
    if kind == WHEEL:
        y, z, dy, dz = z, y, dz, dy
    span = _clip(_clip((-np.inf, np.inf), z - 1, dz), -z - 1, -dz)
    if kind == BLOCK:
        for side in (-1, 1):
            span = _clip(span, side * x + taper_x * (z + 1) / 2 - 1, side * dx + taper_x * dz / 2)
            span = _clip(span, side * y + taper_y * (z + 1) / 2 - 1, side * dy + taper_y * dz / 2)
        return span
    if kind != ELLIPSOID:
        z = dz = 0.0
    a, b = dx * dx + dy * dy + dz * dz, x * dx + y * dy + z * dz
    root = np.sqrt(max(b * b - a * (x * x + y * y + z * z - 1), 0.0))
    return max(span[0], (-b - root) / a), min(span[1], (-b + root) / a)


@kernel
def _clip(span: tuple[float, float], value: float, slope: float) -> tuple[float, float]:
    """The part of the span where value + slope * t <= 0."""
    if slope < 0:
        return max(span[0], -value / slope), span[1]
    return span[0], min(span[1], -value / (slope + 1e-300))
