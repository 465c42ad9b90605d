"""CenterPoint's targets and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.box_losses import diou_loss, direction_loss, iou_loss, iou_score_loss
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import LossConfig
from boxwright.models.centerpoint.network import group_membership
from boxwright.models.heatmap import focal_terms, neighbourhood, peak_radius
from boxwright.models.sync import global_sum
from boxwright.ops.peaks import draw_peaks


class Targets(NamedTuple):
    """Each of M objects teaches its box to S cells, of which the first is its own."""

    heat: Tensor  # (B, classes, H, W)
    labels: Tensor  # (B, M), 0 where not valid
    valid: Tensor  # (B, M, S): neither padding nor off the map
    cells: Tensor  # (B, M, S), 0 where not valid
    codes: Tensor  # (B, M, S, code); NaN marks a value that is not known
    boxes: Tensor  # (B, M, 7)


def make_targets(
    coder: Coder, config: LossConfig, classes: int, steps: Tensor, boxes: Tensor, labels: Tensor
) -> Targets:
    """`steps` (S, 2) lead from an object's cell to those that learn its box."""
    grid = coder.grid
    rows, columns = grid.shape
    cells, codes = coder.encode(boxes)
    real = (cells >= 0) & (labels >= 0)
    length, width = boxes[..., 3] / grid.cell[0], boxes[..., 4] / grid.cell[1]
    radii = peak_radius(length, width, config.peak_overlap).long().clamp(min=config.min_radius)
    frames = torch.arange(len(boxes), device=boxes.device)[:, None]
    places = torch.where(real, (frames * classes + labels) * (rows * columns) + cells, -1)
    heat = draw_peaks(places, radii, (len(boxes), classes, rows, columns))

    x = cells[..., None] % columns + steps[:, 0]
    y = cells[..., None] // columns + steps[:, 1]
    valid = real[..., None] & (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
    codes = codes[:, :, None] - functional.pad(steps, (0, codes.shape[-1] - 2))
    return Targets(heat, labels * real, valid, (y * columns + x) * valid, codes, boxes[..., :7])


class Criterion(nn.Module):
    """Focal loss on the heat map, L1 on the codes and the optional terms on the boxes, each
    divided by its group's object count.
    """

    membership: Tensor
    weights: Tensor
    steps: Tensor

    def __init__(self, group_sizes: Sequence[int], coder: Coder, config: LossConfig) -> None:
        super().__init__()
        self.coder, self.config = coder, config
        weights = config.box_weight * torch.ones(sum(coder.widths))
        weights[coder.parts.get("velocity", slice(0))] *= config.velocity_weight
        for name in "direction", "iou":
            weights[coder.parts.get(name, slice(0))] = 0
        self.register_buffer("membership", group_membership(group_sizes), persistent=False)
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("steps", neighbourhood(config.box_radius), persistent=False)

    def targets(self, boxes: Tensor, labels: Tensor) -> Targets:
        """For (B, M, 7 or 9) boxes with (B, M) labels, where -1 marks padding."""
        return make_targets(
            self.coder, self.config, len(self.membership), self.steps, boxes, labels
        )

    def forward(self, logits: Tensor, codes: Tensor | None, targets: Targets) -> dict[str, Tensor]:
        """Named terms, weighted, for each group: (groups,).

        `logits` are (B, classes, H, W), and `codes` (B, groups, M × S, code) are what each group
        predicts at `targets.cells.flatten(1)`. Without them there is only the heat map's term.
        """
        owned = (self.membership[targets.labels] * targets.valid[..., :1]).mT  # (B, groups, M)
        count = global_sum(owned.sum((0, 2)))
        peaks = targets.labels * (logits.shape[2] * logits.shape[3]) + targets.cells[..., 0]
        background, found = focal_terms(logits, targets.heat, peaks)
        heat = (background[:, None] * self.membership).sum(0) + (found[:, None] * owned).sum((0, 2))
        terms = {"heat": heat / count.clamp(min=1)}
        if codes is not None:
            codes = codes.float().unflatten(2, targets.valid.shape[1:])
            for name, losses in self._box_terms(codes, targets).items():
                total = (torch.where(targets.valid, losses, 0).sum(2)[:, None] * owned).sum((0, 2))
                terms[name] = total / (len(self.steps) * (count + 1e-4))
        return terms

    def _box_terms(self, codes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """(B, groups, M, S, code) -> weighted losses (B, M, S) of each object's own group."""
        config, parts = self.config, self.coder.parts
        codes = (codes * self.membership[targets.labels].mT[..., None, None]).sum(1)
        errors = (codes - targets.codes.nan_to_num(0, 0, 0)).abs()
        terms = {"box": (errors * (self.weights * targets.codes.isfinite())).sum(3)}
        truth = targets.boxes.nan_to_num(0, 0, 0)[:, :, None].expand(*codes.shape[:3], -1)
        if self.coder.direction:
            losses = direction_loss(codes[..., parts["direction"].start], truth[..., 6])
            terms["direction"] = config.direction_weight * losses
        if config.iou_weight or config.diou_weight or self.coder.iou:
            found = self.coder.decode(targets.cells, codes)
            if config.iou_weight:
                terms["iou"] = config.iou_weight * iou_loss(found, truth)
            if config.diou_weight:
                terms["diou"] = config.diou_weight * diou_loss(found, truth)
            if self.coder.iou:
                losses = iou_score_loss(codes[..., parts["iou"].start], found, truth)
                terms["iou_score"] = config.iou_score_weight * losses
        return terms
