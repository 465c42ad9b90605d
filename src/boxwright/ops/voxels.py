"""Points to voxels, with no cap on either, and the same result on every run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boxwright.errors import require
from boxwright.ops.dispatch import run
from boxwright.ops.sites import Sites


def voxelize(
    points: Tensor,
    point_range: Sequence[float],
    size: Sequence[float],
    rows: int | None = None,
    spare_layers: int = 0,
    strict: bool = True,
) -> tuple[Sites, Tensor, Tensor]:
    """(B, N, F) points -> the occupied voxels, each one's mean point, and each point's row (B, N).

    `point_range` is x, y, z minimum and then maximum, and `size` a voxel's sides in x, y and z.
    The grid's axes are y, x and z, with `spare_layers` empty ones on top. A point outside the range
    or with a non-finite field has the row -1. `rows` and `strict` are as in `strided`; padded
    means are 0.
    """
    require(
        points.ndim == 3 and points.shape[2] >= 3,
        f"points must have shape (B, N, 3 or more), not {tuple(points.shape)}",
    )
    require(
        len(point_range) == 6 and len(size) == 3 and min(size) > 0,
        "voxelize takes a range of six numbers and three positive sides",
    )
    low, size = tuple(map(float, point_range[:3])), tuple(map(float, size))
    columns, lines, layers = (round((point_range[k + 3] - low[k]) / size[k]) for k in range(3))
    shape = len(points), lines, columns, layers + spare_layers
    points = points.detach().float().contiguous()
    keys = points.new_empty(points.shape[:2], dtype=torch.int64)
    run("voxel_keys", points, low, size, (columns, lines, layers), shape[3], keys)
    sites, owners = Sites.holding(keys.ravel(), shape, rows, strict)
    means = points.new_empty(len(sites.keys), points.shape[2])
    run("voxel_means", points.flatten(0, 1), owners, means)
    return sites, means, owners.view(keys.shape)
