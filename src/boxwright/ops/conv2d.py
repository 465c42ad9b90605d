"""Dense 2D convolution, by Boxwright's CPU kernels where they are faster and else by PyTorch's.

The choice follows from shapes, types and the processor's instructions, so runs repeat exactly.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from boxwright.geometry import Array
from boxwright.ops import workspace
from boxwright.ops.cell_maps import (
    SAME_SIZE,
    CellMap,
    Footprint,
    Pair,
    Shape,
    as_map,
    channels_last,
    every_tile,
    numbered,
    shape_of,
    whole_table,
)
from boxwright.ops.convolution import sparse_conv
from boxwright.ops.cpu.cells import reverse_table
from boxwright.ops.cpu.lanes import WIDTH
from boxwright.ops.filters import Filter, weight_gradient, widened
from boxwright.ops.sites import Rulebook

Sides = int | Sequence[int]

# Below these, PyTorch's is the faster on a Zen 3: tiles to share transformed weights in training,
# and multiplications to make up for a call from Python.
_LEAST_TILES, _LEAST_WORK = 64, 1 << 25
_HAS_SLOW_GRADIENTS = WIDTH == 8  # PyTorch's then take several times its forward pass


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    *,
    skip: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """PyTorch's, and then any sum with `skip`, and any ReLU."""
    x = input
    is_plain = groups == 1 and pair(dilation) == (1, 1) and not isinstance(padding, str)
    is_usual = is_plain and weight.ndim == 4 and (bias is None or bias.shape == weight.shape[:1])
    footprint = _footprint(weight, stride, padding) if is_usual and workspace.serves(x) else None
    if footprint is None or not _is_ours(x, weight, footprint):
        x = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
    elif torch.is_grad_enabled():
        x = _learning(x, weight, bias, footprint)
    else:
        frames, *sides = footprint.shape_after(shape_of(x))
        fuses = skip is None or (skip.shape, skip.dtype) == ((frames, len(weight), *sides), x.dtype)
        settings = *footprint[1:], relu and fuses
        own = workspace.kept(partial(Filter, weight, bias, *settings), weight, bias, settings)
        if fuses:
            return own(x, skip)
        x = own(x)
    x = x if skip is None else x + skip
    return x.relu_() if relu else x


def pair(sides: Any) -> Pair:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


def _footprint(weight: Tensor, stride: Any, padding: Any) -> Footprint:
    return Footprint((weight.shape[2], weight.shape[3]), pair(stride), pair(padding))


def _is_ours(x: Tensor, weight: Tensor, footprint: Footprint) -> bool:
    # The kernels check no bounds, so PyTorch is left to say what does not fit.
    if (x.ndim, weight.dtype) != (4, x.dtype) or x.shape[1] != weight.shape[1]:
        return False
    shape, (outputs, channels, height, width) = footprint.shape_after(shape_of(x)), weight.shape
    cells = math.prod(shape) * (min(*shape, *weight.shape) > 0)
    if cells and channels < 8 and (height, width) == (1, 1) != footprint.stride:
        return True  # with AVX2, PyTorch's gradient of this ends in a segmentation fault
    if cells * max(outputs, WIDTH) * channels * height * width <= _LEAST_WORK:
        return False
    if not torch.is_grad_enabled():
        return True
    if footprint == SAME_SIZE:
        is_wide = channels >= WIDTH and (outputs >= 8 or _HAS_SLOW_GRADIENTS)
        return is_wide and cells >= 16 * _LEAST_TILES
    return _HAS_SLOW_GRADIENTS and channels >= 16 and min(*footprint.stride, height, width) > 1


def _learning(x: Tensor, weight: Tensor, bias: Tensor | None, footprint: Footprint) -> Tensor:
    if footprint == SAME_SIZE:
        return _Tiled.apply(channels_last(x), weight, bias)
    out = _by_rulebook(CellMap.of(x).rows, weight, _whole_rulebook(footprint, shape_of(x)))
    return as_map(out if bias is None else out.add_(bias), footprint.shape_after(shape_of(x)))


class _Tiled(torch.autograd.Function):
    """3×3 at stride 1, keeping the size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return Filter(weight, bias, padding=(1, 1))(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        upstream = channels_last(widened(upstream))
        reverse = widened(weight.flip(2, 3).transpose(0, 1))
        return (
            Filter(reverse, padding=(1, 1))(upstream) if needed[0] else None,
            weight_gradient(x, upstream, (1, 1))[: len(weight)] if needed[1] else None,
            CellMap.of(upstream).rows.sum(0)[: len(weight)] if needed[2] else None,
        )


def conv_of_cells(x: CellMap, weight: Tensor, stride: Sides, padding: Sides) -> Tensor:
    """`conv2d` of a map whose cells have a row each or none. It takes no time for the latter."""
    footprint = _footprint(weight, stride, padding)
    links = _rulebook(footprint.table(x.row_of), len(x.rows))
    return as_map(_by_rulebook(x.rows, weight, links), footprint.shape_after(x.shape))


def conv_at_cells(x: CellMap, weight: Tensor, bias: Tensor, wanted: Array) -> CellMap:
    """A 3×3 `conv2d` that keeps the size, with rows for the wanted cells alone."""
    links = _rulebook(SAME_SIZE.table(x.row_of, wanted), len(x.rows))
    return CellMap(_by_rulebook(x.rows, weight, links) + bias, numbered(wanted)[0])


def conv_enlarging(x: Tensor, weight: Tensor) -> Tensor:
    """`conv_transpose2d` with a square kernel that is its stride."""
    (frames, _, rows, columns), factor = x.shape, weight.shape[2]
    if not (_HAS_SLOW_GRADIENTS and workspace.serves(x)):
        return functional.conv_transpose2d(x, weight, None, factor)
    shape = frames, rows * factor, columns * factor
    shrinking = _whole_rulebook(_footprint(weight, factor, 0), shape)
    assert shrinking.targets is not None
    links = Rulebook(shrinking.targets, shrinking.sources, shrinking.outputs, shrinking.inputs)
    return as_map(_by_rulebook(CellMap.of(x).rows, weight.transpose(0, 1), links), shape)


def _by_rulebook(rows: Tensor, weight: Tensor, links: Rulebook) -> Tensor:
    return sparse_conv(rows, weight.flatten(2).permute(2, 1, 0), links)


def _rulebook(table: Array, inputs: int) -> Rulebook:
    reverse = np.full((len(table), inputs), -1, np.int32)
    reverse_table(table, reverse)
    return Rulebook(*map(torch.as_tensor, (table, reverse, inputs, table.shape[1])))


@workspace.cached
def _whole_rulebook(footprint: Footprint, shape: Shape) -> Rulebook:
    return _rulebook(whole_table(footprint, shape), shape[0] * shape[1] * shape[2])


def autocorrelation(x: Tensor) -> Tensor:
    """(B, C, H, W) -> the sum of x_i(p) x_j(p + lag), (C, C, 5, 5), without gradients."""
    if not workspace.serves(x):
        return conv2d_weight(x, (x.shape[1], x.shape[1], 5, 5), x, padding=2)
    leftward, rightward = weight_gradient(x, x, (0, 2)), weight_gradient(x, x, (0, 0))
    downward = torch.cat([leftward[..., :2], rightward], 3)
    return torch.cat([downward.transpose(0, 1).flip(2, 3)[:, :, :2], downward], 2)


def conv_5x5(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d` that keeps the size, without gradients. On a CPU, it is four 3×3 ones."""
    if not workspace.serves(x) or x.shape[1] < WIDTH:
        return torch.conv2d(x, weight, bias, padding=2)
    weight, cells, total = functional.pad(weight, (0, 1, 0, 1)), CellMap.of(x), None
    for top, left in product((0, 3), repeat=2):
        own = weight[:, :, top : top + 3, left : left + 3]
        part = Filter(own, None if total else bias, padding=(2 - top, 2 - left))
        out = cells._replace(rows=workspace.empty(x, (len(cells.rows), len(weight))))
        part.in_tiles(cells, every_tile(cells.shape), total, out)
        total = out
    return as_map(out.rows, cells.shape)
