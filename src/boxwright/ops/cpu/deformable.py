"""The sampling in a deformable convolution."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import vector_kernel


@vector_kernel
def deform_columns(x: Array, offsets: Array, gates: Array, first: int, out: Array) -> None:
    (_, rows, columns, channels), out[:] = x.shape, 0
    for i, tap in np.ndindex(gates.shape):
        (frame, place), start = divmod(first + i, rows * columns), np.uint64(tap * channels)
        shift = offsets[i, 2 * tap], offsets[i, 2 * tap + 1]
        at_x, at_y = formulas.tap_position(place // columns, place % columns, tap, *shift)
        for corner in range(4):
            row, column, on_map, share, _, _ = formulas.bilinear_tap(
                at_x, at_y, rows, columns, corner
            )
            if on_map:
                v, u, weight = (
                    np.uint64(row),
                    np.uint64(column),
                    x.dtype.type(share * gates[i, tap]),
                )
                for k in range(np.uint64(channels)):
                    out[i, start + k] += weight * x[frame, v, u, k]


@vector_kernel
def deform_gradient(
    x: Array,
    offsets: Array,
    gates: Array,
    first: int,
    upstream: Array,
    by_x: Array,
    by_offsets: Array,
    by_gates: Array,
) -> None:
    (_, rows, columns, channels), by_offsets[:], by_gates[:] = x.shape, 0, 0
    for i, tap in np.ndindex(gates.shape):
        (frame, place), start = divmod(first + i, rows * columns), np.uint64(tap * channels)
        gate, shift = gates[i, tap], (offsets[i, 2 * tap], offsets[i, 2 * tap + 1])
        at_x, at_y = formulas.tap_position(place // columns, place % columns, tap, *shift)
        for corner in range(4):
            row, column, on_map, share, rightward, downward = formulas.bilinear_tap(
                at_x, at_y, rows, columns, corner
            )
            if on_map:
                v, u = np.uint64(row), np.uint64(column)
                weight, dot = x.dtype.type(share * gate), x.dtype.type(0)
                for k in range(np.uint64(channels)):
                    dot += upstream[i, start + k] * x[frame, v, u, k]
                    by_x[frame, v, u, k] += weight * upstream[i, start + k]
                by_gates[i, tap] += dot * share
                by_offsets[i, 2 * tap] += dot * gate * downward
                by_offsets[i, 2 * tap + 1] += dot * gate * rightward
