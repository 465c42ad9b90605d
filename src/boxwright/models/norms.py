"""Batch and group norms: fused where there is Triton, and over all processes where asked."""

import math
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from boxwright.models.sync import all_reduce, global_sum, is_synced
from boxwright.ops import dispatch
from boxwright.ops.dispatch import working_type
from boxwright.ops.norms import Statistics, normalise


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Keep a caller's autocast away from sums that need float32."""
    kind = like.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()


class GroupNorm(nn.GroupNorm):
    """Up to 32 groups. It keeps the type and the channels-last layout of its input."""

    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(channels, 32), channels)

    def forward(self, x: Tensor) -> Tensor:
        if dispatch.uses_triton(x):
            return normed(self, x, relu=False)
        if x.is_cpu and x.dtype == torch.float32 and x.shape[2] * x.shape[3] > 2**16:
            x = x.contiguous()  # channels-last, PyTorch's sums over so many pixels are off by 1e-3
        with without_autocast(x):
            x = functional.group_norm(
                x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype)
            )
        return x.contiguous(memory_format=torch.channels_last)


def is_fused(norm: nn.Module, x: Tensor) -> bool:
    """Whether Triton's kernels stand in for this module."""
    learns = type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d) and norm.training
    return (learns or type(norm) is GroupNorm) and dispatch.uses_triton(x)


def normed(
    norm: Any,
    x: Tensor,
    skip: Tensor | None = None,
    relu: bool = True,
    bias: Tensor | None = None,
    count: Tensor | None = None,
) -> Tensor:
    """ReLU(norm(x + bias) + skip). Only a norm that `is_fused` takes a bias or a count of rows."""
    if not is_fused(norm, x):
        assert bias is None and count is None
        x = norm(x) if skip is None else norm(x) + skip
        return x.relu_() if relu else x
    if isinstance(norm, GroupNorm):
        statistics = Statistics(norm.eps, norm.num_groups)
    else:
        running = norm.running_mean, norm.running_var
        synced = all_reduce if is_synced("moments") else None
        statistics = Statistics(norm.eps, 0, running, norm.momentum, count, synced)
    return normalise(x, norm.weight, norm.bias, statistics, bias, skip, relu)


def norm_relu_rows(
    norm: nn.BatchNorm1d,
    x: Tensor,
    count: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    packed: bool = True,
) -> Tensor:
    """ReLU(norm(x + bias) + skip) for (N, C) rows of which `count` are real. The others must be 0,
    and what they become is not defined. If `packed`, the real ones come first.
    """
    if packed and is_fused(norm, x):
        return normed(norm, x, skip, bias=bias, count=count)
    moments = None
    if norm.training:
        x, sums = _Moments.apply(x)
        moments = count, sums
    scale, shift = norm_as_affine(norm, moments, bias)
    x = torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype))
    return (x if skip is None else x.add_(skip)).relu_()


def norm_as_affine(
    norm: nn.BatchNorm1d, moments: tuple[Tensor, Tensor] | None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scale and shift by which `norm(x + bias)` follows from an `x` that is never materialised.

    In training, pass its `moments`: the count, and each channel's sum and sum of squares (2, C).
    Gradients flow through them, and the running statistics are updated, as in `norm` itself.
    """
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.momentum is not None
    if moments is None:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if bias is None else norm.running_mean - bias
        return scale, norm.bias - mean * scale
    count, sums = moments
    if is_synced("moments"):
        total = global_sum(torch.cat([sums.ravel(), count.to(sums.dtype).reshape(1)]), "moments")
        count, sums = total[-1], total[:-1].view(sums.shape)
    count = count.detach()
    mean, squares = sums / count.clamp(min=1)
    variance = (squares - mean * mean).clamp(min=0)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    with torch.no_grad():
        rate = (count > 1).to(mean.dtype) * norm.momentum
        norm.running_mean.lerp_(mean if bias is None else mean + bias, rate)
        norm.running_var.lerp_(variance * (count / (count - 1).clamp(min=1)), rate)
    return scale, norm.bias - mean * scale  # the batch's own mean cancels the bias


class SyncNorms(TorchFunctionMode):
    """SyncBatchNorm with no change to the model: every batch norm takes `norm_as_affine`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs or {})
        x, running_mean, running_var = args
        norm: Any = SimpleNamespace(running_mean=running_mean, running_var=running_var, **kwargs)
        moved = x.movedim(1, -1)
        rows, sums = _Moments.apply(moved.flatten(0, -2))
        scale, shift = norm_as_affine(norm, (sums.new_full((), len(rows)), sums))
        rows = rows.view(moved.shape)
        return torch.addcmul(shift.to(x.dtype), rows, scale.to(x.dtype)).movedim(-1, 1)


class _Moments(torch.autograd.Function):
    """(N, C) rows again, and each channel's sum and sum of squares (2, C).

    Going on with those rows lets the backward pass add their two gradients as it makes the second.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        wide = working_type(x)
        return x, torch.stack([x.sum(0, dtype=wide), x.square().sum(0, dtype=wide)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_x: Tensor | None, by_sums: Tensor | None) -> Tensor | None:
        if by_sums is None:
            return by_x
        (x,) = ctx.saved_tensors
        out = torch.addcmul(by_sums[0].to(x.dtype), x, (2 * by_sums[1]).to(x.dtype))
        return out if by_x is None else out.add_(by_x)
