"""Grouping points into pillars and pooling over them, with no sort and no cap on points."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.geometry import Grid
from boxwright.ops import dispatch, workspace
from boxwright.ops.dispatch import exportable, run


@exportable
def group_points(points: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """(B, N, F) float32 points -> cells (B, N) and features (B, N, F + 7).

    A cell is an index into the flattened (B, rows, columns) grid. The features are the point's
    fields, its xyz offsets from the pillar's mean point and from the pillar's centre, and a 1.
    A point outside the grid or with a non-finite field has cell -1 and features 0, so NaN rows
    serve as padding.
    """
    frames, count, fields = points.shape
    cells = workspace.empty(points, (frames, count), torch.int32)
    features = workspace.empty(points, (frames, count, fields + 7))
    arguments = points.contiguous(), grid.low, grid.cell, *grid.shape
    run("group_points", *arguments, cells, features, writes=2)
    return cells, features


@exportable
def pool_max(values: Tensor, cells: Tensor, cell_count: int) -> Tensor:
    """(N, C) values and (N,) cells -> (cell_count, C): the maximum of ReLU(values) in each cell.

    Empty cells are 0 and cell -1 is left out. Of equal maxima, the last point gets the gradient.
    """
    return _PoolMax.apply(values.contiguous(), cells, cell_count)


def _bits(values: Tensor) -> Tensor:
    # Positive floats order like their bit patterns, and negative ones read as negative integers.
    # So an integer maximum that starts from 0 is ReLU and pooling at once, for any float type.
    return values.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])


class _PoolMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, cells: Tensor, cell_count: int) -> Tensor:
        # A GPU has no 16-bit atomic maximum.
        widen = dispatch.uses_triton(values) and values.element_size() == 2
        shape = cell_count, values.shape[1]
        maxima = workspace.empty(_bits(values), shape, torch.int32 if widen else None).zero_()
        run("pool_max", _bits(values), cells, maxima)
        pooled = (maxima.short() if widen else maxima).view(values.dtype)
        ctx.save_for_backward(values, cells, pooled)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        values, cells, pooled = ctx.saved_tensors
        out = workspace.empty(values, values.shape)
        upstream = _bits(upstream.contiguous())
        run("pool_max_gradient", _bits(values), cells, _bits(pooled), upstream, _bits(out))
        return out, None, None
