"""Deformable aggregation by `grid_sample`: the kernels' twin, and the benchmarks' baseline."""

from torch.nn import functional


def aggregate(maps, uv, weights):
    frames, queries, points, cameras, _, groups = weights.shape
    inside = ((uv > 0) & (uv < 1)).all(-1)
    grid = (2 * uv.nan_to_num(0, 0, 0) - 1).permute(0, 3, 1, 2, 4).flatten(0, 1)
    total = 0
    for level, own in zip(maps, (weights * inside[..., None, None]).unbind(4), strict=True):
        read = functional.grid_sample(level.flatten(0, 1), grid, align_corners=False)
        read = read.view(frames, cameras, groups, -1, queries, points)
        total = total + (read * own.permute(0, 3, 4, 1, 2)[:, :, :, None]).sum((1, 5))
    return total.flatten(1, 2).mT
