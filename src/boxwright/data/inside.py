"""Finding the few points of a large cloud that lie in boxes, in time and memory for those alone."""

from typing import NamedTuple

import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.boxes import load_box
from boxwright.ops.cpu.compiling import kernel

_TILES = 256  # along each axis, a metre each; the plane wraps around


class Members(NamedTuple):
    rows: Array  # of the points in the first box, rising, then of those in the second, and so on
    starts: Array  # (boxes + 1,) where each box's begin

    def of(self, box: int) -> Array:
        return self.rows[self.starts[box] : self.starts[box + 1]]

    @property
    def counts(self) -> Array:
        return np.diff(self.starts)


def points_inside(points: Array, boxes: Array) -> Members:
    """For finite (N, 3+) points and (M, 7) boxes."""
    return Members(*_members(points, np.ascontiguousarray(boxes, np.float32)))


@kernel
def _members(points: Array, boxes: Array) -> tuple[Array, Array]:
    # The boxes that reach into each tile, as a linked list.
    heads = np.full((_TILES, _TILES), -1, np.int32)
    owners = [0][:0]
    links = [0][:0]
    loaded = [load_box(boxes, k, False) for k in range(len(boxes))]
    for k, (x, y, _, length, width, _, yaw) in enumerate(boxes):
        cos, sin = abs(np.cos(yaw)), abs(np.sin(yaw))
        for i in _tiles(x, (cos * length + sin * width) / 2):
            for j in _tiles(y, (sin * length + cos * width) / 2):
                owners.append(k)
                links.append(heads[i % _TILES, j % _TILES])
                heads[i % _TILES, j % _TILES] = len(links) - 1

    rows = [0][:0]
    holders = [0][:0]
    starts = np.zeros(len(boxes) + 1, np.int64)
    for row in range(len(points)):
        x, y, mask = points[row, 0], points[row, 1], _TILES - 1
        link = heads[int(np.floor(x)) & mask, int(np.floor(y)) & mask]
        while link >= 0:
            if formulas.contains(loaded[owners[link]], x, y, points[row, 2]):
                rows.append(row)
                holders.append(owners[link])
                starts[owners[link] + 1] += 1
            link = links[link]

    starts = starts.cumsum()
    ordered = np.empty(len(rows), np.int64)
    places = starts.copy()
    for k, holder in enumerate(holders):
        ordered[places[holder]] = rows[k]
        places[holder] += 1
    return ordered, starts


@kernel
def _tiles(middle: float, half: float) -> range:
    """Each at most once, even for a box that is wider than them all."""
    half = min(half + 0.01, _TILES)
    first = int(np.floor(middle - half))
    return range(first, min(int(np.floor(middle + half)) + 1, first + _TILES))
