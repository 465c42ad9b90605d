"""Boxes to the numbers that the head predicts, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from boxwright.geometry import Grid

_MAX_LOG_SIZE = 10.0  # keeps an untrained head's sizes finite


@dataclass(frozen=True)
class Coder:
    """A box is a cell, as a flat index into the (rows, columns) map, and a code.

    The code is the x and y offset from the cell's corner in cells, z, the logs of length, width
    and height, and the sine and cosine of the yaw. With `velocity`, vx and vy follow. With
    `double_angle`, the sine and cosine of twice the yaw come last. They give the box's axis even
    where front and back look alike, and the plain pair then only chooses between the two ends.
    """

    grid: Grid
    velocity: bool = False
    double_angle: bool = False

    @property
    def widths(self) -> list[int]:
        """The code's parts, each of which has its own branch in the head."""
        return [2, 1, 3, 2] + [2] * self.velocity + [2] * self.double_angle

    def encode(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(..., 7, or 9 with velocity) boxes -> cells (...), -1 if off the map, and codes."""
        grid, (rows, columns) = self.grid, self.grid.shape
        u = (boxes[..., 0:1] - grid.low[0]) / grid.cell[0]
        v = (boxes[..., 1:2] - grid.low[1]) / grid.cell[1]
        column, row, yaw = u.floor(), v.floor(), boxes[..., 6:7]
        on_map = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        cells = torch.where(on_map, row * columns + column, -1).long().squeeze(-1)
        parts = [u - column, v - row, boxes[..., 2:3], boxes[..., 3:6].log(), yaw.sin(), yaw.cos()]
        if self.velocity:
            parts.append(boxes[..., 7:9])
        if self.double_angle:
            parts += [(2 * yaw).sin(), (2 * yaw).cos()]
        return cells, torch.cat(parts, -1)

    def decode(self, cells: Tensor, codes: Tensor) -> Tensor:
        """The inverse of `encode`."""
        grid, cells, columns = self.grid, cells[..., None], self.grid.shape[1]
        x = (cells % columns + codes[..., 0:1]) * grid.cell[0] + grid.low[0]
        y = (cells // columns + codes[..., 1:2]) * grid.cell[1] + grid.low[1]
        size = codes[..., 3:6].clamp(max=_MAX_LOG_SIZE).exp()
        yaw = torch.atan2(codes[..., 6:7], codes[..., 7:8])
        if self.double_angle:
            axis = torch.atan2(codes[..., -2:-1], codes[..., -1:]) / 2
            other_end = torch.where(axis > 0, axis - torch.pi, axis + torch.pi)
            yaw = torch.where((axis - yaw).cos() < 0, other_end, axis)
        return torch.cat(
            [x, y, codes[..., 2:3], size, yaw, codes[..., 8 : 8 + 2 * self.velocity]], -1
        )
