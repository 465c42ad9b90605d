"""The flip test (TTA): one scan as it is and mirrored, with the head's outputs averaged."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from boxwright.errors import require
from boxwright.models.box_losses import direction_side
from boxwright.models.centerpoint.coder import Coder, angle


class FlipTest:
    """Mirrors in each axis whose range is symmetric about 0. Views are stacked along the batch,
    in the order: as it is, −y, −x, both.
    """

    def __init__(self, coder: Coder) -> None:
        grid, self.coder = coder.grid, coder
        x_signs, y_signs = (
            (1, -1) if math.isclose(-2 * low, cells * side, rel_tol=1e-6) else (1,)
            for low, cells, side in zip(grid.low, grid.shape[::-1], grid.cell, strict=False)
        )
        self.signs = [(x, y) for x in x_signs for y in y_signs]
        require(
            len(self.signs) > 1,
            "the flip test needs a model whose point_range is symmetric about 0 in x or y",
        )

    def views(self, points: Tensor) -> Tensor:
        """(B, N, F) -> (views × B, N, F)."""
        return torch.cat(
            [torch.cat([_signed(points, x, y), points[..., 2:]], -1) for x, y in self.signs]
        )

    def logits(self, logits: Tensor) -> Tensor:
        """(views × B, classes, H, W) -> the logits of the mean probabilities."""
        views = zip(logits.float().sigmoid().chunk(len(self.signs)), self.signs, strict=True)
        maps = [
            heat.flip([k for k, sign in ((3, x), (2, y)) if sign < 0]) for heat, (x, y) in views
        ]
        return torch.stack(maps).mean(0).logit()

    def codes(self, codes_at: Callable[[Tensor], Tensor], cells: Tensor) -> Tensor:
        """The mean codes at (B, groups, K) cells, where `codes_at` reads the views' batch."""
        rows, columns = self.coder.grid.shape
        row, column = cells // columns, cells % columns
        mirrored = [
            (row if y > 0 else rows - 1 - row) * columns
            + (column if x > 0 else columns - 1 - column)
            for x, y in self.signs
        ]
        codes = codes_at(torch.cat(mirrored)).float().chunk(len(self.signs))
        views = [self._restored(c, *signs) for c, signs in zip(codes, self.signs, strict=True)]
        mean = {name: torch.stack([view[name] for view in views]).mean(0) for name in views[0]}
        mean["size"] = mean["size"].log()
        if self.coder.direction:
            axis = angle(mean["axis"]) / 2
            mean["direction"] = direction_side(axis) * (axis - angle(mean["heading"])).cos()
        return torch.cat([mean[name] for name in self.coder.parts], -1)

    def _restored(self, codes: Tensor, x: int, y: int) -> dict[str, Tensor]:
        """One view's parts in the scan's own frame, in the form in which they are averaged."""
        parts = self.coder.split(codes)
        if self.coder.direction:  # each view votes for an end, as firmly as its logit
            yaw = self.coder.yaw(parts)
            parts["heading"] = parts["direction"].abs() * torch.cat([yaw.sin(), yaw.cos()], -1)
        parts["offset"] = _signed(parts["offset"] - 0.5, x, y) + 0.5
        parts["size"] = parts["size"].exp()
        for name, signs in {"heading": (y, x), "velocity": (x, y), "axis": (x * y, 1)}.items():
            if name in parts:
                parts[name] = _signed(parts[name], *signs)
        return parts


def _signed(pairs: Tensor, first: int, second: int) -> Tensor:
    return torch.cat([pairs[..., :1] * first, pairs[..., 1:2] * second], -1)
