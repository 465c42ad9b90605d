"""The pillar encoder, the neck and the head."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.geometry import Grid
from boxwright.models.centerpoint.config import NeckConfig
from boxwright.models.heatmap import HEAT_BIAS
from boxwright.models.layers import ConvNorm, norm_as_affine, without_autocast
from boxwright.models.sparse_branches import SparseBranches
from boxwright.ops.pillars import pool_max

_EPS, _MOMENTUM = 1e-3, 0.01  # of the norms before the head


class PointLayer(nn.Module):
    """A linear layer and batch norm as one product.

    The input's channels are followed by one that is 1 for a point and 0 for padding, and then by
    any number of zeros. That channel counts the points, and carries the shift. The weights apply
    to the inputs as measured in `units`.
    """

    units: Tensor

    def __init__(self, units: Sequence[float], outputs: int) -> None:
        super().__init__()
        self.register_buffer("units", torch.tensor(units))
        self.linear = nn.Linear(len(units), outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs, _EPS, _MOMENTUM)

    def forward(self, x: Tensor) -> Tensor:
        weight, inputs, moments = self.linear.weight / self.units, len(self.units), None
        # In chunks, the long sums over points run in parallel and are finished in float32.
        chunks = x.unflatten(0, (math.gcd(len(x), 128), -1))
        if self.training:
            gram = (chunks.mT @ chunks).sum(0, dtype=weight.dtype)
            squares = (weight @ gram[:inputs, :inputs] * weight).sum(1)
            moments = gram[inputs, inputs], weight @ gram[inputs, :inputs], squares
        scale, shift = norm_as_affine(self.norm, moments)
        folded = torch.cat([weight.T * scale, shift[None]]).to(x.dtype)
        folded = functional.pad(folded, (0, 0, 0, x.shape[1] - inputs - 1))
        return torch.bmm(chunks, folded.expand(len(chunks), -1, -1)).flatten(0, 1)


class PillarEncoder(nn.Module):
    """Point features -> a bird's-eye map. Every point counts, however full its pillar is."""

    def __init__(
        self, point_fields: int, channels: Sequence[int], grid: Grid, units: Sequence[float] = ()
    ) -> None:
        """`units` are the usual sizes of the fields after x, y and z. Any left out is 1."""
        super().__init__()
        # In metres, x and y would drown the offsets, which are hundreds of times smaller, and
        # training would begin by undoing that. The layer can express the same functions either way.
        (rows, columns), (dx, dy, _) = grid.shape, grid.cell
        fields = [columns * dx / 2, rows * dy / 2, 1.0, *units, *[1.0] * point_fields]
        units = fields[:point_fields] + [dx, dy, 1.0] * 2
        later = ([1.0] * 2 * width for width in channels)
        self.layers = nn.ModuleList(map(PointLayer, [units, *later], channels))
        self.shape, self.out_channels = grid.shape, channels[-1]

    def forward(self, cells: Tensor, features: Tensor, dtype: torch.dtype) -> Tensor:
        """The results of `group_points` -> (B, C, rows, columns) in `dtype`.

        The first layer always runs in float32: bfloat16 would round positions by up to 25 cm.
        """
        frames, cell_count = len(cells), len(cells) * math.prod(self.shape)
        cells, features = cells.ravel(), features.flatten(0, 1)
        with without_autocast(features):
            values = self.layers[0](features)
            for layer in self.layers[1:]:
                real = features[:, -1:].to(dtype)
                # Padding reads scattered rows, so that its zero gradients do not queue for one.
                scattered = torch.arange(len(cells), device=cells.device) % cell_count
                pooled = pool_max(values.to(features.dtype), cells, cell_count)
                shared = pooled.index_select(0, torch.where(cells >= 0, cells, scattered))
                # Eight more channels keep the rows aligned for tensor cores.
                parts = (
                    values.to(dtype).relu(),
                    shared.to(dtype) * real,
                    functional.pad(real, (0, 7)),
                )
                values = layer(torch.cat(parts, dim=1))
        pillars = pool_max(values.to(dtype), cells, cell_count)
        return pillars.view(frames, *self.shape, -1).permute(0, 3, 1, 2)


class Neck(nn.Module):
    """Blocks at growing strides, each resampled to `stride`, and concatenated."""

    def __init__(self, inputs: int, config: NeckConfig, stride: int) -> None:
        super().__init__()
        self.blocks, self.resamplers = nn.ModuleList(), nn.ModuleList()
        self.out_channels = len(config.channels) * config.resampled_channels

        def layer(inputs: int, outputs: int, kernel: int, step: int, up: bool = False) -> ConvNorm:
            return ConvNorm(inputs, outputs, kernel, step, up=up, eps=_EPS, momentum=_MOMENTUM)

        reached, widths = 1, pairwise((inputs, *config.channels))
        for (before, width), step, depth in zip(widths, config.strides, config.depths, strict=True):
            body = (layer(width, width, 3, 1) for _ in range(depth))
            self.blocks.append(nn.Sequential(layer(before, width, 3, step), *body))
            reached *= step
            factor = max(reached, stride) // min(reached, stride)
            resampler = layer(width, config.resampled_channels, factor, factor, reached > stride)
            self.resamplers.append(resampler)

    def forward(self, x: Tensor) -> Tensor:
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
        groups, classes = len(group_sizes), sum(group_sizes)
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
        weight = self.heat.weight[:, None] * self.membership[:, :, None, None, None]
        weight = weight.flatten(1, 2).to(hidden.dtype, memory_format=torch.channels_last)
        logits = functional.conv2d(hidden, weight, padding=1)
        assert self.heat.bias is not None
        return logits.contiguous() + self.heat.bias[:, None, None], shared


def group_membership(group_sizes: Sequence[int]) -> Tensor:
    """(classes, groups): 1 where a class belongs to a group. Classes are numbered by group."""
    return torch.eye(len(group_sizes)).repeat_interleave(torch.tensor(group_sizes), dim=0)
