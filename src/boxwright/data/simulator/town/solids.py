"""Things that are put together in metres, about the middle of their footprint."""

from typing import NamedTuple

from boxwright.data.simulator.shapes import Part, Span, Thing

type Size = tuple[float, float, float]


class Piece(NamedTuple):
    thing: Thing
    size: Size


class Assembly:
    """All its solids must lie within `size`."""

    def __init__(self, name: str, size: Size) -> None:
        self.name, self.size = name, size
        self._parts: list[Part] = []

    def add(
        self, kind: int, x: Span, y: Span, z: Span, taper: Span = (0, 0), returns: float = 1.0
    ) -> None:
        length, width, height = self.size
        x, y = (x[0] / length, x[1] / length), (y[0] / width, y[1] / width)
        self._parts.append(Part(kind, x, y, (z[0] / height, z[1] / height), taper, 1.0, returns))

    def done(self, reflectance: float) -> Piece:
        return Piece(Thing(self.name, self._parts, reflectance), self.size)


def about(middle: float, extent: float) -> Span:
    return middle - extent / 2, middle + extent / 2
