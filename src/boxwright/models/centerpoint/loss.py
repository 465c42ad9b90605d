"""CenterPoint's targets and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import LossConfig
from boxwright.models.centerpoint.network import group_membership
from boxwright.models.heatmap import focal_terms, neighbourhood, peak_radius
from boxwright.ops.peaks import draw_peaks


class Targets(NamedTuple):
    """Each of M objects teaches its box to S cells, of which the first is its own."""

    heat: Tensor  # (B, classes, H, W)
    labels: Tensor  # (B, M), 0 where not valid
    valid: Tensor  # (B, M, S): neither padding nor off the map
    cells: Tensor  # (B, M, S), 0 where not valid
    codes: Tensor  # (B, M, S, code); NaN marks a value that is not known


class Criterion(nn.Module):
    """Focal loss on the heat map and L1 on the codes, each divided by its group's object count."""

    membership: Tensor
    weights: Tensor
    steps: Tensor

    def __init__(self, group_sizes: Sequence[int], coder: Coder, config: LossConfig) -> None:
        super().__init__()
        self.coder, self.config = coder, config
        weights = config.box_weight * torch.ones(sum(coder.widths))
        weights[8 : 8 + 2 * coder.velocity] *= config.velocity_weight
        self.register_buffer("membership", group_membership(group_sizes), persistent=False)
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("steps", neighbourhood(config.box_radius), persistent=False)

    def targets(self, boxes: Tensor, labels: Tensor) -> Targets:
        """For (B, M, 7 or 9) boxes with (B, M) labels, where -1 marks padding."""
        grid, config, classes = self.coder.grid, self.config, len(self.membership)
        (rows, columns), (cells, codes) = grid.shape, self.coder.encode(boxes)
        real = (cells >= 0) & (labels >= 0)
        length, width = boxes[..., 3] / grid.cell[0], boxes[..., 4] / grid.cell[1]
        radii = peak_radius(length, width, config.peak_overlap).long().clamp(min=config.min_radius)
        frames = torch.arange(len(boxes), device=boxes.device)[:, None]
        places = torch.where(real, (frames * classes + labels) * (rows * columns) + cells, -1)
        heat = draw_peaks(places, radii, (len(boxes), classes, rows, columns))

        x = cells[..., None] % columns + self.steps[:, 0]
        y = cells[..., None] // columns + self.steps[:, 1]
        valid = real[..., None] & (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
        codes = codes[:, :, None] - functional.pad(self.steps, (0, codes.shape[-1] - 2))
        return Targets(heat, labels * real, valid, (y * columns + x) * valid, codes)

    def forward(self, logits: Tensor, codes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Named terms, weighted, for each group: (groups,).

        `logits` are (B, classes, H, W), and `codes` (B, groups, M × S, code) are what each group
        predicts at `targets.cells.flatten(1)`.
        """
        owned = (self.membership[targets.labels] * targets.valid[..., :1]).mT  # (B, groups, M)
        count = owned.sum((0, 2))
        peaks = targets.labels * (logits.shape[2] * logits.shape[3]) + targets.cells[..., 0]
        background, found = focal_terms(logits, targets.heat, peaks)
        heat = (background[:, None] * self.membership).sum(0) + (found[:, None] * owned).sum((0, 2))

        weights = self.weights * (targets.codes.isfinite() & targets.valid[..., None])
        codes = codes.float().unflatten(2, targets.valid.shape[1:])
        errors = (codes - targets.codes.nan_to_num(0, 0, 0)[:, None]).abs() * weights[:, None]
        box = (errors.sum((3, 4)) * owned).sum((0, 2)) / len(self.steps)
        return {"heat": heat / count.clamp(min=1), "box": box / (count + 1e-4)}
