"""The active sites of a sparse 3D grid, and which of them a convolution connects.

A grid is one bit for each cell, with a running count for each word. A site's row is the number of
bits before its own, so rows are in the grid's order and finding one takes two reads. There is no
hash table and no sort, and the result does not depend on the order of the input.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from boxwright.errors import require
from boxwright.ops.dispatch import run

Triple = tuple[int, int, int]
Shape = tuple[int, int, int, int]  # frames, then the three axes

_MAX_CELLS = 2**36  # in all frames: 16 GiB of bits and counts


class Window(NamedTuple):
    """A convolution's kernel size, stride and padding along each axis, as `conv3d` has them."""

    kernel: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)

    def shape_after(self, shape: Shape) -> Shape:
        a, b, c = ((n + 2 * p - k) // s + 1 for n, k, s, p in zip(shape[1:], *self, strict=True))
        require(min(a, b, c) > 0, f"a kernel of {self.kernel} does not fit a grid of {shape[1:]}")
        return shape[0], a, b, c


class Rulebook(NamedTuple):
    """The neighbour table of a convolution. Layers with the same sites and window can share it."""

    sources: Tensor  # (taps, outputs): the input row that each output reads, or -1
    targets: Tensor | None  # (taps, inputs): the reverse; None where that is `sources` flipped
    inputs: Tensor  # how many input rows are real
    outputs: Tensor


class Sites(NamedTuple):
    shape: Shape
    keys: Tensor  # (rows,) flat cell numbers, rising, and then -1 for padding
    bits: Tensor
    ranks: Tensor  # the bits set in each word and all before it

    @classmethod
    def at(cls, coordinates: Tensor, shape: Shape) -> tuple[Self, Tensor]:
        """The sites at (N, 4) coordinates, frame first, and the row of each coordinate."""
        require(coordinates.shape[1:] == (4,), "coordinates must have shape (N, 4), frame first")
        keys = coordinates.new_zeros(len(coordinates), dtype=torch.int64)
        for places, size in zip(coordinates.unbind(1), shape, strict=True):
            require(((places >= 0) & (places < size)).all(), f"a coordinate is outside {shape}")
            keys = keys * size + places
        return cls.holding(keys, shape)

    @classmethod
    def holding(
        cls, keys: Tensor, shape: Shape, rows: int | None = None, strict: bool = True
    ) -> tuple[Self, Tensor]:
        """As `at`, for flat cell numbers. A key of -1 gets the row -1."""
        sites = cls(*_reach(keys, shape, Window(), rows, strict))
        return sites, _link(keys, shape, Window(), sites, targets=True)[1][0].long()

    @property
    def size(self) -> Tensor:
        """How many rows are real, as a scalar on the device."""
        return self.ranks[-1]

    @property
    def coordinates(self) -> Tensor:
        """(rows, 4), frame first. Padding has -1."""
        places = torch.stack(torch.unravel_index(self.keys.clamp(min=0), self.shape), 1)
        return torch.where(self.keys[:, None] >= 0, places, -1)

    def dense(self, features: Tensor) -> Tensor:
        """(rows, C) -> (*shape, C), with 0 at the other cells."""
        cells = math.prod(self.shape)
        places = torch.where(self.keys >= 0, self.keys, cells)
        grid = features.new_zeros(cells + 1, features.shape[1]).index_copy_(0, places, features)
        return grid[:cells].view(*self.shape, features.shape[1])


def submanifold(sites: Sites, kernel: Triple = (3, 3, 3)) -> Rulebook:
    """The rulebook of a convolution whose outputs are its inputs' own sites."""
    require(all(size % 2 for size in kernel), f"a submanifold kernel must be odd, not {kernel}")
    window = Window(kernel, (1, 1, 1), (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2))
    sources = sites.keys.new_empty(math.prod(kernel), len(sites.keys), dtype=torch.int32)
    nothing = sources[:0]
    arguments = sites.keys, sites.shape, tuple(window), sites.shape, sites.bits, sites.ranks
    run("link_sites", *arguments, sites.keys[:0], nothing, sources, True, writes=3)
    return Rulebook(sources, None, sites.size, sites.size)


def strided(
    sites: Sites, window: Window, rows: int | None = None, linked: bool = True, strict: bool = True
) -> tuple[Sites, Rulebook]:
    """The outputs whose window covers a site, and their rulebook, which is empty unless `linked`.

    With `rows`, the result is padded to that many, which must suffice. Without, the host waits
    for the count. With `strict` off, the sites that do not fit are left out, and the caller must
    compare the result's `size` with `rows`.
    """
    reached = Sites(*_reach(sites.keys, sites.shape, window, rows, strict))
    tables = _link(sites.keys, sites.shape, window, reached, linked, linked)
    return reached, Rulebook(*tables, sites.size, reached.size)


def _reach(
    keys: Tensor, shape: Shape, window: Window, rows: int | None, strict: bool
) -> tuple[Shape, Tensor, Tensor, Tensor]:
    """The fields of the outputs' `Sites`, whose keys `_link` then fills in."""
    after = window.shape_after(shape)
    require(math.prod(after) <= _MAX_CELLS, f"a grid of {after} has over {_MAX_CELLS:,} cells")
    bits = keys.new_zeros(math.prod(after) // 32 + 1, dtype=torch.int32)
    ranks = torch.empty_like(bits)
    run("mark_sites", keys, shape, tuple(window), after, bits)
    run("rank_sites", bits, ranks)
    if rows is None:
        rows = int(ranks[-1])
    elif strict:
        torch._assert_async(ranks[-1] <= rows, "there are more active sites than rows for them")
    return after, keys.new_full((rows,), -1), bits, ranks


def _link(
    keys: Tensor,
    shape: Shape,
    window: Window,
    to: Sites,
    sources: bool = False,
    targets: bool = False,
) -> tuple[Tensor, Tensor]:
    """Fills in `to.keys`, and returns the two tables. One that is not asked for has no taps."""
    taps = math.prod(window.kernel)
    forward = keys.new_full((taps * sources, len(to.keys)), -1, dtype=torch.int32)
    backward = keys.new_empty(taps * targets, len(keys), dtype=torch.int32)
    arguments = keys, shape, tuple(window), to.shape, to.bits, to.ranks
    run("link_sites", *arguments, to.keys, forward, backward, False, writes=3)
    return forward, backward
