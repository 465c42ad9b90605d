"""The neck and the heads."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.centerpoint.config import NeckConfig
from boxwright.models.heatmap import HEAT_BIAS
from boxwright.models.layers import ConvNorm, without_autocast
from boxwright.models.sparse_branches import SparseBranches
from boxwright.ops.cell_maps import CellMap
from boxwright.ops.conv2d import conv2d

EPS, MOMENTUM = 1e-3, 0.01  # of the norms before the head


class Neck(nn.Module):
    """Blocks at growing strides, each resampled to `stride`, and concatenated."""

    def __init__(self, inputs: int, config: NeckConfig, stride: int, reached: int = 1) -> None:
        """`reached` is the stride that the input already has."""
        super().__init__()
        self.blocks, self.resamplers = nn.ModuleList(), nn.ModuleList()
        self.out_channels = len(config.channels) * config.resampled_channels

        def layer(inputs: int, outputs: int, kernel: int, step: int, up: bool = False) -> ConvNorm:
            return ConvNorm(inputs, outputs, kernel, step, up=up, eps=EPS, momentum=MOMENTUM)

        widths = pairwise((inputs, *config.channels))
        for (before, width), step, depth in zip(widths, config.strides, config.depths, strict=True):
            body = (layer(width, width, 3, 1) for _ in range(depth))
            self.blocks.append(nn.Sequential(layer(before, width, 3, step), *body))
            reached *= step
            factor = max(reached, stride) // min(reached, stride)
            resampler = layer(width, config.resampled_channels, factor, factor, reached > stride)
            self.resamplers.append(resampler)

    def forward(self, x: Tensor | CellMap) -> Tensor:
        outputs = []
        for block, resample in zip(self.blocks, self.resamplers, strict=True):
            x = block(x)
            outputs.append(resample(x))
        return torch.cat(outputs, dim=1)


class CenterHead(nn.Module):
    """Separate heat and box branches for each group of classes, run as a few wide layers.

    `forward` gives the heat map and the shared features; `boxes(shared, cells)` then gives the
    box codes at the cells of interest, from one branch for each of `widths`.
    """

    membership: Tensor

    def __init__(
        self,
        inputs: int,
        channels: int,
        group_sizes: Sequence[int],
        widths: Sequence[int],
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        groups = len(group_sizes)
        classes = sum(group_sizes)
        self.shared = ConvNorm(inputs, channels)
        self.heat_hidden = ConvNorm(channels, groups * channels)
        self.heat = nn.Conv2d(channels, classes, 3)  # each class reads its own group's channels
        assert self.heat.bias is not None
        nn.init.constant_(self.heat.bias, HEAT_BIAS)
        self.boxes = SparseBranches(channels, groups, widths, gain)
        self.register_buffer("membership", group_membership(group_sizes), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(B, inputs, H, W) -> float32 logits (B, classes, H, W), and (B, channels, H, W)."""
        shared = self.shared(x)
        hidden = self.heat_hidden(shared)
        weight = self.heat_weight().to(hidden.dtype, memory_format=torch.channels_last)
        logits = conv2d(hidden, weight, padding=1)
        assert self.heat.bias is not None
        return logits.contiguous() + self.heat.bias[:, None, None], shared

    def heat_weight(self) -> Tensor:
        """Over all groups' hidden channels, with 0 for those of other groups."""
        return (self.heat.weight[:, None] * self.membership[:, :, None, None, None]).flatten(1, 2)

    def offset_weights(self) -> list[Tensor]:
        """Views of the weights that only the offset depends on."""
        groups, _, _, channels = self.boxes.weight.shape
        hidden = self.boxes.hidden.unflatten(0, (groups, -1))
        return [hidden[:, :channels], self.boxes.weight[:, :2]]


class LinearHead(nn.Module):
    """The authors' head for KITTI: 1×1 convolutions on the neck's output. Used as `CenterHead`."""

    def __init__(self, inputs: int, group_sizes: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.heat = nn.Linear(inputs, sum(group_sizes))
        nn.init.constant_(self.heat.bias, -4.595)  # a probability of 0.01
        self.weight = nn.Parameter(torch.randn(len(group_sizes), sum(widths), inputs) * 0.001)
        self.bias = nn.Parameter(torch.zeros(len(group_sizes), sum(widths)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = functional.linear(x.permute(0, 2, 3, 1), self.heat.weight.to(x.dtype))
        return (logits + self.heat.bias).permute(0, 3, 1, 2).contiguous(), x

    def boxes(self, shared: Tensor, cells: Tensor) -> Tensor:
        with without_autocast(shared):
            return read_cells(shared, cells).float() @ self.weight.mT + self.bias[:, None]

    def offset_weights(self) -> list[Tensor]:
        return [self.weight[:, :2]]


def read_cells(maps: Tensor, cells: Tensor) -> Tensor:
    """(B, C, H, W) maps at flat (B, ...) cells -> (B, ..., C)."""
    frames, channels, rows, columns = maps.shape
    first = torch.arange(frames, device=cells.device)[:, None] * (rows * columns)
    table = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    return table.index_select(0, (first + cells.flatten(1)).ravel()).view(*cells.shape, channels)


def group_membership(group_sizes: Sequence[int]) -> Tensor:
    """(classes, groups): 1 where a class belongs to a group. Classes are numbered by group."""
    return torch.eye(len(group_sizes)).repeat_interleave(torch.tensor(group_sizes), dim=0)
