"""Deformable aggregation: a weighted sum of image features sampled around each query."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.errors import require
from boxwright.ops import dispatch, workspace
from boxwright.ops.dispatch import exportable, run, working_type

Shapes = tuple[tuple[int, int], ...]


class Pyramid(NamedTuple):
    """Feature maps in the layout that `aggregate` reads. Build it once for several calls."""

    values: Tensor  # (B, cameras, the cells of all levels, C)
    shapes: Shapes  # each level's rows and columns

    @classmethod
    def of(cls, maps: Sequence[Tensor]) -> "Pyramid":
        """From one (B, cameras, C, H, W) tensor for each level."""
        require(
            maps and all(m.ndim == 5 and m.shape[:3] == maps[0].shape[:3] for m in maps),
            "each level must have shape (B, cameras, C, H, W), with the same B, cameras and C",
        )
        levels, out = [level.flatten(3).mT for level in maps], None
        if workspace.serves(maps[0]) and not torch.is_grad_enabled():
            frames, cameras, channels = maps[0].shape[:3]
            out = workspace.empty(
                maps[0], (frames, cameras, sum(t.shape[2] for t in levels), channels)
            )
        values = torch.cat(levels, dim=2, out=out)
        if not dispatch.uses_triton(values):
            values = values.to(working_type(values))  # Numba has no half precision
        return cls(values.contiguous(), tuple((m.shape[3], m.shape[4]) for m in maps))


@exportable
def aggregate(maps: Sequence[Tensor] | Pyramid, uv: Tensor, weights: Tensor) -> Tensor:
    """Feature maps, sample points and their weights -> (B, Q, C). Differentiable in all three.

    `maps` has a (B, cameras, C, H, W) tensor for each level. `uv` (B, Q, P, cameras, 2) is each of
    a query's P points in each camera, as shares of the image's width and height. `weights`
    (B, Q, P, cameras, levels, G) apply to G groups of adjacent channels. A point is read
    bilinearly with zero padding, and gives nothing unless 0 < u < 1 and 0 < v < 1. Sums are taken
    in float32 at least, and the result has the maps' type.
    """
    dtype = (maps.values if isinstance(maps, Pyramid) else maps[0]).dtype if maps else None
    values, shapes = maps if isinstance(maps, Pyramid) else Pyramid.of(maps)
    frames, cameras, _, channels = values.shape
    require(
        uv.ndim == 5 and (uv.shape[0], *uv.shape[3:]) == (frames, cameras, 2),
        f"uv must have shape ({frames}, Q, P, {cameras}, 2), not {tuple(uv.shape)}",
    )
    wanted = (*uv.shape[:4], len(shapes))
    require(
        weights.shape[:-1] == wanted and weights.shape[-1] and channels % weights.shape[-1] == 0,
        f"weights must have shape {wanted} and then a number of groups that divides the "
        f"{channels} channels, not {tuple(weights.shape)}",
    )
    uv, weights = (t.to(working_type(values)).contiguous() for t in (uv, weights))
    return _Aggregate.apply(values, shapes, uv, weights).to(dtype)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, shapes: Shapes, uv: Tensor, weights: Tensor) -> Tensor:
        out = values.new_empty(*uv.shape[:2], values.shape[3])
        run("aggregate", values, shapes, uv, weights, out)
        ctx.save_for_backward(values, uv, weights)
        ctx.shapes = shapes
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        values, uv, weights = ctx.saved_tensors
        by_values, by_uv, by_weights = (
            torch.zeros_like(t, dtype=uv.dtype) for t in (values, uv, weights)
        )
        inputs = values, ctx.shapes, uv, weights, upstream.contiguous()
        run("aggregate_gradient", *inputs, by_values, by_uv, by_weights, writes=3)
        return by_values.to(values.dtype), None, by_uv, by_weights
