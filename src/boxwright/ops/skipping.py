"""Convolutions of bird's-eye maps that skip the cells which no point reaches.

Such a cell has the value that it has for an empty scan. Those are worked out once, and they are
few: they differ only near the border, and by their place under an enlarging layer.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from boxwright.geometry import Array
from boxwright.ops import workspace
from boxwright.ops.cell_maps import CellMap, no_rows, numbered
from boxwright.ops.filters import Filter


class ScanMap(NamedTuple):
    """A map whose rows start with those of the empty scan."""

    cells: CellMap
    reached: Array  # (frames, H, W): whether the cell has a row of its own
    blank: Array  # (H, W): each cell's row for the empty scan

    @classmethod
    def of(cls, cells: CellMap) -> Self:
        """For an encoder's map, which is 0 where it has no row."""
        return cls(cells, cells.row_of >= 0, no_rows(cells.shape[1:]))


class SkippingConv:
    """One layer, whose inputs must always come from the same layers."""

    def __init__(self, own: Filter) -> None:
        self._filter = own
        self._blank: tuple[Array, Array] | None = None

    def __call__(self, x: ScanMap, skip: ScanMap | None = None) -> ScanMap:
        blank_rows, blank = self._blank = self._blank or self._for_empty_scan(x, skip)
        reached = self._filter.footprint.reached(x.reached)
        if skip:
            reached |= skip.reached
        row_of, count = numbered(reached, blank, len(blank_rows))
        out = CellMap(workspace.empty(x.cells.rows, (count, self._filter.outputs)), row_of)
        out.rows.numpy()[: len(blank_rows)] = blank_rows
        self._filter.fill(x.cells, reached, skip and skip.cells, out, len(blank_rows))
        return ScanMap(out, reached, blank)

    def _for_empty_scan(self, x: ScanMap, skip: ScanMap | None) -> tuple[Array, Array]:
        """Lines that read the same rows are alike, and so are such columns. One of each will do."""
        footprint = self._filter.footprint
        padded = np.pad(x.blank, [(side, side) for side in footprint.padding], constant_values=-1)
        sides = footprint.shape_after(x.cells.shape)[1:]
        added = skip.blank if skip else np.zeros(sides, np.int32)
        lines, columns = (
            _kinds(
                read[i * step : i * step + size].tobytes() + others[i].tobytes()
                for i in range(len(others))
            )
            for read, others, size, step in zip(
                (padded, padded.T), (added, added.T), *footprint[:2], strict=True
            )
        )
        wanted = np.zeros((1, *sides), bool)
        wanted[0][np.ix_(lines, columns)] = True
        chosen = on_demand(self._filter, _empty(x), wanted, skip and _empty(skip))
        return chosen.rows.numpy().copy(), chosen.row_of[0][np.ix_(lines, columns)]


class SkippingEnlargement:
    """A transposed convolution whose kernel is its stride, and ReLU. A cell gives several rows."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._factor = factor = weight.shape[2]
        wide = weight.permute(2, 3, 1, 0).flatten(0, 2)[..., None, None]
        self._wide = SkippingConv(Filter(wide, bias.repeat(factor**2), relu=True))
        self._blank: Array | None = None
        self._places = np.arange(factor**2, dtype=np.int32).reshape(factor, factor)

    def __call__(self, x: ScanMap) -> ScanMap:
        (rows, row_of), reached, blank = self._wide(x)
        factor = self._factor
        cells = CellMap(rows.view(-1, rows.shape[1] // factor**2), self._split(row_of))
        self._blank = self._split(blank) if self._blank is None else self._blank
        return ScanMap(cells, reached.repeat(factor, 2).repeat(factor, 1), self._blank)

    def _split(self, row_of: Array) -> Array:
        factor, columns = self._factor, row_of.shape[-1]
        lines = (row_of * factor**2).repeat(factor, -1)[..., None, :] + np.tile(
            self._places, columns
        )
        return lines.reshape(*row_of.shape[:-2], -1, columns * factor)


def on_demand(own: Filter, x: CellMap, wanted: Array, skip: CellMap | None = None) -> CellMap:
    """The filter's output with rows for the wanted cells alone."""
    row_of, count = numbered(wanted)
    out = CellMap(workspace.empty(x.rows, (count, own.outputs)), row_of)
    own.fill(x, wanted, skip, out, 0)
    return out


def _empty(x: ScanMap) -> CellMap:
    return CellMap(x.cells.rows, x.blank[None])


def _kinds(lines: Iterable[bytes]) -> list[int]:
    """For each line, the first one like it."""
    firsts: dict[bytes, int] = {}
    return [firsts.setdefault(line, place) for place, line in enumerate(lines)]
