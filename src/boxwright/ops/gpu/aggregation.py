"""Deformable aggregation. A program serves one query, and skips the cameras that do not see a
point. Each sample is one tile of (levels, 4 corners, groups, channels in a group).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, image_tap, in_image


@triton.jit
def _levels(SHAPES: tl.constexpr, LEVELS: tl.constexpr, TILE: tl.constexpr) -> Value:
    """Each level's number, rows, columns and first cell. Spare lanes have no rows."""
    level = tl.arange(0, TILE[0])[:, None, None, None]
    rows, columns, first = level * 0, level * 0, level * 0
    for k in tl.static_range(LEVELS):
        rows = tl.where(level == k, SHAPES[2 * k], rows)
        columns = tl.where(level == k, SHAPES[2 * k + 1], columns)
        first += tl.where(level > k, SHAPES[2 * k] * SHAPES[2 * k + 1], 0)
    return level, rows, columns, first


@triton.jit
def _channels(GROUPS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> Value:
    """Each lane's group and channel, and whether it is a real one."""
    group, k = (
        tl.arange(0, TILE[1])[None, None, :, None],
        tl.arange(0, TILE[2])[None, None, None, :],
    )
    return group, group * WIDTH + k, (group < GROUPS) & (k < WIDTH)


@triton.jit
def _taps(u: Value, v: Value, rows: Value, columns: Value, first: Value) -> Value:
    """`image_tap` for all levels and corners, with row and column as one 64-bit cell."""
    corner = tl.arange(0, 4)[None, :, None, None]
    row, column, on_map, weight, by_u, by_v = image_tap(u, v, rows, columns, corner)
    cell = first + row.to(tl.int64) * columns + column.to(tl.int64)
    return cell, on_map, weight, by_u, by_v


@triton.jit(do_not_specialize=["queries", "samples", "cameras", "cells"])
def _gather(
    values: Value, uv: Value, weights: Value, out: Value,
    queries: Value, samples: Value, cameras: Value, cells: Value,
    SHAPES: tl.constexpr, LEVELS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    level, rows, columns, first = _levels(SHAPES, LEVELS, TILE)
    group, channel, real = _channels(GROUPS, WIDTH, TILE)
    total = tl.full([TILE[0], 4, TILE[1], TILE[2]], 0, uv.dtype.element_ty)
    sample = query * samples
    while sample < (query + 1) * samples:
        u, v = tl.load(uv + 2 * sample), tl.load(uv + 2 * sample + 1)
        if in_image(u, v):
            cell, on_map, share, _, _ = _taps(u, v, rows, columns, first)
            cell += (query // queries * cameras + sample % cameras) * cells
            value = tl.load(values + cell * (GROUPS * WIDTH) + channel, on_map & real, 0.0)
            place = (sample * LEVELS + level) * GROUPS + group
            weight = tl.load(weights + place, (level < LEVELS) & (group < GROUPS), 0.0)
            total += value.to(u.dtype) * (share * weight)
        sample += 1
    summed = tl.sum(tl.sum(total, 0, keep_dims=True), 1, keep_dims=True)
    tl.store(out + query * (GROUPS * WIDTH) + channel, summed, real)


@triton.jit(do_not_specialize=["queries", "samples", "cameras", "cells"])
def _spread(
    values: Value, uv: Value, weights: Value, upstream: Value,
    by_values: Value, by_uv: Value, by_weights: Value,
    queries: Value, samples: Value, cameras: Value, cells: Value,
    SHAPES: tl.constexpr, LEVELS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    level, rows, columns, first = _levels(SHAPES, LEVELS, TILE)
    group, channel, real = _channels(GROUPS, WIDTH, TILE)
    pull = tl.load(upstream + query * (GROUPS * WIDTH) + channel, real, 0.0)
    pull, used = pull.to(uv.dtype.element_ty), (level < LEVELS) & (group < GROUPS)
    sample = query * samples
    while sample < (query + 1) * samples:
        u, v = tl.load(uv + 2 * sample), tl.load(uv + 2 * sample + 1)
        if in_image(u, v):
            cell, on_map, share, by_u, by_v = _taps(u, v, rows, columns, first)
            cell += (query // queries * cameras + sample % cameras) * cells
            places, place = cell * (GROUPS * WIDTH) + channel, (sample * LEVELS + level) * GROUPS
            value = tl.load(values + places, on_map & real, 0.0).to(u.dtype)
            weight = tl.load(weights + place + group, used, 0.0)
            tl.atomic_add(by_values + places, pull * (share * weight), on_map & real, sem="relaxed")
            dots = tl.sum(value * pull, 3, keep_dims=True)
            tl.store(by_weights + place + group, tl.sum(dots * share, 1, keep_dims=True), used)
            tl.store(by_uv + 2 * sample, tl.sum(dots * weight * by_u))
            tl.store(by_uv + 2 * sample + 1, tl.sum(dots * weight * by_v))
        sample += 1


def _sizes(values: Tensor, shapes: tuple[tuple[int, int], ...], weights: Tensor) -> tuple[Any, ...]:
    """The arguments that both kernels end with."""
    _, queries, points, cameras, levels, groups = weights.shape
    width, sides = values.shape[3] // groups, tuple(side for shape in shapes for side in shape)
    tile = tuple(map(triton.next_power_of_2, (levels, groups, width)))
    return queries, points * cameras, cameras, values.shape[2], sides, levels, groups, width, tile


def aggregate(
    values: Tensor, shapes: tuple[tuple[int, int], ...], uv: Tensor, weights: Tensor, out: Tensor
) -> None:
    if out.numel():
        _gather[(out.shape[:2].numel(),)](
            values, uv, weights, out, *_sizes(values, shapes, weights)
        )


def aggregate_gradient(
    values: Tensor,
    shapes: tuple[tuple[int, int], ...],
    uv: Tensor,
    weights: Tensor,
    upstream: Tensor,
    *gradients: Tensor,
) -> None:
    if upstream.numel():
        sizes = _sizes(values, shapes, weights)
        _spread[(upstream.shape[:2].numel(),)](values, uv, weights, upstream, *gradients, *sizes)
