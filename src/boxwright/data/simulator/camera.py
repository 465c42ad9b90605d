"""A colour camera. Each class has its own colours, things are light in front and red behind, and
the chequered ground, the shadows and the haze show how far away they stand.
"""

from functools import lru_cache

import numpy as np

from boxwright.data.simulator.rays import Hits, Parts, cast
from boxwright.data.simulator.shapes import BLOCK, POST, WHEEL
from boxwright.data.simulator.street import Street
from boxwright.geometry import Array, Camera, corners
from boxwright.ops.cpu.compiling import kernel

_SUN = np.array([0.48, 0.32, 0.82])
_SKY, _FRONT, _BACK = (0.72, 0.8, 0.9), (1.0, 1.0, 0.75), (0.9, 0.05, 0.05)
_HAZE = 250.0  # metres, at which half of a colour is the sky's
_TILE = 4.0  # metres


def render(street: Street, camera: Camera, ground_shift: Array, rng: np.random.Generator) -> Array:
    """(height, width, 3) bytes. `ground_shift` is the street's origin on the ground's pattern."""
    eye = -np.linalg.solve(camera.image_from_lidar[:, :3], camera.image_from_lidar[:, 3])
    boxes = street.boxes - np.pad(eye, (0, 4))
    ground = street.ground.copy()
    ground[2] += ground[:2] @ eye[:2] - eye[2]
    rays = _rays(camera.image_from_cam.tobytes(), camera.size) @ camera.cam_from_lidar[:3, :3]
    outlines = np.ceil(camera.outlines(corners(street.boxes)))
    views = outlines.clip(0, np.tile(camera.size, 2)).astype(np.int64)
    hits = cast(rays, ground, street.parts, boxes, views, np.empty(0))
    paints = np.array([(*thing.colour, thing.has_ends) for thing in street.things])
    light = rng.uniform(0.85, 1.1)
    grain = rng.integers(0, 7, len(hits.ranges), np.uint8)
    return _shade(
        rays, hits, street.parts, boxes, views, paints, ground_shift + eye[:2], light, grain
    )


@lru_cache(maxsize=8)
def _rays(image_from_cam: bytes, size: tuple[int, int]) -> Array:
    """(width, height, 3) unit directions through the pixels' centres, in the camera's frame."""
    pixels = np.dstack([*np.indices(size), np.ones(size)])
    rays = pixels @ np.linalg.inv(np.frombuffer(image_from_cam).reshape(3, 4)[:, :3]).T
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


@kernel
def _shade(
    rays: Array,
    hits: Hits,
    parts: Parts,
    boxes: Array,
    views: Array,
    paints: Array,
    ground_shift: Array,
    light: float,
    grain: Array,
) -> Array:
    width, height, _ = rays.shape
    shadowed = _shadows(rays, hits, boxes, views)
    image = np.empty((height, width, 3), np.uint8)
    cosines = np.cos(boxes[:, 6])
    sines = np.sin(boxes[:, 6])
    for u in range(width):
        for v in range(height):
            i = u * height + v
            part, distance = hits.parts[i], hits.ranges[i]
            if part < 0:
                x = np.floor((rays[u, v, 0] * distance + ground_shift[0]) / _TILE)
                y = np.floor((rays[u, v, 1] * distance + ground_shift[1]) / _TILE)
                colour, lit = (0.36, 0.36, 0.37), (1 + 0.12 * (int(x + y) & 1)) / (1 + shadowed[i])
            else:
                owner, spot = parts.owners[part], hits.spots[i]
                nx, ny, nz = _normal(parts.kinds[part], spot[0], spot[1], spot[2])
                cos, sin = cosines[owner], sines[owner]
                sun = (cos * nx - sin * ny) * _SUN[0] + (sin * nx + cos * ny) * _SUN[1]
                lit = (0.72 + 0.3 * (sun + nz * _SUN[2])) * parts.shades[part]
                colour = paints[owner, 0], paints[owner, 1], paints[owner, 2]
                low, high = parts.spans[part, 2, 0], parts.spans[part, 2, 1]
                level = low + (high - low) * (spot[2] + 1) / 2
                if paints[owner, 3] and abs(nx) > 0.7 and abs(level + 0.08) < 0.14:
                    colour, lit = _FRONT if nx > 0 else _BACK, 1.0
            haze = distance / (distance + _HAZE)
            for k in range(3):
                value = light * (colour[k] * lit * (1 - haze) + _SKY[k] * haze)
                image[v, u, k] = min(248 * value + grain[i], 255)
    return image


@kernel
def _shadows(rays: Array, hits: Hits, boxes: Array, views: Array) -> Array:
    """Whether each ray ends on the ground under a box."""
    height = rays.shape[1]
    shadowed = np.zeros(len(hits.ranges), np.bool_)
    for k, (x, y, _, length, width, _, yaw) in enumerate(boxes):
        cos = np.cos(yaw)
        sin = np.sin(yaw)
        for u in range(views[k, 0], views[k, 2]):
            for v in range(views[k, 1], views[k, 3]):
                if hits.parts[u * height + v] < 0:
                    distance = hits.ranges[u * height + v]
                    dx, dy = rays[u, v, 0] * distance - x, rays[u, v, 1] * distance - y
                    along, across = abs(cos * dx + sin * dy), abs(cos * dy - sin * dx)
                    shadowed[u * height + v] |= (along < length / 2) & (across < width / 2)
    return shadowed


@kernel
def _normal(kind: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Roughly the outward direction at a spot on a unit solid."""
    x, y, z = np.float64(x), np.float64(y), np.float64(z)
    if kind == WHEEL:
        return 0.0, np.sign(y), 0.0
    if kind in (BLOCK, POST) and z > 0.999:
        return 0.0, 0.0, 1.0
    if kind == BLOCK:
        return (np.sign(x), 0.0, 0.0) if abs(x) > abs(y) else (0.0, np.sign(y), 0.0)
    return x, y, 0.0 if kind == POST else z
