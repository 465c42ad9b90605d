"""3×3 convolution by Winograd's F(4×4, 3×3), which takes 36 products for a tile in place of 144.

A map is (N, C) rows and an `index` (frames, H, W) of each cell's row, with -1 for zeros. A tile is
its frame, top and left. A task transforms some tiles, multiplies them and transforms them back
while they are in the cache. C and K must be WIDTH or more.
"""

from typing import Any

import numba
import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel
from boxwright.ops.cpu.lanes import (
    ROWS,
    STRIP,
    WIDTH,
    at,
    finish,
    multiply,
    prefetch,
    strip_for,
    tile_transform,
)
from boxwright.ops.cpu.scratch import LINE, aligned, clear, distance, progression, whole
from boxwright.ops.cpu.threads import in_threads, next_turn, task_size, thread_count

# The polynomials are taken at 0, ±A, ±B and infinity. These round less than the usual ±1 and ±2.
_A, _B = 0.5**0.5, 2**0.5


def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> tuple[Any, ...]:
    even_a, odd_a, even_b, odd_b = d4 - 2.0 * d2, d3 - 2.0 * d1, d4 - 0.5 * d2, d3 - 0.5 * d1
    near = even_a + _A * odd_a, even_a - _A * odd_a
    far = even_b + _B * odd_b, even_b - _B * odd_b
    return d0 + d4 - 2.5 * d2, *near, *far, d1 + d5 - 2.5 * d3


def _gather(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> tuple[Any, ...]:
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    last = m5 + _A**3 * odd_a + _B**3 * odd_b
    return m0 + even_a + even_b, _A * odd_a + _B * odd_b, 0.5 * even_a + 2.0 * even_b, last


def _gather_transposed(g0: Any, g1: Any, g2: Any, g3: Any) -> tuple[Any, ...]:
    even_a, odd_a, even_b, odd_b = g0 + 0.5 * g2, g1 + 0.5 * g3, g0 + 2.0 * g2, g1 + 2.0 * g3
    near = even_a + _A * odd_a, even_a - _A * odd_a
    return g0, *near, even_b + _B * odd_b, even_b - _B * odd_b, g3


def _weight_transform() -> Array:
    points = np.array([0, _A, -_A, _B, -_B])
    spans = (points[:, None] - points + np.eye(5)).prod(1, keepdims=True)
    one_axis = np.vstack([np.vander(points, 3, increasing=True) / spans, [0, 0, 1]])
    return np.kron(one_axis, one_axis)


WEIGHT_TRANSFORM = _weight_transform()  # (36, 9)
_from_inputs, _to_outputs = tile_transform(_spread, 6), tile_transform(_gather, 6)
_from_upstream = tile_transform(_gather_transposed, 4)


@numba.njit
def _locate(
    row_of: Array, tiles: Array, above: int, before: int, side: int, width: int, absent: int,
    out: Array,
) -> None:  # fmt: skip
    """For a square at each tile, where each cell starts in rows of this `width`, or `absent`."""
    for t in range(len(tiles)):
        frame, top, left = np.uint64(tiles[t, 0]), tiles[t, 1] - above, tiles[t, 2] - before
        for i in range(side):
            for j in range(side):
                y, x = np.uint64(top + i), np.uint64(left + j)  # negative ones become too large
                inside = y < np.uint64(row_of.shape[1]) and x < np.uint64(row_of.shape[2])
                row = row_of[frame, y, x] if inside else -1
                out[t, np.uint64(i * side + j)] = row * width if row >= 0 else absent


@numba.njit
def _room(first: int, count: int, width: int) -> tuple[Array, Array, int]:
    """Scratch from `first` on for 36 planes of `count` rows: the planes' and rows' places, and the
    end. Rows are longer than they need be, so that they fall into different sets of the cache.
    """
    step = whole(width, STRIP) + LINE
    plane = whole(count, ROWS) * step + LINE
    return progression(first, plane, 36), progression(0, step, count + ROWS), first + 36 * plane


@kernel
def _convolve(
    thread: int, turns: Array, x: Array, sources: Array, above: int, before: int, weight: Array,
    bias: Array, skip: Array, skips: Array, relu: bool, tiles: Array, task: int, targets: Array,
    first_row: int, out: Array,
) -> None:  # fmt: skip
    (_, strips, channels, width), outputs = weight.shape, out.shape[1]
    x_planes, x_rows, end = _room(whole(max(channels, outputs), LINE), task, channels)
    planes, rows, end = _room(end, task, outputs)
    cells = progression(end, strips * width, 16)
    scratch = aligned(end + 16 * strips * width, x)
    clear(scratch, 0, x_planes[0])  # what is read where there is no row
    reads = np.empty((task, 36), np.int64)
    writes, added = np.empty((task, 16), np.int64), np.empty((task, 16), np.int64)
    x_zeros, skip_zeros = distance(x, scratch), distance(skip, scratch)
    coming = tiles[next_turn(turns) * task :][:task]
    _locate(sources, coming, above, before, 6, channels, x_zeros, reads)
    while len(coming):
        own, count = coming, len(coming)
        for t in range(whole(count, ROWS)):  # stale values could be denormal, which is slow
            places, spread = at(reads, 36 * min(t, count - 1)), at(scratch, x_rows[t])
            _from_inputs((at(x, 0), places, spread, at(x_planes, 0), channels))
        coming = tiles[next_turn(turns) * task :][:task]
        _locate(sources, coming, above, before, 6, channels, x_zeros, reads)
        _locate(targets, own, 0, 0, 4, outputs, -1, writes)
        _locate(skips, own, 0, 0, 4, outputs, skip_zeros, added)
        for plane in range(36):
            for strip in range(strips):
                # The memory that the transforms need next arrives during the products.
                for t in range(strip, count, strips):
                    prefetch((at(x, reads[t, plane]), channels))
                    if plane < 16:
                        prefetch((at(out, writes[t, plane]), outputs))
                    elif plane < 32 and skips.size:
                        prefetch((at(skip, added[t, plane - 16]), outputs))
                multiply((
                    width, at(scratch, x_planes[plane]), at(x_rows, 0), 1,
                    at(weight, (plane * strips + strip) * channels * width), width,
                    at(scratch, planes[plane] + strip * width), at(rows, 0),
                    count, channels, False,
                ))  # fmt: skip
        for t in range(count):
            products, wide = at(scratch, rows[t]), whole(outputs, WIDTH)
            _to_outputs((products, at(planes, 0), at(scratch, 0), at(cells, 0), wide))
            for i in range(16):
                if writes[t, i] >= first_row * outputs:
                    cell, other = at(scratch, cells[i]), at(skip, added[t, i])
                    finish((cell, at(bias, 0), other, at(out, writes[t, i]), outputs, relu))


@kernel
def _correlate(
    thread: int, turns: Array, x: Array, sources: Array, above: int, before: int, upstream: Array,
    targets: Array, tiles: Array, task: int, sums: Array,
) -> None:  # fmt: skip
    parts, _, height, width = sums.shape
    channels, outputs, across = x.shape[1], upstream.shape[1], strip_for(width)
    x_planes, x_rows, end = _room(whole(max(channels, outputs), LINE), task, channels)
    planes, rows, end = _room(end, task, outputs)
    scratch = aligned(end, x)
    clear(scratch, 0, end)
    reads, others = np.empty((task, 36), np.int64), np.empty((task, 16), np.int64)
    x_zeros, upstream_zeros = distance(x, scratch), distance(upstream, scratch)
    columns, sum_rows = progression(0, 1, height), progression(0, width, height)
    while True:
        part = next_turn(turns)
        if part >= parts:
            return
        own = tiles[len(tiles) * part // parts : len(tiles) * (part + 1) // parts]
        for first in range(-task, len(own), task):
            count, coming = min(task, len(own) - first) * (first >= 0), own[first + task :][:task]
            for t in range(count):
                spread, gradient = at(scratch, x_rows[t]), at(scratch, rows[t])
                _from_inputs((at(x, 0), at(reads, 36 * t), spread, at(x_planes, 0), channels))
                _from_upstream(
                    (at(upstream, 0), at(others, 16 * t), gradient, at(planes, 0), outputs)
                )
            _locate(sources, coming, above, before, 6, channels, x_zeros, reads)
            _locate(targets, coming, 0, 0, 4, outputs, upstream_zeros, others)
            for plane in range(36 * (first >= 0)):
                for strip in range(0, width, across):
                    for t in range(strip // across, count, width // across):
                        prefetch((at(x, reads[t, plane]), channels))
                        if plane < 16:
                            prefetch((at(upstream, others[t, plane]), outputs))
                    multiply((
                        across, at(scratch, x_planes[plane]), at(columns, 0), x_rows[1],
                        at(scratch, planes[plane] + strip), rows[1],
                        at(sums, (part * 36 + plane) * height * width + strip), at(sum_rows, 0),
                        channels, count, first > 0,
                    ))  # fmt: skip


def convolve(
    x: Array, sources: Array, padding: tuple[int, int], weight: Array, bias: Array, skip: Array,
    skips: Array, relu: bool, tiles: Array, targets: Array, first_row: int, out: Array,
) -> None:  # fmt: skip
    """`weight` is transformed, and in strips: (36, strips, C, width). `padding` is the zeros above
    and before the map. Adds `bias` and the map `skip`, and fills the map `out` within `tiles`,
    but for its rows before `first_row`.
    """
    threads = thread_count(len(tiles) // ROWS)
    task = task_size(
        len(tiles), 12 if weight.nbytes < 2**20 else 24 if weight.nbytes < 2**24 else 48, threads
    )
    operands = x, sources, *padding, weight, bias, skip, skips, relu
    in_threads(_convolve, threads, *operands, tiles, task, targets, first_row, out)


def correlate(
    x: Array, sources: Array, padding: tuple[int, int], upstream: Array, targets: Array,
    tiles: Array, sums: Array,
) -> None:  # fmt: skip
    """The transformed weight's gradient, as `sums` (parts, 36, C, K) over parts of the tiles. C is
    rounded up to whole ROWS and K to whole STRIPs.
    """
    operands = x, sources, *padding, upstream, targets
    in_threads(_correlate, len(sums), *operands, tiles, 24 if sums[0].nbytes < 2**20 else 48, sums)
