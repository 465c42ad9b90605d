"""SMOKE's corner errors, with a lane for each cell that learns a box."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, corner_formula, lanes


@triton.jit
def _row(first: Value, mask: Value, COUNT: tl.constexpr) -> Value:
    """The values that follow these pointers, as a tuple."""
    values = ()
    for k in tl.static_range(COUNT):
        values = values + (tl.load(first + k, mask, 1.0),)  # type: ignore[assignment]  # noqa: RUF005
    return values


@triton.jit(do_not_specialize=["total", "objects"])
def _corner_errors(
    codes: Value, cells: Value, valid: Value, priors: Value, boxes: Value, matrices: Value,
    out: Value, total: Value, objects: Value,
    CELLS: tl.constexpr, SIZE_RANGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = lanes(tl.program_id(0), BLOCK)
    live, owner = tl.load(valid + i, i < total, 0) != 0, i // CELLS
    code, prior = _row(codes + i * 8, live, 8), _row(priors + owner * 5, live, 5)
    matrix, box = _row(matrices + owner // objects * 12, live, 12), _row(boxes + owner * 7, live, 7)
    column, row = tl.load(cells + 2 * i, live, 0), tl.load(cells + 2 * i + 1, live, 0)
    values = corner_formula(code, column, row, prior, SIZE_RANGE, matrix, box)
    for k in tl.static_range(12):
        tl.store(out + i * 12 + k, tl.where(live, values[k], 0.0), i < total)


def corner_errors(
    codes: Tensor,
    cells: Tensor,
    valid: Tensor,
    priors: Tensor,
    boxes: Tensor,
    matrices: Tensor,
    size_range: float,
    out: Tensor,
) -> None:
    if total := valid.numel():
        operands = codes, cells, valid, priors, boxes, matrices, out
        sizes = total, *valid.shape[1:], size_range, 128
        _corner_errors[(triton.cdiv(total, 128),)](*operands, *sizes)
