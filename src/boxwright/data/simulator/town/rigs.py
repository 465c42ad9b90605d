"""Scanning a town with a random LiDAR on a random mount."""

from typing import NamedTuple

import numpy as np

from boxwright.data.simulator.lidar import Lidar, views_of
from boxwright.data.simulator.rays import cast
from boxwright.data.simulator.street import Street
from boxwright.data.simulator.town.plan import REACH
from boxwright.data.simulator.town.scenery import LEAFY
from boxwright.geometry import Array, Boxes

CLASSES = "Car", "Pedestrian", "Cyclist", "Truck"
GROUND = -1.73  # its z under the origin, whatever the sensor's height
_LEAST_POINTS = 4  # on a labelled thing

# Each kind's share, its beams, and its lowest and highest elevation in degrees.
_SPINNING = (
    (0.08, 16, -15, 15),
    (0.15, 32, -30.7, 10.7),
    (0.14, 32, -25, 3),
    (0.16, 40, -25, 12),
    (0.25, 64, -24.8, 2),
    (0.1, 64, -22.5, 22.5),
    (0.12, 128, -25, 15),
)


class Rig(NamedTuple):
    lidar: Lidar
    height: float
    is_scattered: bool  # as a solid-state sensor's rays are, in place of lying on rings


def random_rig(rng: np.random.Generator) -> Rig:
    _, beams, low, high = _SPINNING[rng.choice(len(_SPINNING), p=[kind[0] for kind in _SPINNING])]
    heights = rng.uniform(1.55, 2.3), rng.uniform(0.4, 1.5), rng.uniform(2.3, 6)
    height = float(rng.choice(heights, p=[0.78, 0.1, 0.12]))
    steps = np.linspace(-1, 1, beams)
    steps += rng.choice([0, 0.35, 0.7]) * (steps**3 - steps)  # many crowd towards the horizon
    horizon = (
        np.clip(-1.5, low + 8, high - 3.5)
        if steps[1] - steps[0] > 2.01 / (beams - 1)
        else (low + high) / 2
    )
    elevations = np.interp(steps, [-1, 0, 1], [low, horizon, high]) - 3 * max(height - 2.3, 0)
    elevations = np.sort(elevations + rng.normal(0, 0.04, beams))
    is_scattered = rng.random() < 0.06
    view = rng.uniform(70, 180) if is_scattered or rng.random() < 0.06 else 360
    columns = int(view / rng.uniform(0.16 if beams < 128 else 0.3, 0.36))
    azimuths = np.radians(np.linspace(-view / 2, view / 2, columns, endpoint=False))
    return Rig(Lidar(azimuths, np.radians(elevations), rng.uniform(60, 160)), height, is_scattered)


def scanned(town: Street, rig: Rig, rng: np.random.Generator) -> tuple[Array, Boxes]:
    """(N, 3) points and their labels, on ground that rolls about z = GROUND."""
    lidar, parts = rig.lidar, town.parts
    boxes, rays = town.boxes - [0, 0, rig.height, 0, 0, 0, 0], lidar.rays
    rays += rng.normal(0, 0.003 if rig.is_scattered else 0.0003, rays.shape)
    ground, luck = np.array([0, 0, -rig.height]), rng.random(rays.size // 3)
    hits = cast(rays, ground, parts, boxes, _views(boxes, lidar), luck)
    near = np.flatnonzero(hits.ranges < REACH)
    ranges, owners = hits.ranges[near], np.append(parts.owners, -1)[hits.parts[near]]

    # Faint returns are lost: dark paint far away, and asphalt at a glancing angle.
    names = np.array([thing.name for thing in town.things] + ["road"])
    shines = np.array([thing.reflectance for thing in town.things] + [0])[owners]
    is_floor = np.isin(names, ["road", "pavement"])[owners]
    shines[is_floor] = rng.uniform(0.3, 3) * rig.height / ranges[is_floor]
    faintness = (ranges / lidar.max_range) ** 2 / (2.5 * shines)
    lost = (
        rng.uniform(0, 0.1)
        + 0.8 * np.clip(1 - shines / 0.12, 0, 1) * ~is_floor
        + faintness**2 / (1 + faintness**2)
    )
    kept = rng.random(len(near)) > lost
    ranges, owners, near = ranges[kept], owners[kept], near[kept]

    is_leafy = (names == LEAFY)[owners]
    ranges += is_leafy * rng.exponential(rng.uniform(0.06, 0.35), len(near))
    ranges += rng.normal(0, rng.uniform(0.008, 0.035), len(near))
    ranges += (rng.random(len(near)) < 0.004) * rng.normal(0, 0.6, len(near))  # from two surfaces
    points = rays.reshape(-1, 3)[near] * ranges[:, None]
    points[:, 2] = np.maximum(points[:, 2], -rig.height - 0.08) + rig.height

    counts = np.bincount(owners[owners >= 0], minlength=len(boxes))
    labelled = np.isin(names[:-1], CLASSES) & (counts >= _LEAST_POINTS)
    geometry = town.boxes[labelled]
    relief = _relief(rng, np.vstack([points[:, :2], geometry[:, :2]]))
    points[:, 2] += relief[: len(points)]
    geometry[:, 2] += relief[len(points) :]
    labels = [CLASSES.index(name) for name in names[:-1][labelled]]
    return points.astype(np.float32), Boxes(geometry, np.array(labels, np.int64), CLASSES)


def _views(boxes: Array, lidar: Lidar) -> Array:
    """Only the beams between a box's lowest and highest corner can reach it."""
    views, margin = views_of(boxes, lidar, margin=0.01), 0.01
    reach, radius = np.hypot(*boxes[:, :2].T), np.hypot(*boxes[:, 3:5].T) / 2
    distances = np.stack([np.maximum(reach - radius, 0), reach + radius])
    views[:, 1] = lidar.elevations.searchsorted(
        np.arctan2(boxes[:, 2] - boxes[:, 5] / 2, distances).min(0) - margin
    )
    views[:, 3] = lidar.elevations.searchsorted(
        np.arctan2(boxes[:, 2] + boxes[:, 5] / 2, distances).max(0) + margin
    )
    return views


def _relief(rng: np.random.Generator, places: Array) -> Array:
    """The ground's z: what levelling leaves of a rise and a tilt, and then hills and ruts."""
    places = places.astype(np.float32)
    heights = GROUND + rng.normal(0, 0.12) + places @ rng.normal(0, rng.uniform(0.003, 0.028), 2)
    for wavelength, most in (200, 1.0), (70, 0.25), (20, 0.06), (5, 0.015):
        turn, phase = rng.uniform(0, 2 * np.pi, 2)
        wave = np.array([np.cos(turn), np.sin(turn)], np.float32) * (2 * np.pi / wavelength)
        heights += rng.uniform(0, most) * (
            np.sin(places @ wave + np.float32(phase)) - np.sin(phase)
        )
    return heights
