"""A street at one moment, and a random one ahead of a sensor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxwright.data.simulator.builder import Builder, Course, Road
from boxwright.data.simulator.rays import Parts
from boxwright.data.simulator.shapes import Thing
from boxwright.geometry import Array

_SENSOR_HEIGHT = 1.73
_REACH = 64.0  # metres of street ahead
_VEHICLES = {"Car": 0.88, "Van": 0.09, "Truck": 0.03}


class Street(NamedTuple):
    """In a level frame whose origin is the sensor."""

    ground: Array  # the ground's height is ground @ (x, y, 1)
    things: Sequence[Thing]
    parts: Parts
    boxes: Array  # (things, 7)


def random_street(rng: np.random.Generator, slope: float) -> Street:
    """A road with kerbs, walls, clutter and traffic, in the frame of a sensor driving on it.

    `slope` is the deviation of the ground's gradient against the sensor.
    """
    road = Road(rng.normal(0, 0.12), 0, np.array([*rng.normal(0, slope, 2), -_SENSOR_HEIGHT]))
    builder = Builder(rng, road, (0, _REACH), np.zeros(1), np.array([[0, 0, 0, 6.0, 2.4, 2, 0]]))
    for side in (-1, 1):
        kerb, pavement = rng.uniform(4.0, 8.5), rng.uniform(2.5, 9.0)
        builder.line_with_walls(side * (kerb + pavement))
        builder.park(side, kerb, pavement, _VEHICLES)
        builder.clutter(side, kerb, pavement)
        for _ in builder.count(2):
            across = side * rng.uniform(2, kerb + 2)
            builder.scatter("Pedestrian", across, rng.uniform(0, 2 * np.pi))
        forwards = np.pi * (side > 0)  # traffic keeps to the right
        for _ in builder.count(1.2):
            builder.scatter("Cyclist", side * rng.uniform(1, kerb - 1), rng.normal(forwards, 0.15))
        for _ in builder.count(2):
            yaw = rng.normal(forwards, 0.05) if rng.random() < 0.8 else rng.uniform(0, 2 * np.pi)
            builder.scatter(builder.vehicle(_VEHICLES), side * rng.uniform(0, kerb - 2.5), yaw)
        edge = Course(_REACH / 2, side * (kerb + 0.15), 0)
        builder.add("block", edge, (_REACH, 0.3, 0.12), alone=False)
    boxes = road.boxes(np.array(builder.courses), np.array(builder.sizes), 0)
    return Street(road.ground, builder.things, Parts.of(builder.things), boxes)
