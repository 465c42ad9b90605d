"""Losses on whole rotated boxes, for any detector.

Boxes are (..., 7 or more), with equal leading shapes. Each loss is (...), in at least float32,
and is neither weighted nor reduced.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.errors import require
from boxwright.ops.dispatch import working_type
from boxwright.ops.iou import iou_3d

_DIVIDE = math.pi / 4  # where the two directions meet: away from the headings that roads favour


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """The 3D IoU of each box with its counterpart."""
    require(
        a.shape[:-1] == b.shape[:-1] and min(a.shape[-1], b.shape[-1]) >= 7,
        f"boxes must have equal shapes (..., 7), not {tuple(a.shape)} and {tuple(b.shape)}",
    )
    first, second = (boxes[..., :7].reshape(-1, 7) for boxes in (a, b))
    return iou_3d(first, second, aligned=True).view(a.shape[:-1])


def iou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """1 − IoU. It has no gradient where the boxes are disjoint."""
    return 1 - paired_iou(predicted, target)


def diou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """1 − IoU + (the centres' distance / the diagonal of the least box that holds both)².

    That box is turned as the target is, so the loss does not depend on the scene's bearing.
    """
    overlap = iou_loss(predicted, target)
    predicted, target = predicted.to(overlap.dtype), target.to(overlap.dtype)
    dx, dy, dz = (predicted[..., :3] - target[..., :3]).unbind(-1)
    cos = target[..., 6].cos()
    sin = target[..., 6].sin()
    gap = torch.stack([cos * dx + sin * dy, cos * dy - sin * dx, dz], -1)
    turn = predicted[..., 6] - target[..., 6]
    length, width, height = predicted[..., 3:6].unbind(-1)
    cos = turn.cos()
    sin = turn.sin()
    cos, sin = cos.abs(), sin.abs()
    sides = torch.stack([length * cos + width * sin, length * sin + width * cos, height], -1)
    span = (gap.abs() + (sides + target[..., 3:6]) / 2).maximum(sides).maximum(target[..., 3:6])
    return overlap + gap.square().sum(-1) / span.square().sum(-1).clamp(min=1e-12)


def direction_side(yaw: Tensor) -> Tensor:
    """1 for a yaw between 45° and 225°, and −1 for the other half-turn."""
    return ((yaw - _DIVIDE).sin() > 0) * 2 - 1


def direction_loss(logits: Tensor, yaw: Tensor) -> Tensor:
    """Cross-entropy of one logit for each box, which should have the sign of `direction_side`."""
    return functional.softplus(-logits.to(working_type(logits)) * direction_side(yaw))


def settled_yaw(axis: Tensor, logits: Tensor) -> Tensor:
    """The end of the axis that the logits point to, for angles in [−π, π]."""
    return turned_back(axis, logits * direction_side(axis) < 0)


def turned_back(yaw: Tensor, which: Tensor) -> Tensor:
    return torch.where(which, torch.where(yaw > 0, yaw - math.pi, yaw + math.pi), yaw)


def iou_score_loss(guesses: Tensor, predicted: Tensor, target: Tensor) -> Tensor:
    """L1 between a model's guesses and 2 IoU − 1. No gradient reaches the boxes."""
    return (guesses - (2 * paired_iou(predicted.detach(), target.detach()) - 1)).abs()


def corrected_score(scores: Tensor, guesses: Tensor, share: float = 0.5) -> Tensor:
    """score^(1 − share) · IoU^share, with the IoU that `iou_score_loss` taught."""
    return scores ** (1 - share) * ((guesses + 1) / 2).clamp(1e-3, 1.0) ** share
