"""A drive along a curved road, among moving traffic."""

import numpy as np

from boxwright.data.simulator.builder import Builder, Course, Road
from boxwright.data.simulator.rays import Parts
from boxwright.data.simulator.street import Street
from boxwright.geometry import Array, rotation_z

_SIGHT = 65.0  # metres of road before the start and after the end
_LANE = 3.4
_EGO = np.array([8.0, 2.4, 2.0])  # the room that the sensors' vehicle keeps clear
_DRIVING = {"Car": 0.7, "Van": 0.07, "Truck": 0.08, "Bus": 0.06, "Motorcyclist": 0.09}
_PARKED = {"Car": 0.76, "Van": 0.08, "Truck": 0.06, "Trailer": 0.05, "Digger": 0.05}


class Drive:
    """Everything that happens between 0 and `seconds`, in a world whose ground is z = 0."""

    def __init__(self, rng: np.random.Generator, seconds: float) -> None:
        self._road = Road(rng.uniform(-np.pi, np.pi), rng.uniform(-0.008, 0.008), np.zeros(3))
        self._origin = np.array([*rng.uniform(300, 2000, 2), 0, 0, 0, 0, 0])
        speed = rng.uniform(2, 10) * (rng.random() > 0.1)
        self._ego = Course(0, -_LANE / 2, 0, speed, rng.uniform(0, 0.3), rng.uniform(0, 7))
        times = np.arange(-0.5, seconds + 0.25, 0.25)
        span = -_SIGHT, _SIGHT + speed * seconds
        builder = Builder(
            rng, self._road, span, times, self._road.boxes(np.array(self._ego), _EGO, times)
        )

        lanes = {side: int(rng.integers(1, 3)) for side in (-1, 1)}
        _cross_traffic(builder, seconds)
        for side, count in lanes.items():
            for lane in range(count):
                motion = rng.uniform(1, 13), rng.uniform(0, 0.3), rng.uniform(0, 7)
                own = (side, lane) == (-1, 0)
                _fill_lane(builder, side, lane, self._ego[3:] if own else motion, seconds)
        for side, count in lanes.items():
            _fill_side(builder, side, kerb=count * _LANE + 3.6, pavement=rng.uniform(3, 12))
        self.things = builder.things
        self._parts = Parts.of(builder.things)
        self._courses, self._sizes = np.array(builder.courses), np.array(builder.sizes)
        self.moving = self._courses[:, 3] > 0

    def boxes(self, time: float) -> Array:
        """(things, 7) in the world."""
        return self._road.boxes(self._courses, self._sizes, time) + self._origin

    def ego(self, time: float) -> tuple[Array, float]:
        """The vehicle's position on the ground, and its heading."""
        box = self._road.boxes(np.array(self._ego), np.zeros(3), time) + self._origin
        return box[:3], float(box[6])

    def street(self, time: float, position: Array, heading: float) -> Street:
        """What a sensor at this place in the world finds around it, with x along `heading`."""
        boxes = self.boxes(time)
        boxes[:, :3] = (boxes[:, :3] - position) @ rotation_z(heading)
        boxes[:, 6] -= heading
        return Street(np.array([0, 0, -position[2]]), self.things, self._parts, boxes)


def _cross_traffic(builder: Builder, seconds: float) -> None:
    """It comes first, so that everything else leaves a way clear for it."""
    rng = builder.rng
    for _ in builder.count(0.6):
        along = rng.uniform(*builder.span)
        yaw = rng.normal(np.pi / 2, 0.35) * rng.choice([-1, 1])
        speed = rng.uniform(2, 10)
        for passing in rng.uniform(-3, seconds + 3, 2):
            start = along - passing * speed * np.cos(yaw), -passing * speed * np.sin(yaw)
            builder.add(builder.vehicle(_DRIVING), Course(*start, yaw, speed))


def _fill_lane(
    builder: Builder, side: int, lane: int, motion: tuple[float, ...], seconds: float
) -> None:
    rng, travel = builder.rng, motion[0] * seconds
    along, end = builder.span[0] - travel * (side < 0), builder.span[1] + travel * (side > 0)
    gap = rng.uniform(10, 40)
    while (along := along + 7 + rng.exponential(gap)) < end:
        across = side * (lane + 0.5) * _LANE + rng.normal(0, 0.15)
        builder.add(builder.vehicle(_DRIVING), Course(along, across, np.pi * (side > 0), *motion))


def _fill_side(builder: Builder, side: int, kerb: float, pavement: float) -> None:
    rng = builder.rng
    for _ in builder.count(0.6):
        builder.scatter("Cyclist", side * (kerb - 3.1), np.pi * (side > 0), rng.uniform(2, 6))
    for _ in builder.count(2):
        across = side * (kerb + rng.uniform(0.5, 3))
        speed = rng.uniform(0.8, 1.8)
        builder.scatter("Pedestrian", across, rng.normal(np.pi * rng.integers(2), 0.1), speed)
    for _ in builder.count(1):
        across = side * (kerb + rng.uniform(0, pavement))
        builder.scatter("Pedestrian", across, rng.uniform(0, 2 * np.pi))
    for name, step in ("Barrier", 2.8), ("Cone", 2.0):
        for _ in builder.count(0.4):
            first = rng.uniform(*builder.span)
            across = side * (kerb - rng.uniform(0, 2))
            for k in range(rng.integers(2, 7)):
                builder.add(name, Course(first + k * step, across, rng.normal(np.pi / 2, 0.08)))
    builder.park(side, kerb, pavement, _PARKED)
    builder.line_with_walls(side * (kerb + pavement))
    builder.clutter(side, kerb, pavement)
