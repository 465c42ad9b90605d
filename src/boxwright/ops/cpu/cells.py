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
