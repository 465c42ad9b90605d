"""Drawing heat-map peaks, one program for each."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, gaussian


@triton.jit
def _draw(
    places: Value, radii: Value, heat: Value,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place, radius = tl.load(places + tl.program_id(0)), tl.load(radii + tl.program_id(0))
    row, column = place // COLUMNS % ROWS, place % COLUMNS
    top, left = tl.maximum(row - radius, 0), tl.maximum(column - radius, 0)
    width = tl.minimum(column + radius + 1, COLUMNS) - left
    area = tl.where(place >= 0, width * (tl.minimum(row + radius + 1, ROWS) - top), 0)
    start = 0
    while start < area:
        k = start + tl.arange(0, BLOCK)
        dy, dx = top + k // width - row, left + k % width - column
        value = gaussian(dx.to(tl.float32), dy.to(tl.float32), radius.to(tl.float32))
        tl.atomic_max(heat + place + dy * COLUMNS + dx, value, k < area, sem="relaxed")
        start += BLOCK


def draw_peaks(places: Tensor, radii: Tensor, heat: Tensor) -> None:
    if len(places):
        _draw[(len(places),)](places, radii, heat, heat.shape[1], heat.shape[2], 128)
