"""Sparse convolution as small matrix products that read and write their rows where they lie.

No gathered copy is made. Each sum belongs to one task, so the thread count changes no result.
"""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel
from boxwright.ops.cpu.lanes import WIDTH, load, multiply_add, store

_ROWS = 8  # of a block of sums: enough to hide the latency of a multiply-add
_TILE = 512  # output rows whose sums stay in the cache while every tap is added
_PAIRS = 64  # that a weight's gradient takes at a time


@numba.njit(inline="always")
def _block(
    a: Array, a_rows: Array, a_steps: Array, b: Array, b_first: int, b_steps: Array,
    c: Array, c_rows: Array, c_first: int, row: int, depth: int,
) -> None:  # fmt: skip
    """c[c_rows[i] + c_first :] += Σ_k a[a_rows[i] + a_steps[k]] · b[b_first + b_steps[k] :],
    for eight i from `row`, `depth` values of k and WIDTH lanes.
    """
    i0, i1, i2, i3 = a_rows[row], a_rows[row + 1], a_rows[row + 2], a_rows[row + 3]
    i4, i5, i6, i7 = a_rows[row + 4], a_rows[row + 5], a_rows[row + 6], a_rows[row + 7]
    s0, s1 = load(c, c_first + c_rows[row]), load(c, c_first + c_rows[row + 1])
    s2, s3 = load(c, c_first + c_rows[row + 2]), load(c, c_first + c_rows[row + 3])
    s4, s5 = load(c, c_first + c_rows[row + 4]), load(c, c_first + c_rows[row + 5])
    s6, s7 = load(c, c_first + c_rows[row + 6]), load(c, c_first + c_rows[row + 7])
    for k in range(depth):
        step, lanes = a_steps[k], load(b, b_first + b_steps[k])
        s0, s1 = multiply_add(a, i0 + step, lanes, s0), multiply_add(a, i1 + step, lanes, s1)
        s2, s3 = multiply_add(a, i2 + step, lanes, s2), multiply_add(a, i3 + step, lanes, s3)
        s4, s5 = multiply_add(a, i4 + step, lanes, s4), multiply_add(a, i5 + step, lanes, s5)
        s6, s7 = multiply_add(a, i6 + step, lanes, s6), multiply_add(a, i7 + step, lanes, s7)
    for i, sums in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        store(c, c_first + c_rows[row + i], sums)


@kernel
def _convolve(
    x: Array, strips: Array, table: Array, bias: Array, skip: Array, out: Array, rows: Array
) -> None:
    """The output's `rows`, a start and a stop. `strips` is the weight: (taps, strips, C, WIDTH)."""
    taps, count, channels, _ = strips.shape
    wide, a_steps, b_steps = count * WIDTH, np.arange(channels), np.arange(channels) * WIDTH
    sums = np.empty((_TILE + 1, wide), x.dtype)  # the last row takes what fills out a block
    reads, writes = np.empty(_TILE + _ROWS, np.int64), np.empty(_TILE + _ROWS, np.int64)
    for first in range(rows[0], rows[1], _TILE):
        size, sums[:] = min(_TILE, rows[1] - first), 0
        for tap in range(taps):
            pairs = 0
            for i in range(size):
                source = table[tap, np.uint64(first + i)]
                reads[np.uint64(pairs)], writes[np.uint64(pairs)] = source * channels, i * wide
                pairs += source >= 0
            reads[pairs : pairs + _ROWS], writes[pairs : pairs + _ROWS] = 0, _TILE * wide
            for row in range(0, pairs, _ROWS):
                for strip in range(count):
                    start = (tap * count + strip) * channels * WIDTH
                    _block(
                        x, reads, a_steps, strips, start, b_steps,
                        sums, writes, strip * WIDTH, row, channels,
                    )  # fmt: skip
        for i in range(size):
            place = np.uint64(first + i)
            for k in range(out.shape[1] * (len(skip) > 0)):
                sums[i, k] += skip[place, k]
            for k in range(len(bias)):
                sums[i, k] = np.maximum(sums[i, k] + bias[k], 0)
            for k in range(out.shape[1]):
                out[place, k] = sums[i, k]


@kernel
def _correlate(x: Array, upstream: Array, sources: Array, out: Array) -> None:
    """One tap's gradient. `out` has a spare row, and it and `upstream` have whole strips."""
    channels, wide = x.shape[1], upstream.shape[1]
    own = np.arange(channels + _ROWS)
    a_rows, c_rows = np.minimum(own, channels - 1), np.minimum(own, channels) * wide
    a_steps, b_steps, pairs = np.empty(_PAIRS, np.int64), np.empty(_PAIRS, np.int64), 0
    for i, source in enumerate(sources):
        a_steps[np.uint64(pairs)], b_steps[np.uint64(pairs)] = source * channels, i * wide
        pairs += source >= 0
        if pairs == _PAIRS or i == len(sources) - 1:
            for start in range(0, wide, WIDTH):
                for row in range(0, channels, _ROWS):
                    _block(
                        x, a_rows, a_steps, upstream, start, b_steps, out, c_rows, start, row, pairs
                    )
            pairs = 0


def convolve_sites(
    x: Array,
    weight: Array,
    table: Array,
    count: Array,
    bias: Array | None,
    skip: Array | None,
    out: Array,
) -> None:
    weight = _whole_strips(weight)
    strips = weight.reshape(*weight.shape[:2], -1, WIDTH).swapaxes(1, 2).copy()
    bias, skip = (x.ravel()[:0] if bias is None else bias), (x[:0] if skip is None else skip)
    firsts = np.arange(0, len(out), 4 * _TILE)
    tasks = np.column_stack([firsts, np.minimum(firsts + 4 * _TILE, len(out))])
    _in_threads(lambda rows: _convolve(x, strips, table, bias, skip, out, rows), tasks)


def convolve_sites_gradient(
    x: Array, upstream: Array, table: Array, count: Array, out: Array
) -> None:
    upstream = _whole_strips(upstream)
    sums = np.zeros((len(table), x.shape[1] + 1, upstream.shape[1]), x.dtype)
    _in_threads(lambda tap: _correlate(x, upstream, table[tap], sums[tap]), range(len(table)))
    out[:] = sums[:, :-1, : out.shape[2]]


def _whole_strips(values: Array) -> Array:
    extra = -values.shape[-1] % WIDTH
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, extra)]) if extra else values


def _in_threads(work: Callable[..., None], tasks: Iterable[object]) -> None:
    with ThreadPoolExecutor(sys.modules["torch"].get_num_threads()) as threads:
        list(threads.map(work, tasks))
