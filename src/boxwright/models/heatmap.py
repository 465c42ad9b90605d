"""Peak radii and the focal loss, for detectors that find objects on a heat map."""

import math

import torch
from torch import Tensor

HEAT_BIAS = -2.19  # the last convolution starts at a probability of 0.1


def peak_radius(length: Tensor, width: Tensor, overlap: float) -> Tensor:
    """CenterPoint's radius for a footprint measured in cells, before rounding.

    It is wider than `overlap` implies geometrically. The published models were trained with it.
    """
    sides = overlap * (length + width)
    return (sides * sides + 4 * overlap * (1 - overlap) * length * width).sqrt() - sides


def exact_radius(length: Tensor, width: Tensor, overlap: float) -> Tensor:
    """How far a rectangle's corners may move, in any way, for its IoU to stay at `overlap`."""
    sides, area = length + width, 4 * length * width * (1 - overlap)
    shifted = (sides - (sides * sides - area / (1 + overlap)).sqrt()) / 2
    shrunk = (sides - (sides * sides - area).sqrt()) / 4
    grown = ((sides * sides + area / overlap).sqrt() - sides) / 4
    return shifted.minimum(shrunk).minimum(grown)


def focal_terms(logits: Tensor, heat: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves of the focal loss (alpha 2, beta 4), in float32 and not yet normalised.

    `logits` and the target `heat` are (B, classes, H, W). `peaks` (B, M) indexes each object in
    its frame's flattened maps. Returns the penalty on all cells, summed for each class,
    (classes,), and the penalty at each peak, (B, M).
    """
    # In either 16-bit type the upper limit would round to 1.
    p = logits.float().sigmoid().clamp(1e-4, 1 - 1e-4)
    background = -((1 - heat).square() * p).square() * (1 - p).log()
    found = p.flatten(1).gather(1, peaks)
    return background.sum((0, 2, 3)), -(1 - found).square() * found.log()


def neighbourhood(radius: float) -> Tensor:
    """(S, 2): the steps in columns and rows to every cell within the radius, (0, 0) first."""
    span = range(-int(radius), int(radius) + 1)
    return torch.tensor(
        sorted(((x, y) for y in span for x in span if math.hypot(x, y) <= radius), key=any)
    )
