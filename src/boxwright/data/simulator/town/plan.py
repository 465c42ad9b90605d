"""Laying out a town all round a sensor: crossing roads, pavements, plots and car parks."""

import math
from collections.abc import Callable
from random import Random

import numpy as np

from boxwright import ops
from boxwright.data.simulator.rays import Parts
from boxwright.data.simulator.shapes import Thing
from boxwright.data.simulator.street import Street
from boxwright.data.simulator.town import people, scenery, vehicles
from boxwright.data.simulator.town.solids import Piece

REACH = 75.0  # metres
_MOST_THINGS = 4000

type Maker = Callable[[Random], Piece]

# What stands beside a road, and how many to 100 m at the most.
_FURNITURE: dict[Maker, float] = {
    scenery.pole: 24,
    scenery.container: 10,
    scenery.junk: 16,
    scenery.bush: 26,
    scenery.boundary: 8,
    scenery.undergrowth: 8,
    people.parked_bicycle: 3,
}


def random_town(random: Random) -> Street:
    """With its ground at z = 0, and room for the sensor's vehicle at the origin."""
    town = _Town(random)
    roads = [_Road(town, 0, random.uniform(-3, 3), random.gauss(0, 0.1))]
    for _ in range(random.choice([0, 1, 1, 2])):
        place = random.uniform(-50, 50), random.uniform(-20, 20)
        roads.append(_Road(town, *place, random.gauss(math.pi / 2, 0.3)))
    for work in _Road.drive, _Road.keep_clear, _Road.line:
        for road in roads:
            work(road)
    for _ in range(random.randrange(30, 260)):
        maker = random.choice([*_FURNITURE, scenery.bush, scenery.building, scenery.boundary])
        town.add(maker(random), *town.anywhere(), random.uniform(0, math.tau))
    for _ in range(random.randrange(80)):
        town.plant(*town.anywhere())
    return Street(np.zeros(3), town.things, Parts.of(town.things), np.array(town.boxes))


class _Town:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.things: list[Thing] = []
        self.boxes: list[tuple[float, ...]] = []
        self._taken, self._count = np.zeros((_MOST_THINGS, 7)), 0
        self.reserve(0, 0, 5, 2.2, 0)

    def anywhere(self) -> tuple[float, float]:
        return self.random.uniform(-60, 60), self.random.uniform(-60, 60)

    def reserve(self, x: float, y: float, length: float, width: float, yaw: float) -> None:
        self._taken[self._count] = x, y, 0, length, width, 1, yaw
        self._count += 1

    def add(
        self, piece: Piece, x: float, y: float, yaw: float, base: float = 0, alone: bool = True
    ) -> bool:
        """False if there is no room for it."""
        length, width, height = piece.size
        box = x, y, base + height / 2, length, width, height, yaw
        # Nothing may stand over the sensor, whose rays would start inside it.
        taken = self._taken[: self._count if alone else 1]
        if math.hypot(x, y) > REACH + length / 2 or ops.iou_bev(np.array([box]), taken).any():
            return False
        if alone:
            self.reserve(x, y, length, width, yaw)
        self.things.append(piece.thing)
        self.boxes.append(box)
        return True

    def plant(self, x: float, y: float) -> None:
        if self.add(scenery.trunk(self.random), x, y, 0):
            self.add(scenery.crown(self.random), x, y, 0, alone=False)


class _Road:
    """An arc. Places are along it and across it."""

    def __init__(self, town: _Town, x: float, y: float, heading: float) -> None:
        self._town, self._random, self._origin = town, town.random, (x, y, heading)
        self._curvature = town.random.choice([0, town.random.gauss(0, 0.006)])
        self._half = town.random.triangular(3, 13, 4.5)  # of its width
        self._step = town.random.choice([0, 0.1, 0.15])  # up to its pavements

    def drive(self) -> None:
        """Its traffic, and the cars that are parked on it."""
        random, half = self._random, self._half
        for side in -1, 1:
            is_parked = random.random() < 0.6
            if is_parked:
                self._row(side * (half - 1), -REACH, REACH, False, random.uniform(0.5, 14))
            for lane in np.arange(1.7, half - 1.2 - 2 * is_parked, 3.4).tolist():
                for along in self._places(random.choice([2, 2, 4, 12])):
                    turn = math.pi * (side > 0) + random.gauss(0, random.choice([0.03, 0.03, 0.4]))
                    self._put(self._vehicle(), along, side * lane + random.gauss(0, 0.3), turn)
            for along in self._places(3):
                turn = math.pi * (side > 0) + random.gauss(0, 0.3)
                self._put(people.cyclist(random), along, side * random.uniform(1, half + 2), turn)
            for along in self._places(2):
                self._group(along, side * random.uniform(0, half), 0)

    def keep_clear(self) -> None:
        for along in range(-70, 80, 20):
            x, y, heading = self._pose(along, 0)
            self._town.reserve(x, y, 20, 2 * self._half - 0.5, heading)

    def line(self) -> None:
        """Its pavements, and the plots behind them."""
        random = self._random
        for side in -1, 1:
            width = random.uniform(1.5, 6)
            for middle in range(-70, 80, 10) if self._step else ():
                if random.random() < 0.85:
                    place = self._pose(middle, side * (self._half + width / 2))
                    self._town.add(scenery.slab(10, width, self._step), *place, alone=False)
            for along in self._places(random.choice([3, 8, 16])):
                self._group(along, side * (self._half + random.uniform(0.2, width)), self._step)
            start = -REACH
            while start < REACH:
                start += self._plot(start, side, self._half + width)
            for maker, most in _FURNITURE.items():
                for along in self._places(most):
                    piece = maker(random)
                    across = self._half + piece.size[1] / 2 + random.expovariate(1 / width)
                    self._put(
                        piece, along, side * across, random.gauss(0, random.choice([0.05, 2]))
                    )
            for along in self._places(18):
                self._town.plant(
                    *self._pose(along, side * (self._half + random.uniform(0.4, 9)))[:2]
                )

    def _plot(self, start: float, side: int, edge: float) -> float:
        """A car park, a boundary, a building or open ground. Returns its length."""
        random, kind = self._random, self._random.random()
        if kind < 0.13:
            length, gap = random.uniform(6, 40), random.uniform(0.3, 5)
            for across in (2.8, 13.5, 18.8, 29.5)[: random.choice([1, 1, 2, 4])]:
                self._row(side * (edge + across), start, start + length, True, gap)
            return length
        if kind > 0.9:
            return random.uniform(3, 20)
        setback = random.choice([0, random.uniform(1, 15)])
        piece = scenery.boundary(random) if kind < 0.5 else scenery.building(random)
        length, width, _ = piece.size
        across = edge + width / 2 + setback * (kind >= 0.5)
        self._put(piece, start + length / 2, side * across, 0)
        return length + random.expovariate(1)

    def _row(self, across: float, along: float, end: float, in_bays: bool, gap: float) -> None:
        random, slant = self._random, self._random.choice([0.5, 0.5, 0.3]) * in_bays
        while along < end:
            piece = vehicles.car(random) if in_bays else self._vehicle()
            room = 2.6 / math.sin(math.pi * slant) if in_bays else piece.size[0] + 0.5
            turn = math.pi * (slant + random.randrange(2)) + random.gauss(0, 0.04)
            self._put(piece, along + room / 2, across + random.gauss(0, 0.15), turn)
            along += room + random.expovariate(1 / gap)

    def _group(self, along: float, across: float, base: float) -> None:
        random, turn = self._random, self._random.uniform(0, math.tau)
        for k in range(random.choice([1, 1, 1, 2, 2, 5])):
            x, y = (place + random.gauss(0, 0.8) * bool(k) for place in (along, across))
            self._put(people.pedestrian(random), x, y, turn + random.gauss(0, 0.5), base)

    def _vehicle(self) -> Piece:
        return (vehicles.truck if self._random.random() < 0.06 else vehicles.car)(self._random)

    def _places(self, most: float) -> list[float]:
        count = self._random.uniform(0, most) * 2 * REACH / 100
        return [self._random.uniform(-REACH, REACH) for _ in range(round(count))]

    def _put(self, piece: Piece, along: float, across: float, turn: float, base: float = 0) -> None:
        x, y, heading = self._pose(along, across)
        self._town.add(piece, x, y, heading + turn, base)

    def _pose(self, along: float, across: float) -> tuple[float, float, float]:
        (x, y, heading), turn = self._origin, self._curvature * along
        chord, end = along * (1 - turn**2 / 24), heading + turn
        x += chord * math.cos(heading + turn / 2) - across * math.sin(end)
        y += chord * math.sin(heading + turn / 2) + across * math.cos(end)
        return x, y, end
