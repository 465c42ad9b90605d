"""SMOKE's corner errors."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops import corner_formulas
from boxwright.ops.cpu.compiling import kernel


@kernel
def corner_errors(
    codes: Array,
    cells: Array,
    valid: Array,
    priors: Array,
    boxes: Array,
    matrices: Array,
    size_range: float,
    out: Array,
) -> None:
    out[:] = 0
    for frame, i, k in np.ndindex(valid.shape):
        if valid[frame, i, k]:
            column, row = cells[frame, i, k]
            label = priors[frame, i], size_range, matrices[frame].ravel(), boxes[frame, i]
            values = corner_formulas.corner_errors(codes[frame, i, k], column, row, *label)
            for place, value in enumerate(values):
                out[frame, i, k, place] = value
