"""Overlap, suppression and containment."""

import numba
import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import kernel
from boxwright.ops.formulas import Box


@kernel
def load_box(boxes: Array, i: int, flat: bool) -> Box:
    """Row i in float64. A flat box has z = 0 and height 1."""
    real = np.float64
    z, height = (real(0), real(1)) if flat else (real(boxes[i, 2]), real(boxes[i, 5]))
    size = real(boxes[i, 3]), real(boxes[i, 4]), height
    return formulas.make_box(real(boxes[i, 0]), real(boxes[i, 1]), z, size, real(boxes[i, 6]))


@kernel
def _load_boxes(boxes: Array, flat: bool) -> list[Box]:
    return [load_box(boxes, i, flat) for i in range(len(boxes))]


@numba.njit(inline="always")
def box_iou(a: Box, b: Box) -> float:
    """IoU, after a cheap test that spares the distant pairs, which are most."""
    near = formulas.within(a, b, (a[3] + a[4] + b[3] + b[4]) / 2)
    return formulas.iou(a, b) if near else 0.0


@kernel
def iou_pairwise(a: Array, b: Array, flat: bool, out: Array) -> None:
    columns = _load_boxes(b, flat)
    for i in range(len(a)):
        row = load_box(a, i, flat)
        for j, column in enumerate(columns):
            out[i, j] = box_iou(row, column)


@kernel
def iou_aligned(a: Array, b: Array, flat: bool, out: Array) -> None:
    for i in range(len(a)):
        out[i] = box_iou(load_box(a, i, flat), load_box(b, i, flat))


@kernel
def iou_gradients(a: Array, b: Array, flat: bool, upstream: Array, out: Array) -> None:
    for i in range(len(a)):
        first, second = load_box(a, i, flat), load_box(b, i, flat)
        by_first = formulas.iou_gradient(second, first)
        by_second = formulas.iou_gradient(first, second)
        for k in range(7):
            weight = 0.0 if flat and k in (2, 5) else upstream[i]
            out[0, i, k], out[1, i, k] = weight * by_first[k], weight * by_second[k]


@kernel
def suppress(boxes: Array, valid: Array, limits: Array, circle: bool, kept: Array) -> None:
    for group in range(len(boxes)):
        chosen = _load_boxes(boxes[group, :0], True)
        kept[group] = -1
        for i in range(boxes.shape[1]):
            if len(chosen) == kept.shape[1]:
                break
            if not valid[group, i]:
                continue
            box, limit = load_box(boxes[group], i, True), limits[group]
            for other in chosen:
                if formulas.within(other, box, limit) if circle else box_iou(other, box) > limit:
                    break
            else:
                kept[group, len(chosen)] = i
                chosen.append(box)


@kernel
def points_in_boxes(points: Array, boxes: Array, out: Array) -> None:
    x, y, z = points[:, 0].copy(), points[:, 1].copy(), points[:, 2].copy()
    for j in range(len(boxes)):
        box, row = load_box(boxes, j, False), out[j]
        for i in range(len(row)):
            row[i] = formulas.contains(box, x[i], y[i], z[i])
