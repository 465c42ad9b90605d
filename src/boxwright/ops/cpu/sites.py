"""Voxels, and the bit grids and neighbour tables of `ops.sites`."""

import numba
import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import kernel

Whole = tuple[int, ...]
Reals = tuple[float, float, float]
Window = tuple[Whole, Whole, Whole]


@kernel
def voxel_keys(
    points: Array, low: Reals, size: Reals, cells: Whole, depth: int, keys: Array
) -> None:
    for frame, i in np.ndindex(keys.shape):
        x = np.floor((points[frame, i, 0] - np.float32(low[0])) / np.float32(size[0]))
        y = np.floor((points[frame, i, 1] - np.float32(low[1])) / np.float32(size[1]))
        z = np.floor((points[frame, i, 2] - np.float32(low[2])) / np.float32(size[2]))
        inside = (x >= 0) & (x < cells[0]) & (y >= 0) & (y < cells[1]) & (z >= 0) & (z < cells[2])
        for k in range(3, points.shape[2]):
            inside &= np.isfinite(points[frame, i, k])
        keys[frame, i] = -1
        if inside:
            keys[frame, i] = ((frame * cells[1] + int(y)) * cells[0] + int(x)) * depth + int(z)


@kernel
def voxel_means(points: Array, owners: Array, means: Array) -> None:
    fields = points.shape[1]
    sums = np.zeros((len(means), fields + 1))
    for i, row in enumerate(owners):
        if row >= 0:
            sums[row, fields] += 1
            for k in range(fields):
                sums[row, k] += points[i, k]
    for row, k in np.ndindex(means.shape):
        means[row, k] = sums[row, k] / max(sums[row, fields], 1)


@kernel
def _steps(shape: Whole, window: Window, after: Whole) -> Array:
    """(axis, place, tap): what an input adds to the key of the output that reads it, or -1."""
    sizes, strides, paddings = window
    steps, unit = np.empty((3, max(shape[1:]), max(sizes)), np.int64), 1
    for axis in (2, 1, 0):
        for place, tap in np.ndindex(shape[axis + 1], sizes[axis]):
            out, exists = formulas.reached(
                place, tap, strides[axis], paddings[axis], after[axis + 1]
            )
            steps[axis, place, tap] = out * unit if exists else -1
        unit *= after[axis + 1]
    return steps


@numba.njit(inline="always")
def _outputs(key: int, shape: Whole, sizes: Whole, after: Whole, steps: Array, out: Array) -> int:
    """Fills rows of `out` with each tap that reads this input and its output's key. Counts them."""
    rest, z = divmod(np.uint64(key), np.uint64(shape[3]))
    rest, y = divmod(rest, np.uint64(shape[2]))
    frame, x = divmod(rest, np.uint64(shape[1]))
    first, found = np.int64(frame) * after[1] * after[2] * after[3], 0
    for a in range(sizes[0]):
        for b in range(sizes[1] * (steps[0, x, a] >= 0)):
            for c in range(sizes[2] * (steps[1, y, b] >= 0)):
                out[np.uint64(found), 0] = (a * sizes[1] + b) * sizes[2] + c
                out[np.uint64(found), 1] = first + steps[0, x, a] + steps[1, y, b] + steps[2, z, c]
                found += steps[2, z, c] >= 0
    return found


@kernel
def mark_sites(keys: Array, shape: Whole, window: Window, after: Whole, bits: Array) -> None:
    sizes, steps = window[0], _steps(shape, window, after)
    found = np.empty((sizes[0] * sizes[1] * sizes[2], 2), np.int64)
    for key in keys:
        if key >= 0:
            for k in range(_outputs(key, shape, sizes, after, steps, found)):
                bits[np.uint64(found[k, 1] >> 5)] |= 1 << (found[k, 1] & 31)


@kernel
def rank_sites(bits: Array, ranks: Array) -> None:
    total = 0
    for i, word in enumerate(bits):
        if word:
            total += formulas.bit_count(np.int64(word), 0)
        ranks[i] = total


@kernel
def link_sites(
    keys: Array,
    shape: Whole,
    window: Window,
    after: Whole,
    bits: Array,
    ranks: Array,
    out_keys: Array,
    sources: Array,
    targets: Array,
    flipped: bool,
) -> None:
    sizes, steps, targets[:] = window[0], _steps(shape, window, after), -1
    found = np.empty((sizes[0] * sizes[1] * sizes[2], 2), np.int64)
    for i, key in enumerate(keys):
        if key < 0:
            continue
        for k in range(_outputs(key, shape, sizes, after, steps, found)):
            tap, cell = found[k, 0], found[k, 1]
            word, bit = np.uint64(cell >> 5), cell & 31
            if bits[word] >> bit & 1:
                row = ranks[word] - formulas.bit_count(np.int64(bits[word]), bit)
                if row >= sources.shape[1]:
                    continue
                if len(out_keys):
                    out_keys[row] = cell
                if len(sources):
                    sources[tap, row] = i
                if len(targets):
                    targets[len(found) - 1 - tap if flipped else tap, i] = row
