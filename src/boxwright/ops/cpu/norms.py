"""The passes of a normalisation and its ReLU over (frames, N, C) rows.

Each frame has a `scale` and `shift` for each channel. ReLU cuts what they take to `floor` or
below, which is nothing if that is NaN.
"""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel
from boxwright.ops.cpu.lanes import at, sum_columns
from boxwright.ops.cpu.threads import next_turn

BLOCK, _STEP = 64, 16  # rows to a task, and those that are summed in registers


@kernel
def sum_blocks(
    thread: int, turns: Array, x: Array, scale: Array, shift: Array, floor: float,
    values: Array, offset: Array, centre: Array, sums: Array,
) -> None:  # fmt: skip
    """(frames, blocks, 2, C) sums where ReLU keeps: of values - offset, and that × (x - centre)."""
    (frames, blocks, _, channels), count = sums.shape, x.shape[1]
    part = np.empty((2, channels), np.float32)
    while True:
        turn = next_turn(turns)
        frame, block = turn // blocks, turn % blocks
        if turn >= frames * blocks:
            return
        own = frame * channels
        for first in range(block * BLOCK, min(block * BLOCK + BLOCK, count), _STEP):
            place = (frame * count + first) * channels
            sum_columns((
                at(x, place), at(values, place), min(_STEP, count - first), channels,
                at(scale, own), at(shift, own), floor, at(offset, own), at(centre, own),
                at(part, 0),
            ))  # fmt: skip
            for side in range(2):
                for k in range(channels):
                    sums[np.uint64(frame), np.uint64(block), side, k] += part[side, k]


@kernel
def scale_blocks(
    thread: int, turns: Array, x: Array, scale: Array, shift: Array, floor: float, out: Array
) -> None:
    frames, count, channels = x.shape
    blocks = (count + BLOCK - 1) // BLOCK
    while True:
        turn = next_turn(turns)
        frame, first = np.uint64(turn // blocks), turn % blocks * BLOCK
        if turn >= frames * blocks:
            return
        for i in range(np.uint64(first), np.uint64(min(first + BLOCK, count))):
            for k in range(channels):
                value = x[frame, i, k] * scale[frame, k] + shift[frame, k]
                out[frame, i, k] = floor if value <= floor else value


@kernel
def scale_blocks_gradient(
    thread: int, turns: Array, x: Array, scale: Array, shift: Array, floor: float,
    upstream: Array, slope: Array, level: Array, out: Array,
) -> None:  # fmt: skip
    """What comes back through the statistics is x × slope + level."""
    frames, count, channels = x.shape
    blocks = (count + BLOCK - 1) // BLOCK
    while True:
        turn = next_turn(turns)
        frame, first = np.uint64(turn // blocks), turn % blocks * BLOCK
        if turn >= frames * blocks:
            return
        for i in range(np.uint64(first), np.uint64(min(first + BLOCK, count))):
            for k in range(channels):
                is_cut = x[frame, i, k] * scale[frame, k] + shift[frame, k] <= floor
                direct = upstream[frame, i, k] * scale[frame, k]
                direct = np.float32(0) if is_cut else direct
                out[frame, i, k] = direct + (x[frame, i, k] * slope[frame, k] + level[frame, k])
