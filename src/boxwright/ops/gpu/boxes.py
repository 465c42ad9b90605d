"""IoU and containment kernels."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, contains, iou, iou_gradient, lanes, load_box


@triton.jit
def _tile(n: Value, m: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """This program's rows and columns of an (n, m) result, and which of them exist."""
    across = tl.cdiv(m, COLUMNS)
    i = lanes(tl.program_id(0) // across, ROWS)[:, None]
    j = lanes(tl.program_id(0) % across, COLUMNS)[None, :]
    return i, j, i < n, j < m


@triton.jit(do_not_specialize=["n", "m"])
def _iou_pairwise(
    a: Value, b: Value, out: Value, n: Value, m: Value,
    A: tl.constexpr, B: tl.constexpr, FLAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    i, j, has_i, has_j = _tile(n, m, ROWS, COLUMNS)
    overlap = iou(load_box(a + i * A, has_i, FLAT), load_box(b + j * B, has_j, FLAT))
    tl.store(out + i * m + j, overlap, has_i & has_j)


def iou_pairwise(a: Tensor, b: Tensor, flat: bool, out: Tensor) -> None:
    (n, m), rows, columns = out.shape, 16, 64
    if out.numel():
        _iou_pairwise[(triton.cdiv(n, rows) * triton.cdiv(m, columns),)](
            a, b, out, n, m, a.shape[1], b.shape[1], flat, rows, columns
        )


@triton.jit(do_not_specialize=["n"])
def _iou_aligned(
    a: Value, b: Value, out: Value, n: Value,
    A: tl.constexpr, B: tl.constexpr, FLAT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    tl.store(
        out + i, iou(load_box(a + i * A, i < n, FLAT), load_box(b + i * B, i < n, FLAT)), i < n
    )


def iou_aligned(a: Tensor, b: Tensor, flat: bool, out: Tensor) -> None:
    if n := len(a):
        _iou_aligned[(triton.cdiv(n, 128),)](a, b, out, n, a.shape[1], b.shape[1], flat, 128)


@triton.jit(do_not_specialize=["n"])
def _iou_gradients(
    a: Value, b: Value, upstream: Value, out: Value, n: Value,
    A: tl.constexpr, B: tl.constexpr, OUT: tl.constexpr, FLAT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    first, second = load_box(a + i * A, i < n, FLAT), load_box(b + i * B, i < n, FLAT)
    by_first, by_second = iou_gradient(second, first), iou_gradient(first, second)
    weight = tl.load(upstream + i, i < n)
    for k in tl.static_range(7):
        if not FLAT or (k != 2 and k != 5):
            tl.store(out + i * OUT + k, weight * by_first[k], i < n)
            tl.store(out + (i + n) * OUT + k, weight * by_second[k], i < n)


def iou_gradients(a: Tensor, b: Tensor, flat: bool, upstream: Tensor, out: Tensor) -> None:
    if n := len(a):
        _iou_gradients[(triton.cdiv(n, 128),)](
            a, b, upstream, out, n, a.shape[1], b.shape[1], out.shape[2], flat, 128
        )


@triton.jit(do_not_specialize=["n", "m"])
def _points_in_boxes(
    points: Value, boxes: Value, out: Value, n: Value, m: Value,
    P: tl.constexpr, B: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    i, j, has_i, has_j = _tile(n, m, ROWS, COLUMNS)
    point = points + j * P
    x, y, z = tl.load(point, has_j), tl.load(point + 1, has_j), tl.load(point + 2, has_j)
    inside = contains(load_box(boxes + i * B, has_i, False), x, y, z)
    tl.store(out + i * m + j, inside, has_i & has_j)


def points_in_boxes(points: Tensor, boxes: Tensor, out: Tensor) -> None:
    (n, m), rows, columns = out.shape, 8, 256
    if out.numel():
        _points_in_boxes[(triton.cdiv(n, rows) * triton.cdiv(m, columns),)](
            points, boxes, out, n, m, points.shape[1], boxes.shape[1], rows, columns
        )
