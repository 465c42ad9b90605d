"""Anchors: the eleven numbers by which a query holds its box.

They are x, y, z, the logs of length, width and height, the sine and cosine of the yaw, and vx, vy
and vz. Sine and cosine need not have unit length. A label is the first ten.
"""

import torch
from torch import Tensor
from torch.nn import functional

CENTRE, SIZE, HEADING, VELOCITY = slice(0, 3), slice(3, 6), slice(6, 8), slice(8, 11)

_MAX_LOG_SIZE = 10.0  # keeps an untrained head's sizes finite


def encode(boxes: Tensor) -> Tensor:
    """(..., 9) boxes with vx and vy -> (..., 10). With seven columns, the velocity is NaN."""
    yaw = boxes[..., 6:7]
    velocity = functional.pad(boxes[..., 7:9], (0, 9 - min(boxes.shape[-1], 9)), value=torch.nan)
    return torch.cat(
        [boxes[..., CENTRE], boxes[..., SIZE].log(), yaw.sin(), yaw.cos(), velocity], -1
    )


def decode(anchors: Tensor) -> Tensor:
    """The inverse of `encode`: (..., 10 or 11) -> (..., 9)."""
    yaw = torch.atan2(anchors[..., 6:7], anchors[..., 7:8])
    return torch.cat([anchors[..., CENTRE], sizes(anchors), yaw, anchors[..., 8:10]], -1)


def sizes(anchors: Tensor) -> Tensor:
    return anchors[..., SIZE].clamp(max=_MAX_LOG_SIZE).exp()


def ray(anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range of each anchor, and the cosine and sine of its bearing. None has a gradient."""
    x, y = anchors[..., :2].detach().unbind(-1)
    reach = (x * x + y * y).sqrt().clamp(min=0.1)
    return reach, x / reach, y / reach


def turned(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos * x - sin * y, sin * x + cos * y


def applied(matrices: Tensor, vectors: Tensor) -> Tensor:
    """(..., M, N) times (..., N) as sums, which neither autocast nor TF32 can round."""
    return (matrices * vectors[..., None, :]).sum(-1)


def moved(anchors: Tensor, now_from_then: Tensor, elapsed: Tensor) -> Tensor:
    """(B, Q, 11) anchors after (B,) seconds at their own velocity, in the (B, 4, 4) new frame."""
    turn, velocity = now_from_then[:, None, :3, :3], anchors[..., VELOCITY]
    centre = applied(turn, anchors[..., CENTRE] + velocity * elapsed[:, None, None])
    heading = applied(turn[..., :2, :2], anchors[..., HEADING].flip(-1)).flip(-1)
    centre = centre + now_from_then[:, None, :3, 3]
    return torch.cat([centre, anchors[..., SIZE], heading, applied(turn, velocity)], -1)


def rows_of(values: Tensor, rows: Tensor) -> Tensor:
    """(..., Q, C) values at the (..., K) rows -> (..., K, C)."""
    return values.gather(-2, rows[..., None].expand(*rows.shape, values.shape[-1]))
