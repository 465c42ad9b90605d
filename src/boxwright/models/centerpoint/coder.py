"""Boxes to the numbers that the head predicts, and back."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from boxwright.geometry import Grid
from boxwright.models.box_losses import direction_side, settled_yaw, turned_back

_MAX_LOG_SIZE = 10.0  # keeps an untrained head's sizes finite


@dataclass(frozen=True)
class Coder:
    """A box is a cell, as a flat index into the (rows, columns) map, and a code.

    The code is the x and y offset from the cell's corner in cells, z, the logs of length, width
    and height, and the heading as the yaw's sine and cosine. With `velocity`, vx and vy follow.

    With `double_angle`, the sine and cosine of twice the yaw come next. They give the box's axis
    even where front and back look alike, and the heading then only chooses between the two ends.
    With `direction`, one logit makes that choice, and there is no heading. With `iou`, a guess
    at the box's own 2 IoU − 1 comes last.
    """

    grid: Grid
    velocity: bool = False
    double_angle: bool = False
    direction: bool = False
    iou: bool = False

    @property
    def parts(self) -> dict[str, slice]:
        """The code's parts, each of which has its own branch in the head."""
        widths = {
            "offset": 2,
            "z": 1,
            "size": 3,
            "heading": 2 * (not self.direction),
            "velocity": 2 * self.velocity,
            "axis": 2 * (self.double_angle or self.direction),
            "direction": self.direction,
            "iou": self.iou,
        }
        ends = zip(widths.items(), accumulate(widths.values()), strict=True)
        return {name: slice(end - width, end) for (name, width), end in ends if width}

    @property
    def widths(self) -> list[int]:
        return [part.stop - part.start for part in self.parts.values()]

    def split(self, codes: Tensor) -> dict[str, Tensor]:
        return {name: codes[..., part] for name, part in self.parts.items()}

    def encode(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """(..., 7, or 9 with velocity) boxes -> cells (...), -1 if off the map, and codes."""
        grid, (rows, columns) = self.grid, self.grid.shape
        u = (boxes[..., 0:1] - grid.low[0]) / grid.cell[0]
        v = (boxes[..., 1:2] - grid.low[1]) / grid.cell[1]
        column = u.floor()
        row = v.floor()
        yaw = boxes[..., 6:7]
        on_map = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        cells = torch.where(on_map, row * columns + column, -1).long().squeeze(-1)
        makers = {
            "offset": lambda: [u - column, v - row],
            "z": lambda: [boxes[..., 2:3]],
            "size": lambda: [boxes[..., 3:6].log()],
            "heading": lambda: [yaw.sin(), yaw.cos()],
            "velocity": lambda: [boxes[..., 7:9]],
            "axis": lambda: [(2 * yaw).sin(), (2 * yaw).cos()],
            "direction": lambda: [direction_side(yaw)],
            "iou": lambda: [torch.ones_like(yaw)],
        }
        return cells, torch.cat([piece for name in self.parts for piece in makers[name]()], -1)

    def decode(self, cells: Tensor, codes: Tensor) -> Tensor:
        """The inverse of `encode`."""
        grid, cells, columns = self.grid, cells[..., None], self.grid.shape[1]
        x = (cells % columns + codes[..., 0:1]) * grid.cell[0] + grid.low[0]
        y = (cells // columns + codes[..., 1:2]) * grid.cell[1] + grid.low[1]
        parts = self.split(codes)
        size = parts["size"].clamp(max=_MAX_LOG_SIZE).exp()
        velocity = [parts["velocity"]] if self.velocity else []
        return torch.cat([x, y, parts["z"], size, self.yaw(parts), *velocity], -1)

    def yaw(self, parts: dict[str, Tensor]) -> Tensor:
        if "axis" not in parts:
            return angle(parts["heading"])
        axis = angle(parts["axis"]) / 2
        if self.direction:
            return settled_yaw(axis, parts["direction"])
        return turned_back(axis, (axis - angle(parts["heading"])).cos() < 0)


def angle(sine_and_cosine: Tensor) -> Tensor:
    return torch.atan2(sine_and_cosine[..., :1], sine_and_cosine[..., 1:])
