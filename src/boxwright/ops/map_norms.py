"""Batch and group norm of a map on a CPU, with any ReLU: two passes forward, and two back."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.geometry import Array
from boxwright.ops.cell_maps import empty_map, rows_of
from boxwright.ops.cpu import norms
from boxwright.ops.cpu.threads import in_threads, thread_count


class _Statistics(NamedTuple):
    mean: Array  # (frames, C) float64, with one frame for a batch norm
    variance: Array
    groups: int  # that they were taken in; 0 if they do not depend on this input


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool = False,
) -> Tensor:
    if training:
        statistics, count = _statistics(x, 1, x.shape[1]), x.numel() // x.shape[1]
        found = statistics.mean[0], statistics.variance[0] * count / (count - 1)
        for running, own in zip((running_mean.numpy(), running_var.numpy()), found, strict=True):
            running += momentum * (own - running)
    else:
        mean, variance = (t.double().numpy()[None] for t in (running_mean, running_var))
        statistics = _Statistics(mean, variance, 0)
    return _Normalised.apply(x, weight, bias, statistics, eps, relu)


def group_norm(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, relu: bool = False
) -> Tensor:
    return _Normalised.apply(x, weight, bias, _statistics(x, len(x), groups), eps, relu)


def _rows(x: Tensor, frames: int) -> Array:
    """(frames, N, a few cells × C), since loops over a few channels are slow."""
    rows = rows_of(x)
    cells = math.gcd(len(rows) // frames, 1 << (255 // x.shape[1]).bit_length())
    return rows.reshape(frames, -1, cells * x.shape[1])


def _along(rows: Array, values: Array) -> Array:
    """Each frame's and channel's value, for each place in a row."""
    out = np.empty((len(rows), rows.shape[2] // values.shape[1], values.shape[1]), np.float32)
    out[:] = values[:, None]
    return out.reshape(len(rows), -1)


def _run(kernel: Any, rows: Array, *others: Any) -> None:
    in_threads(kernel, thread_count(rows.size >> 15), rows, *others)


def _sums(rows: Array, channels: int, *others: Any) -> Array:
    """(2, frames, C)."""
    frames, count, width = rows.shape
    sums = np.zeros((frames, -(-count // norms.BLOCK), 2, width), np.float32)
    _run(norms.sum_blocks, rows, *others, sums)
    return sums.sum(1, float).reshape(frames, 2, -1, channels).sum(2).swapaxes(0, 1)


def _group_means(values: Array, groups: int) -> Array:
    size = values.shape[1] // groups
    return values if size == 1 else values.reshape(-1, groups, size).mean(2).repeat(size, 1)


def _statistics(x: Tensor, frames: int, groups: int) -> _Statistics:
    rows, channels = _rows(x, frames), x.shape[1]
    # Measured from one of the values, the squares lose nothing to a large mean.
    pivot = rows[:, rows.shape[1] // 2, :channels].astype(float)
    centre = _along(rows, pivot)
    uncut = centre, centre, np.float32(np.nan)
    moved, squares = _sums(rows, channels, *uncut, rows, centre, centre) / (
        rows[0].size // channels
    )
    mean = _group_means(pivot + moved, groups)
    variance = _group_means(squares - moved**2 + (pivot + moved - mean) ** 2, groups)
    return _Statistics(mean, variance.clip(0), groups)


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        found: _Statistics,
        eps: float,
        relu: bool,
    ) -> Tensor:
        frames, out = len(found.mean), empty_map(x, x.shape)
        rows, inverse = _rows(x, frames), (found.variance + eps) ** -0.5
        scale = inverse * weight.detach().numpy()
        shift = bias.detach().numpy() - found.mean * scale
        ctx.affine = _along(rows, scale), _along(rows, shift), np.float32(0 if relu else np.nan)
        _run(norms.scale_blocks, rows, *ctx.affine, _rows(out, frames))
        ctx.found, ctx.inverse, ctx.scale = found, inverse, scale
        ctx.save_for_backward(x)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (mean, _, groups), inverse = ctx.saved_tensors, ctx.found, ctx.inverse
        by_x, (frames, channels) = empty_map(x, x.shape), mean.shape
        rows, by_rows, zeros = _rows(x, frames), _rows(upstream, frames), np.zeros_like(mean)
        centres = _along(rows, zeros), _along(rows, mean)
        by_shift, by_scale = _sums(rows, channels, *ctx.affine, by_rows, *centres)
        slope = level = zeros
        if groups:
            share = ctx.scale / (rows[0].size // channels)
            slope = -(inverse**2) * _group_means(share * by_scale, groups)
            level = -_group_means(share * by_shift, groups) - slope * mean
        through = _along(rows, slope), _along(rows, level)
        _run(norms.scale_blocks_gradient, rows, *ctx.affine, by_rows, *through, _rows(by_x, frames))
        by_own = (torch.from_numpy(by.sum(0)).float() for by in (by_scale * inverse, by_shift))
        return by_x, *by_own, None, None, None
