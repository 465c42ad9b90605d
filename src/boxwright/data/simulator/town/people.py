"""People who stand, walk and cycle."""

from itertools import pairwise
from random import Random

from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, POST, WHEEL
from boxwright.data.simulator.town.solids import Assembly, Piece, about

type Joint = tuple[float, float, float]


def pedestrian(random: Random) -> Piece:
    between = random.uniform
    height = between(1.1, 1.5) if random.random() < 0.07 else random.triangular(1.5, 1.95)
    girth = height / 1.75 * between(0.85, 1.3)
    stride = between(0, 0.1) if random.random() < 0.35 else between(0, 0.4) * height / 1.75
    length, width = max(2 * stride + 0.25, between(0.55, 0.85)), 0.55 * girth + between(0, 0.15)
    own = Assembly("Pedestrian", (length, width, height * between(1, 1.04)))
    hip, neck, lean = 0.5 * height, 0.85 * height, between(-0.02, 0.07)
    foot = random.choice([-1, 1])
    for side in -1, 1:
        step, y = side * foot * stride, side * 0.1 * girth
        _limb(own, 0.15 * girth, (step, y, 0), (step * between(0.4, 0.8), y, hip / 2), (0, y, hip))
        hand = -step * between(0, 0.6), 2.3 * y, between(0.9, 1.2) * hip
        _limb(own, 0.09 * girth, hand, (lean, 2.1 * y, neck - 0.04))
    own.add(POST, about(lean / 2, 0.25 * girth), about(0, 0.36 * girth), (hip - 0.08, neck - 0.1))
    own.add(ELLIPSOID, about(lean, 0.26 * girth), about(0, 0.46 * girth), (hip + 0.15, neck + 0.03))
    own.add(ELLIPSOID, about(1.3 * lean, 0.21), about(0, 0.17), (neck, height))
    if random.random() < 0.2:  # a coat or a skirt
        own.add(POST, about(0, 0.33 * girth), about(0, 0.42 * girth), (between(0.3, 0.6), hip))
    if random.random() < 0.2:  # a rucksack
        own.add(ELLIPSOID, (-0.27, 0), about(0, 0.33), (hip + 0.05, neck))
    return own.done(between(0.05, 0.5))


def cyclist(random: Random) -> Piece:
    between = random.uniform
    length, height = between(1.6, 1.9), between(1.55, 1.9)
    own = Assembly("Cyclist", (length, between(0.55, 0.8), height))
    _bicycle(own, random)
    saddle, chest = (-0.22, 0.0, 0.55 * height), (between(-0.15, 0.2), 0.0, 0.86 * height)
    _limb(own, between(0.28, 0.38), saddle, chest)
    own.add(ELLIPSOID, about(chest[0] + 0.07, 0.23), about(0, 0.19), (0.86 * height, height))
    pedal = between(-0.17, 0.17)
    for side in -1, 1:
        y = 0.15 * side
        knee = 0.08, y, 0.68 + side * pedal
        _limb(own, 0.14, (-0.05, y, 0.3 + side * pedal), knee, (saddle[0], y, saddle[2] + 0.05))
        _limb(own, 0.09, (0.42, 1.45 * y, 1.0), (chest[0], 1.3 * y, chest[2] - 0.03))
    return own.done(between(0.08, 0.5))


def parked_bicycle(random: Random) -> Piece:
    own = Assembly("bicycle", (random.uniform(1.6, 1.9), 0.6, 1.1))
    _bicycle(own, random)
    return own.done(0.3)


def _bicycle(own: Assembly, random: Random) -> None:
    end = own.size[0] / 2
    for x in 0.34 - end, end - 0.34:
        own.add(WHEEL, about(x, 0.68), about(0, 0.08), (0, 0.68), returns=random.uniform(0.2, 0.6))
    own.add(BLOCK, (-0.35, 0.45), about(0, 0.08), (0.3, 0.95), returns=0.35)
    own.add(BLOCK, about(0.42, 0.06), about(0, 0.54), (0.98, 1.05))


def _limb(own: Assembly, thickness: float, *joints: Joint) -> None:
    """Rising joints, joined by short upright posts."""
    for low, high in pairwise(joints):
        for k in range(3):
            x, y, _ = (a + (b - a) * (k + 0.5) / 3 for a, b in zip(low, high, strict=True))
            bottom, rise = low[2] + (high[2] - low[2]) * k / 3, max((high[2] - low[2]) / 3, 0.08)
            reach = thickness + abs(high[0] - low[0]) / 6
            own.add(POST, about(x, reach), about(y, thickness), (bottom, bottom + rise))
