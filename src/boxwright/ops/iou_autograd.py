"""The aligned IoU's place in autograd: one kernel forward and one backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.ops.dispatch import run


class AlignedIoU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, flat: bool) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.flat = flat
        out = a.new_empty(len(a))
        run("iou_aligned", a, b, flat, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b = ctx.saved_tensors
        out = a.new_zeros(2, len(a), max(a.shape[1], b.shape[1]))
        run("iou_gradients", a, b, ctx.flat, upstream.contiguous(), out)
        return out[0, :, : a.shape[1]], out[1, :, : b.shape[1]], None
