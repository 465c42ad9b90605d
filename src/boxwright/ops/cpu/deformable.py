"""The sampling in a deformable convolution."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import vector_kernel
from boxwright.ops.cpu.lanes import at, blend
from boxwright.ops.cpu.scratch import distance
from boxwright.ops.cpu.threads import in_threads, next_turn, thread_count

_TASK = 16  # pixels


def deform_columns(x: Array, offsets: Array, gates: Array, first: int, out: Array) -> None:
    in_threads(_sample, thread_count(out.size >> 15), x, offsets, gates, first, out)


@vector_kernel
def _sample(
    thread: int, turns: Array, x: Array, offsets: Array, gates: Array, first: int, out: Array
) -> None:
    _, rows, columns, channels = x.shape
    shares = np.zeros(4 + channels, x.dtype)  # and after them, what is read off the map
    places, off_map = np.empty(4, np.int64), distance(x, shares) + 4
    while True:
        start = next_turn(turns) * _TASK
        if start >= len(gates):
            return
        for i in range(start, min(start + _TASK, len(gates))):
            frame, place = divmod(first + i, rows * columns)
            y, across = divmod(place, columns)
            for tap in range(9):
                shift = offsets[i, 2 * tap], offsets[i, 2 * tap + 1]
                at_x, at_y = formulas.tap_position(y, across, tap, *shift)
                for corner in range(4):
                    row, column, on_map, share, _, _ = formulas.bilinear_tap(
                        at_x, at_y, rows, columns, corner
                    )
                    cell = (frame * rows + np.int64(row)) * columns + np.int64(column)
                    places[corner] = cell * channels if on_map else off_map
                    shares[corner] = share * gates[i, tap] if on_map else 0
                own = at(out, (9 * i + tap) * channels)
                blend((at(x, 0), at(places, 0), at(shares, 0), own, channels))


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
