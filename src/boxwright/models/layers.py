"""Layers that keep float32 weights and compute in the type of their input."""

import copy
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from boxwright.models.pooling import is_pooled, pooled
from boxwright.ops.dispatch import exportable

M = TypeVar("M", bound=nn.Module)


class ConvNorm(nn.Module):
    """Convolution, batch norm and ReLU.

    An odd kernel is padded to keep the map's size over the stride. With `up`, the convolution is
    transposed and enlarges the map by the stride.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        up: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        padding = 0 if kernel == stride else kernel // 2
        kind = nn.ConvTranspose2d if up else nn.Conv2d
        self.conv: nn.Conv2d | nn.ConvTranspose2d = kind(
            inputs, outputs, kernel, stride, padding, bias=False
        )
        self.norm: nn.BatchNorm2d | None = nn.BatchNorm2d(outputs, eps, momentum)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if conv.transposed and self.norm is None:
            return enlarged(x, conv.weight, conv.bias, conv.stride[0])
        apply = functional.conv_transpose2d if conv.transposed else functional.conv2d
        weight = conv.weight.to(x.dtype, memory_format=torch.channels_last)
        x = apply(x, weight, conv.bias, conv.stride, conv.padding)  # type: ignore[arg-type]
        return (x if self.norm is None else self.norm(x)).relu_()

    def fold(self, dtype: torch.dtype) -> None:
        """Merge the running statistics into the convolution, and store that in `dtype`."""
        assert self.norm is not None
        fused = nn.utils.fuse_conv_bn_eval(self.conv, self.norm, self.conv.transposed)
        self.conv, self.norm = fused.to(dtype, memory_format=torch.channels_last), None  # type: ignore[call-overload]


@exportable
def enlarged(x: Tensor, weight: Tensor, bias: Tensor | None, factor: int) -> Tensor:
    """A transposed convolution whose kernel is its stride, and ReLU."""
    return functional.conv_transpose2d(x, weight.to(x.dtype), bias, factor).relu_()


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)

    def fold(self, dtype: torch.dtype) -> None:
        self.to(dtype)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)

    def fold(self, dtype: torch.dtype) -> None:
        self.to(dtype)


def frozen(model: M, dtype: torch.dtype) -> M:
    """A copy of the model for inference alone, in which each layer that can has done `fold`."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(model.modules()):
        if callable(fold := getattr(module, "fold", None)):
            fold(dtype)
    return model


def norm_as_affine(
    norm: nn.BatchNorm1d, moments: tuple[Tensor, Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """The scale and shift that batch norm applies to activations that are never materialised.

    In training, pass their `moments`: the count, and each channel's sum and sum of squares.
    Gradients flow through them, and the running statistics are updated, as in `norm` itself.
    """
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.momentum is not None
    mean, variance = norm.running_mean, norm.running_var
    if moments is not None:
        count, total, squares = moments
        if is_pooled("moments"):
            sums = torch.cat([count.to(total.dtype).reshape(1), total, squares])
            count, total, squares = pooled(sums, "moments").split([1, len(total), len(total)])
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean * mean).clamp(min=0)
        with torch.no_grad():
            rate = (count > 1).to(mean.dtype) * norm.momentum
            norm.running_mean.lerp_(mean, rate)
            norm.running_var.lerp_(variance * (count / (count - 1).clamp(min=1)), rate)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


class PooledNorms(TorchFunctionMode):
    """Within this, every batch norm goes through `norm_as_affine`, whichever module calls it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs or {})
        x, running_mean, running_var = args
        norm: Any = SimpleNamespace(running_mean=running_mean, running_var=running_var, **kwargs)
        rows = x.movedim(1, -1)
        sums = _RowMoments.apply(rows.flatten(0, -2))
        scale, shift = norm_as_affine(norm, (sums[0].new_full((), rows[..., 0].numel()), *sums))
        return torch.addcmul(shift.to(x.dtype), rows, scale.to(x.dtype)).movedim(-1, 1)


def norm_rows(norm: nn.BatchNorm1d, x: Tensor, count: Tensor, bias: Tensor | None = None) -> Tensor:
    """`norm(x + bias)` for (N, C) rows of which `count` are real. The others must be 0."""
    moments = None
    if norm.training:
        total, squares = _RowMoments.apply(x)
        if bias is not None:
            total, squares = total + count * bias, squares + bias * (2 * total + count * bias)
        moments = count, total, squares
    scale, shift = norm_as_affine(norm, moments)
    shift = shift if bias is None else shift + bias * scale
    return torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype))


class _RowMoments(torch.autograd.Function):
    """Each column's sum and sum of squares, with a backward of one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        wide = torch.promote_types(x.dtype, torch.float32)
        return x.sum(0, dtype=wide), x.square().sum(0, dtype=wide)

    @staticmethod
    def backward(ctx: Any, by_sums: Tensor, by_squares: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.addcmul(by_sums.to(x.dtype), x, (2 * by_squares).to(x.dtype))


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Keep a caller's autocast away from sums that need float32."""
    kind = like.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
