"""The pillar encoder."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.network import EPS, MOMENTUM
from boxwright.models.layers import norm_as_affine, without_autocast
from boxwright.models.lidar.encoder import BevEncoder, Capacity
from boxwright.ops import workspace
from boxwright.ops.cell_maps import CellMap, occupied_cells
from boxwright.ops.crowding import first_in_cell
from boxwright.ops.filters import Filter
from boxwright.ops.pillars import group_points, pool_max


def grouped(points: Tensor, config: CenterPointConfig) -> tuple[Tensor, Tensor]:
    """`group_points`, with any cap that the recipe has on a pillar's points."""
    grid = config.pillar_grid
    cells, features = group_points(points, grid)
    if not config.max_points:
        return cells, features
    marks = first_in_cell(cells.ravel(), len(points) * math.prod(grid.shape), config.max_points)
    kept, roomy = (mark.view(cells.shape) for mark in marks)
    cells, features = group_points(torch.where(kept[..., None], points, torch.nan), grid)
    if not config.empty_slots:
        return cells, features
    # A pillar that is not full also gets points whose features are all 0.
    blanks = functional.pad(roomy[..., None].to(features.dtype), (features.shape[2] - 1, 0))
    return torch.cat([cells, torch.where(roomy, cells, -1)], 1), torch.cat([features, blanks], 1)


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
        self.norm = nn.BatchNorm1d(outputs, EPS, MOMENTUM)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The product has the type of `x`, and is then rounded to `dtype`."""
        inputs = len(self.units)
        # In chunks, the long sums over points run in parallel and are finished in float32.
        learning = self.training or self.linear.weight.requires_grad
        chunks = x.unflatten(0, (math.gcd(len(x), 128), -1)) if learning else x[None]
        gram = (chunks.mT @ chunks).sum(0, dtype=self.units.dtype) if self.training else None
        folded = self.folded(gram).to(x.dtype)
        folded = functional.pad(folded, (0, 0, 0, x.shape[1] - inputs - 1))
        if not learning or dtype in (None, x.dtype):
            return torch.bmm(chunks, folded.expand(len(chunks), -1, -1)).flatten(0, 1).to(dtype)
        # Whole, the float32 product and its gradient would be a small network's largest tensors.
        parts = (torch.bmm(part, folded.expand(len(part), -1, -1)) for part in chunks.chunk(4))
        return torch.cat([part.to(dtype) for part in parts]).flatten(0, 1)

    def folded(self, gram: Tensor | None = None) -> Tensor:
        """(inputs + 1, outputs), with the shift last. Training gives the input's second moments."""
        weight, inputs, moments = self.linear.weight / self.units, len(self.units), None
        if gram is not None:
            squares = (weight @ gram[:inputs, :inputs] * weight).sum(1)
            moments = gram[inputs, inputs], torch.stack([weight @ gram[inputs, :inputs], squares])
        scale, shift = norm_as_affine(self.norm, moments)
        return torch.cat([weight.T * scale, shift[None]])


class PillarEncoder(BevEncoder):
    """Point features -> a bird's-eye map. Every point counts, however full its pillar is."""

    def __init__(self, point_fields: int, config: CenterPointConfig) -> None:
        super().__init__(point_fields, config)
        grid, channels = config.pillar_grid, config.encoder_channels
        units = config.point_units(point_fields) + [*grid.cell[:2], 1.0] * 2
        later = ([1.0] * 2 * width for width in channels)
        self.layers = nn.ModuleList(map(PointLayer, [units, *later], channels))
        self.shape, self.out_channels = grid.shape, channels[-1]

    def forward(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None
    ) -> tuple[Tensor, Tensor]:
        cells, features = grouped(points, self.config)
        return self.scatter(cells, features, dtype), (cells >= 0).any(1)

    def occupied(self, points: Tensor, capacity: Capacity | None) -> tuple[CellMap, Tensor]:
        cells, features = grouped(points, self.config)
        row_of, count, pillars = occupied_cells(cells.numpy(), (len(cells), *self.shape))
        pool = self._pooled if torch.is_grad_enabled() or self.training else self._pooled_frozen
        rows = pool(torch.from_numpy(pillars).ravel(), features.flatten(0, 1), max(count, 1))
        return CellMap(rows, row_of), (cells >= 0).any(1)

    def scatter(self, cells: Tensor, features: Tensor, dtype: torch.dtype) -> Tensor:
        """The results of `group_points` -> (B, C, rows, columns) in `dtype`."""
        frames, cell_count = len(cells), len(cells) * math.prod(self.shape)
        pillars = self._pooled(cells.ravel(), features.flatten(0, 1), cell_count, dtype)
        return pillars.view(frames, *self.shape, -1).permute(0, 3, 1, 2)

    def _pooled(
        self, cells: Tensor, features: Tensor, cell_count: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """The first layer always runs in float32: bfloat16 would round positions by up to 25 cm."""
        with without_autocast(features):
            values = self.layers[0](features, dtype if len(self.layers) == 1 else None)
            for layer in self.layers[1:]:
                real = features[:, -1:].to(dtype)
                # Padding reads scattered rows, so that its zero gradients do not queue for one.
                scattered = torch.arange(cells.shape[0], device=cells.device) % cell_count
                pooled = pool_max(values.to(features.dtype), cells, cell_count)
                shared = pooled.index_select(0, torch.where(cells >= 0, cells, scattered))
                # Eight more channels keep the rows aligned for tensor cores.
                parts = (
                    values.to(dtype).relu(),
                    shared.to(dtype) * real,
                    functional.pad(real, (0, 7)),
                )
                values = layer(torch.cat(parts, dim=1))
        return pool_max(values.to(dtype), cells, cell_count)

    def _pooled_frozen(self, cells: Tensor, features: Tensor, cell_count: int) -> Tensor:
        """What a pillar's points share is multiplied once for them all."""
        first, *later = workspace.kept(self._filters, self)
        values = first[0].of_rows(features)
        pooled = pool_max(values, cells, cell_count)
        for own, shared in later:
            values = own.of_rows(values, CellMap(shared.of_rows(pooled), cells.numpy()))
            pooled = pool_max(values, cells, cell_count)
        return pooled

    def _filters(self) -> list[tuple[Filter, ...]]:
        layers: Any = self.layers
        first, *later = (layer.folded().T[..., None, None] for layer in layers)
        filters: list[tuple[Filter, ...]] = [(Filter(first, relu=True),)]
        for weight in later:
            own, shared = weight[:, :-1].chunk(2, 1)
            filters.append((Filter(own, relu=True), Filter(shared, weight[:, -1].ravel())))
        return filters
