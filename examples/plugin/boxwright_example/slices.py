"""An encoder: each pillar's highest point in a few slices of height, and one convolution."""

from typing import Annotated

import torch
from msgspec import Meta
from torch import nn

from boxwright.models.lidar.encoder import BevEncoder
from boxwright.ops.pillars import group_points, pool_max
from boxwright.settings import Settings


class SliceSettings(Settings, frozen=True):
    slices: Annotated[int, Meta(ge=1, le=64)] = 8
    channels: Annotated[int, Meta(ge=1, le=512)] = 32


class SliceEncoder(BevEncoder):
    settings_type = SliceSettings  # read from `model.encoder_settings`, as `self.settings`
    stride = 1

    def __init__(self, point_fields, config):
        super().__init__(point_fields, config)
        slices = self.settings.slices
        self.out_channels = self.settings.channels
        self.mix = nn.Sequential(
            nn.Conv2d(slices, self.out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(self.out_channels),
            nn.ReLU(),
        )
        low, high = config.point_range[2::3]
        self.thickness = (high - low) / slices
        self.register_buffer("floors", low + self.thickness * torch.arange(slices))

    def forward(self, points, dtype, capacity):
        # These two operations have fixed shapes, kernels for each device and an ONNX form.
        grid = self.config.pillar_grid
        cells, features = group_points(points, grid)
        heights = (features[..., 2:3] - self.floors) / self.thickness
        inside = (cells >= 0)[..., None] & (heights >= 0) & (heights < 1)
        values = torch.where(inside, 0.5 + heights / 2, 0)  # so that 0 means empty
        rows, columns = grid.shape
        tops = pool_max(values.flatten(0, 1), cells.flatten(), len(points) * rows * columns)
        maps = tops.view(len(points), rows, columns, -1).permute(0, 3, 1, 2)
        return self.mix(maps).to(dtype), (cells >= 0).any(1)
