"""Slow, plain second implementations, for the kernels that `ops.portable` has none of."""

from itertools import permutations

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.models.smoke.coder import Coder, alpha_of
from boxwright.ops.portable import formulas


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Of (..., 7) boxes that broadcast."""
    sides = (boxes.unbind(-1) for boxes in (a, b))
    return formulas.iou(*(formulas.make_box(*box[:3], box[3:6], box[6]) for box in sides))


def points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    x, y, z = (points - boxes[:, None, :3]).unbind(-1)
    cos = boxes[:, 6:].cos()
    sin = boxes[:, 6:].sin()
    local = torch.stack([x * cos + y * sin, y * cos - x * sin, z], -1)
    return (local.abs() <= boxes[:, None, 3:6] / 2).all(-1)


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    flat = boxes.clone()
    flat[:, 2], flat[:, 5] = 0, 1
    clashes = iou(flat[:, None], flat) > threshold
    kept = list[int]()
    for index in scores.argsort(descending=True).tolist():
        if not clashes[index, kept].any():
            kept.append(index)
    return torch.tensor(kept)


def assign(cost: Tensor) -> Tensor:
    """Tries every choice."""
    _, queries, labels = cost.shape
    choices = torch.tensor(list(permutations(range(queries), labels)))
    return choices[cost[:, choices, torch.arange(labels)].sum(-1).argmin(1)]


def draw_peaks(places: Tensor, radii: Tensor, shape: tuple[int, int, int]) -> Tensor:
    heat = torch.zeros(shape)
    for plane, row, column, radius in zip(*torch.unravel_index(places, shape), radii, strict=True):
        down, across = torch.arange(shape[1])[:, None] - row, torch.arange(shape[2]) - column
        peak = torch.exp(-(down**2 + across**2) / (2 * ((2 * radius + 1) / 6) ** 2))
        heat[plane] = heat[plane].maximum(peak * (down.abs().maximum(across.abs()) <= radius))
    return heat


def voxel_means(points: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Of voxels of 1 m from the origin, as a dense (y, x, z, fields) grid."""
    x, y, z = points[:, :3].long().T
    counted = functional.pad(points, (0, 1), value=1)
    sums = counted.new_zeros(*shape, counted.shape[1]).index_put((y, x, z), counted, True)
    return sums[..., :-1] / sums[..., -1:].clamp(min=1)


def sparse_convolutions(
    x: Tensor, first: Tensor, second: Tensor, places: Tensor, shape: tuple[int, ...]
) -> Tensor:
    """A submanifold convolution and one of stride 2, both 3×3×3, on a dense grid."""
    for weight, stride in (first, 1), (second, 2):
        grid = x.new_zeros(*shape, x.shape[1]).index_put(tuple(places.T), x).movedim(-1, 1)
        kernel = weight.permute(2, 1, 0).unflatten(2, (3, 3, 3))
        grid = functional.conv3d(grid, kernel, None, stride, 1).movedim(1, -1)
        x = grid[tuple(places.T)] if stride == 1 else grid
    return x


def corner_errors(
    coder: Coder, codes: Tensor, cells: Tensor, boxes: Tensor, grid_from_cam: Tensor
) -> Tensor:
    """By decoding, for boxes of the first class."""
    found = coder.decode(
        cells, codes, torch.zeros_like(cells[..., 0]), grid_from_cam[:, None, None]
    )
    true = boxes[:, :, None].expand_as(found)
    heading = alpha_of(codes) + torch.atan2(true[..., 0], true[..., 2])
    mixed = (
        torch.cat([true[..., :6], heading[..., None]], -1),
        torch.cat([true[..., :3], found[..., 3:6], true[..., 6:]], -1),
        torch.cat([found[..., :3], true[..., 3:]], -1),
    )
    gaps = [(coder.corners(box) - coder.corners(true)).abs().sum((-2, -1)) for box in mixed]
    return torch.stack(gaps, -1)
