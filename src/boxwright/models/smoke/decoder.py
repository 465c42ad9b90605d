"""From the head's outputs to camera boxes, in fixed shapes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.models.detections import Detections
from boxwright.models.smoke.coder import Coder
from boxwright.models.smoke.config import DecodeConfig


def pick(
    coder: Coder,
    logits: Tensor,
    codes_at: Callable[[Tensor], Tensor],
    grid_from_cam: Tensor,
    config: DecodeConfig,
) -> Detections:
    """The best cells that are the peak of their 3×3 neighbours, by falling score.

    `logits` are (B, classes, H, W), and `codes_at` maps (B, K) flat cells to their codes.
    """
    rows, columns = logits.shape[2:]
    peaks = torch.where(logits == functional.max_pool2d(logits, 3, 1, 1), logits, -torch.inf)
    best, places = peaks.flatten(1).topk(min(config.keep, logits.shape[1:].numel()))
    labels = places // (rows * columns)
    places = places % (rows * columns)
    scores = best.sigmoid()
    cells = torch.stack([places % columns, places // columns], -1)
    boxes = coder.decode(cells, codes_at(places), labels, grid_from_cam[:, None])
    shown = (scores > config.min_score) & (boxes[..., 2] > 0)
    return Detections(boxes, scores, torch.where(shown, labels, -1))
