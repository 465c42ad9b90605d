"""Finding the few points of a large cloud that lie in boxes."""

import numpy as np

from boxwright import ops
from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel

_TILES = 512  # along each axis, a metre each; the plane wraps around


def points_inside(points: Array, boxes: Array) -> tuple[Array, Array]:
    """The rows of the K points that are near a box, and (boxes, K): which lie in which."""
    rows = _near(points, np.asarray(boxes, np.float64))
    return rows, ops.points_in_boxes(points.take(rows, axis=0), boxes.astype(np.float32))


@kernel
def _near(points: Array, boxes: Array) -> Array:
    marked, mask = np.zeros((_TILES, _TILES), np.bool_), _TILES - 1
    for x, y, _, length, width, _, yaw in boxes:
        cos, sin = abs(np.cos(yaw)), abs(np.sin(yaw))
        dx = min((cos * length + sin * width) / 2 + 0.01, _TILES)
        dy = min((sin * length + cos * width) / 2 + 0.01, _TILES)
        for i in range(int(np.floor(x - dx)), int(np.floor(x + dx)) + 1):
            for j in range(int(np.floor(y - dy)), int(np.floor(y + dy)) + 1):
                marked[i & mask, j & mask] = True
    rows, count = np.empty(len(points), np.int64), 0
    for k in range(len(points)):
        rows[count] = k
        count += marked[int(np.floor(points[k, 0])) & mask, int(np.floor(points[k, 1])) & mask]
    return rows[:count]
