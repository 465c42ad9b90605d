"""The voxel backbone: sparse 3D convolutions from points to a bird's-eye map at stride 8."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from boxwright.models.centerpoint.config import ENCODER_STRIDES, CenterPointConfig
from boxwright.models.centerpoint.network import EPS, MOMENTUM
from boxwright.models.layers import norm_as_affine, norm_relu_rows, without_autocast
from boxwright.models.lidar.encoder import BevEncoder, Capacity
from boxwright.ops import dispatch
from boxwright.ops.convolution import sparse_conv, sparse_conv_relu
from boxwright.ops.crowding import first_in_cell
from boxwright.ops.sites import Rulebook, Sites, Window, strided, submanifold
from boxwright.ops.voxels import voxelize

# The axes are y, x and z. Each window leads from one level of sites to the next.
_HALVE = Window((3, 3, 3), (2, 2, 2), (1, 1, 1))
WINDOWS = (_HALVE, _HALVE, _HALVE._replace(padding=(1, 1, 0)), Window((1, 1, 3), (1, 1, 2)))


class SparseLayer(nn.Module):
    """Sparse convolution, batch norm, an optional skip connection, and ReLU."""

    def __init__(self, inputs: int, outputs: int, taps: int = 27, bias: bool = False) -> None:
        super().__init__()
        bound = (taps * inputs) ** -0.5
        self.weight = nn.Parameter(torch.empty(taps, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.norm: nn.BatchNorm1d | None = nn.BatchNorm1d(outputs, EPS, MOMENTUM)

    def forward(self, x: Tensor, rulebook: Rulebook, skip: Tensor | None = None) -> Tensor:
        if self.norm is None:
            assert self.bias is not None
            return sparse_conv_relu(x, self.weight, rulebook, self.bias, skip)
        x = sparse_conv(x, self.weight, rulebook)
        return norm_relu_rows(self.norm, x, rulebook.outputs, self.bias, skip)

    def fold(self, dtype: torch.dtype) -> None:
        assert self.norm is not None
        scale, shift = norm_as_affine(self.norm, None, self.bias)
        self.weight, self.bias = (nn.Parameter(t, False) for t in (self.weight * scale, shift))
        self.norm = None


class VoxelBackbone(BevEncoder):
    """Each voxel starts as the mean of all its points.

    With a `capacity`, nothing waits for the host. `rows_needed` gives the least that will do.
    Without one, the rows are counted as they arise.
    """

    stride = ENCODER_STRIDES["voxels"]
    why_not_exported = (
        "a voxel model cannot be exported, since standard operators cannot build its neighbour "
        "tables at a practical cost. A pillar model can be."
    )
    units: Tensor

    def __init__(self, point_fields: int, config: CenterPointConfig) -> None:
        super().__init__(point_fields, config)
        channels = config.voxels.channels
        self.register_buffer("units", torch.tensor(config.point_units(point_fields)))
        taps = [27, *(math.prod(window.kernel) for window in WINDOWS)]
        widths = zip(pairwise((point_fields, *channels)), taps, strict=True)
        self.entries = nn.ModuleList(SparseLayer(*pair, count) for pair, count in widths)
        residual = config.voxels.residual
        depths = (4, 4, 4, 4) if residual else (1, 2, 2, 2)
        self.bodies = nn.ModuleList(
            nn.ModuleList(SparseLayer(width, width, bias=residual) for _ in range(depth))
            for width, depth in zip(channels, depths, strict=False)
        )
        shape = (1, *config.pillar_grid.shape, config.voxel_layers + 1)
        for window in WINDOWS:
            shape = window.shape_after(shape)
        self.out_channels = shape[3] * channels[-1]

    def forward(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None
    ) -> tuple[Tensor, Tensor]:
        """(B, N, F) -> the map (B, C, H, W) in `dtype`, and which frames have a point in range.

        The map's channels are each height's in turn. The first layer runs in float32, which
        positions need, and so do all on a CPU, whose kernel is written for it.
        """
        rows = capacity.rows if capacity else [None] * len(self.entries)
        sites, x, seen = _voxels(points, self.config, rows[0])
        sizes = [sites.size]
        with without_autocast(x):
            rulebook = submanifold(sites)
            x = self.entries[0](x / self.units, rulebook)
            x = x.to(dtype) if dispatch.uses_triton(x) else x
            for level, (window, body) in enumerate(zip(WINDOWS, self.bodies, strict=True)):
                x = self._body(body, x, submanifold(sites) if level else rulebook)  # type: ignore[arg-type]
                sites, rulebook = strided(sites, window, rows[level + 1], strict=False)
                x = self.entries[level + 1](x, rulebook)
                sizes.append(sites.size)
        if capacity:
            capacity.check(sizes)
        return sites.dense(x.to(dtype)).flatten(3).permute(0, 3, 1, 2), seen

    @staticmethod
    def rows_needed(points: Tensor, config: CenterPointConfig) -> list[int]:
        """Each level's voxels for these (B, N, F) points. It waits for their device."""
        sites = _voxels(points, config, None)[0]
        rows = [len(sites.keys)]
        for window in WINDOWS:
            sites, _ = strided(sites, window, linked=False)
            rows.append(len(sites.keys))
        return rows

    def _body(self, layers: Sequence[nn.Module], x: Tensor, rulebook: Rulebook) -> Tensor:
        skip = x
        for number, layer in enumerate(layers):
            closes_block = self.config.voxels.residual and number % 2
            x = layer(x, rulebook, skip if closes_block else None)
            skip = x if closes_block else skip
        return x


def _voxels(
    points: Tensor, config: CenterPointConfig, rows: int | None
) -> tuple[Sites, Tensor, Tensor]:
    size = config.pillar_size, config.pillar_size, config.voxels.height
    # The authors' grid has an empty layer on top, which the strided windows reach into.
    cut = partial(
        voxelize, point_range=config.point_range, size=size, rows=rows, spare_layers=1, strict=False
    )
    sites, means, owners = cut(points)
    if config.max_points:
        kept, _ = first_in_cell(owners.ravel(), len(means) + 1, config.max_points)
        # The first sites stay, since they also count any voxels that had no row.
        _, means, _ = cut(torch.where(kept.view(*owners.shape, 1), points, torch.nan))
    return sites, means, (owners >= 0).any(1)
