"""Gaussian peaks on heat maps."""

import torch
from torch import Tensor

from boxwright.ops.dispatch import run


def draw_peaks(places: Tensor, radii: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Float32 maps of `shape` (..., rows, columns) with a peak of exactly 1 at each place.

    `places` are indices into the flattened result, or -1 for no peak; `radii` are whole cells.
    A peak covers the square of its radius, cut at the border. Peaks combine by their maximum.
    """
    heat = places.new_zeros(shape, dtype=torch.float32)
    run("draw_peaks", places.long().ravel(), radii.long().ravel(), heat.view(-1, *shape[-2:]))
    return heat
