"""A bird's-eye grid."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Grid:
    """Columns run along x and rows along y. A cell is as tall as the whole range."""

    low: tuple[float, float, float]  # the corner with the least x, y and z
    cell: tuple[float, float, float]  # a cell's size in metres
    shape: tuple[int, int]  # rows, columns

    @classmethod
    def spanning(cls, point_range: tuple[float, ...], side: float) -> Self:
        """Square cells over (x, y, z minimum, x, y, z maximum)."""
        x0, y0, z0, x1, y1, z1 = map(float, point_range)
        shape = round((y1 - y0) / side), round((x1 - x0) / side)
        return cls((x0, y0, z0), (float(side), float(side), z1 - z0), shape)
