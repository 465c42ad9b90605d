"""Choosing the cells and tiles of a map that a convolution computes."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel


@kernel
def number_cells(wanted: Array, others: Array, first: int, index: Array) -> int:
    """Wanted cells get rows from `first` on, and the rest those of `others`. Returns the next."""
    for frame in range(wanted.shape[0]):
        for y in range(wanted.shape[1]):
            for x in range(wanted.shape[2]):
                index[frame, y, x] = first if wanted[frame, y, x] else others[y, x]
                first += wanted[frame, y, x]
    return first


@kernel
def cover_cells(wanted: Array, tiles: Array) -> int:
    """4×4 tiles over the wanted cells, each as far right in its band as can be. Counts them."""
    (frames, rows, columns), count = wanted.shape, 0
    for frame in range(frames):
        for top in range(0, rows, 4):
            covered = 0
            for x in range(columns):
                found = False
                for y in range(top, min(top + 4, rows) if x >= covered else top):
                    found |= wanted[frame, np.uint64(y), x]
                if found:
                    tiles[count, 0], tiles[count, 1], tiles[count, 2] = frame, top, x
                    count, covered = count + 1, x + 4
    return count


@kernel
def reverse_table(table: Array, out: Array) -> None:
    for tap in range(table.shape[0]):
        for row in range(table.shape[1]):
            if table[tap, row] >= 0:
                out[tap, np.uint64(table[tap, row])] = row


@kernel
def reach_cells(
    marked: Array,
    height: int,
    width: int,
    down: int,
    across: int,
    above: int,
    before: int,
    out: Array,
) -> None:
    """Which outputs of a convolution with this kernel, stride and padding read a marked cell."""
    frames, rows, columns = marked.shape
    band = np.empty(columns + 2 * before, np.bool_)
    for frame in range(frames):
        for y in range(out.shape[1]):
            for x in range(len(band)):
                band[x] = False
            for line in range(max(y * down - above, 0), min(y * down - above + height, rows)):
                for x in range(columns):
                    band[np.uint64(before + x)] |= marked[frame, np.uint64(line), x]
            for _ in range(1, width):
                for x in range(len(band) - 1):
                    band[x] |= band[x + 1]
            for x in range(out.shape[2]):
                out[frame, y, x] = band[np.uint64(x * across)]


@kernel
def list_inputs(
    row_of: Array, wanted: Array, height: int, width: int, down: int, across: int, above: int,
    before: int, table: Array,
) -> None:  # fmt: skip
    """The row that each wanted output reads at each tap."""
    rows, columns, count = np.uint64(row_of.shape[1]), np.uint64(row_of.shape[2]), 0
    for frame in range(wanted.shape[0]):
        for y in range(wanted.shape[1]):
            for x in range(wanted.shape[2]):
                for i in range(height * wanted[frame, y, x]):
                    for j in range(width):  # a negative place becomes too large
                        v, u = np.uint64(y * down - above + i), np.uint64(x * across - before + j)
                        row = row_of[frame, v, u] if v < rows and u < columns else -1
                        table[np.uint64(i * width + j), np.uint64(count)] = row
                count += wanted[frame, y, x]
