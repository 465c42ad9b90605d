"""Voxels, and the bit grids and neighbour tables of `ops.sites`.

Every atomic is on integers, so the order of arrival changes nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, bit_count, lanes, reached

Whole = tuple[int, ...]
Reals = tuple[float, float, float]
Window = tuple[Whole, Whole, Whole]

_BLOCK = 256
_UNITS = tl.constexpr(2.0**24)  # fields are summed in fixed point


@triton.jit(do_not_specialize=["total", "count"])
def _voxel_keys(
    points: Value, keys: Value, total: Value, count: Value, LOW: tl.constexpr, SIZE: tl.constexpr,
    CELLS: tl.constexpr, DEPTH: tl.constexpr, FIELDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    inside, key = i < total, i // count
    for k in tl.static_range(3, FIELDS):
        inside &= tl.abs(tl.load(points + i * FIELDS + k, i < total)) < float("inf")
    for turn in tl.static_range(3):  # y, x, z
        along = tl.load(points + i * FIELDS + (4 - turn) % 3, i < total) - LOW[(4 - turn) % 3]
        place = tl.floor(tl.div_rn(along, tl.full([BLOCK], SIZE[(4 - turn) % 3], tl.float32)))
        inside &= (place >= 0) & (place < CELLS[(4 - turn) % 3])
        key *= DEPTH if turn == 2 else CELLS[(4 - turn) % 3]
        key += tl.where(inside, place, 0.0).to(tl.int64)
    tl.store(keys + i, tl.where(inside, key, -1), i < total)


def voxel_keys(
    points: Tensor, low: Reals, size: Reals, cells: Whole, depth: int, keys: Tensor
) -> None:
    if total := keys.numel():
        sizes = total, keys.shape[1], low, size, cells, depth, points.shape[2], _BLOCK
        _voxel_keys[_grid(total)](points, keys, *sizes)


@triton.jit(do_not_specialize=["total"])
def _voxel_sums(
    points: Value, owners: Value, sums: Value, total: Value,
    FIELDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    row = tl.load(owners + i, i < total, -1)
    for k in tl.static_range(FIELDS):
        units = (tl.load(points + i * FIELDS + k, row >= 0, 0.0) * _UNITS).to(tl.int64)
        tl.atomic_add(sums + row * (FIELDS + 1) + k, units, row >= 0, sem="relaxed")
    one = tl.full([BLOCK], _UNITS, tl.float32).to(tl.int64)
    tl.atomic_add(sums + row * (FIELDS + 1) + FIELDS, one, row >= 0, sem="relaxed")


def voxel_means(points: Tensor, owners: Tensor, means: Tensor) -> None:
    if len(means):
        total, fields = points.shape
        sums = owners.new_zeros(len(means), fields + 1)
        _voxel_sums[_grid(total)](points, owners, sums, total, fields, _BLOCK)
        torch.div(sums[:, :fields], sums[:, fields:].clamp(min=1), out=means)


@triton.jit
def _output(
    key: Value, tap: Value, SHAPE: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr,
    PADDING: tl.constexpr, AFTER: tl.constexpr,
) -> Value:  # fmt: skip
    """The key of the output that reads this input at this tap, and whether there is one."""
    a, b, c = key // (SHAPE[1] * SHAPE[2]) % SHAPE[0], key // SHAPE[2] % SHAPE[1], key % SHAPE[2]
    a, has_a = reached(a, tap // (KERNEL[1] * KERNEL[2]), STRIDE[0], PADDING[0], AFTER[0])
    b, has_b = reached(b, tap // KERNEL[2] % KERNEL[1], STRIDE[1], PADDING[1], AFTER[1])
    c, has_c = reached(c, tap % KERNEL[2], STRIDE[2], PADDING[2], AFTER[2])
    frame = key // (SHAPE[0] * SHAPE[1] * SHAPE[2])
    cell = ((frame * AFTER[0] + a) * AFTER[1] + b) * AFTER[2] + c
    return cell, (key >= 0) & has_a & has_b & has_c


@triton.jit(do_not_specialize=["count"])
def _mark_sites(
    keys: Value, bits: Value, count: Value, SHAPE: tl.constexpr, KERNEL: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, AFTER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    key = tl.load(keys + i, i < count, -1)
    cell, exists = _output(key, tl.program_id(1), SHAPE, KERNEL, STRIDE, PADDING, AFTER)
    bit = (tl.full([BLOCK], 1, tl.int64) << (cell & 31)).to(tl.int32)
    tl.atomic_or(bits + (cell >> 5), bit, exists, sem="relaxed")


def mark_sites(keys: Tensor, shape: Whole, window: Window, after: Whole, bits: Tensor) -> None:
    if count := len(keys):
        grid = (*_grid(count), math.prod(window[0]))
        _mark_sites[grid](keys, bits, count, shape[1:], *window, after[1:], _BLOCK)


@triton.jit(do_not_specialize=["count"])
def _count_bits(bits: Value, counts: Value, count: Value, BLOCK: tl.constexpr) -> None:
    i = lanes(tl.program_id(0), BLOCK)
    tl.store(counts + i, bit_count(tl.load(bits + i, i < count, 0).to(tl.int64), 0), i < count)


def rank_sites(bits: Tensor, ranks: Tensor) -> None:
    _count_bits[(triton.cdiv(len(bits), 1024),)](bits, ranks, len(bits), 1024)
    torch.cumsum(ranks, 0, dtype=ranks.dtype, out=ranks)


@triton.jit(do_not_specialize=["count", "rows", "keyed", "forward", "backward", "flipped"])
def _link_sites(
    keys: Value, bits: Value, ranks: Value, out_keys: Value, sources: Value, targets: Value,
    count: Value, rows: Value, keyed: Value, forward: Value, backward: Value, flipped: Value,
    SHAPE: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    AFTER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i, tap = lanes(tl.program_id(0), BLOCK), tl.program_id(1).to(tl.int64)
    key = tl.load(keys + i, i < count, -1)
    cell, exists = _output(key, tap, SHAPE, KERNEL, STRIDE, PADDING, AFTER)
    word = tl.load(bits + (cell >> 5), exists, 0).to(tl.int64)
    exists = ((word >> (cell & 31)) & 1) == 1
    row = tl.load(ranks + (cell >> 5), exists, 0) - bit_count(word, cell & 31)
    exists &= row < rows
    tl.store(out_keys + row, cell, exists & (keyed > 0))
    tl.store(sources + tap * rows + row, i, exists & (forward > 0))
    line = tl.where(flipped > 0, tl.num_programs(1) - 1 - tap, tap)
    tl.store(targets + line * count + i, tl.where(exists, row, -1), (i < count) & (backward > 0))


def link_sites(
    keys: Tensor,
    shape: Whole,
    window: Window,
    after: Whole,
    bits: Tensor,
    ranks: Tensor,
    out_keys: Tensor,
    sources: Tensor,
    targets: Tensor,
    flipped: bool,
) -> None:
    if count := len(keys):
        grid, tables = (*_grid(count), math.prod(window[0])), (out_keys, sources, targets)
        sizes = count, sources.shape[1], *map(len, tables), int(flipped)
        _link_sites[grid](keys, bits, ranks, *tables, *sizes, shape[1:], *window, after[1:], _BLOCK)


def _grid(count: int) -> tuple[int]:
    return (triton.cdiv(count, _BLOCK),)
