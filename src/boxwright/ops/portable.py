"""The kernels that inference needs, as tensor code that exports to standard ONNX operators.

Inside `exporting()`, each takes the place of the operation with its name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.geometry import Grid
from boxwright.ops import dispatch
from boxwright.ops import formulas as _formulas

SURVIVORS = "boxwright", "Survivors"  # the one loop, which the exporter writes out itself

_XP = SimpleNamespace(
    minimum=torch.clamp_max, maximum=torch.clamp_min, abs=torch.abs, cos=torch.cos, sin=torch.sin
)
formulas = SimpleNamespace(
    **dispatch.formulas_for(_formulas, {"xp": _XP}, lambda function: function)
)


@contextmanager
def exporting(fixed_shapes: bool) -> Iterator[None]:
    """`fixed_shapes` suits TensorRT: no size depends on values, at the price of more arithmetic."""
    forms: dict[str, Callable[..., Any]]
    forms = {f.__name__: f for f in (group_points, pool_max, grouped_layer, aggregate, deform_conv)}
    forms |= {} if fixed_shapes else {"enlarged": enlarged}
    token = dispatch.STAND_INS.set(forms | {"suppress": partial(suppress, fixed_shapes)})
    try:
        yield
    finally:
        dispatch.STAND_INS.reset(token)


def group_points(points: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    # Each field is a row. ONNX Runtime is several times as slow along a short last axis, and would
    # undo a plain transposition.
    (rows, columns), frames = grid.shape, points.shape[0]
    fields = torch.stack([points[..., k].ravel() for k in range(points.shape[2])])
    low, size, counts = (
        points.new_tensor(values)[:, None] for values in (grid.low, grid.cell, (columns, rows, 1))
    )
    finite = fields.abs() < torch.inf
    fields = torch.where(finite, fields, 0)
    places = ((fields[:3] - low) / size).floor()
    real = torch.cat([finite, (places >= 0) & (places < counts)]).float().amin(0, keepdim=True)
    fields, places = fields * real, places.clamp(-1.0, float(rows + columns)) * real
    cells = (places[1].long() * columns + places[0].long()).view(frames, -1)
    cells = cells + torch.arange(frames)[:, None] * (rows * columns)
    from_centre = (fields[:3] - (low + (places + 0.5) * size)) * real
    terms = torch.cat([from_centre, real])
    index = cells.view(1, -1).expand(4, -1)
    sums = terms.new_zeros(4, frames * rows * columns).scatter_add(1, index, terms).gather(1, index)
    from_mean = (from_centre - sums[:3] / sums[3:].clamp(min=1)) * real
    features = torch.cat([fields, from_mean, from_centre, real]).T.unflatten(0, (frames, -1))
    return torch.where(real.view(frames, -1) > 0, cells, -1), features


def pool_max(values: Tensor, cells: Tensor, cell_count: int) -> Tensor:
    """Padding must have the value 0, as a point layer gives it."""
    index = cells.clamp(min=0).expand_as(values.T)
    maxima = values.new_zeros(values.shape[1], cell_count)
    return maxima.scatter_reduce(1, index, values.T, "amax").T


def grouped_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A product for each group, since only a plain matrix can be quantised by channel."""
    return torch.stack(
        [functional.linear(*own).relu() for own in zip(x, weight, bias, strict=True)]
    )


def suppress(
    fixed_shapes: bool,
    boxes: Tensor,
    valid: Tensor,
    limits: Tensor,
    keep: int,
    circle: bool = False,
) -> Tensor:
    """Marks each pair in which an earlier box clashes with a later one, and then finds the one
    set of boxes in which a box is kept exactly if no kept box marks it.
    """
    groups, count = valid.shape
    order = torch.arange(valid.shape[1])
    if fixed_shapes:
        kept = _survivors(boxes, valid, limits, circle, _every_pair)
    else:  # most candidates score too low in every group
        used = ((valid.float().amax(0) > 0) | (order < 2)).nonzero()[:, 0]
        torch._check(used.shape[0] >= 2)
        own = _survivors(boxes[:, used], valid[:, used], limits, circle, _near_pairs)
        kept = own.new_zeros(groups, count).scatter(1, used.expand(groups, -1), own)
    worth, places = (kept * (count - order)).topk(min(keep, count))
    return functional.pad(torch.where(worth > 0, places, -1), (0, max(keep - count, 0)), value=-1)


def _survivors(
    boxes: Tensor, valid: Tensor, limits: Tensor, circle: bool, clashes: Callable[..., Tensor]
) -> Tensor:
    x, y, _, length, width, _, yaw = boxes[..., :7].unbind(2)
    flat = formulas.make_box(x, y, 0 * x, (length, width, torch.ones_like(x)), yaw)
    order = torch.ones_like(x).cumsum(1)
    limits = limits[:, None, None]
    earlier = torch.where(valid, order, torch.inf)[:, :, None] < order[:, None]
    if circle:
        marks = (formulas.within(*_crossed(flat), limits) & earlier).float()
    else:
        marks = clashes(flat, earlier, limits)
    name = "::".join(SURVIVORS)
    start = valid.float()[:, None]
    kept = torch.onnx.ops.symbolic(
        name, (marks, start), dtype=x.dtype, shape=start.shape, version=1
    )
    return kept[:, 0]


def _crossed(flat: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [values[:, :, None] for values in flat], [values[:, None] for values in flat]


def _every_pair(flat: Sequence[Tensor], earlier: Tensor, limits: Tensor) -> Tensor:
    return ((formulas.iou(*_crossed(flat)) > limits) & earlier).float()


def _near_pairs(flat: Sequence[Tensor], earlier: Tensor, limits: Tensor) -> Tensor:
    count, reach = earlier.shape[1], (flat[3] * flat[3] + flat[4] * flat[4]).sqrt() / 2
    near = formulas.within(*_crossed(flat), reach[:, :, None] + reach[:, None]) & earlier
    pairs = near.ravel().nonzero()[:, 0]
    table = torch.stack(list(flat)).flatten(1)
    rows = pairs // count
    group = rows // count
    sides = (table.index_select(1, k).unbind() for k in (rows, pairs + (group - rows) * count))
    clashes = formulas.iou(*sides) > limits.ravel().index_select(0, group)
    return near.float().ravel().scatter(0, pairs, clashes.float()).view(near.shape)


def enlarged(x: Tensor, weight: Tensor, bias: Tensor, factor: int) -> Tensor:
    """As a 1×1 convolution and a shuffle. ONNX Runtime has no integer transposed convolution."""
    frames, inputs, rows, columns = x.shape
    kernel = weight.permute(2, 3, 1, 0).reshape(-1, inputs, 1, 1)
    x = functional.conv2d(x, kernel, torch.cat([bias] * factor**2)).relu().permute(0, 2, 3, 1)
    x = x.reshape(frames * rows, columns, factor, -1).transpose(1, 2)
    return x.reshape(frames, rows * factor, columns * factor, -1).permute(0, 3, 1, 2)


def aggregate(maps: Any, uv: Tensor, weights: Tensor) -> Tensor:
    (values, shapes), (frames, queries, points, cameras, _, groups) = maps, weights.shape
    weights = weights * ((uv > 0) & (uv < 1)).all(-1)[..., None, None]
    grid = (2 * uv.clamp(0, 1) - 1).permute(0, 3, 1, 2, 4).flatten(0, 1)
    levels = values.float().mT.flatten(0, 1).split([h * w for h, w in shapes], 2)
    total = []
    for level, shape, own in zip(levels, shapes, weights.unbind(4), strict=True):
        read = functional.grid_sample(level.unflatten(2, shape), grid, align_corners=False)
        read = read.view(frames, cameras, groups, -1, queries, points)
        total.append((read * own.permute(0, 3, 4, 1, 2)[:, :, :, None]).sum(5).sum(1))
    return torch.stack(total).sum(0).flatten(1, 2).mT


def deform_conv(x: Tensor, offsets: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    frames, channels, rows, columns = x.shape
    taps = torch.arange(9)[:, None, None]
    down, right = offsets.unflatten(1, (9, 2)).unbind(2)
    across = (right + (taps % 3 - 0.5) + torch.arange(columns)) * (2 / columns) - 1
    along = (down + (taps // 3 - 0.5) + torch.arange(rows)[:, None]) * (2 / rows) - 1
    grid = torch.stack([across, along], -1).flatten(1, 2)
    read = functional.grid_sample(x.float(), grid, align_corners=False)
    read = read.view(frames, channels, 9, rows, columns) * gates[:, None]
    return functional.conv2d(read.flatten(1, 2).to(x.dtype), weight.flatten(1)[..., None, None])
