"""Any convolution, as small matrix products that read their rows where they lie.

A `table` (taps, outputs) gives the input row that each output reads, or -1. No gathered copy is
made. Each sum belongs to one task, so the thread count changes no result.
"""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel
from boxwright.ops.cpu.lanes import (
    ROWS,
    STRIP,
    WIDTH,
    at,
    copy,
    finish,
    multiply,
    prefetch,
    strip_for,
)
from boxwright.ops.cpu.scratch import LINE, aligned, clear, distance, progression, whole
from boxwright.ops.cpu.threads import in_threads, next_turn, task_size, thread_count

_SIDE = 256  # columns to a task
_WEIGHTS = 512 * WIDTH  # of one strip, that stay in the first cache
_SUMS = 1 << 15  # numbers that stay in the second while every tap is added
_PAIRS = 128  # that a weight's gradient takes at a time
_PART = 8192  # output rows that it sums by themselves


@kernel
def _convolve(
    thread: int, turns: Array, x: Array, weight: Array, table: Array, bias: Array, skip: Array,
    skips: Array, relu: bool, task: int, out: Array,
) -> None:  # fmt: skip
    (taps, strips, channels, across), (rows, outputs) = weight.shape, out.shape
    blocks, step = (outputs + _SIDE - 1) // _SIDE, min(strips * across, _SIDE) + LINE
    # After the sums come a row for what fills out the last ROWS, and one of zeros.
    sums = aligned((task + 2) * step, x)
    reads, writes = np.empty(task + ROWS, np.int64), np.empty(task + ROWS, np.int64)
    no_skip, depth = distance(skip, sums) + (task + 1) * step, _WEIGHTS // across
    while True:
        turn = next_turn(turns)
        first, left = turn // blocks * task, turn % blocks * _SIDE
        count, width = min(task, rows - first), min(_SIDE, outputs - left)
        if count <= 0:
            return
        clear(sums, 0, len(sums))
        for tap in range(taps):
            pairs = 0
            for i in range(count):
                source = table[np.uint64(tap), np.uint64(first + i)]
                reads[np.uint64(pairs)], writes[np.uint64(pairs)] = source * x.shape[1], i * step
                pairs += source >= 0
            for i in range(ROWS):
                reads[pairs + i], writes[pairs + i] = reads[0], task * step
            for top in range(0, channels, depth):
                for column in range(0, width, across):
                    strip = tap * strips + (left + column) // across
                    if tap == taps - 1 and top == 0:  # what the last pass needs arrives meanwhile
                        for i in range(first, first + count):
                            prefetch((at(out, i * outputs + left + column), across))
                    multiply((
                        across, at(x, top), at(reads, 0), 1,
                        at(weight, (strip * channels + top) * across), across,
                        at(sums, column), at(writes, 0),
                        pairs, min(depth, channels - top), True,
                    ))  # fmt: skip
        for i in range(count):
            row = skips[np.uint64(first + i)] if len(skips) else -1
            other, place = row * outputs + left if row >= 0 else no_skip, (first + i) * outputs
            finish(
                (
                    at(sums, i * step),
                    at(bias, left),
                    at(skip, other),
                    at(out, place + left),
                    width,
                    relu,
                )
            )


@kernel
def _correlate(
    thread: int, turns: Array, x: Array, upstream: Array, table: Array, sums: Array
) -> None:
    parts, taps, height, width = sums.shape
    channels, (rows, outputs), across = x.shape[1], upstream.shape, strip_for(width)
    # Pairs of rows are copied side by side, since the product runs down their columns.
    step = whole(height + width, LINE) + LINE
    pairs = aligned(_PAIRS * step, x)
    clear(pairs, 0, len(pairs))
    columns, sum_rows = progression(width, 1, height), progression(0, width, height)
    while True:
        turn = next_turn(turns)
        part, tap, count = turn // taps, turn % taps, 0
        if part >= parts:
            return
        stop = rows * (part + 1) // parts
        for row in range(rows * part // parts, stop):
            source = table[np.uint64(tap), np.uint64(row)]
            if source >= 0:
                place, count = count * step, count + 1
                copy((at(upstream, row * outputs), at(pairs, place), outputs))
                copy((at(x, source * channels), at(pairs, place + width), channels))
            if count == _PAIRS or row == stop - 1:
                for column in range(0, width, across):
                    multiply((
                        across, at(pairs, 0), at(columns, 0), step,
                        at(pairs, column), step,
                        at(sums, turn * height * width + column), at(sum_rows, 0),
                        channels, count, True,
                    ))  # fmt: skip
                count = 0


def in_strips(weight: Array) -> Array:
    """(taps, C, K) -> (taps, strips, C, width), the order in which a product reads it."""
    if extra := -weight.shape[2] % STRIP:
        weight = np.pad(weight, [(0, 0), (0, 0), (0, extra)])
    strips = weight.reshape(*weight.shape[:2], -1, strip_for(weight.shape[2])).swapaxes(1, 2)
    out = aligned(strips.size, np.empty(0, weight.dtype))[: strips.size].reshape(strips.shape)
    out[:] = strips
    return out


def convolve_rows(
    x: Array, weight: Array, table: Array, bias: Array, skip: Array, skips: Array, relu: bool,
    out: Array,
) -> None:  # fmt: skip
    """`weight` is `in_strips`. Each output gains `bias`, and any row of `skip` in `skips`."""
    threads = thread_count(len(out) // 32)
    task = task_size(len(out), min(512, _SUMS // min(out.shape[1], _SIDE)), threads)
    in_threads(_convolve, threads, x, weight, table, bias, skip, skips, relu, task, out)


def convolve_sites(
    x: Array,
    weight: Array,
    table: Array,
    count: Array,
    bias: Array | None,
    skip: Array | None,
    out: Array,
) -> None:
    skips = np.arange(0 if skip is None else len(out), dtype=np.int32)
    shift = np.zeros(out.shape[1], x.dtype) if bias is None else bias.astype(x.dtype)
    skip = x if skip is None else skip
    convolve_rows(x, in_strips(weight), table, shift, skip, skips, bias is not None, out)


def convolve_sites_gradient(
    x: Array, upstream: Array, table: Array, count: Array, out: Array
) -> None:
    (taps, channels, outputs), parts = out.shape, 1 + len(upstream) // _PART
    sums = np.zeros((parts, taps, whole(channels, ROWS), whole(outputs, STRIP)), x.dtype)
    in_threads(_correlate, thread_count(parts * taps), x, upstream, table, sums)
    sums[:, :, :channels, :outputs].sum(0, out=out)
