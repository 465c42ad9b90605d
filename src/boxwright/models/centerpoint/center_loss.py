"""The heat map, offset and size losses, for someone else's dense head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from boxwright.errors import require
from boxwright.geometry import Grid
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import LossConfig
from boxwright.models.centerpoint.loss import make_targets
from boxwright.models.centerpoint.network import read_cells
from boxwright.models.heatmap import focal_terms


class CenterLoss(nn.Module):
    """The maps cover `point_range` (x, y, z minimum, then maximum), with rows along y.

    Each term is weighted and divided by the number of objects on the maps. Offset and size count
    at those objects' cells alone. The arithmetic is in float32, whatever the maps' type.
    """

    def __init__(
        self,
        point_range: Sequence[float],
        heat_weight: float = 1.0,
        offset_weight: float = 0.1,
        size_weight: float = 0.1,
        peak_overlap: float = 0.1,
        min_radius: int = 2,
    ) -> None:
        super().__init__()
        self.point_range = tuple(map(float, point_range))
        require(
            len(point_range) == 6 and all(point_range[k] < point_range[k + 3] for k in range(3)),
            "point_range is x, y, z minimum and then x, y, z maximum",
        )
        self.weights = {"heat": heat_weight, "offset": offset_weight, "size": size_weight}
        self.config = LossConfig(peak_overlap=peak_overlap, min_radius=min_radius)

    def forward(
        self, heat: Tensor, offset: Tensor, size: Tensor, boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Scalars named heat, offset and size.

        `heat` (B, classes, H, W) holds logits, `offset` (B, 2, H, W) x and y from a cell's corner
        in cells, and `size` (B, 3, H, W) the logs of length, width and height. `boxes` are
        (B, M, 7), and `labels` (B, M) mark padding with -1.
        """
        require(heat.ndim == 4, f"heat must have shape (B, classes, H, W), not {tuple(heat.shape)}")
        (frames, classes, rows, columns), (x0, y0, z0, x1, y1, z1) = heat.shape, self.point_range
        for name, given, wanted in (
            ("offset", offset.shape, (frames, 2, rows, columns)),
            ("size", size.shape, (frames, 3, rows, columns)),
            ("boxes", boxes[..., :7].shape, (frames, labels.shape[-1], 7)),
            ("labels", labels.shape, (frames, labels.shape[-1])),
        ):
            require(given == wanted, f"{name} must have shape {wanted}, not {tuple(given)}")
        if labels.is_cpu:  # elsewhere, looking would wait for the device
            require((labels < classes).all(), f"labels must be below {classes}, the maps' count")
        grid = Grid((x0, y0, z0), ((x1 - x0) / columns, (y1 - y0) / rows, z1 - z0), (rows, columns))
        own = labels.new_zeros(1, 2, dtype=torch.int64)
        targets = make_targets(Coder(grid), self.config, classes, own, boxes.float(), labels.long())
        real, cells, codes = targets.valid[..., 0], targets.cells[..., 0], targets.codes[:, :, 0]
        background, found = focal_terms(heat, targets.heat, targets.labels * rows * columns + cells)
        totals = {"heat": background.sum() + (found * real).sum()}
        for name, maps, truth in (
            ("offset", offset, codes[..., :2]),
            ("size", size, codes[..., 3:6]),
        ):
            errors = read_cells(maps, cells).float() - truth
            totals[name] = torch.where(real[..., None] & truth.isfinite(), errors, 0).abs().sum()
        return {
            name: self.weights[name] * totals[name] / real.sum().clamp(min=1) for name in totals
        }
