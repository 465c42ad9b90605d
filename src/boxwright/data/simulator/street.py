"""Laying out a random street around the sensor."""

from dataclasses import dataclass

import numpy as np

from boxwright import ops
from boxwright.data.simulator.shapes import SHAPES, Part
from boxwright.geometry import Array, rotation_z

SENSOR_HEIGHT = 1.73
_REACH = 64.0  # metres of street ahead

# Least and greatest length, width and height.
_SIZES = {
    "Car": ((3.4, 1.5, 1.38), (4.7, 1.8, 1.68)),
    "Van": ((4.7, 1.8, 1.9), (5.6, 2.0, 2.4)),
    "Truck": ((7.0, 2.3, 2.9), (10.0, 2.6, 3.6)),
    "Pedestrian": ((0.6, 0.5, 1.55), (1.0, 0.75, 1.92)),
    "Cyclist": ((1.6, 0.5, 1.6), (1.9, 0.7, 1.85)),
    "block": ((0.5, 0.5, 0.7), (2.5, 1.2, 1.6)),
    "fence": ((3.0, 0.1, 0.8), (9.0, 0.5, 1.8)),
    "pole": ((0.1, 0.1, 1.0), (0.25, 0.25, 6.0)),
    "bush": ((0.8, 0.8, 0.6), (3.5, 2.0, 1.9)),
    "tree": ((2.5, 2.5, 5.0), (4.0, 4.0, 8.0)),
}


@dataclass(frozen=True, eq=False)
class Thing:
    name: str
    box: Array  # (7,)
    parts: list[Part]
    reflectance: float


@dataclass(frozen=True, eq=False)
class Street:
    ground: Array  # the ground's height is ground @ (x, y, 1)
    things: list[Thing]


def random_street(rng: np.random.Generator) -> Street:
    """A road with kerbs, walls, clutter and traffic, in the frame of a sensor driving on it."""
    builder = _Builder(rng)
    for side in (-1, 1):
        kerb, pavement = rng.uniform(4.0, 8.5), rng.uniform(2.5, 9.0)
        _line_with_walls(builder, side * (kerb + pavement))
        _park_along(builder, side, kerb, pavement)
        for name, mean in {"block": 2, "fence": 1, "pole": 4, "bush": 3, "tree": 2}.items():
            for _ in range(rng.poisson(mean)):
                builder.scatter(
                    name, side * (kerb + rng.uniform(0.4, pavement)), rng.normal(0, 0.1)
                )
        for _ in range(rng.poisson(2)):
            builder.scatter(
                "Pedestrian", side * rng.uniform(2, kerb + 2), rng.uniform(0, 2 * np.pi)
            )
        forwards = np.pi * (side > 0)  # traffic keeps to the right
        for _ in range(rng.poisson(1.2)):
            builder.scatter("Cyclist", side * rng.uniform(1, kerb - 1), rng.normal(forwards, 0.15))
        for _ in range(rng.poisson(2)):
            yaw = rng.normal(forwards, 0.05) if rng.random() < 0.8 else rng.uniform(0, 2 * np.pi)
            builder.scatter(builder.vehicle(), side * rng.uniform(0, kerb - 2.5), yaw)
        builder.add("block", _REACH / 2, side * (kerb + 0.15), 0, (_REACH, 0.3, 0.12), alone=False)
    return Street(builder.ground, builder.things)


def _line_with_walls(builder: "_Builder", across: float) -> None:
    rng, along = builder.rng, 0.0
    while along < _REACH:
        size = rng.uniform((8, 6, 3), (25, 10, 12))
        setback = np.sign(across) * (size[1] / 2 + rng.uniform(0, 3))
        builder.add("block", along + size[0] / 2, across + setback, 0, tuple(size))
        along += size[0] + 0.1 + rng.exponential(5)


def _park_along(builder: "_Builder", side: int, kerb: float, pavement: float) -> None:
    rng = builder.rng
    in_bays = pavement > 6 and rng.random() < 0.5
    along, gap = rng.uniform(2, 10), rng.uniform(3, 18)
    while along < _REACH:
        across = side * (kerb + 3 if in_bays else kerb - 1.1) + rng.normal(0, 0.1)
        yaw = np.pi * (rng.integers(2) + in_bays / 2) + rng.normal(0, 0.05)
        builder.add(builder.vehicle(), along, across, yaw)
        along += (2.8 if in_bays else 5.5) + rng.exponential(gap)


class _Builder:
    """Places things by their distance along and across the road, where there is room."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.heading = rng, rng.normal(0, 0.12)
        self.ground = np.array([*rng.normal(0, 0.007, 2), -SENSOR_HEIGHT])
        self.things: list[Thing] = []
        self._taken = np.array([[0, 0, 0, 6.0, 2.4, 2, 0]])  # the sensor's own vehicle

    def vehicle(self) -> str:
        return str(self.rng.choice(["Car", "Van", "Truck"], p=[0.88, 0.09, 0.03]))

    def scatter(self, name: str, across: float, yaw: float) -> None:
        self.add(name, self.rng.uniform(4, _REACH - 10), across, yaw)

    def add(
        self,
        name: str,
        along: float,
        across: float,
        yaw: float,
        size: tuple[float, ...] | None = None,
        alone: bool = True,
    ) -> None:
        size = size or tuple(self.rng.uniform(*_SIZES[name]))
        x, y, _ = rotation_z(self.heading) @ (along, across, 0)
        box = np.array([x, y, self.ground @ (x, y, 1) + size[2] / 2, *size, self.heading + yaw])
        if alone:
            if ops.iou_bev(box[None], self._taken).any():
                return
            self._taken = np.vstack([self._taken, box])
        variants = SHAPES[name]
        parts = variants[self.rng.integers(len(variants))]
        self.things.append(Thing(name, box, parts, self.rng.uniform(0.05, 0.6)))
