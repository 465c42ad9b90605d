"""The passes of a norm, on (frames, rows, channels), each frame with statistics of its own.

With x̂ = (x + centring) × inverse, the result is x̂ × weight + bias. `affine` (frames, 5, C) holds
what the passes hand on: the scale and shift of x, the inverse deviation, the centring, and the
mean of x + centring.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, lanes

_TILE, _WARPS = 4096, 8


@triton.jit
def _real_rows(count: Value, rows: Value) -> Value:
    real = rows
    if count is not None:
        real = tl.minimum(tl.load(count).to(rows.dtype), rows)
    return real


@triton.jit
def _share(channels: Value, WIDE: tl.constexpr) -> Value:
    """This program's first block of rows, the step to its next, and its channels (1, WIDE)."""
    across = tl.cdiv(channels, WIDE)
    k = tl.program_id(0) % across * WIDE + tl.arange(0, WIDE)[None, :]
    return tl.program_id(0) // across, tl.num_programs(0) // across, k


@triton.jit
def _places(block: Value, k: Value, rows: Value, channels: Value, TALL: tl.constexpr) -> Value:
    """A block's rows, and its places in the whole array."""
    i = lanes(block, TALL)[:, None]
    return i, (tl.program_id(1).to(tl.int64) * rows + i) * channels + k


@triton.jit
def _by_channel(table: Value, row: Value, height: Value, k: Value, channels: Value) -> Value:
    """One row of this frame's part of a (frames, height, C) table."""
    return tl.load(table + (tl.program_id(1) * height + row) * channels + k, k < channels, 0.0)


@triton.jit
def _store_sums(
    sums: Value, first: Value, second: Value, channels: Value, WIDE: tl.constexpr
) -> None:
    block, blocks, k = _share(channels, WIDE)
    sums += (tl.program_id(1) * blocks + block) * 2 * channels + k
    tl.store(sums, tl.sum(first, 0, keep_dims=True), k < channels)
    tl.store(sums + channels, tl.sum(second, 0, keep_dims=True), k < channels)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _sum_rows(
    x: Value, count: Value, sums: Value, rows: Value, channels: Value,
    TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    block, blocks, k = _share(channels, WIDE)
    real = _real_rows(count, rows)
    total = tl.zeros([TALL, WIDE], sums.dtype.element_ty)
    squares = total
    while block * TALL < real:
        i, place = _places(block, k, rows, channels, TALL)
        value = tl.load(x + place, (i < real) & (k < channels), 0.0).to(total.dtype)
        total += value
        squares += value * value
        block += blocks
    _store_sums(sums, total, squares, channels, WIDE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _scale_rows(
    x: Value, affine: Value, bias: Value, skip: Value, count: Value, out: Value,
    RELU: tl.constexpr, rows: Value, channels: Value, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    block, _, k = _share(channels, WIDE)
    i, place = _places(block, k, rows, channels, TALL)
    live = (i < _real_rows(count, rows)) & (k < channels)
    value = tl.load(x + place, live, 0.0)
    value = value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)
    if affine is not None:
        scale = _by_channel(affine, 0, 5, k, channels)
        value = value * scale + _by_channel(affine, 1, 5, k, channels)
    if bias is not None:
        value += tl.load(bias + k, k < channels, 0.0).to(value.dtype)
    if skip is not None:
        value += tl.load(skip + place, live, 0.0).to(value.dtype)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # which, unlike a maximum, passes NaN on
    tl.store(out + place, tl.where(live, value, 0.0), (i < rows) & (k < channels))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _sum_pulls(
    upstream: Value, x: Value, affine: Value, out: Value, count: Value, by_skip: Value, sums: Value,
    RELU: tl.constexpr, rows: Value, channels: Value, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    block, blocks, k = _share(channels, WIDE)
    real = _real_rows(count, rows)
    scale, shift = _by_channel(affine, 0, 5, k, channels), _by_channel(affine, 1, 5, k, channels)
    centring = _by_channel(affine, 3, 5, k, channels)
    pulls = tl.zeros([TALL, WIDE], sums.dtype.element_ty)
    moments = pulls
    while block * TALL < (real if by_skip is None else rows):
        i, place = _places(block, k, rows, channels, TALL)
        live = (i < real) & (k < channels)
        pull = tl.load(upstream + place, live, 0.0).to(pulls.dtype)
        value = tl.load(x + place, live, 0.0).to(pulls.dtype)
        if by_skip is not None:
            pull = tl.where(tl.load(out + place, live, 0.0).to(pulls.dtype) > 0, pull, 0.0)
            tl.store(by_skip + place, pull, (i < rows) & (k < channels))
        elif RELU:
            pull = tl.where(value * scale + shift > 0, pull, 0.0)
        pulls += pull
        moments += pull * (value + centring)
        block += blocks
    _store_sums(sums, pulls, moments, channels, WIDE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _scale_pulls(
    upstream: Value, x: Value, affine: Value, line: Value, count: Value, by_x: Value,
    RELU: tl.constexpr, rows: Value, channels: Value, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    block, _, k = _share(channels, WIDE)
    i, place = _places(block, k, rows, channels, TALL)
    live = (i < _real_rows(count, rows)) & (k < channels)
    scale = _by_channel(affine, 0, 5, k, channels)
    pull = tl.load(upstream + place, live, 0.0).to(scale.dtype)
    value = tl.load(x + place, live, 0.0).to(scale.dtype)
    if RELU:
        pull = tl.where(value * scale + _by_channel(affine, 1, 5, k, channels) > 0, pull, 0.0)
    slope, intercept = _by_channel(line, 0, 2, k, channels), _by_channel(line, 1, 2, k, channels)
    gradient = tl.where(live, pull * scale + value * slope + intercept, 0.0)
    tl.store(by_x + place, gradient, (i < rows) & (k < channels))


def _tiling(x: Tensor, blocks: int | None = None) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid, with `blocks` programs down a frame or one a tile; and the last arguments."""
    frames, rows, channels = x.shape
    wide = min(triton.next_power_of_2(channels), 64)
    tall = _TILE // wide
    down = blocks or max(1, triton.cdiv(rows, tall))
    return (down * triton.cdiv(channels, wide), frames), (rows, channels, tall, wide)


def sum_rows(x: Tensor, count: Tensor | None, sums: Tensor) -> None:
    grid, sizes = _tiling(x, sums.shape[1])
    _sum_rows[grid](x, count, sums, *sizes, num_warps=_WARPS)


def scale_rows(x: Tensor, *others: Any) -> None:
    grid, sizes = _tiling(x)
    _scale_rows[grid](x, *others, *sizes, num_warps=_WARPS)


def sum_pulls(upstream: Tensor, *others: Any) -> None:
    grid, sizes = _tiling(upstream, others[-2].shape[1])
    _sum_pulls[grid](upstream, *others, *sizes, num_warps=_WARPS)


def scale_pulls(upstream: Tensor, *others: Any) -> None:
    grid, sizes = _tiling(upstream)
    _scale_pulls[grid](upstream, *others, *sizes, num_warps=_WARPS)


@triton.jit
def _group_sums(
    sums: Value, count: Value, rows: Value, blocks: Value, channels: Value,
    WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> Value:  # fmt: skip
    """This program's group: its channels, which of them exist, both their sums, and the rows."""
    lane = tl.arange(0, WIDE)
    k, exists = tl.program_id(0) * WIDTH + lane, lane < WIDTH
    first = tl.zeros([TALL, WIDE], sums.dtype.element_ty)
    second = first
    for start in range(0, blocks, TALL):
        block = start + tl.arange(0, TALL)[:, None]
        place = (tl.program_id(1) * blocks + block) * 2 * channels + k[None, :]
        first += tl.load(sums + place, (block < blocks) & exists[None, :], 0.0)
        second += tl.load(sums + place + channels, (block < blocks) & exists[None, :], 0.0)
    n = rows.to(first.dtype)
    if count is not None:
        n = tl.load(count).to(first.dtype)
    return k, exists, tl.sum(first, 0), tl.sum(second, 0), tl.maximum(n, 1)


_UNSPECIALISED = ["rows", "blocks", "channels"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=["count"])
def _standardise(
    sums: Value, count: Value, rows: Value, weight: Value, bias: Value, offset: Value,
    running_mean: Value, running_var: Value, momentum: Value, eps: Value, affine: Value,
    blocks: Value, channels: Value, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    k, exists, total, squares, n = _group_sums(
        sums, count, rows, blocks, channels, WIDTH, TALL, WIDE
    )
    own_mean = total / n
    own_variance = squares / n - own_mean * own_mean
    centring = tl.zeros_like(own_mean)
    if offset is not None:
        centring = tl.load(offset + k, exists, 0.0).to(own_mean.dtype)
    mean = tl.sum(own_mean + centring) / WIDTH
    centring -= mean
    apart = tl.where(exists, own_mean + centring, 0.0)
    variance = tl.sum(own_variance + apart * apart) / WIDTH
    variance = tl.where(variance < 0, 0.0, variance)
    inverse = 1 / tl.sqrt(variance + eps) + tl.zeros_like(own_mean)
    scale = tl.load(weight + k, exists, 0.0).to(own_mean.dtype) * inverse
    shift = tl.load(bias + k, exists, 0.0).to(own_mean.dtype) + centring * scale
    parts = scale, shift, inverse, centring, apart
    for row in tl.static_range(5):
        tl.store(affine + (tl.program_id(1) * 5 + row) * channels + k, parts[row], exists)
    if running_mean is not None:
        old_mean, old_variance = tl.load(running_mean + k, exists), tl.load(running_var + k, exists)
        unbiased = variance * n / tl.maximum(n - 1, 1)
        learns = tl.where(exists, n, 0) > 1
        tl.store(running_mean + k, old_mean + momentum * (mean - old_mean), learns)
        tl.store(running_var + k, old_variance + momentum * (unbiased - old_variance), learns)


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=["count"])
def _standardise_gradient(
    sums: Value, count: Value, rows: Value, affine: Value, line: Value, by_own: Value,
    blocks: Value, channels: Value, WIDTH: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    k, exists, pulls, moments, n = _group_sums(
        sums, count, rows, blocks, channels, WIDTH, TALL, WIDE
    )
    scale, inverse = _by_channel(affine, 0, 5, k, channels), _by_channel(affine, 2, 5, k, channels)
    centring, apart = _by_channel(affine, 3, 5, k, channels), _by_channel(affine, 4, 5, k, channels)
    # Through the statistics, each value's gradient gains a straight line in x + centring.
    level = -tl.sum(tl.where(exists, scale * pulls, 0.0)) / (n * WIDTH)
    slope = -tl.sum(tl.where(exists, scale * moments, 0.0)) / (n * WIDTH) * inverse * inverse
    line += tl.program_id(1) * 2 * channels + k
    tl.store(line, slope, exists)
    tl.store(line + channels, level + slope * centring, exists)
    by_own += tl.program_id(1) * 3 * channels + k
    tl.store(by_own, moments * inverse, exists)
    tl.store(by_own + channels, pulls, exists)
    tl.store(by_own + 2 * channels, scale * pulls + n * (level + slope * apart), exists)


def _grouping(sums: Tensor, groups: int) -> tuple[tuple[int, int], tuple[Any, ...]]:
    """The launch grid, and the arguments that both kernels end with."""
    frames, blocks, _, channels = sums.shape
    wide = triton.next_power_of_2(channels // groups)
    return (groups, frames), (blocks, channels, channels // groups, max(1, 512 // wide), wide)


def standardise(sums: Tensor, groups: int, *others: Any) -> None:
    grid, sizes = _grouping(sums, groups)
    _standardise[grid](sums, *others, *sizes)


def standardise_gradient(sums: Tensor, groups: int, *others: Any) -> None:
    grid, sizes = _grouping(sums, groups)
    _standardise_gradient[grid](sums, *others, *sizes)
