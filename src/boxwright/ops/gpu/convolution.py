"""Sparse convolution as a matrix product whose rows are gathered as it goes.

There are no atomics. Block sizes follow from the channels, with no tuning at run time, so that a
first step compiles only a few kernels. Blocks of padding alone do no arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.errors import require
from boxwright.ops.gpu.formulas import Value, lanes, product

_SPAN = 4096  # rows in each partial sum of a weight's gradient


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _convolve(
    x: Value, weight: Value, table: Value, count: Value, bias: Value, skip: Value, out: Value,
    rows: Value, TAPS: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
    ROWS: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, k = lanes(tl.program_id(0), ROWS), (tl.program_id(1) * WIDE + tl.arange(0, WIDE))[None, :]
    total = tl.zeros([ROWS, WIDE], tl.float32)
    CHUNKS: tl.constexpr = (C + DEEP - 1) // DEEP
    if tl.program_id(0) * ROWS < tl.load(count):
        for step in range(TAPS * CHUNKS):
            tap, c = step // CHUNKS, step % CHUNKS * DEEP + tl.arange(0, DEEP)
            source = tl.load(table + tap * rows.to(tl.int64) + i, i < rows, -1).to(tl.int64)[
                :, None
            ]
            a = tl.load(x + source * C + c[None, :], (source >= 0) & (c[None, :] < C), 0.0)
            b = tl.load(weight + (tap * C + c[:, None]) * K + k, (c[:, None] < C) & (k < K), 0.0)
            total = product(a, b, total)
    place, exists = i[:, None] * K + k, (i[:, None] < rows) & (k < K)
    if skip is not None:
        total += tl.load(skip + place, exists, 0.0).to(tl.float32)
    if bias is not None:
        total = tl.maximum(total + tl.load(bias + k, k < K, 0.0), 0.0)
    tl.store(out + place, total, exists)


@triton.jit(do_not_specialize=["rows"])
def _list_pairs(
    table: Value, pairs: Value, counts: Value, rows: Value, TAPS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """For one tap and one span of outputs: the inputs and outputs that it links, with no gaps."""
    part = tl.program_id(0).to(tl.int64)
    i = lanes(part // TAPS, SPAN)
    source = tl.load(table + part % TAPS * rows + i, i < rows, -1)
    linked = (source >= 0).to(tl.int32)
    place = pairs + part * 2 * SPAN + tl.cumsum(linked, 0) - 1
    tl.store(place, source, source >= 0)
    tl.store(place + SPAN, i.to(tl.int32), source >= 0)
    tl.store(counts + part, tl.sum(linked))


@triton.jit
def _correlate(
    x: Value, upstream: Value, pairs: Value, counts: Value, sums: Value,
    C: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs take the taps of one span, whose rows they then find in the cache.
    part = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * DEEP + tl.arange(0, DEEP)
    k = (tl.program_id(2) * WIDE + tl.arange(0, WIDE))[None, :]
    total, count = tl.zeros([DEEP, WIDE], tl.float32), tl.load(counts + part)
    pairs += part * 2 * SPAN
    for first in range(0, count, ROWS):
        j = first + tl.arange(0, ROWS)
        source = tl.load(pairs + j, j < count, 0).to(tl.int64)[:, None]
        target = tl.load(pairs + SPAN + j, j < count, 0).to(tl.int64)[:, None]
        a = tl.load(x + source * C + c[None, :], (j[:, None] < count) & (c[None, :] < C), 0.0)
        b = tl.load(upstream + target * K + k, (j[:, None] < count) & (k < K), 0.0)
        total = product(tl.trans(a), b, total)
    tl.store(sums + (part * C + c[:, None]) * K + k, total, (c[:, None] < C) & (k < K))


def _side(x: Tensor, channels: int, most: int) -> int:
    """A block's side for this many channels, of which `most` in 16 bits fit shared memory."""
    require(x.dtype != torch.float64, "sparse convolution on a GPU takes at most float32")
    return min(max(16, triton.next_power_of_2(channels)), most * 2 // x.element_size())


def convolve_sites(
    x: Tensor,
    weight: Tensor,
    table: Tensor,
    count: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    out: Tensor,
) -> None:
    if rows := len(out):
        deep, wide = _side(x, weight.shape[1], 64), _side(x, weight.shape[2], 128)
        grid = triton.cdiv(rows, 128), triton.cdiv(weight.shape[2], wide)
        operands = x, weight, table, count, bias, skip, out
        _convolve[grid](
            *operands, rows, *weight.shape, 128, deep, wide, num_warps=4 + wide // 128 * 4
        )


def convolve_sites_gradient(
    x: Tensor, upstream: Tensor, table: Tensor, count: Tensor, out: Tensor
) -> None:
    (taps, inputs, outputs), rows = out.shape, len(upstream)
    sums = out.new_empty(triton.cdiv(rows, _SPAN), *out.shape)
    if rows:
        # Only a tenth to two thirds of a table is filled, and the products skip the rest.
        parts = len(sums) * taps
        pairs, counts = table.new_empty(parts, 2, _SPAN), table.new_empty(parts)
        _list_pairs[(parts,)](table, pairs, counts, rows, taps, _SPAN, num_warps=8)
        deep, wide = _side(x, inputs, 128), _side(x, outputs, 128)
        grid = parts, triton.cdiv(inputs, deep), triton.cdiv(outputs, wide)
        sizes = inputs, outputs, _SPAN, 64, deep, wide
        _correlate[grid](x, upstream, pairs, counts, sums, *sizes, num_warps=4 + wide // 128 * 4)
    torch.sum(sums, 0, out=out)
