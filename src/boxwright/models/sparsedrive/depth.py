"""A side task in training: the depth of every cell of the finer feature maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.sync import global_sum

_MAX_DEPTH = 60.0  # metres
_FOCAL_LENGTH = 100.0  # pixels: the camera for which a map's value is the log of the depth


class DepthLoss(nn.Module):
    def __init__(self, channels: int, levels: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(channels, 1, 1) for _ in range(levels))

    def forward(self, maps: Sequence[Tensor], nearest: Tensor, focal_lengths: Tensor) -> Tensor:
        """The mean over levels of the mean error in metres, on the cells that have a return.

        `maps` are (N, C, H, W), `nearest` (N, H, W) is each finest cell's nearest LiDAR depth or
        infinity, and `focal_lengths` (N,) are in the network's pixels.
        """
        errors = []
        for layer, level in zip(self.layers, maps, strict=False):
            weight, bias = (parameter.to(level.dtype) for parameter in layer.parameters())
            logs = (level.permute(0, 2, 3, 1) @ weight.ravel() + bias).float().clamp(max=20)
            depth = (logs.exp() * focal_lengths[:, None, None] / _FOCAL_LENGTH).clamp(
                max=_MAX_DEPTH
            )
            wanted = -functional.max_pool2d(-nearest, nearest.shape[1] // level.shape[2])
            gaps = torch.where(wanted.isfinite(), (depth - wanted.clamp(max=_MAX_DEPTH)).abs(), 0)
            errors.append(gaps.sum() / global_sum(wanted.isfinite().sum()).clamp(min=1))
        return torch.stack(errors).mean()
