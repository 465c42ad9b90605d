"""Cars, vans, pickups, trucks and buses, no two alike."""

from random import Random

from boxwright.data.simulator.shapes import BLOCK, POST, WHEEL
from boxwright.data.simulator.town.solids import Assembly, Piece, about

# Each body's share; its least and greatest length and height; and where its roof starts and ends
# and its cabin's rear is, as shares of the length from the back.
_BODIES = {
    "city": (0.08, (2.7, 3.7), (1.4, 1.6), (0.1, 0.6, 0.02)),
    "hatchback": (0.24, (3.5, 4.4), (1.38, 1.6), (0.14, 0.56, 0.03)),
    "saloon": (0.22, (4.2, 5.1), (1.35, 1.55), (0.3, 0.56, 0.15)),
    "estate": (0.12, (4.2, 5.0), (1.4, 1.6), (0.1, 0.57, 0.02)),
    "utility": (0.19, (4.1, 5.3), (1.55, 1.95), (0.08, 0.6, 0.02)),
    "pickup": (0.05, (5.0, 6.0), (1.75, 2.0), (0.38, 0.63, 0.36)),
    "van": (0.1, (4.4, 6.0), (1.8, 2.6), (0.02, 0.74, 0.005)),
}
_SHARES = [share for share, *_ in _BODIES.values()]


def car(random: Random) -> Piece:
    """As in real labels, its box may be a little roomier than its body."""
    between = random.uniform
    (body,) = random.choices(list(_BODIES), _SHARES)
    _, lengths, heights, outline = _BODIES[body]
    length, height = between(*lengths), between(*heights)
    width = min(0.95 + 0.18 * length + between(-0.08, 0.1), 2.1)
    room = between(1, 1.03), between(1, 1.06), between(1, 1.04)
    own = Assembly("Car", (length * room[0], width * room[1], height * room[2]))
    back, front = about(0, length)
    sill, nose = between(0.15, 0.32), between(0.15, 0.6)
    belt = min(height * between(0.58, 0.68), 1.3)
    bonnet, tail = belt * between(0.7, 0.92), between(0.1, 0.35)
    sides = about(0, width)
    own.add(BLOCK, (back + tail, front - nose), sides, (sill, bonnet), (0, between(0, 0.03)))
    own.add(POST, (front - 2 * nose, front), sides, (sill + 0.03, bonnet * between(0.8, 1)))
    own.add(POST, (back, back + 2 * tail), sides, (sill + between(0, 0.2), bonnet))
    shoulders = back + between(0, 0.15), front - between(0.1, 0.4)
    slopes = between(0.02, 0.2), between(0.03, 0.12)
    deck = shoulders[0], shoulders[1] - between(0.2, 0.7)
    own.add(BLOCK, deck, about(0, 0.98 * width), (bonnet, belt), (0.03, slopes[1]))
    own.add(BLOCK, shoulders, about(0, 0.9 * width), (bonnet * 0.9, (bonnet + belt) / 2), slopes)

    start, end, rear = (back + length * max(share + between(-0.03, 0.03), 0) for share in outline)
    start, screen = max(start, rear + 0.02), end + between(0.45, 0.85)
    glass, lean = random.triangular(0.02, 0.8, 0.1), between(0.08 if body == "van" else 0.18, 0.3)
    cabin, roof = about(0, 0.9 * width), about(0, 0.9 * width * (1 - lean))
    # A block leans alike at both ends, so the windscreen and the rear window are one each.
    for low, high, run in (rear, end + start - rear, start - rear), (start, screen, screen - end):
        taper = min(2 * run / (high - low), 0.95), lean
        own.add(BLOCK, (low, high), cabin, (belt, height - 0.04), taper, glass)
    own.add(BLOCK, (start, end), roof, (height - 0.09, height), (0.1, 0.1))
    if body == "van" and random.random() < 0.6:
        own.add(BLOCK, (rear, end - 0.6), about(0, 0.94 * width), (belt, height), (0.02, lean / 2))
    for x in start, (start + end) / 2, end:
        for y in roof[0] * 1.1, roof[1] * 1.1:
            own.add(POST, about(x, between(0.08, 0.25)), about(y, 0.08), (belt, height - 0.06))
    for y in -0.22 * width, 0.22 * width:
        own.add(POST, about(end - 0.55, 0.2), about(y, 0.3), (belt, belt + (height - belt) * 0.65))
    _wheels(own, (back + between(0.16, 0.22) * length, front - 0.19 * length), width, 0.65)
    return own.done(between(0.02, 0.15) if random.random() < 0.3 else between(0.15, 0.7))


def truck(random: Random) -> Piece:
    """Or a bus."""
    between = random.uniform
    is_bus = random.random() < 0.3
    length = between(9, 13) if is_bus else between(6.2, 11)
    width, height = between(2.2, 2.6), between(2.8, 3.8)
    own, (back, front), sides = (
        Assembly("Truck", (length, width, height)),
        about(0, length),
        about(0, width),
    )
    if is_bus:
        own.add(BLOCK, (back, front), sides, (0.3, 1.4))
        own.add(BLOCK, (back, front), sides, (1.4, height - 0.6), (0.02, 0.02), between(0.2, 0.8))
        own.add(BLOCK, (back, front - 0.1), sides, (height - 0.6, height))
    else:
        cab, top = between(1.6, 2.6), height * between(0.7, 1)
        own.add(BLOCK, (front - cab, front), about(0, 0.92 * width), (0.4, top), (0.2, 0.08))
        load = height if top < 0.9 * height else between(1.5, height)
        own.add(BLOCK, (back, front - cab - 0.15), sides, (between(0.7, 1.2), load))
        own.add(BLOCK, (back + 0.2, front - cab), about(0, between(0.9, width)), (0.5, 1.2))
    _wheels(own, (back + 0.25 * length, front - 0.15 * length), width, 0.95)
    return own.done(between(0.1, 0.7))


def _wheels(own: Assembly, axles: tuple[float, float], width: float, diameter: float) -> None:
    for x in axles:
        for y in -width / 2 + 0.12, width / 2 - 0.12:
            own.add(WHEEL, about(x, diameter), about(y, 0.23), (0, diameter), returns=0.85)
