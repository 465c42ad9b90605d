"""Batch and group norms for Triton, with a convolution's bias before them and a skip connection
and ReLU after, in two passes over the values each way.

Values are (N, C) rows or (B, C, H, W) maps, which come out channels-last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.ops.dispatch import run, working_type

_PROGRAMS = 528  # that sum side by side: four for each of a large GPU's processors


class Statistics(NamedTuple):
    """What a norm takes its mean and variance over."""

    eps: float
    groups: int = 0  # of channels, in each frame apart; or 0 for each channel of the whole batch
    running: tuple[Tensor, Tensor] | tuple[None, None] = None, None  # mean and variance, to update
    momentum: float = 0.0
    real: Tensor | None = None  # only the first so many rows count, and the others come out 0
    all_reduce: Callable[[Tensor], Tensor] | None = None  # adds the other processes' sums


def normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Statistics,
    offset: Tensor | None = None,
    skip: Tensor | None = None,
    relu: bool = True,
) -> Tensor:
    """ReLU(norm(x + offset) + skip), with an offset for each channel. A skip needs the ReLU."""
    assert relu or skip is None
    return _Normalise.apply(_channels_last(x), weight, bias, offset, skip, statistics, relu)


def biased_relu_(x: Tensor, bias: Tensor, skip: Tensor | None = None) -> Tensor:
    """ReLU(x + bias + skip) of a map, in place and without gradients."""
    x = _channels_last(x)
    run("scale_rows", _rows(x, 1), None, bias, _rows(skip, 1), None, x, True)
    return x


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _rows(x: Tensor | None, frames: int) -> Any:
    """(frames, rows, C): a view, if `x` has its channels side by side."""
    if x is None:
        return None
    return (
        x.movedim(1, -1).contiguous().view(frames, x.numel() // (frames * x.shape[1]), x.shape[1])
    )


def _partial_sums(rows: Tensor) -> Tensor:
    frames, count, channels = rows.shape
    blocks = min(_PROGRAMS * 64 // (frames * max(channels, 64)), count // 64)
    return rows.new_empty(frames, max(blocks, 1), 2, channels, dtype=working_type(rows))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        offset: Tensor | None,
        skip: Tensor | None,
        statistics: Statistics,
        relu: bool,
    ) -> Tensor:
        frames = len(x) if statistics.groups else 1
        rows, count, groups = _rows(x, frames), statistics.real, statistics.groups or len(weight)
        sums = _partial_sums(rows)
        run("sum_rows", rows, count, sums)
        total = count
        if statistics.all_reduce:
            own = sums.new_full((1,), rows.shape[1]) if count is None else count.to(sums).reshape(1)
            packed = statistics.all_reduce(torch.cat([sums.sum(1).ravel(), own]))
            sums, total = packed[:-1].view(1, 1, 2, -1), packed[-1]
        affine, out = sums.new_empty(frames, 5, len(weight)), torch.empty_like(x)
        own_weights = weight, bias, offset
        updates = *statistics.running, statistics.momentum, statistics.eps
        run("standardise", sums, groups, total, rows.shape[1], *own_weights, *updates, affine)
        run("scale_rows", rows, affine, None, _rows(skip, frames), count, out, relu)
        ctx.save_for_backward(x, affine, None if skip is None else out, count, total)
        ctx.groups, ctx.relu, ctx.all_reduce = groups, relu, statistics.all_reduce
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, out, count, total = ctx.saved_tensors
        frames, _, channels = affine.shape
        pulls = _rows(upstream, frames)
        sums, by_x = _partial_sums(pulls), torch.empty_like(x)
        by_skip = None if out is None else torch.empty_like(x)
        run("sum_pulls", pulls, x, affine, out, count, by_skip, sums, ctx.relu)
        line, by_own = sums.new_empty(frames, 2, channels), sums.new_empty(frames, 3, channels)
        given = ctx.groups, total, pulls.shape[1], affine, line
        run("standardise_gradient", sums, *given, by_own)
        if (
            ctx.all_reduce
        ):  # the line comes from all processes, and the weights' gradients from this
            everyones = ctx.all_reduce(sums.sum(1, keepdim=True))
            run("standardise_gradient", everyones, *given, torch.empty_like(by_own))
            by_own[:, 2] = 0  # a batch norm cancels its offset
        if by_skip is not None:
            pulls = _rows(by_skip, frames)  # which the ReLU has already cut
        run("scale_pulls", pulls, x, affine, line, count, by_x, ctx.relu and by_skip is None)
        by_weight, by_bias, by_offset = by_own.sum(0) if frames > 1 else by_own[0]
        by_offset = by_offset if ctx.needs_input_grad[3] else None
        return by_x, by_weight, by_bias, by_offset, by_skip, None, None
