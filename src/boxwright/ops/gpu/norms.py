"""The parts of a norm, on (frames, rows, channels). A program takes some rows of one frame."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, lanes


@triton.jit
def _real_rows(count: Value, rows: Value) -> Value:
    real = rows
    if count is not None:
        real = tl.minimum(tl.load(count).to(rows.dtype), rows)
    return real


@triton.jit
def _tile(
    block: Value, rows: Value, C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr
) -> Value:
    """A block's rows and channels, and their places in the whole array."""
    i, k = lanes(block, ROWS)[:, None], _channels(WIDE)[None, :]
    return i, k, (tl.program_id(1).to(tl.int64) * rows + i) * C + k


@triton.jit
def _channels(WIDE: tl.constexpr) -> Value:
    return tl.program_id(2) * WIDE + tl.arange(0, WIDE)


@triton.jit
def _store_sums(
    sums: Value, first: Value, second: Value, C: tl.constexpr, WIDE: tl.constexpr
) -> None:
    k = _channels(WIDE)
    sums += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * C + k
    tl.store(sums, tl.sum(first, 0), k < C)
    tl.store(sums + C, tl.sum(second, 0), k < C)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _sum_rows(
    x: Value, count: Value, sums: Value, rows: Value,
    C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    total = tl.zeros([ROWS, WIDE], sums.dtype.element_ty)
    squares, block, real = total, tl.program_id(0), _real_rows(count, rows)
    while block * ROWS < real:
        i, k, place = _tile(block, rows, C, ROWS, WIDE)
        value = tl.load(x + place, (i < real) & (k < C), 0.0).to(total.dtype)
        total += value
        squares += value * value
        block += tl.num_programs(0)
    _store_sums(sums, total, squares, C, WIDE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _scale_rows(
    x: Value, scale: Value, shift: Value, skip: Value, count: Value, out: Value, rows: Value,
    RELU: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, k, place = _tile(tl.program_id(0), rows, C, ROWS, WIDE)
    live, channel = (i < _real_rows(count, rows)) & (k < C), tl.program_id(1) * C + k
    value = tl.load(x + place, live, 0.0)
    value = value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)
    if scale is not None:
        value *= tl.load(scale + channel, k < C, 0.0).to(value.dtype)
    value += tl.load(shift + channel, k < C, 0.0).to(value.dtype)
    if skip is not None:
        value += tl.load(skip + place, live, 0.0).to(value.dtype)
    if RELU:
        value = tl.where(value < 0, 0.0, value)  # which, unlike a maximum, passes NaN on
    tl.store(out + place, tl.where(live, value, 0.0), (i < rows) & (k < C))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _scale_rows_gradient(
    upstream: Value, x: Value, out: Value, scale: Value, count: Value,
    by_x: Value, by_skip: Value, sums: Value, rows: Value,
    C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    by_shift = tl.zeros([ROWS, WIDE], sums.dtype.element_ty)
    by_scale, block, real = by_shift, tl.program_id(0), _real_rows(count, rows)
    factor = tl.load(scale + tl.program_id(1) * C + _channels(WIDE), _channels(WIDE) < C, 0.0)
    while block * ROWS < rows:
        i, k, place = _tile(block, rows, C, ROWS, WIDE)
        live, exists = (i < real) & (k < C), (i < rows) & (k < C)
        pull = tl.load(upstream + place, live, 0.0).to(by_shift.dtype)
        if out is not None:
            pull = tl.where(tl.load(out + place, live, 0.0).to(pull.dtype) > 0, pull, 0.0)
        by_shift += pull
        by_scale += pull * tl.load(x + place, live, 0.0).to(pull.dtype)
        tl.store(by_x + place, pull * factor[None, :], exists)
        if by_skip is not None:
            tl.store(by_skip + place, pull, exists)
        block += tl.num_programs(0)
    _store_sums(sums, by_shift, by_scale, C, WIDE)


def _blocks(x: Tensor, count: int | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The grid, with `count` programs for a frame or one for each block; and C, ROWS and WIDE."""
    frames, rows, channels = x.shape
    wide = min(triton.next_power_of_2(channels), 256)
    tall = 2048 // wide
    grid = count or max(1, triton.cdiv(rows, tall)), frames, triton.cdiv(channels, wide)
    return grid, (channels, tall, wide)


def sum_rows(x: Tensor, count: Tensor | None, sums: Tensor) -> None:
    grid, sizes = _blocks(x, sums.shape[1])
    _sum_rows[grid](x, count, sums, x.shape[1], *sizes)


def scale_rows(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor,
    skip: Tensor | None,
    count: Tensor | None,
    relu: bool,
    out: Tensor,
) -> None:
    grid, sizes = _blocks(x)
    _scale_rows[grid](x, scale, shift, skip, count, out, x.shape[1], relu, *sizes)


def scale_rows_gradient(upstream: Tensor, *others: Any) -> None:
    grid, sizes = _blocks(upstream, others[-1].shape[1])
    _scale_rows_gradient[grid](upstream, *others, upstream.shape[1], *sizes)


@triton.jit
def _groups(
    count: Value, rows: Value, GROUPS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> Value:
    """A frame's groups (G, 1) and channels (G, K), which of those exist, and a group's values."""
    group, k = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1])[None, :]
    values = rows.to(tl.float32)
    if count is not None:
        values = tl.load(count).to(tl.float32)
    return group, group * WIDTH + k, (group < GROUPS) & (k < WIDTH), tl.maximum(values, 1) * WIDTH


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _standardise(
    sums: Value, weight: Value, bias: Value, scale: Value, shift: Value,
    means: Value, variances: Value, count: Value, rows: Value,
    EPS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    group, channel, real, values = _groups(count, rows, GROUPS, WIDTH, TILE)
    frame, C = tl.program_id(0), GROUPS * WIDTH
    sums += frame * 2 * C + channel
    mean = tl.sum(tl.load(sums, real, 0.0), 1, keep_dims=True) / values
    variance = tl.sum(tl.load(sums + C, real, 0.0), 1, keep_dims=True) / values - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    factor = tl.load(weight + channel, real, 0.0).to(mean.dtype) / tl.sqrt(variance + EPS)
    offset = tl.load(bias + channel, real, 0.0).to(mean.dtype)
    tl.store(scale + frame * C + channel, factor, real)
    tl.store(shift + frame * C + channel, offset - mean * factor, real)
    tl.store(means + frame * GROUPS + group, mean, group < GROUPS)
    tl.store(variances + frame * GROUPS + group, variance, group < GROUPS)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _standardise_gradient(
    means: Value, variances: Value, weight: Value, by_scale: Value, by_shift: Value,
    by_sums: Value, by_own: Value, count: Value, rows: Value,
    EPS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    group, channel, real, values = _groups(count, rows, GROUPS, WIDTH, TILE)
    frame, C = tl.program_id(0), GROUPS * WIDTH
    mean = tl.load(means + frame * GROUPS + group, group < GROUPS, 0.0)
    variance = tl.load(variances + frame * GROUPS + group, group < GROUPS, 1.0)
    gain, inverse = tl.load(weight + channel, real, 0.0).to(mean.dtype), 1 / tl.sqrt(variance + EPS)
    by_offset = tl.load(by_shift + frame * C + channel, real, 0.0)
    by_factor = tl.load(by_scale + frame * C + channel, real, 0.0) - mean * by_offset
    by_variance = -0.5 * inverse * inverse * inverse * tl.sum(by_factor * gain, 1, keep_dims=True)
    by_mean = -inverse * tl.sum(by_offset * gain, 1, keep_dims=True) - 2 * mean * by_variance
    place = frame * 2 * C + channel
    tl.store(by_sums + place, by_mean / values, real)
    tl.store(by_sums + place + C, by_variance / values, real)
    tl.store(by_own + place, by_factor * inverse, real)
    tl.store(by_own + place + C, by_offset, real)


def _grouping(
    means: Tensor, count: Tensor | int, weight: Tensor, eps: float
) -> tuple[tuple[int], tuple[Any, ...]]:
    """The launch grid, and the arguments that both kernels end with."""
    groups = means.shape[-1]
    width = len(weight) // groups
    tile = triton.next_power_of_2(groups), triton.next_power_of_2(width)
    counted = (count, 0) if isinstance(count, Tensor) else (None, count)
    return (means.numel() // groups,), (*counted, eps, groups, width, tile)


def standardise(
    sums: Tensor, count: Tensor | int, weight: Tensor, bias: Tensor, eps: float, *outputs: Tensor
) -> None:
    grid, sizes = _grouping(outputs[-1], count, weight, eps)
    _standardise[grid](sums, weight, bias, *outputs, *sizes)


def standardise_gradient(
    means: Tensor, variances: Tensor, count: Tensor | int, weight: Tensor, eps: float, *by: Tensor
) -> None:
    grid, sizes = _grouping(means, count, weight, eps)
    _standardise_gradient[grid](means, variances, weight, *by, *sizes)
