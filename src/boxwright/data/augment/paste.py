"""GT sampling: pasting objects from other frames into a scan."""

from collections.abc import Sequence

import numpy as np

from boxwright import ops
from boxwright.data.augment.bank import ObjectBank
from boxwright.data.inside import points_inside
from boxwright.geometry import Array, Boxes
from boxwright.ops.cpu.compiling import kernel

_TILE = 2.0  # metres: the ground is the lowest point of tiles this wide
_TILES = 128  # along each axis, centred on the sensor
_MAX_LIFT = 1.0  # metres: a "ground" further than this from the object's own is something else


def paste(
    points: Array,
    boxes: Boxes,
    obstacles: Array,
    bank: ObjectBank,
    quotas: Sequence[int],
    rng: np.random.Generator,
    on_ground: bool = True,
) -> tuple[Array, Boxes]:
    """Top each class up towards its quota with objects from the bank.

    An object keeps its recorded place and heading, and with `on_ground` is set on the scan's
    ground. It is left out if, from above, it overlaps one of the (N, 7) `obstacles` or an object
    pasted before it. The scan's own points inside a pasted box are removed.
    """
    missing = np.subtract(quotas, np.bincount(boxes.labels, minlength=len(quotas)))
    drawn = [
        rng.choice(members, np.clip(count, 0, len(members)), replace=False)
        for members, count in zip(bank.by_class, missing, strict=True)
    ]
    chosen = np.concatenate(drawn)
    chosen = chosen[~ops.iou_bev(bank.boxes.geometry[chosen], obstacles).any(axis=1)]
    chosen = chosen[ops.nms_rotated(bank.boxes.geometry[chosen], rng.random(len(chosen)), 0)]

    added = bank.boxes[chosen]
    lifts = _lifts(points, added.geometry) if on_ground else np.zeros(len(added))
    added.geometry[:, 2] += lifts
    clouds = [bank.points_of(index).copy() for index in chosen]
    for cloud, lift in zip(clouds, lifts, strict=True):
        cloud[:, 2] += lift
    kept = np.ones(len(points), bool)
    kept[points_inside(points, added.geometry).rows] = False
    return np.concatenate([points.compress(kept, axis=0), *clouds]), boxes + added


@kernel
def _lifts(points: Array, boxes: Array) -> Array:
    """How far to raise each box to stand on the median ground of the 3×3 tiles around it."""
    lowest = np.full((_TILES, _TILES), np.inf)
    for k in range(len(points)):
        i, j = points[k, 0] / _TILE + _TILES / 2, points[k, 1] / _TILE + _TILES / 2
        if 0 <= i < _TILES and 0 <= j < _TILES:
            lowest[int(i), int(j)] = min(lowest[int(i), int(j)], points[k, 2])
    lifts = np.zeros(len(boxes))
    for k, box in enumerate(boxes):
        row, column = int(box[0] / _TILE + _TILES / 2), int(box[1] / _TILE + _TILES / 2)
        if 0 < row < _TILES - 1 and 0 < column < _TILES - 1:
            gaps = lowest[row - 1 : row + 2, column - 1 : column + 2].ravel() - box[2] + box[5] / 2
            gaps = np.sort(gaps[np.abs(gaps) < _MAX_LIFT])
            if len(gaps):
                lifts[k] = gaps[(len(gaps) - 1) // 2]
    return lifts
