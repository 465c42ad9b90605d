"""Branches of 3×3 convolution, batch norm, ReLU and 3×3 convolution, computed only where read.

A detector reads its box regressions at a few hundred cells of a map with tens of thousands. The
hidden layer is needed everywhere only for its batch statistics, and those follow from the input's
autocorrelation, whose cost does not grow with the number of branches. Values, gradients and running
statistics are those of the dense branches.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.geometry import Array
from boxwright.models.layers import norm_as_affine, without_autocast
from boxwright.ops import workspace
from boxwright.ops.cell_maps import SAME_SIZE, CellMap
from boxwright.ops.conv2d import autocorrelation, conv_5x5, conv_at_cells
from boxwright.ops.dispatch import exportable

_Moments = tuple[Tensor, Tensor]
_Weights = tuple[Tensor, Tensor, Tensor, Tensor]
# From the features, and where its hidden layer and its output are wanted, to that output.
Branch = Callable[[CellMap, Array, Array], CellMap]


class SparseBranches(nn.Module):
    """For each of `groups` groups, one branch of `channels` hidden channels for each width.

    The last convolution's weights are multiplied by `gain`.
    """

    owner: Tensor
    lag: Tensor
    windows: Tensor

    def __init__(
        self, channels: int, groups: int, widths: Sequence[int], gain: float = 1.0
    ) -> None:
        super().__init__()
        self.gain = gain
        hidden = groups * len(widths) * channels
        outputs = sum(widths)
        deviation = (2 / (9 * channels)) ** 0.5  # Kaiming's
        # Kernels are stored as (output, tap, input), with the nine taps in reading order.
        self.hidden = nn.Parameter(torch.randn(hidden, 9, channels) * deviation)
        self.norm = nn.BatchNorm1d(hidden)
        self.weight = nn.Parameter(torch.randn(groups, outputs, 9, channels) * deviation)
        self.bias = nn.Parameter(torch.zeros(groups, outputs))
        owner = torch.eye(len(widths)).repeat_interleave(torch.tensor(widths), dim=0)
        self.register_buffer("owner", owner, persistent=False)  # (outputs, branches)
        taps = torch.arange(25).view(5, 5)[:3, :3].ravel()
        self.register_buffer("lag", (12 + taps - taps[:, None]).ravel(), persistent=False)
        self.register_buffer("windows", (taps + taps[:, None]).ravel(), persistent=False)

    def forward(self, features: Tensor, cells: Tensor) -> Tensor:
        """(B, C, H, W) features, (B, groups, K) flat cells -> (B, groups, K, outputs) float32."""
        (frames, groups, count), (_, channels, _, columns) = cells.shape, features.shape
        with without_autocast(features):
            moments = self._moments(features) if self.training else None
            if workspace.serves(features):
                layers = [partial(_learning_branch, *own) for own in self.by_group(moments)]
                return at_distinct_cells(layers, CellMap.of(features), cells)
            scale, shift = norm_as_affine(self.norm, moments)
            weight = (self.hidden * scale[:, None, None]).to(features.dtype)

            cells = cells.transpose(0, 1)
            patches, inside = _patches(features, cells // columns, cells % columns, 2)
            windows = patches.view(-1, 25, channels).index_select(1, self.windows)
            hidden = grouped_layer(
                windows.reshape(groups, -1, 9 * channels),
                weight.view(groups, -1, 9 * channels),
                shift.to(features.dtype).view(groups, -1),
            )
            # The second convolution sees zeros beyond the border. This product also widens.
            hidden = hidden * inside[..., 1:4, 1:4].reshape(groups, -1, 1).to(self.weight.dtype)
            last = (self.weight[:, :, :, None] * self.owner[:, None, :, None]).flatten(2)
            hidden = hidden.view(groups, frames * count, last.shape[2])
            out = torch.baddbmm(self.bias[:, None], hidden, last.mT, alpha=self.gain)
        return out.view(groups, frames, count, self.bias.shape[1]).transpose(0, 1)

    def dense(self, features: Tensor) -> Tensor:
        """(B, groups × outputs, H, W): every cell, with the running statistics."""
        first, shift, last, bias = self._convolutions(None)
        hidden = functional.conv2d(features, first, shift, padding=1).relu()
        return functional.conv2d(hidden, last, bias, padding=1, groups=len(self.bias))

    def by_group(self, moments: _Moments | None = None) -> Iterable[_Weights]:
        """Each group's two `conv2d` weights, each followed by its bias."""
        return zip(*(t.chunk(len(self.bias)) for t in self._convolutions(moments)), strict=True)

    def _convolutions(self, moments: _Moments | None) -> _Weights:
        scale, shift = norm_as_affine(self.norm, moments)
        last = (self.weight[:, :, :, None] * self.owner[:, None, :, None]).flatten(3).flatten(0, 1)
        first, last = (
            weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
            for weight in (self.hidden * scale[:, None, None], self.gain * last)
        )
        return first, shift, last, self.bias.ravel()

    def _moments(self, features: Tensor) -> _Moments:
        """Count, sum and sum of squares of the first convolution's output over the whole map."""
        frames, channels, rows, columns = features.shape
        weight = self.hidden.flatten(1)
        # Taken over the map and the ring of cells just outside it, every tap meets every cell.
        sums, lags = _Autocorrelation.apply(features)
        pairs = lags.flatten(2).index_select(2, self.lag).view(channels, channels, 9, 9)
        gram = pairs.permute(2, 0, 3, 1).reshape(9 * channels, 9 * channels)
        # The ring's share is then computed directly, and taken off.
        down = torch.arange(rows, device=features.device)
        across = torch.arange(-1, columns + 1, device=features.device)
        ring_y = torch.cat([across * 0 - 1, across * 0 + rows, down, down]).expand(frames, -1)
        ring_x = torch.cat([across, across, down * 0 - 1, down * 0 + columns]).expand(frames, -1)
        ring = _patches(features, ring_y, ring_x, 1)[0].view(-1, 9 * channels)
        ring = (ring @ weight.to(ring.dtype).T).to(weight.dtype)
        total = weight @ sums.repeat(9) - ring.sum(0)
        squares = (weight @ gram * weight).sum(1) - ring.square().sum(0)
        return total.new_full((), frames * rows * columns), torch.stack([total, squares])


def at_distinct_cells(branches: Sequence[Branch], features: CellMap, cells: Tensor) -> Tensor:
    """`SparseBranches.forward` on a CPU, where a cell that several read is computed once."""
    frames, codes = np.arange(len(cells))[:, None], []
    for branch, own in zip(branches, cells.numpy().swapaxes(0, 1), strict=True):
        wanted = np.zeros(features.shape, bool)
        wanted.reshape(len(cells), -1)[frames, own] = True
        rows, row_of = branch(features, SAME_SIZE.reached(wanted), wanted)
        places = torch.from_numpy(row_of.reshape(len(cells), -1)[frames, own])
        codes.append(rows.index_select(0, places.ravel()).view(*own.shape, rows.shape[1]))
    return torch.stack(codes, 1)


def _learning_branch(
    first: Tensor, shift: Tensor, last: Tensor, bias: Tensor,
    features: CellMap, around: Array, wanted: Array,
) -> CellMap:  # fmt: skip
    rows, row_of = conv_at_cells(features, first, shift, around)
    return conv_at_cells(CellMap(rows.relu_(), row_of), last, bias, wanted)


@exportable
def grouped_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer and ReLU for each group: (G, N, C), (G, K, C), (G, K) -> (G, N, K)."""
    return torch.baddbmm(bias[:, None], x, weight.mT).relu_()


def _patches(features: Tensor, y: Tensor, x: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The squares around (..., B, K) cells, as (..., B, K, side, side, C) with 0 off the map.

    Also returns which of their cells are on the map.
    """
    frames, channels, rows, columns = features.shape
    steps = torch.arange(-radius, radius + 1, device=y.device)
    y, x = y[..., None, None] + steps[:, None], x[..., None, None] + steps
    near_y, near_x = y.clamp(0, rows - 1), x.clamp(0, columns - 1)
    inside = (y == near_y) & (x == near_x)
    frame = torch.arange(frames, device=y.device).view(-1, 1, 1, 1)
    index = (frame * rows + near_y) * columns + near_x
    table = features.permute(0, 2, 3, 1).reshape(-1, channels)
    patches = table.index_select(0, index.ravel()).view(*index.shape, channels)
    return patches * inside[..., None], inside


class _Autocorrelation(torch.autograd.Function):
    """(B, C, H, W) -> the sum of x_i(p), (C,), and of x_i(p) x_j(p + lag), (C, C, 5, 5)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(features)
        x = features.to(torch.promote_types(features.dtype, torch.float32))
        return x.sum((0, 2, 3)), autocorrelation(x)

    @staticmethod
    def backward(ctx: Any, by_sums: Tensor, by_lags: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        kernel = by_lags + by_lags.transpose(0, 1).flip(2, 3)
        return conv_5x5(x, kernel.to(x.dtype), by_sums.to(x.dtype))
