"""A cap on the points in a cell, for weights that were trained with one."""

import torch
from torch import Tensor


def first_in_cell(cells: Tensor, cell_count: int, most: int) -> tuple[Tensor, Tensor]:
    """For (N,) cells, with -1 for none: which points are among their cell's first `most`, and
    which are in a cell that has fewer.

    Each round finds every cell's next point. Unlike a sort, that can be exported at any N.
    """
    count = cells.shape[0]
    order = torch.arange(count, device=cells.device)
    places = cells.long().clamp(min=0)
    last = torch.where(cells >= 0, -1, count)
    for _ in range(most):
        waiting = torch.where((order > last) & (cells >= 0), order, count)
        last = order.new_full((cell_count,), count).scatter_reduce(0, places, waiting, "amin")[
            places
        ]
    return (cells >= 0) & (order <= last), (cells >= 0) & (last == count)
