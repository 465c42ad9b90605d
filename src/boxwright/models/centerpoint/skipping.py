"""A frozen CenterPoint's neck and head on a CPU, computed only where points reach.

There is no dense canvas. Nor are the neck's outputs joined: the next layer reads each by itself,
where that one is reached, and adds the results.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boxwright.geometry import Array
from boxwright.models.centerpoint.network import CenterHead, Neck
from boxwright.models.sparse_branches import at_distinct_cells
from boxwright.ops.cell_maps import CellMap
from boxwright.ops.filters import Filter
from boxwright.ops.skipping import ScanMap, SkippingConv, SkippingEnlargement, on_demand

_SAME = (1, 1), (1, 1)  # the stride and padding that keep a map's size


class SkippingNeck:
    def __init__(self, neck: Neck) -> None:
        self._blocks = [[*map(_skipping, block.children())] for block in neck.blocks]
        self._resamplers = [_skipping(layer) for layer in neck.resamplers]

    def __call__(self, cells: CellMap) -> list[ScanMap]:
        """Each block's resampled output."""
        x, outputs = ScanMap.of(cells), []
        for block, resample in zip(self._blocks, self._resamplers, strict=True):
            for layer in block:
                x = layer(x)
            outputs.append(resample(x))
        return outputs


class SkippingHead:
    def __init__(self, head: CenterHead, parts: int) -> None:
        shared = head.shared.conv
        *earlier, last = shared.weight.chunk(parts, 1)
        filters = [Filter(weight, None, *_SAME) for weight in earlier]
        self._shared = [
            *map(SkippingConv, [*filters, Filter(last, shared.bias, *_SAME, relu=True)])
        ]
        self._hidden = _skipping(head.heat_hidden)
        self._heat = SkippingConv(Filter(head.heat_weight(), head.heat.bias, *_SAME))
        self._branches = [
            partial(_branch, Filter(first, shift, *_SAME, relu=True), Filter(last, bias, *_SAME))
            for first, shift, last, bias in head.boxes.by_group()
        ]

    def __call__(self, parts: Sequence[ScanMap]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The logits, and what gives the codes at (B, groups, K) flat cells."""
        shared = None
        for layer, part in zip(self._shared, parts, strict=True):
            shared = layer(part, shared)
        assert shared is not None
        logits = self._heat(self._hidden(shared)).cells.tensor()
        return logits.contiguous(), partial(at_distinct_cells, self._branches, shared.cells)


def _branch(first: Filter, last: Filter, shared: CellMap, around: Array, wanted: Array) -> CellMap:
    return on_demand(last, on_demand(first, shared, around), wanted)


def joined(parts: Sequence[ScanMap]) -> Tensor:
    """The neck's output as a dense map."""
    return torch.cat([part.cells.tensor() for part in parts], 1)


def _skipping(layer: Any) -> Callable[[ScanMap], ScanMap]:
    conv = layer.conv
    if conv.transposed:
        return SkippingEnlargement(conv.weight, conv.bias)
    return SkippingConv(Filter(conv.weight, conv.bias, conv.stride, conv.padding, relu=True))
