"""Losses that work in any model."""

from boxwright.models.box_losses import (
    corrected_score,
    diou_loss,
    direction_loss,
    iou_loss,
    iou_score_loss,
    settled_yaw,
)
from boxwright.models.centerpoint.center_loss import CenterLoss

__all__ = [
    "CenterLoss",
    "corrected_score",
    "diou_loss",
    "direction_loss",
    "iou_loss",
    "iou_score_loss",
    "settled_yaw",
]
