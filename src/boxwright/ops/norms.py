"""Normalisation in three parts: each channel's sums, a scale and shift from those, and one pass
that applies them with any skip connection and ReLU.

Values are (N, C) rows, or channels-last (B, C, H, W) maps with statistics for each frame. A `count`
says that only the first so many rows are real, so that a GPU need not read the others. Maps are
only for Triton; rows go through PyTorch where there is none.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.ops import dispatch
from boxwright.ops.dispatch import run, working_type

_BLOCKS = 1024  # of rows that are summed side by side: eight for each of a large GPU's processors


class Affine(NamedTuple):
    scale: Tensor  # (..., C)
    shift: Tensor
    mean: Tensor  # (..., groups), without gradients
    variance: Tensor


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """PyTorch's, on a channels-last map that it would transpose and back. Only for Triton."""
    x, sums = moments(x.contiguous(memory_format=torch.channels_last))
    pixels = x.shape[2] * x.shape[3]
    scale, shift, _, _ = _Standardising.apply(sums, pixels, weight, bias, groups, eps)
    return _Scaled.apply(x, scale, shift, None, None, False)


def moments(x: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x` again, and each channel's sum and sum of squares (..., 2, C). Padding must be 0.

    Going on with that `x` lets the backward pass add its two gradients as it makes the second.
    """
    return _Moments.apply(x, count)


def standardising(sums: Tensor, count: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Affine:
    """Batch norm's scale and shift for `count` rows with these (2, C) `moments`."""
    if dispatch.uses_triton(sums):
        return Affine(*_Standardising.apply(sums, count, weight, bias, len(weight), eps))
    mean, squares = sums / count.clamp(min=1)
    variance = (squares - mean * mean).clamp(min=0)
    scale = weight * (variance + eps).rsqrt()
    return Affine(scale, bias - mean * scale, mean.detach(), variance.detach())


def scaled_relu(
    x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None = None, count: Tensor | None = None
) -> Tensor:
    """ReLU(x × scale + shift + skip) of (N, C) rows. What padded rows get is not defined."""
    if dispatch.uses_triton(x):
        return _Scaled.apply(x, scale, shift, skip, count, True)
    x = torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype))
    return (x if skip is None else x.add_(skip)).relu_()


def biased_relu_(x: Tensor, bias: Tensor, skip: Tensor | None = None) -> Tensor:
    """ReLU(x + bias + skip) of a map, in place and without gradients. Only for Triton."""
    x = x.contiguous(memory_format=torch.channels_last)
    rows = _rows(x).view(1, -1, x.shape[1])
    run("scale_rows", rows, None, bias, None if skip is None else _rows(skip), None, True, rows)
    return x


def _rows(x: Tensor) -> Tensor:
    """(frames, rows, C): a view, if `x` has its channels side by side."""
    return (x[None] if x.ndim == 2 else x.permute(0, 2, 3, 1).flatten(1, 2)).contiguous()


def _like(x: Tensor) -> Tensor:
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    return torch.empty_like(x, memory_format=layout)


def _partial_sums(rows: Tensor) -> Tensor:
    frames, count, channels = rows.shape
    blocks = max(1, min(_BLOCKS // frames, count * channels // 4096))
    return rows.new_empty(frames, blocks, 2, channels, dtype=working_type(rows))


def _total(sums: Tensor, x: Tensor) -> Tensor:
    return sums.sum(1) if x.ndim == 4 else sums[0].sum(0)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, count)
        ctx.set_materialize_grads(False)
        if not dispatch.uses_triton(x):
            wide = working_type(x)
            return x, torch.stack([x.sum(0, dtype=wide), x.square().sum(0, dtype=wide)])
        rows = _rows(x)
        sums = _partial_sums(rows)
        run("sum_rows", rows, count, sums)
        return x, _total(sums, x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_x: Tensor | None, by_sums: Tensor | None) -> tuple[Any, None]:
        if by_sums is None:
            return by_x, None
        x, count = ctx.saved_tensors
        shift, scale = by_sums[..., 0, :], 2 * by_sums[..., 1, :]
        if not dispatch.uses_triton(x):
            out = torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype))
            return out if by_x is None else out.add_(by_x), None
        out = _like(x)
        skip = None if by_x is None else _rows(by_x)
        run("scale_rows", _rows(x), scale, shift.contiguous(), skip, count, False, _rows(out))
        return out, None


class _Standardising(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sums: Tensor,
        count: Tensor | int,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
    ) -> tuple[Tensor, ...]:
        affine = [sums.new_empty(*sums.shape[:-2], len(weight)) for _ in range(2)]
        statistics = [sums.new_empty(*sums.shape[:-2], groups) for _ in range(2)]
        run("standardise", sums.contiguous(), count, weight, bias, eps, *affine, *statistics)
        ctx.save_for_backward(weight, *statistics)
        ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)
        ctx.count, ctx.eps = count.detach() if isinstance(count, Tensor) else count, eps
        return *affine, *statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_scale: Tensor, by_shift: Tensor, *_: None) -> tuple[Any, ...]:
        weight, mean, variance = ctx.saved_tensors
        by_sums, by_own = (mean.new_empty(*mean.shape[:-1], 2, len(weight)) for _ in range(2))
        upstream = by_scale.contiguous(), by_shift.contiguous()
        inputs = mean, variance, ctx.count, weight, ctx.eps
        run("standardise_gradient", *inputs, *upstream, by_sums, by_own)
        by_weight, by_bias = by_own.sum(0) if by_own.ndim == 3 else by_own
        return by_sums, None, by_weight, by_bias, None, None


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor,
        skip: Tensor | None,
        count: Tensor | None,
        relu: bool,
    ) -> Tensor:
        out = _like(x)
        ctx.skips = skip is not None
        skip = None if skip is None else _rows(skip)
        run("scale_rows", _rows(x), scale, shift, skip, count, relu, _rows(out))
        ctx.save_for_backward(x, scale, count, out if relu else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        x, scale, count, out = ctx.saved_tensors
        by_x = _like(x)
        by_skip = _like(x) if ctx.skips else None
        sums = _partial_sums(_rows(x))
        maps = [None if t is None else _rows(t) for t in (upstream, x, out, by_x, by_skip)]
        run("scale_rows_gradient", *maps[:3], scale, count, *maps[3:], sums)
        by_shift, by_scale = _total(sums, x).unbind(-2)
        return by_x, by_scale, by_shift, by_skip, None, None
