"""Grouping points into pillars, and pooling over them."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel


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
