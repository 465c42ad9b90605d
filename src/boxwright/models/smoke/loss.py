"""SMOKE's targets, and its heat and corner losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxwright.models.heatmap import exact_radius, focal_terms, neighbourhood
from boxwright.models.smoke.coder import Coder, key_point, project
from boxwright.models.smoke.config import LossConfig
from boxwright.models.sync import global_sum
from boxwright.ops.corners import corner_errors
from boxwright.ops.peaks import draw_peaks

_NEAR = 0.1  # metres; a corner that is nearer, or behind the camera, is measured here


class Targets(NamedTuple):
    """Each of M objects teaches its box to S cells, of which the first is its own."""

    heat: Tensor  # (B, classes, H, W)
    boxes: Tensor  # (B, M, 1, 7) camera boxes
    labels: Tensor  # (B, M, 1), 0 where not valid
    valid: Tensor  # (B, M, S): neither padding nor off the map
    cells: Tensor  # (B, M, S, 2) column and row, 0 where not valid
    radii: Tensor  # (B, M)

    @property
    def places(self) -> Tensor:
        """(B, M × S): the cells as indices into a flattened map."""
        return (self.cells[..., 1] * self.heat.shape[3] + self.cells[..., 0]).flatten(1)


class Criterion(nn.Module):
    steps: Tensor

    def __init__(self, shape: tuple[int, int], config: LossConfig) -> None:
        """`shape` is the heat map's rows and columns."""
        super().__init__()
        self.shape, self.config = shape, config
        self.register_buffer("steps", neighbourhood(config.box_radius), persistent=False)

    def targets(
        self, coder: Coder, boxes: Tensor, labels: Tensor, grid_from_cam: Tensor
    ) -> Targets:
        """For (B, M, 7) camera boxes, (B, M) labels padded with -1, and (B, 3, 4) projections.

        An object counts if it is in front of the camera and its key point is on the map.
        """
        rows, columns = self.shape
        classes = len(coder.sizes)
        cells = key_point(boxes, grid_from_cam[:, None]).floor().long()
        cells = cells[:, :, None] + self.steps
        valid = (cells >= 0).all(-1) & (cells[..., 0] < columns) & (cells[..., 1] < rows)
        valid &= valid[..., :1] & ((labels >= 0) & (boxes[..., 2] > _NEAR))[..., None]
        cells, labels = cells * valid[..., None], labels * valid[..., 0]

        corners = coder.corners(boxes)
        corners = torch.cat([corners[..., :2], corners[..., 2:].clamp(min=_NEAR)], -1)
        u, v = project(corners, grid_from_cam[:, None, None]).unbind(-1)
        u, v = u.clamp(0, columns - 1), v.clamp(0, rows - 1)
        sides = u.amax(-1) - u.amin(-1), v.amax(-1) - v.amin(-1)
        radii = exact_radius(*sides, self.config.peak_overlap).long().clamp(min=0)

        planes = torch.arange(len(boxes), device=boxes.device)[:, None] * classes + labels
        places = (planes * rows + cells[:, :, 0, 1]) * columns + cells[:, :, 0, 0]
        heat = draw_peaks(
            torch.where(valid[..., 0], places, -1), radii, (len(boxes), classes, *self.shape)
        )
        return Targets(heat, boxes[:, :, None], labels[..., None], valid, cells, radii)

    def forward(
        self,
        coder: Coder,
        logits: Tensor,
        codes: Tensor,
        targets: Targets,
        grid_from_cam: Tensor,
        taught: Tensor,
    ) -> dict[str, Tensor]:
        """Named, weighted terms. `codes` (B, M × S, 8) are the predictions at `targets.places`.

        Only the frames that the (B,) `taught` marks learn their boxes.
        """
        config, real = self.config, targets.valid[..., 0]
        peaks = (
            targets.labels[..., 0] * logits.shape[2:].numel()
            + targets.places[:, :: len(self.steps)]
        )
        background, found = focal_terms(logits, targets.heat, peaks)
        # Two objects of one class in one cell are one positive.
        shares = real / ((peaks[..., None] == peaks[:, None]) & real[:, None]).sum(-1).clamp(min=1)
        count, frames = global_sum(torch.stack([shares.sum(), shares.new_full((), len(logits))]))
        terms = {"heat": (background.sum() + (found * shares).sum()) / count.clamp(min=1)}

        # Three boxes, each predicted in one respect and labelled in the other two.
        place, sides, pair = codes.unflatten(1, targets.valid.shape[1:]).split([3, 3, 2], -1)
        labels = targets.labels[..., 0]
        depths = torch.stack(coder.depth_priors(labels, grid_from_cam[:, None]), -1)
        sums = corner_errors(
            torch.cat([place, coder.ordered(sides), pair], -1),
            targets.cells,
            targets.valid & taught[:, None, None],
            torch.cat([depths, coder.sizes[labels]], -1),
            targets.boxes[:, :, 0],
            grid_from_cam,
            coder.size_range,
        ).sum((0, 1, 2))
        heading, size, position = sums / (config.divisor * frames * len(self.steps))
        return terms | {
            "heading": config.heading_weight * heading,
            "size": config.size_weight * size,
            "position": config.position_weight * position,
        }
