"""Sparse convolution as a matrix product whose rows are gathered as it goes.

There are no atomics. Block sizes follow from the channels, with no tuning at run time, so that a
first step compiles only a few kernels. Blocks of padding alone do no arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.errors import require
from boxwright.ops.gpu.formulas import Value, lanes

_SPAN = 4096  # rows in each partial sum of a weight's gradient


@triton.jit
def _product(a: Value, b: Value, total: Value) -> Value:
    # Plain TF32 would round a position 50 m away by 2 cm.
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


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
            total = _product(a, b, total)
    place, exists = i[:, None] * K + k, (i[:, None] < rows) & (k < K)
    if skip is not None:
        total += tl.load(skip + place, exists, 0.0).to(tl.float32)
    if bias is not None:
        total = tl.maximum(total + tl.load(bias + k, k < K, 0.0), 0.0)
    tl.store(out + place, total, exists)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["count"])
def _correlate(
    x: Value, upstream: Value, table: Value, count: Value, sums: Value, rows: Value,
    TAPS: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs take the taps of one span, whose rows they then find in the cache.
    part = tl.program_id(0).to(tl.int64)
    tap, first = part % TAPS, part // TAPS * SPAN
    c = tl.program_id(1) * DEEP + tl.arange(0, DEEP)
    k = (tl.program_id(2) * WIDE + tl.arange(0, WIDE))[None, :]
    total = tl.zeros([DEEP, WIDE], tl.float32)
    if first < tl.load(count):
        for step in range(SPAN // ROWS):
            i = first + step * ROWS + tl.arange(0, ROWS)
            source = tl.load(table + tap * rows + i, i < rows, -1).to(tl.int64)[:, None]
            a = tl.load(x + source * C + c[None, :], (source >= 0) & (c[None, :] < C), 0.0)
            b = tl.load(upstream + i[:, None] * K + k, (source >= 0) & (k < K), 0.0)
            total = _product(tl.trans(a), b, total)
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
        deep, wide = _side(x, inputs, 128), _side(x, outputs, 128)
        grid = len(sums) * taps, triton.cdiv(inputs, deep), triton.cdiv(outputs, wide)
        sizes = rows, *out.shape, _SPAN, 64, deep, wide
        _correlate[grid](x, upstream, table, count, sums, *sizes, num_warps=4 + wide // 128 * 4)
    torch.sum(sums, 0, out=out)
