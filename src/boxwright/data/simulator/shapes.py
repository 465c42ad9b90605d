"""What things are made of: a few convex solids inside a bounding box."""

from typing import NamedTuple

BLOCK, ELLIPSOID, POST, WHEEL = range(4)  # a post is an upright cylinder, and a wheel lies across

Span = tuple[float, float]


class Part(NamedTuple):
    """Spans are fractions of the box: x and y from -0.5 to 0.5, and z from 0 to 1."""

    kind: int
    x: Span = (-0.5, 0.5)
    y: Span = (-0.5, 0.5)
    z: Span = (0.0, 1.0)
    taper: Span = (0.0, 0.0)  # how much shorter and narrower a block is at its top
    shade: float = 1.0  # times the thing's reflectance
    returns: float = 1.0  # the share of rays that come back; glass and leaves let many through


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
