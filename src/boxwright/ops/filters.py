"""A 2D convolution's weights in the forms that the CPU's kernels read, with no gradients."""

from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from boxwright.geometry import Array
from boxwright.ops import workspace
from boxwright.ops.cell_maps import (
    CellMap,
    Footprint,
    Pair,
    Shape,
    as_map,
    empty_map,
    every_tile,
    in_order,
    rows_of,
    shape_of,
    tiles_over,
    whole_table,
)
from boxwright.ops.cpu import winograd
from boxwright.ops.cpu.convolution import convolve_rows, in_strips
from boxwright.ops.cpu.lanes import ROWS, STRIP, WIDTH
from boxwright.ops.cpu.scratch import whole
from boxwright.ops.cpu.threads import thread_count

_TRANSFORM = torch.tensor(winograd.WEIGHT_TRANSFORM, dtype=torch.float32, device="cpu")
_CELLS_A_TILE = 6  # that take as long one by one as a tile does
_NO_CELLS = np.empty((1, 0, 0), np.int32)


class Filter:
    """`conv2d` with this (K, C, h, w) weight and bias, then any sum with a `skip`, and any ReLU."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        relu: bool = False,
    ) -> None:
        self.weight, self.relu = weight.detach().float(), relu
        self.outputs, channels, height, width = weight.shape
        self.bias = (
            np.zeros(self.outputs, np.float32)
            if bias is None
            else _array(bias.float().contiguous())
        )
        self.footprint = Footprint((height, width), stride, padding)
        self.tiles_well = self.footprint[:2] == ((3, 3), (1, 1)) and channels >= WIDTH

    def __call__(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """(B, C, H, W) -> (B, K, H', W'), channels-last."""
        cells, added = CellMap.of(x), None if skip is None else CellMap.of(skip)
        frames, *sides = shape = self.footprint.shape_after(cells.shape)
        result = empty_map(x, (frames, self.outputs, *sides))
        out = CellMap.of(result)
        if self.tiles_well:
            self.in_tiles(cells, every_tile(shape), added, out)
        elif x.shape[1] < 64 and self.footprint.kernel[1] > 1:
            self._by_lines(x, added, out)
        else:
            self._by_table(cells, whole_table(self.footprint, cells.shape), added, out.rows)
        return result

    def of_rows(self, x: Tensor, skip: CellMap | None = None) -> Tensor:
        """(N, C) -> (N, K), for a 1×1 kernel. `skip.row_of` has an entry for each row."""
        out, rows = workspace.empty(x, (len(x), self.outputs)), np.arange(len(x), dtype=np.int32)
        self._by_table(CellMap(x, rows), rows[None], skip, out)
        return out

    def fill(
        self, x: CellMap, wanted: Array, skip: CellMap | None, out: CellMap, first: int
    ) -> None:
        """Only the wanted cells of `out`, which have its rows from `first` on in reading order."""
        if self.tiles_well:
            tiles = tiles_over(wanted)
            if out.rows.shape[0] - first > _CELLS_A_TILE * len(tiles):
                return self.in_tiles(x, tiles, skip, out, first=first)
        skip = skip and skip._replace(row_of=skip.row_of[wanted])
        return self._by_table(x, self.footprint.table(x.row_of, wanted), skip, out.rows[first:])

    def in_tiles(
        self, x: CellMap, tiles: Array, skip: CellMap | None, out: CellMap, first: int = 0
    ) -> None:
        """Rows before `first` stay as they are."""
        rows = _array(x.rows)
        added, skips = (_array(skip.rows), skip.row_of) if skip else (rows, _NO_CELLS)
        winograd.convolve(
            rows, x.row_of, self.footprint.padding, self._transformed, self.bias,
            added, skips, self.relu, tiles, out.row_of, first, _array(out.rows),
        )  # fmt: skip

    def _by_table(
        self, x: CellMap, table: Array, skip: CellMap | None, out: Tensor, lines: bool = False
    ) -> None:
        rows = _array(x.rows)
        added, skips = (_array(skip.rows), skip.row_of) if skip else (rows, _NO_CELLS)
        convolve_rows(
            rows, self._lines if lines else self._taps, table, self.bias,
            added, skips.ravel(), self.relu, _array(out),
        )  # fmt: skip

    def _by_lines(self, x: Tensor, skip: CellMap | None, out: CellMap) -> None:
        """With few channels, each line of the kernel is one tap, whose cells lie side by side."""
        (height, width), stride, (above, before) = self.footprint
        frames, channels, rows, columns = x.shape
        shape = frames, rows + 2 * above, columns + 2 * before
        padded = workspace.empty(x, (in_order(shape).size, channels)).zero_()
        as_map(padded, shape)[:, :, above : above + rows, before : before + columns] = x
        table = _line_table(Footprint((height, width), stride, (0, 0)), shape)
        self._by_table(CellMap(padded, in_order(shape)), table, skip, out.rows, lines=True)

    @cached_property
    def _taps(self) -> Array:
        return in_strips(self.weight.permute(2, 3, 1, 0).flatten(0, 1).numpy())

    @cached_property
    def _lines(self) -> Array:
        return in_strips(self.weight.permute(2, 3, 1, 0).flatten(1, 2).numpy())

    @cached_property
    def _transformed(self) -> Array:
        taps = torch.from_numpy(in_strips(self.weight.permute(2, 3, 1, 0).flatten(0, 1).numpy()))
        out = workspace.empty(taps, (36, *taps.shape[1:]))
        return torch.mm(_TRANSFORM, taps.flatten(1), out=out.flatten(1)).view(out.shape).numpy()


@workspace.cached
def _line_table(footprint: Footprint, shape: Shape) -> Array:
    _, rows, columns = footprint.shape_after(shape)
    starts = Footprint((footprint.kernel[0], 1), footprint.stride, (0, 0)).table(in_order(shape))
    starts = starts.reshape(len(starts), shape[0], rows, -1)
    return starts[..., :columns].copy().reshape(len(starts), -1)


def weight_gradient(x: Tensor, upstream: Tensor, padding: Pair) -> Tensor:
    """(K, C, 3, 3), of a convolution at stride 1 with so many zeros above and before its input."""
    channels, outputs = x.shape[1], upstream.shape[1]
    inputs, gradients = rows_of(widened(x)), rows_of(widened(upstream))
    sides = whole(inputs.shape[1], ROWS), whole(gradients.shape[1], STRIP)
    tiles = every_tile(shape_of(upstream))
    sums = workspace.empty(x, (thread_count(len(tiles) // 32), 36, *sides))
    sources, targets = in_order(shape_of(x)), in_order(shape_of(upstream))
    winograd.correlate(inputs, sources, padding, gradients, targets, tiles, sums.numpy())
    taps = _backward_transform(len(sums)) @ sums.view(-1, sides[0] * sides[1])
    return taps.view(3, 3, *sides).permute(3, 2, 0, 1)[:outputs, :channels]


@cache
def _backward_transform(parts: int) -> Tensor:
    return _TRANSFORM.repeat(parts, 1).T


def widened(x: Tensor) -> Tensor:
    """A map or a weight with the channels that a tile needs at the least. The new ones are 0."""
    if x.shape[1] >= WIDTH:
        return x
    return functional.pad(x.permute(0, 2, 3, 1), (0, WIDTH - x.shape[1])).permute(0, 3, 1, 2)


def _array(values: Tensor) -> Array:
    return (values.detach() if values.requires_grad else values).numpy()
