"""The CPU kernels, in Numba. `ops.gpu` has the same functions with the same arguments.

Each fills arrays that its caller made. They run on the calling thread and release the GIL: a
second thread pool would compete with PyTorch's and is not safe to fork. Inner loops index whole
arrays with unsigned numbers, because row views and the check for negative indices keep them from
being vectorised.
"""

import numba
import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.formulas import Box

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
# Its sums may be taken in any order, so that they vectorise.
vector_kernel = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"}
)

Shapes = tuple[tuple[int, int], ...]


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


@kernel
def group_points(
    points: Array,
    low: tuple[float, float, float],
    size: tuple[float, float, float],
    rows: int,
    columns: int,
    cells: Array,
    features: Array,
) -> None:
    frames, count, fields = points.shape
    x0, y0, z0 = np.float32(low[0]), np.float32(low[1]), np.float32(low[2])
    dx, dy, z1 = np.float32(size[0]), np.float32(size[1]), np.float32(low[2] + size[2])
    # Occupied cells are numbered from 1 as they appear, so that their sums stay in the cache.
    slots, sums = np.empty(rows * columns, np.uint32), np.empty((count + 1, 4))
    for frame in range(frames):
        cloud, cell, out = points[frame], cells[frame], features[frame]
        slots[:], used = 0, 0
        for i in range(count):
            x, y, z = cloud[i, 0], cloud[i, 1], cloud[i, 2]
            column, row = np.floor((x - x0) / dx), np.floor((y - y0) / dy)
            inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
            inside &= (z >= z0) & (z < z1)
            for k in range(3, fields):
                inside &= np.isfinite(cloud[i, k])
            if not inside:
                cell[i] = -1
                for k in range(fields + 7):
                    out[i, k] = 0
                continue
            cell[i] = int(row) * columns + int(column)
            if slots[cell[i]] == 0:
                used += 1
                slots[cell[i]] = used
                sums[used, 0] = sums[used, 1] = sums[used, 2] = sums[used, 3] = 0
            slot = slots[cell[i]]
            for k, value in enumerate((x, y, z, np.float32(1))):
                sums[slot, k] += value
            for k in range(fields):
                out[i, k] = cloud[i, k]
            out[i, fields + 3] = x - (low[0] + (column + 0.5) * size[0])
            out[i, fields + 4] = y - (low[1] + (row + 0.5) * size[1])
            out[i, fields + 5], out[i, fields + 6] = z - (low[2] + size[2] / 2), 1
        for i in range(count):
            if cell[i] >= 0:
                slot = slots[cell[i]]
                share = 1 / sums[slot, 3]
                for k in range(3):
                    out[i, fields + k] = cloud[i, k] - sums[slot, k] * share
                cell[i] += frame * rows * columns


@kernel
def pool_max(values: Array, cells: Array, out: Array) -> None:
    for i in range(len(values)):
        if cells[i] >= 0:
            cell = np.uint64(cells[i])
            for k in range(values.shape[1]):
                out[cell, k] = max(out[cell, k], values[i, k])


@kernel
def pool_max_gradient(
    values: Array, cells: Array, pooled: Array, upstream: Array, out: Array
) -> None:
    # Each occupied cell gets a copy of its maxima, and a maximum is cleared once it is claimed.
    count, channels = values.shape
    slots = np.zeros(len(pooled), np.uint32)
    unclaimed = np.empty((min(count, len(pooled)) + 1, channels), values.dtype)
    used = 0
    for step in range(count):
        i = np.uint64(count - 1 - step)
        if cells[i] < 0:
            for k in range(channels):
                out[i, k] = 0
            continue
        cell = np.uint64(cells[i])
        if slots[cell] == 0:
            used += 1
            slots[cell] = used
            for k in range(channels):
                unclaimed[np.uint64(used), k] = pooled[cell, k]
        slot = slots[cell]
        for k in range(channels):
            value, best, gradient = values[i, k], unclaimed[slot, k], upstream[cell, k]
            wins = (value == best) & (value > 0)
            out[i, k], unclaimed[slot, k] = gradient * wins, best * (not wins)


@kernel
def draw_peaks(places: Array, radii: Array, heat: Array) -> None:
    _, rows, columns = heat.shape
    for i in range(len(places)):
        if places[i] < 0:
            continue
        plane, cell = divmod(places[i], rows * columns)
        (row, column), radius = divmod(cell, columns), radii[i]
        for y in range(max(row - radius, 0), min(row + radius + 1, rows)):
            for x in range(max(column - radius, 0), min(column + radius + 1, columns)):
                value = formulas.gaussian(x - column, y - row, radius)
                heat[plane, y, x] = max(heat[plane, y, x], value)


def assign(costs: Array, out: Array) -> None:
    from scipy.optimize import linear_sum_assignment  # slow to import

    out[:] = -1
    for problem, queries in zip(costs, out, strict=True):
        labels = np.flatnonzero((finite := np.isfinite(problem)).any(axis=1))
        problem, finite = problem[labels].astype(np.float64), finite[labels]
        # A pair that is ruled out costs more than any set of real pairs.
        barred = 2 * (len(labels) + 1) * abs(problem).max(where=finite, initial=0) or 1
        rows, columns = linear_sum_assignment(np.where(finite, problem, barred))
        queries[labels[rows]] = np.where(finite[rows, columns], columns, -1)


@vector_kernel
def aggregate(values: Array, shapes: Shapes, uv: Array, weights: Array, out: Array) -> None:
    groups = weights.shape[5]
    width, out[:] = np.uint64(values.shape[3] // groups), 0
    for b, q, p, camera in np.ndindex(uv.shape[:4]):
        u, v, first = uv[b, q, p, camera, 0], uv[b, q, p, camera, 1], 0
        if not formulas.in_image(u, v):
            continue
        for level, (rows, columns) in enumerate(shapes):
            for corner in range(4):
                row, column, on_map, share, _, _ = formulas.image_tap(u, v, rows, columns, corner)
                cell = np.uint64(first + row * columns + column)
                for group in range(groups * on_map):
                    weight = values.dtype.type(share * weights[b, q, p, camera, level, group])
                    for k in range(np.uint64(group) * width, np.uint64(group + 1) * width):
                        out[b, q, k] += weight * values[b, camera, cell, k]
            first += rows * columns


@vector_kernel
def aggregate_gradient(
    values: Array,
    shapes: Shapes,
    uv: Array,
    weights: Array,
    upstream: Array,
    by_values: Array,
    by_uv: Array,
    by_weights: Array,
) -> None:
    groups = weights.shape[5]
    width = np.uint64(values.shape[3] // groups)
    for b, q, p, camera in np.ndindex(uv.shape[:4]):
        u, v, first = uv[b, q, p, camera, 0], uv[b, q, p, camera, 1], 0
        if not formulas.in_image(u, v):
            continue
        for level, (rows, columns) in enumerate(shapes):
            for corner in range(4):
                row, column, on_map, share, by_u, by_v = formulas.image_tap(
                    u, v, rows, columns, corner
                )
                cell, pull = np.uint64(first + row * columns + column), 0.0
                for group in range(groups * on_map):
                    weight, dot = weights[b, q, p, camera, level, group], values.dtype.type(0)
                    scaled = values.dtype.type(share * weight)
                    for k in range(np.uint64(group) * width, np.uint64(group + 1) * width):
                        dot += upstream[b, q, k] * values[b, camera, cell, k]
                        by_values[b, camera, cell, k] += scaled * upstream[b, q, k]
                    by_weights[b, q, p, camera, level, group] += share * dot
                    pull += weight * dot
                by_uv[b, q, p, camera, 0] += pull * by_u
                by_uv[b, q, p, camera, 1] += pull * by_v
            first += rows * columns


@vector_kernel
def deform_columns(x: Array, offsets: Array, gates: Array, first: int, out: Array) -> None:
    (_, rows, columns, channels), out[:] = x.shape, 0
    for i, tap in np.ndindex(gates.shape):
        (frame, place), start = divmod(first + i, rows * columns), np.uint64(tap * channels)
        shift = offsets[i, 2 * tap], offsets[i, 2 * tap + 1]
        at_x, at_y = formulas.tap_position(place // columns, place % columns, tap, *shift)
        for corner in range(4):
            row, column, on_map, share, _, _ = formulas.bilinear_tap(
                at_x, at_y, rows, columns, corner
            )
            if on_map:
                v, u, weight = (
                    np.uint64(row),
                    np.uint64(column),
                    x.dtype.type(share * gates[i, tap]),
                )
                for k in range(np.uint64(channels)):
                    out[i, start + k] += weight * x[frame, v, u, k]


@vector_kernel
def deform_gradient(
    x: Array,
    offsets: Array,
    gates: Array,
    first: int,
    upstream: Array,
    by_x: Array,
    by_offsets: Array,
    by_gates: Array,
) -> None:
    (_, rows, columns, channels), by_offsets[:], by_gates[:] = x.shape, 0, 0
    for i, tap in np.ndindex(gates.shape):
        (frame, place), start = divmod(first + i, rows * columns), np.uint64(tap * channels)
        gate, shift = gates[i, tap], (offsets[i, 2 * tap], offsets[i, 2 * tap + 1])
        at_x, at_y = formulas.tap_position(place // columns, place % columns, tap, *shift)
        for corner in range(4):
            row, column, on_map, share, rightward, downward = formulas.bilinear_tap(
                at_x, at_y, rows, columns, corner
            )
            if on_map:
                v, u = np.uint64(row), np.uint64(column)
                weight, dot = x.dtype.type(share * gate), x.dtype.type(0)
                for k in range(np.uint64(channels)):
                    dot += upstream[i, start + k] * x[frame, v, u, k]
                    by_x[frame, v, u, k] += weight * upstream[i, start + k]
                by_gates[i, tap] += dot * share
                by_offsets[i, 2 * tap] += dot * gate * downward
                by_offsets[i, 2 * tap + 1] += dot * gate * rightward
