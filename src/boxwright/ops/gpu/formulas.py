"""`ops.formulas` and `ops.corner_formulas`, compiled by Triton from the same source."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from boxwright.ops import corner_formulas, formulas
from boxwright.ops.dispatch import formulas_for

# Triton looks up the names in a kernel's annotations, and allows only what is its own.
Value: TypeAlias = tl.tensor  # noqa: UP040

_scope: dict[str, Any] = {"__name__": __name__, "xp": tl, "Real": Value, "Box": Value}
_scope = formulas_for(corner_formulas, formulas_for(formulas, _scope, triton.jit), triton.jit)

contains, within = _scope["contains"], _scope["within"]
iou, iou_gradient = _scope["iou"], _scope["iou_gradient"]
make_box, gaussian = _scope["make_box"], _scope["gaussian"]
in_image, bilinear_tap = _scope["in_image"], _scope["bilinear_tap"]
image_tap, tap_position = _scope["image_tap"], _scope["tap_position"]
reached, bit_count = _scope["reached"], _scope["bit_count"]
corner_formula = _scope["corner_errors"]

# Plain TF32 would round a position 50 m away by 2 cm. AMD's compiler lacks the threefold one.
_FULL_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")
MOST_WARPS = 16 if torch.version.hip else 32  # a block has up to 1,024 threads


@triton.jit
def product(a: Value, b: Value, total: Value) -> Value:
    """`total + a @ b`, with float32 operands at their full precision."""
    return tl.dot(a, b, total, input_precision=_FULL_PRECISION if a.dtype == tl.float32 else None)


@triton.jit
def load_box(row: Value, mask: Value, FLAT: tl.constexpr) -> Value:
    """The boxes that start at the pointers `row`. A flat box has z = 0 and height 1."""
    x, y = tl.load(row, mask, 0.0), tl.load(row + 1, mask, 0.0)
    if FLAT:
        z = tl.full(x.shape, 0, x.dtype)
        height = z + 1
    else:
        z, height = tl.load(row + 2, mask, 0.0), tl.load(row + 5, mask, 0.0)
    size = tl.load(row + 3, mask, 0.0), tl.load(row + 4, mask, 0.0), height
    return make_box(x, y, z, size, tl.load(row + 6, mask, 0.0))


@triton.jit
def lanes(block: Value, SIZE: tl.constexpr) -> Value:
    """The 64-bit indices of a block."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)
