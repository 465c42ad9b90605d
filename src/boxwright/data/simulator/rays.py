"""Casting a grid of rays from a sensor at the origin against solids and the ground."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, WHEEL, Thing
from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel


class Parts(NamedTuple):
    """The solids of some things, one row each, thing by thing."""

    owners: Array
    kinds: Array
    spans: Array  # (N, 3, 2) fractions of the owner's box, about its centre
    surfaces: Array  # (N, 3): the two tapers, and the share of LiDAR rays that come back
    shades: Array

    @classmethod
    def of(cls, things: Sequence[Thing]) -> "Parts":
        parts = [part for thing in things for part in thing.parts]
        return cls(
            np.repeat(np.arange(len(things)), [len(thing.parts) for thing in things]),
            np.array([part.kind for part in parts]),
            np.array([(part.x, part.y, part.z) for part in parts]) - [[0], [0], [0.5]],
            np.array([(*part.taper, part.returns) for part in parts]),
            np.array([part.shade for part in parts]),
        )


class Hits(NamedTuple):
    """Rays are numbered column by column."""

    ranges: Array  # in lengths of the ray
    parts: Array  # the part that each ray struck, or -1 for the ground and the sky
    spots: Array  # (rays, 3) where it struck, in the frame in which that part is a unit solid
    aimed: Array  # for each thing, the rays that would strike it if it stood alone


@kernel
def cast(rays: Array, ground: Array, parts: Parts, boxes: Array, views: Array, luck: Array) -> Hits:
    """(columns, rows, 3) rays against (N, 7) boxes and the plane z = ground @ (x, y, 1).

    `views` (N, 4) are the first column and row that can reach each thing and those after the last;
    columns wrap around. A ray passes through a surface that returns less than its `luck`.
    """
    columns, rows, _ = rays.shape
    rays = rays.reshape(-1, 3)
    count = columns * rows
    ranges = np.empty(count)
    struck = np.full(count, -1)
    spots = np.empty((count, 3), np.float32)
    for i in range(count):
        descent = rays[i, 2] - (rays[i, 0] * ground[0] + rays[i, 1] * ground[1])
        ranges[i] = ground[2] / min(descent, -1e-9)
    last_owner = np.full(count, -1, np.int32)
    aimed = np.zeros(len(boxes), np.int64)
    for part, owner in enumerate(parts.owners):
        if views[owner, 0] >= views[owner, 2]:
            continue
        x, y, z, length, width, height, yaw = boxes[owner]
        (x0, x1), (y0, y1), (z0, z1) = parts.spans[part]
        taper_x, taper_y, returns = parts.surfaces[part]
        cos = np.cos(yaw)
        sin = np.sin(yaw)
        kind = parts.kinds[part]
        sx, sy, sz = 2 / (x1 - x0) / length, 2 / (y1 - y0) / width, 2 / (z1 - z0) / height
        ox = -(cos * x + sin * y + (x0 + x1) / 2 * length) * sx
        oy = -(cos * y - sin * x + (y0 + y1) / 2 * width) * sy
        oz = -(z + (z0 + z1) / 2 * height) * sz
        for column in range(views[owner, 0], views[owner, 2]):
            first = column % columns * rows
            for i in range(first + views[owner, 1], first + views[owner, 3]):
                if returns < 1 and len(luck) and (luck[i] + 0.618 * owner) % 1 > returns:
                    continue
                dx = (cos * rays[i, 0] + sin * rays[i, 1]) * sx
                dy, dz = (cos * rays[i, 1] - sin * rays[i, 0]) * sy, rays[i, 2] * sz
                near, far = _crossing(kind, taper_x, taper_y, (ox, oy, oz, dx, dy, dz))
                if 0 < near < far:
                    aimed[owner] += last_owner[i] != owner
                    last_owner[i] = owner
                    if near < ranges[i]:
                        ranges[i], struck[i] = near, part
                        spots[i, 0], spots[i, 1] = ox + near * dx, oy + near * dy
                        spots[i, 2] = oz + near * dz
    return Hits(ranges, struck, spots, aimed)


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
