"""CenterPoint from points to boxes, on tensors alone."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from boxwright.detectors.centerpoint.batches import capacity_of
from boxwright.engine.inference.network import Network
from boxwright.layouts import open_dataset
from boxwright.layouts.kitti.simulated import simulate_kitti
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint


class LidarNetwork(Network):
    inputs = ("points",)
    dynamic_axes = {"points": 1}  # noqa: RUF012

    def __init__(
        self,
        model: CenterPoint,
        fields: Sequence[str],
        dtype: torch.dtype,
        flip: FlipTest | None = None,
    ) -> None:
        super().__init__(model, dtype)
        self.flip = flip
        self.fields = fields
        self.why_not_exported = model.encoder.why_not_exported

    def example_inputs(self, seed: int, cameras: int) -> list[Tensor]:
        return [example_scan(self.model.config, len(self.fields), seed)[None]]

    def forward(self, points: Tensor, *capacity: Tensor) -> Sequence[Tensor]:
        """With `capacity_inputs`, a further last output says whether they sufficed."""
        if self.fields[-1] == "age":
            # A raw scan has the beam's number there. The ages of merged sweeps are never all
            # whole numbers, unless they are all 0.
            ages = points[..., -1:]
            points = torch.cat([points[..., :-1], ages * (ages > ages.floor()).any()], -1)
        if not capacity:
            return tuple(self.model(points, self.dtype, None, self.flip))
        fits = points.new_empty(1, dtype=torch.bool)
        return *self.model(points, self.dtype, capacity_of(capacity, fits), self.flip), fits


def example_scan(config: CenterPointConfig, fields: int, seed: int) -> Tensor:
    """A simulated street, with a haze of points over the whole range and a few of padding."""
    with TemporaryDirectory() as folder:
        simulate_kitti(Path(folder), 0, 1, seed, images=False)
        street = torch.tensor(open_dataset(folder)[0].points)
    random = torch.Generator().manual_seed(seed)
    low, high = torch.tensor(config.point_range).chunk(2)
    count = len(street) + np.prod(config.map_grid.shape).item() // 2
    points = torch.rand(count, fields, generator=random)
    points[:, 2] = (low[2] + high[2]) / 2 + 2 * points[:, 2] - 1
    points[:, :2] = low[:2] + (high - low)[:2] * points[:, :2]
    points[: len(street), :4] = street[:, :fields]
    points[:, 3:] *= torch.tensor(config.point_units(fields)[3:])
    points[-9:] = torch.nan
    return points
