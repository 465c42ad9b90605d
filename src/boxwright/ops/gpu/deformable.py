"""The sampling in a deformable convolution. A program takes a block of (pixel, tap) pairs, with
the channels of each side by side in memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, bilinear_tap, lanes, tap_position


@triton.jit
def _locate_taps(
    offsets: Value, gates: Value, first: Value, count: Value, rows: Value, columns: Value,
    BLOCK: tl.constexpr,
) -> Value:  # fmt: skip
    """Each pair's number, whether it exists, its gate, its frame's first pixel, and its x and y."""
    pair = lanes(tl.program_id(0), BLOCK)[:, None]
    exists, pixel = pair < count, first + pair // 9
    down, right = (
        tl.load(offsets + 2 * pair, exists, 0.0),
        tl.load(offsets + 2 * pair + 1, exists, 0.0),
    )
    x, y = tap_position(pixel // columns % rows, pixel % columns, pair % 9, down, right)
    return pair, exists, tl.load(gates + pair, exists, 0.0), pixel - pixel % (rows * columns), x, y


@triton.jit(do_not_specialize=["first", "count", "rows", "columns"])
def _sample(
    values: Value, offsets: Value, gates: Value, out: Value,
    first: Value, count: Value, rows: Value, columns: Value,
    C: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    pair, exists, gate, frame, x, y = _locate_taps(
        offsets, gates, first, count, rows, columns, BLOCK
    )
    k = tl.arange(0, WIDE)[None, :]
    total = tl.full([BLOCK, WIDE], 0, gate.dtype)
    for corner in tl.static_range(4):
        row, column, on_map, share, _, _ = bilinear_tap(x, y, rows, columns, corner)
        place = (frame + row.to(tl.int64) * columns + column.to(tl.int64)) * C + k
        total += share * tl.load(values + place, exists & on_map & (k < C), 0.0).to(gate.dtype)
    tl.store(out + pair * C + k, total * gate, exists & (k < C))


@triton.jit(do_not_specialize=["first", "count", "rows", "columns"])
def _unsample(
    values: Value, offsets: Value, gates: Value, upstream: Value,
    by_values: Value, by_offsets: Value, by_gates: Value,
    first: Value, count: Value, rows: Value, columns: Value,
    C: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    pair, exists, gate, frame, x, y = _locate_taps(
        offsets, gates, first, count, rows, columns, BLOCK
    )
    k = tl.arange(0, WIDE)[None, :]
    pull = tl.load(upstream + pair * C + k, exists & (k < C), 0.0).to(gate.dtype)
    along_gate, along_x, along_y = gate * 0, gate * 0, gate * 0
    for corner in tl.static_range(4):
        row, column, on_map, share, by_x, by_y = bilinear_tap(x, y, rows, columns, corner)
        place = (frame + row.to(tl.int64) * columns + column.to(tl.int64)) * C + k
        live = exists & on_map & (k < C)
        dot = tl.sum(pull * tl.load(values + place, live, 0.0).to(gate.dtype), 1, keep_dims=True)
        tl.atomic_add(by_values + place, pull * (share * gate), live, sem="relaxed")
        along_gate, along_x, along_y = (
            along_gate + dot * share,
            along_x + dot * by_x,
            along_y + dot * by_y,
        )
    tl.store(by_gates + pair, along_gate, exists)
    tl.store(by_offsets + 2 * pair, along_y * gate, exists)
    tl.store(by_offsets + 2 * pair + 1, along_x * gate, exists)


def _blocks(x: Tensor, gates: Tensor, first: int) -> tuple[tuple[int], tuple[int, ...]]:
    """The launch grid, and the arguments that both kernels end with."""
    wide = triton.next_power_of_2(x.shape[3])
    block = max(1, 2048 // wide)
    return (triton.cdiv(gates.numel(), block),), (first, gates.numel(), *x.shape[1:], block, wide)


def deform_columns(x: Tensor, offsets: Tensor, gates: Tensor, first: int, out: Tensor) -> None:
    grid, sizes = _blocks(x, gates, first)
    _sample[grid](x, offsets, gates, out, *sizes)


def deform_gradient(
    x: Tensor, offsets: Tensor, gates: Tensor, first: int, upstream: Tensor, *gradients: Tensor
) -> None:
    grid, sizes = _blocks(x, gates, first)
    _unsample[grid](x, offsets, gates, upstream, *gradients, *sizes)
