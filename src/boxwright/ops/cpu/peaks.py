"""Gaussian peaks on a heat map."""

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import kernel


@kernel
def draw_peaks(places: Array, radii: Array, heat: Array) -> None:
    _, rows, columns = heat.shape
    for i in range(len(places)):
        if places[i] < 0:
            continue
        plane, cell = divmod(places[i], rows * columns)
        (row, column), radius = divmod(cell, columns), radii[i]
        for y in range(max(row - radius, 0), min(row + radius + 1, rows)):
            for x in range(max(column - radius, 0), min(column + radius + 1, columns)):
                value = formulas.gaussian(x - column, y - row, radius)
                heat[plane, y, x] = max(heat[plane, y, x], value)
