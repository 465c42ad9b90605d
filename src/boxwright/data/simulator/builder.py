"""Placing things on a road so that they never collide."""

from typing import NamedTuple

import numpy as np

from boxwright import ops
from boxwright.data.simulator.shapes import MAX_REFLECTANCE, SHAPES, SIZES, Thing
from boxwright.geometry import Array, rotation_z

_SURGE = 0.7  # radians a second, at which speeds rise and fall


class Course(NamedTuple):
    """Where a thing is at time 0, along and across the road, and how it goes on from there."""

    along: float
    across: float
    yaw: float  # from the road's direction
    speed: float = 0.0
    surge: float = 0.0  # the share by which the speed varies
    phase: float = 0.0


class Road(NamedTuple):
    """An arc through the origin, on a plane."""

    heading: float
    curvature: float
    ground: Array  # the ground's height is ground @ (x, y, 1)

    def boxes(self, courses: Array, sizes: Array, times: Array | float) -> Array:
        """(..., 6) courses and (..., 3) sizes at the times that they broadcast with -> (..., 7)."""
        along, across, yaw, speed, surge, phase = np.moveaxis(courses, -1, 0)
        gone = speed * (times + surge * (np.sin(_SURGE * times + phase) - np.sin(phase)) / _SURGE)
        along, across = along + gone * np.cos(yaw), across + gone * np.sin(yaw)
        turn = self.curvature * along
        ahead = along * np.sinc(turn / np.pi) - across * np.sin(turn)
        aside = along * turn / 2 * np.sinc(turn / 2 / np.pi) ** 2 + across * np.cos(turn)
        (cos, _), (sin, _) = rotation_z(self.heading)[:2, :2]
        x, y = cos * ahead - sin * aside, sin * ahead + cos * aside
        z = self.ground[0] * x + self.ground[1] * y + self.ground[2] + sizes[..., 2] / 2
        columns = x, y, z, *np.moveaxis(sizes, -1, 0), self.heading + turn + yaw
        return np.stack(np.broadcast_arrays(*columns), axis=-1)


class Builder:
    """Adds things between `span`'s two distances along the road, where there is room at all times.

    `taken` is (times, 7): the sensor's own vehicle.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        road: Road,
        span: tuple[float, float],
        times: Array,
        taken: Array,
    ) -> None:
        self.rng, self.road, self.span, self._times = rng, road, span, times
        self.things: list[Thing] = []
        self.courses: list[Course] = []
        self.sizes: list[tuple[float, ...]] = []
        self._taken = taken[None]

    def vehicle(self, shares: dict[str, float]) -> str:
        return str(self.rng.choice(list(shares), p=list(shares.values())))

    def scatter(self, name: str, across: float, yaw: float, *motion: float) -> None:
        along = self.rng.uniform(self.span[0] + 4, self.span[1] - 10)
        self.add(name, Course(along, across, yaw, *motion))

    def add(
        self, name: str, course: Course, size: tuple[float, ...] | None = None, alone: bool = True
    ) -> None:
        size = size or tuple(self.rng.uniform(*SIZES[name]))
        if alone:
            boxes = self.road.boxes(np.array(course), np.array(size), self._times)
            pairs = np.tile(boxes, (len(self._taken), 1)), self._taken.reshape(-1, 7)
            if ops.iou_bev(*pairs, aligned=True).any():
                return
            self._taken = np.concatenate([self._taken, boxes[None]])
        parts = SHAPES[name][self.rng.integers(len(SHAPES[name]))]
        self.things.append(Thing(name, parts, self.rng.uniform(0.05, MAX_REFLECTANCE)))
        self.courses.append(course)
        self.sizes.append(size)

    def line_with_walls(self, across: float) -> None:
        rng, along = self.rng, self.span[0]
        while along < self.span[1]:
            size = rng.uniform((8, 6, 3), (25, 10, 12))
            setback = np.sign(across) * (size[1] / 2 + rng.uniform(0, 3))
            self.add("block", Course(along + size[0] / 2, across + setback, 0), tuple(size))
            along += size[0] + 0.1 + rng.exponential(5)

    def park(self, side: int, kerb: float, pavement: float, shares: dict[str, float]) -> None:
        rng = self.rng
        in_bays = pavement > 6 and rng.random() < 0.5
        along = self.span[0] + rng.uniform(2, 10)
        gap = rng.uniform(3, 18)
        while along < self.span[1]:
            across = side * (kerb + 3 if in_bays else kerb - 1.1) + rng.normal(0, 0.1)
            yaw = np.pi * (rng.integers(2) + in_bays / 2) + rng.normal(0, 0.05)
            self.add(self.vehicle(shares), Course(along, across, yaw))
            along += (2.8 if in_bays else 5.5) + rng.exponential(gap)

    def count(self, mean: float) -> range:
        """A random number of things, of which a 64 m stretch has `mean`."""
        return range(self.rng.poisson(mean * (self.span[1] - self.span[0]) / 64))

    def clutter(self, side: int, kerb: float, pavement: float) -> None:
        for name, mean in {"block": 2, "fence": 1, "pole": 4, "bush": 3, "tree": 2}.items():
            for _ in self.count(mean):
                across = side * (kerb + self.rng.uniform(0.4, pavement))
                self.scatter(name, across, self.rng.normal(0, 0.1))
