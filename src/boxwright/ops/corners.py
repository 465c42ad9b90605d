"""SMOKE's corner errors and their gradient, in one kernel in place of some three hundred."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.ops.dispatch import run


def corner_errors(
    codes: Tensor,
    cells: Tensor,
    valid: Tensor,
    priors: Tensor,
    boxes: Tensor,
    grid_from_cam: Tensor,
    size_range: float,
) -> Tensor:
    """(B, M, S, 3): the errors of heading, size and position, which are 0 where not `valid`.

    Each of the (B, M, 7) `boxes` has (B, M, 5) `priors`, and (B, M, S, 8) `codes` at (B, M, S, 2)
    `cells`. `corner_formulas` has their meanings. Only the codes get a gradient.
    """
    constants = (t.to(codes.dtype).contiguous() for t in (priors, boxes, grid_from_cam))
    inputs = codes.contiguous(), cells.contiguous(), valid.contiguous(), *constants
    return _CornerErrors.apply(*inputs, float(size_range))


class _CornerErrors(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, codes: Tensor, *constants: Any) -> Tensor:
        out = codes.new_empty(*codes.shape[:3], 12)
        run("corner_errors", codes, *constants, out)
        ctx.save_for_backward(out)
        return out[..., :3].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        heading, size, position = upstream.unbind(-1)
        by_codes = out[..., 3:11] * torch.stack([position] * 3 + [size] * 3 + [heading] * 2, -1)
        by_codes[..., 4].addcmul_(out[..., 11], position)
        return by_codes, *[None] * 6
