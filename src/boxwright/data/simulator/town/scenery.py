"""What is not labelled, much of it of the size of a car or a person."""

from random import Random

from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, POST
from boxwright.data.simulator.town.solids import Assembly, Piece, Size, about

LEAFY = "leaves"  # the name of things whose returns scatter in depth


def _sized(random: Random, name: str, least: Size, most: Size) -> Assembly:
    length, width, height = map(random.uniform, least, most)
    return Assembly(name, (length, width, height))


def _filled(own: Assembly, kind: int, returns: float = 1.0, bottom: float = 0.0) -> Piece:
    length, width, height = own.size
    own.add(kind, about(0, length), about(0, width), (bottom * height, height), returns=returns)
    return own.done(0.4)


def slab(length: float, width: float, height: float) -> Piece:
    return _filled(Assembly("pavement", (length, width, height)), BLOCK)


def building(random: Random) -> Piece:
    """With piers, porches and windows that give no return."""
    own = _sized(random, "building", (6, 7, 3), (28, 14, 12))
    length, width, height = own.size
    inset = random.uniform(0.1, 1.2)
    own.add(BLOCK, about(0, length - inset), about(0, width - 2 * inset), (0, height))
    own.add(BLOCK, about(0, length), about(0, width - inset), (0, random.uniform(0.1, 1.2)))
    for _ in range(random.randrange(6)):
        x = about(random.uniform(-0.4, 0.4) * length, random.uniform(0.3, 0.2 * length))
        own.add(BLOCK, x, about(0, width), (0, random.choice([height, random.uniform(0.8, 3)])))
    return own.done(random.uniform(0.05, 0.5))


def boundary(random: Random) -> Piece:
    """A wall, a hedge, a fence or a guard rail."""
    kind = random.random()
    if kind < 0.3:
        return _filled(_sized(random, "wall", (2, 0.2, 0.4), (14, 0.6, 2.2)), BLOCK)
    if kind < 0.65:
        hedge = _sized(random, LEAFY, (2, 0.6, 0.6), (12, 2, 2.5))
        return _filled(hedge, BLOCK, random.uniform(0.6, 1))
    own = _sized(random, "fence", (3, 0.12, 0.7), (14, 0.2, 1.9))
    length, width, height = own.size
    bottom, returns = (0.55 * height, 1) if height < 1 else (0.1, random.uniform(0.1, 0.8))
    own.add(BLOCK, about(0, length), about(0, 0.05), (bottom, height), returns=returns)
    for k in range(int(length / 2)):
        own.add(POST, about(2 * k + 0.1 - length / 2, width), about(0, width), (0, height))
    return own.done(0.4)


def bush(random: Random) -> Piece:
    is_slim = random.random() < 0.3
    sizes = ((0.4, 0.4, 0.8), (1.1, 1.1, 2.4)) if is_slim else ((0.8, 0.8, 0.5), (5, 3, 2.6))
    return _heap(random, _sized(random, LEAFY, *sizes), [ELLIPSOID], random.uniform(0.4, 0.95))


def junk(random: Random) -> Piece:
    """A pile, a stall, a shelter or a sculpture: anything of a few solids."""
    is_slim = random.random() < 0.4
    sizes = ((0.3, 0.3, 0.6), (1.1, 1.0, 2.2)) if is_slim else ((1, 0.6, 0.6), (6, 2.6, 2.8))
    return _heap(random, _sized(random, "junk", *sizes), [BLOCK, BLOCK, POST, ELLIPSOID], 1)


def _heap(random: Random, own: Assembly, kinds: list[int], returns: float) -> Piece:
    length, width, height = own.size
    for _ in range(random.randint(1, 5)):
        kind, shares = random.choice(kinds), [random.uniform(0.25, 1) for _ in range(3)]
        x, y = (
            about(random.uniform(-0.5, 0.5) * side * (1 - share), side * share)
            for side, share in zip((length, width), shares, strict=False)
        )
        bottom = random.uniform(-0.4, 0.3) if kind == ELLIPSOID else random.choice([0, 0, 0.7])
        top = height * (0.35 + 0.65 * shares[2])
        own.add(kind, x, y, (bottom * top, top), returns=returns)
    return own.done(random.uniform(0.1, 0.6))


def container(random: Random) -> Piece:
    """A bin, a cabinet, a skip or a shed."""
    if random.random() < 0.65:
        small = _sized(random, "bin", (0.35, 0.3, 0.7), (1.3, 0.9, 1.7))
        return _filled(small, random.choice([BLOCK, BLOCK, POST]), bottom=random.choice([0, 0.2]))
    return _filled(_sized(random, "skip", (1.5, 1, 0.9), (6.5, 2.5, 2.7)), BLOCK)


def pole(random: Random) -> Piece:
    """Or a bollard, or a sign at any height."""
    own = _sized(random, "pole", (0.3, 0.4, 0.7), (0.4, 1.0, random.choice([1.8, 3, 7])))
    thickness, (_, width, height) = random.uniform(0.06, 0.3), own.size
    own.add(POST, about(0, thickness), about(0, thickness), (0, height))
    if random.random() < 0.5:
        panel = max(0.1, height - random.uniform(0.3, 1.2)), height
        own.add(BLOCK, about(0, random.uniform(0.04, 0.3)), about(0, width), panel)
    return own.done(0.5)


def trunk(random: Random) -> Piece:
    side = random.triangular(0.12, 0.9, 0.25)
    return _filled(Assembly("trunk", (side, side, random.uniform(2.5, 5))), POST)


def crown(random: Random) -> Piece:
    own = _sized(random, LEAFY, (2, 2, 3.5), (8, 8, 10))
    return _filled(own, ELLIPSOID, random.uniform(0.2, 0.7), random.uniform(1.3, 3.2) / own.size[2])


def undergrowth(random: Random) -> Piece:
    """Long grass, or a bank of earth."""
    if random.random() < 0.6:
        grass = _sized(random, LEAFY, (2, 1.5, 0.05), (16, 8, 0.6))
        return _filled(grass, POST, random.uniform(0.1, 0.7))
    name = random.choice([LEAFY, "bank"])
    return _filled(_sized(random, name, (4, 3, 0.3), (30, 10, 2.5)), ELLIPSOID, bottom=-1)
