"""What things are made of: a few convex solids inside a bounding box."""

from typing import NamedTuple

BLOCK, ELLIPSOID, POST, WHEEL = range(4)  # a post is an upright cylinder, and a wheel lies across

Span = tuple[float, float]

MAX_REFLECTANCE = 0.6


class Part(NamedTuple):
    """Spans are fractions of the box: x and y from -0.5 to 0.5, and z from 0 to 1."""

    kind: int
    x: Span = (-0.5, 0.5)
    y: Span = (-0.5, 0.5)
    z: Span = (0.0, 1.0)
    taper: Span = (0.0, 0.0)  # how much shorter and narrower a block is at its top
    shade: float = 1.0  # times the thing's reflectance
    returns: float = 1.0  # the share of rays that come back; glass and leaves let many through


class Thing(NamedTuple):
    name: str
    parts: list[Part]
    reflectance: float

    @property
    def colour(self) -> tuple[float, float, float]:
        """Between its kind's two colours, by its reflectance."""
        share, (dull, bright) = self.reflectance / MAX_REFLECTANCE, _COLOURS[self.name]
        red, green, blue = (a + share * (b - a) for a, b in zip(dull, bright, strict=True))
        return red, green, blue

    @property
    def has_ends(self) -> bool:
        """Whether its front differs from its back."""
        return self.name[0].isupper() and self.name not in ("Barrier", "Cone")


def _wheels(*axles: float, radius: float, top: float) -> list[Part]:
    sides = (-0.5, -0.37), (0.37, 0.5)
    return [
        Part(WHEEL, (x - radius, x + radius), y, (0, top), shade=0.3) for x in axles for y in sides
    ]


def _car(cabin: Span, slope: float) -> list[Part]:
    top = tuple(
        (cabin[0] + cabin[1]) / 2 + side * (cabin[1] - cabin[0]) * (1 - slope) / 2
        for side in (-1, 1)
    )
    return [
        Part(BLOCK, z=(0.14, 0.58), taper=(0.05, 0.04)),
        Part(BLOCK, cabin, (-0.47, 0.47), (0.58, 0.97), (slope, 0.2), shade=0.4, returns=0.55),
        Part(BLOCK, (top[0], top[1]), (-0.38, 0.38), (0.95, 1.0)),
        *_wheels(-0.3, 0.31, radius=0.075, top=0.42),
    ]


_WALKER = [
    Part(POST, (0.05, 0.35), (0.0, 0.28), (0, 0.5)),
    Part(POST, (-0.4, -0.1), (-0.28, 0.0), (0, 0.5)),
    Part(ELLIPSOID, (-0.2, 0.2), (-0.38, 0.38), (0.42, 0.88)),
    Part(POST, (-0.25, -0.1), (0.32, 0.5), (0.45, 0.8)),
    Part(POST, (0.1, 0.25), (-0.5, -0.32), (0.45, 0.8)),
    Part(ELLIPSOID, (-0.1, 0.17), (-0.15, 0.15), (0.86, 1.0)),
]
_RIDER = [
    Part(WHEEL, (0.11, 0.5), (-0.05, 0.05), (0, 0.39), returns=0.4),
    Part(WHEEL, (-0.5, -0.11), (-0.05, 0.05), (0, 0.39), returns=0.4),
    Part(BLOCK, (0.2, 0.25), (-0.5, 0.5), (0.56, 0.62)),
    Part(POST, (-0.02, 0.08), (0.08, 0.34), (0.2, 0.58)),
    Part(POST, (-0.14, -0.04), (-0.34, -0.08), (0.12, 0.58)),
    Part(ELLIPSOID, (-0.17, 0.12), (-0.4, 0.4), (0.52, 0.9)),
    Part(ELLIPSOID, (0.0, 0.13), (-0.16, 0.16), (0.87, 1.0)),
]

# Each name's variants. Capitalised names are labelled; the others are scenery.
SHAPES: dict[str, list[list[Part]]] = {
    "Car": [_car((-0.36, 0.24), 0.45), _car((-0.47, 0.22), 0.3), _car((-0.47, 0.3), 0.38)],
    "Van": [
        [
            Part(BLOCK, z=(0.12, 0.52), taper=(0.03, 0.0)),
            Part(BLOCK, (-0.5, 0.36), z=(0.52, 1.0), taper=(0.1, 0.1)),
            *_wheels(-0.3, 0.33, radius=0.07, top=0.33),
        ]
    ],
    "Truck": [
        [
            Part(BLOCK, (0.26, 0.5), (-0.47, 0.47), (0.13, 0.8), (0.12, 0.05)),
            Part(BLOCK, (-0.5, 0.23), z=(0.3, 1.0)),
            *_wheels(-0.28, 0.35, radius=0.06, top=0.3),
        ]
    ],
    "Pedestrian": [_WALKER],
    "Cyclist": [_RIDER],
    "Bus": [
        [
            Part(BLOCK, z=(0.1, 0.56)),
            Part(BLOCK, z=(0.56, 0.85), taper=(0.02, 0.02), shade=0.4, returns=0.7),
            Part(BLOCK, (-0.49, 0.47), (-0.49, 0.49), (0.85, 1.0)),
            *_wheels(-0.25, 0.32, radius=0.045, top=0.3),
        ]
    ],
    "Trailer": [
        [
            Part(BLOCK, z=(0.32, 1.0)),
            Part(BLOCK, (0.28, 0.3), (-0.3, 0.3), (0, 0.32), shade=0.3),
            *_wheels(-0.38, -0.26, radius=0.05, top=0.28),
        ]
    ],
    "Digger": [
        [
            Part(BLOCK, (-0.5, 0.15), z=(0, 0.25), shade=0.3),
            Part(BLOCK, (-0.5, 0.05), (-0.45, 0.45), (0.25, 0.6)),
            Part(BLOCK, (-0.2, 0.05), (0, 0.45), (0.6, 0.9), shade=0.6),
            Part(BLOCK, (0.0, 0.45), (-0.2, 0.0), (0.85, 1.0)),
            Part(BLOCK, (0.38, 0.5), (-0.3, 0.1), (0.1, 0.85)),
        ]
    ],
    "Motorcyclist": [
        [*_RIDER[2:], Part(ELLIPSOID, y=(-0.3, 0.3), z=(0.15, 0.6))]
        + [Part(WHEEL, (x, x + 0.28), (-0.1, 0.1), (0, 0.4), shade=0.3) for x in (-0.5, 0.22)]
    ],
    "Barrier": [[Part(BLOCK, taper=(0.6, 0.0))]],
    "Cone": [[Part(BLOCK, taper=(0.85, 0.85))]],
    "block": [[Part(BLOCK)]],
    "fence": [[Part(BLOCK, returns=0.5)]],
    "pole": [[Part(POST)]],
    "bush": [[Part(ELLIPSOID, z=(-0.3, 1.0), returns=0.7)]],
    "tree": [
        [
            Part(POST, (-0.05, 0.05), (-0.05, 0.05), (0, 0.6)),
            Part(ELLIPSOID, z=(0.4, 1.0), returns=0.5),
        ]
    ],
}

# Least and greatest length, width and height.
SIZES = {
    "Car": ((3.4, 1.5, 1.38), (4.7, 1.8, 1.68)),
    "Van": ((4.7, 1.8, 1.9), (5.6, 2.0, 2.4)),
    "Truck": ((7.0, 2.3, 2.9), (10.0, 2.6, 3.6)),
    "Pedestrian": ((0.6, 0.5, 1.55), (1.0, 0.75, 1.92)),
    "Cyclist": ((1.6, 0.5, 1.6), (1.9, 0.7, 1.85)),
    "Bus": ((9.5, 2.6, 3.1), (12.5, 2.9, 3.6)),
    "Trailer": ((9.0, 2.5, 3.6), (13.0, 2.8, 4.0)),
    "Digger": ((5.5, 2.4, 2.8), (7.5, 2.9, 3.4)),
    "Motorcyclist": ((1.9, 0.7, 1.4), (2.3, 0.9, 1.65)),
    "Barrier": ((0.4, 1.8, 0.85), (0.6, 2.6, 1.1)),
    "Cone": ((0.35, 0.35, 0.7), (0.5, 0.5, 1.1)),
    "block": ((0.5, 0.5, 0.7), (2.5, 1.2, 1.6)),
    "fence": ((3.0, 0.1, 0.8), (9.0, 0.5, 1.8)),
    "pole": ((0.1, 0.1, 1.0), (0.25, 0.25, 6.0)),
    "bush": ((0.8, 0.8, 0.6), (3.5, 2.0, 1.9)),
    "tree": ((2.5, 2.5, 5.0), (4.0, 4.0, 8.0)),
}

_COLOURS = {
    **dict.fromkeys(("Car", "Van"), ((0.1, 0.2, 0.85), (0.15, 0.65, 1.0))),
    "Truck": ((0.0, 0.7, 0.45), (0.2, 0.9, 0.7)),
    "Bus": ((0.85, 0.7, 0.0), (1.0, 0.9, 0.1)),
    "Trailer": ((0.45, 0.2, 0.7), (0.6, 0.4, 0.9)),
    "Digger": ((0.8, 0.45, 0.0), (0.95, 0.55, 0.1)),
    "Pedestrian": ((0.85, 0.1, 0.7), (1.0, 0.4, 0.85)),
    "Cyclist": ((0.3, 0.9, 0.0), (0.6, 1.0, 0.2)),
    "Motorcyclist": ((0.0, 0.85, 0.9), (0.4, 1.0, 1.0)),
    "Barrier": ((0.9, 0.55, 0.55), (1.0, 0.75, 0.75)),
    "Cone": ((1.0, 0.3, 0.0), (1.0, 0.42, 0.1)),
    "block": ((0.42, 0.33, 0.28), (0.72, 0.7, 0.66)),
    **dict.fromkeys(("fence", "pole"), ((0.25, 0.23, 0.2), (0.55, 0.55, 0.55))),
    **dict.fromkeys(("bush", "tree"), ((0.16, 0.28, 0.13), (0.33, 0.42, 0.2))),
}
