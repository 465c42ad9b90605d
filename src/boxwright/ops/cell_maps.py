"""Feature maps on a CPU as rows and an index, so that cells can be left out or share a row."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from boxwright.geometry import Array
from boxwright.ops import workspace
from boxwright.ops.cpu.cells import cover_cells, list_inputs, number_cells, reach_cells

Pair = tuple[int, int]  # down, and across
Shape = tuple[int, int, int]  # frames, rows, columns


class CellMap(NamedTuple):
    rows: Tensor  # (N, C)
    row_of: Array  # (frames, H, W) int32: each cell's row, or -1 for zeros

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """A (B, C, H, W) map, which is not copied if it is channels-last."""
        cells = channels_last(x).permute(0, 2, 3, 1)
        return cls(cells.flatten(0, 2), in_order(shape_of(x)))

    @classmethod
    def without_zeros(cls, x: Tensor) -> Self:
        """As `of`, but cells that are 0 in every channel have no row."""
        rows, row_of = cls.of(x)
        return cls(rows, np.where(rows.any(1).numpy().reshape(row_of.shape), row_of, -1))

    @property
    def shape(self) -> Shape:
        frames, rows, columns = self.row_of.shape
        return frames, rows, columns

    def tensor(self) -> Tensor:
        """(B, C, H, W), channels-last. Each cell must have a row."""
        out = workspace.empty(self.rows, (self.row_of.size, self.rows.shape[1]))
        torch.index_select(self.rows, 0, torch.from_numpy(self.row_of).ravel(), out=out)
        return as_map(out, self.shape)


def empty_map(like: Tensor, shape: Sequence[int]) -> Tensor:
    """(B, C, H, W), channels-last."""
    frames, channels, rows, columns = shape
    return workspace.empty(like, (frames, rows, columns, channels), axes=(0, 3, 1, 2))


def channels_last(x: Tensor) -> Tensor:
    is_already = x.is_contiguous(memory_format=torch.channels_last)
    return x if is_already else empty_map(x, x.shape).copy_(x)


def shape_of(x: Tensor) -> Shape:
    frames, _, rows, columns = x.shape
    return frames, rows, columns


def rows_of(x: Tensor) -> Array:
    """`CellMap.of(x).rows`, for a kernel."""
    return (
        channels_last(x.detach() if x.requires_grad else x)
        .numpy()
        .transpose(0, 2, 3, 1)
        .reshape(-1, x.shape[1])
    )


def as_map(rows: Tensor, shape: Shape) -> Tensor:
    return rows.view(*shape, rows.shape[1]).permute(0, 3, 1, 2)


@workspace.cached
def in_order(shape: Shape) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


@workspace.cached
def no_rows(shape: Pair) -> Array:
    return np.full(shape, -1, np.int32)


def numbered(wanted: Array, others: Array | None = None, first: int = 0) -> tuple[Array, int]:
    """A row for each wanted cell, from `first` on in reading order, and how many rows that makes.

    The other cells have what `others` (H, W) has, or -1.
    """
    row_of = np.empty(wanted.shape, np.int32)
    others = no_rows(wanted.shape[1:]) if others is None else others
    return row_of, number_cells(wanted, others, first, row_of)


def occupied_cells(cells: Array, shape: Shape) -> tuple[Array, int, Array]:
    """`numbered` for these flat cells, of which -1 is none, and the row that each of them has."""
    marks = np.zeros(math.prod(shape) + 1, bool)
    marks[cells] = True
    row_of, count = numbered(marks[:-1].reshape(shape))
    return row_of, count, np.where(cells >= 0, row_of.take(cells), -1)


def tiles_over(wanted: Array) -> Array:
    """(T, 3): the frame, top and left of 4×4 tiles that cover the wanted cells, none twice."""
    frames, rows, columns = wanted.shape
    tiles = np.empty((frames * -(-rows // 4) * -(-columns // 4), 3), np.int32)
    return tiles[: cover_cells(wanted, tiles)]


@workspace.cached
def every_tile(shape: Shape) -> Array:
    return tiles_over(np.ones(shape, bool))


class Footprint(NamedTuple):
    """Which cells each output of a convolution reads."""

    kernel: Pair
    stride: Pair
    padding: Pair

    def shape_after(self, shape: Shape) -> Shape:
        (height, width), (down, across), (above, before) = self
        frames, rows, columns = shape
        return (
            frames,
            (rows + 2 * above - height) // down + 1,
            (columns + 2 * before - width) // across + 1,
        )

    def reached(self, marked: Array) -> Array:
        """(frames, H, W) -> which outputs read a marked cell."""
        out = np.empty(self.shape_after(marked.shape), bool)
        reach_cells(marked, *self.kernel, *self.stride, *self.padding, out)
        return out

    def table(self, row_of: Array, wanted: Array | None = None) -> Array:
        """(taps, outputs): the rows that all outputs read, or the wanted ones, in reading order."""
        wanted = np.ones(self.shape_after(row_of.shape), bool) if wanted is None else wanted
        table = np.empty((math.prod(self.kernel), np.count_nonzero(wanted)), np.int32)
        list_inputs(row_of, wanted, *self.kernel, *self.stride, *self.padding, table)
        return table


SAME_SIZE = Footprint((3, 3), (1, 1), (1, 1))


@workspace.cached
def whole_table(footprint: Footprint, shape: Shape) -> Array:
    return footprint.table(in_order(shape))
