"""Pillar kernels. Their atomics are all on integers, so the order of arrival changes nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, lanes

_UNITS_PER_METRE = tl.constexpr(2.0**24)  # offsets are summed in fixed point


@triton.jit(do_not_specialize=["total", "count"])
def _locate(
    points: Value, cells: Value, features: Value, sums: Value, total: Value, count: Value,
    LOW: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FIELDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    exists, point, out = i < total, points + i * FIELDS, features + i * (FIELDS + 7)
    x, y, z = tl.load(point, exists), tl.load(point + 1, exists), tl.load(point + 2, exists)
    column = tl.floor(tl.div_rn(x - LOW[0], tl.full([BLOCK], SIZE[0], tl.float32)))
    row = tl.floor(tl.div_rn(y - LOW[1], tl.full([BLOCK], SIZE[1], tl.float32)))
    inside = exists & (column >= 0) & (column < COLUMNS) & (row >= 0) & (row < ROWS)
    inside &= (z >= LOW[2]) & (z < LOW[2] + SIZE[2])
    for k in tl.static_range(3, FIELDS):
        inside &= tl.abs(tl.load(point + k, exists)) < float("inf")
    column, row = tl.where(inside, column, 0.0), tl.where(inside, row, 0.0)
    cell = (i // count * ROWS + row.to(tl.int64)) * COLUMNS + column.to(tl.int64)
    tl.store(cells + i, tl.where(inside, cell, -1), exists)
    for k in tl.static_range(FIELDS):
        tl.store(out + k, tl.load(point + k, inside, 0.0), exists)
    from_corner = x - column * SIZE[0], y - row * SIZE[1], z
    for k in tl.static_range(3):
        offset = tl.where(inside, from_corner[k] - (LOW[k] + SIZE[k] / 2), 0.0)
        tl.store(out + FIELDS + 3 + k, offset, exists)
        units = (offset * _UNITS_PER_METRE).to(tl.int64)
        tl.atomic_add(sums + cell * 4 + k, units, inside, sem="relaxed")
    tl.atomic_add(sums + cell * 4 + 3, inside.to(tl.int64), inside, sem="relaxed")
    tl.store(out + FIELDS + 6, inside.to(tl.float32), exists)


@triton.jit(do_not_specialize=["total"])
def _centre(
    cells: Value, features: Value, sums: Value, total: Value,
    FIELDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    cell, out = tl.load(cells + i, i < total, -1).to(tl.int64), features + i * (FIELDS + 7)
    members = tl.load(sums + cell * 4 + 3, cell >= 0, 1).to(tl.float32)
    for k in tl.static_range(3):
        units = tl.load(sums + cell * 4 + k, cell >= 0, 0).to(tl.float32)
        offset = tl.load(out + FIELDS + 3 + k, i < total)
        tl.store(out + FIELDS + k, offset - units / (members * _UNITS_PER_METRE), i < total)


def group_points(
    points: Tensor,
    low: tuple[float, float, float],
    size: tuple[float, float, float],
    rows: int,
    columns: int,
    cells: Tensor,
    features: Tensor,
) -> None:
    frames, count, fields = points.shape
    if total := frames * count:
        sums = points.new_zeros(frames * rows * columns, 4, dtype=torch.int64)
        grid = (triton.cdiv(total, 256),)
        _locate[grid](
            points, cells, features, sums, total, count, low, size, rows, columns, fields, 256
        )
        _centre[grid](cells, features, sums, total, fields, 256)


@triton.jit
def _load_rows(
    values: Value, cells: Value, n: Value, C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr
) -> Value:
    """A block of points: their numbers, values, places in the pooled table and which are > 0."""
    i, k = lanes(tl.program_id(0), ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    cell = tl.load(cells + i, i < n, -1).to(tl.int64)
    value = tl.load(values + i * C + k, (i < n) & (k < C), 0)
    return i, k, value, cell * C + k, (value > 0) & (cell >= 0)


@triton.jit(do_not_specialize=["n"])
def _pool(
    values: Value, cells: Value, out: Value, n: Value,
    C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    _, _, value, place, live = _load_rows(values, cells, n, C, ROWS, WIDE)
    # A plain read is cheaper than an atomic, and most points of a crowded pillar lose to it.
    rises = live & (value > tl.load(out + place, live, 0))
    tl.atomic_max(out + place, value.to(out.dtype.element_ty), rises, sem="relaxed")


@triton.jit(do_not_specialize=["n"])
def _elect(
    values: Value, cells: Value, pooled: Value, winners: Value, n: Value,
    C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, k, value, place, live = _load_rows(values, cells, n, C, ROWS, WIDE)
    ties = live & (value == tl.load(pooled + place, live, 0))
    tl.atomic_max(winners + place, (i + 0 * k).to(tl.int32), ties, sem="relaxed")


@triton.jit(do_not_specialize=["n"])
def _route(
    values: Value, cells: Value, winners: Value, upstream: Value, out: Value, n: Value,
    C: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, k, _, place, live = _load_rows(values, cells, n, C, ROWS, WIDE)
    wins = live & (i == tl.load(winners + place, live, -1))
    tl.store(out + i * C + k, tl.load(upstream + place, wins, 0), (i < n) & (k < C))


def _blocks(values: Tensor) -> tuple[tuple[int], tuple[int, int, int, int]]:
    """The launch grid, and the arguments (n, C, ROWS, WIDE) that the pooling kernels share."""
    n, channels = values.shape
    wide = triton.next_power_of_2(channels)
    rows = max(1, 1024 // wide)
    return (max(1, triton.cdiv(n, rows)),), (n, channels, rows, wide)


def pool_max(values: Tensor, cells: Tensor, out: Tensor) -> None:
    grid, sizes = _blocks(values)
    _pool[grid](values, cells, out, *sizes)


def pool_max_gradient(
    values: Tensor, cells: Tensor, pooled: Tensor, upstream: Tensor, out: Tensor
) -> None:
    grid, sizes = _blocks(values)
    winners = torch.full_like(pooled, -1, dtype=torch.int32)
    _elect[grid](values, cells, pooled, winners, *sizes)
    _route[grid](values, cells, winners, upstream, out, *sizes)
