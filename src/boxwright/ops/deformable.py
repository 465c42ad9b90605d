"""Modulated deformable convolution: sampled columns, and one matrix product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.errors import require
from boxwright.ops import dispatch, workspace
from boxwright.ops.dispatch import exportable, run, working_type

_CHUNK = 1 << 19  # column entries at a time on a CPU, so that they stay in its cache


@exportable
def deform_conv(x: Tensor, offsets: Tensor, gates: Tensor, weight: Tensor) -> Tensor:
    """A 3×3 convolution that keeps the size, with each tap moved and scaled at each pixel.

    `x` is (B, C, H, W) and `weight` (O, C, 3, 3). `offsets` (B, 18, H, W) are each tap's shift in
    rows and then in columns, and `gates` (B, 9, H, W) multiply the taps. Reads are bilinear with
    zero padding. The result is channels-last, in the type of `x`, and differentiable in all four.
    """
    frames, channels, rows, columns = x.shape
    require(
        (offsets.shape, gates.shape, weight.shape[1:])
        == ((frames, 18, rows, columns), (frames, 9, rows, columns), (channels, 3, 3)),
        f"for x of shape {tuple(x.shape)}, offsets need 18 channels and gates 9 at the same size, "
        f"and weight the shape (O, {channels}, 3, 3)",
    )
    offsets, gates = (
        t.permute(0, 2, 3, 1).to(working_type(x)).flatten(0, 2) for t in (offsets, gates)
    )
    matrix = weight.permute(0, 2, 3, 1).to(x.dtype).flatten(1)
    pixels = x.permute(0, 2, 3, 1)
    pixels = pixels if dispatch.uses_triton(x) else pixels.to(working_type(x))
    out = _Deform.apply(pixels.contiguous(), offsets.contiguous(), gates.contiguous(), matrix)
    return out.view(frames, rows, columns, len(weight)).permute(0, 3, 1, 2)


def _columns(x: Tensor, offsets: Tensor, gates: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some pixels at a time, and their (pixels, 9 × C) gated samples."""
    width = 9 * x.shape[3]
    in_cache = x.is_cpu and not dispatch.uses_triton(x)
    step = max(_CHUNK // width, 512) if in_cache else max(len(gates), 1)
    for start in range(0, len(gates), step):
        part = slice(start, start + step)
        columns = workspace.empty(x, (len(gates[part]), width))
        run("deform_columns", x, offsets[part], gates[part], start, columns)
        yield part, columns


class _Deform(torch.autograd.Function):
    """The columns are nine times the input's size, so the backward pass samples them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, gates: Tensor, matrix: Tensor) -> Tensor:
        out = workspace.empty(matrix, (len(gates), len(matrix)))
        for part, columns in _columns(x, offsets, gates):
            torch.mm(columns.to(matrix.dtype), matrix.T, out=out[part])
        ctx.save_for_backward(x, offsets, gates, matrix)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        x, offsets, gates, matrix = ctx.saved_tensors
        upstream = upstream.contiguous()
        by_x, by_matrix = (torch.zeros_like(t, dtype=gates.dtype) for t in (x, matrix))
        by_offsets, by_gates = torch.empty_like(offsets), torch.empty_like(gates)
        for part, columns in _columns(x, offsets, gates):
            by_matrix += upstream[part].T @ columns.to(matrix.dtype)
            inputs = (
                x,
                offsets[part],
                gates[part],
                part.start,
                (upstream[part] @ matrix).to(x.dtype),
            )
            run("deform_gradient", *inputs, by_x, by_offsets[part], by_gates[part], writes=3)
        return by_x.to(x.dtype), by_offsets, by_gates, by_matrix.to(matrix.dtype)
