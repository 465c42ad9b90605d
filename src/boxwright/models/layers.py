"""Layers that keep float32 weights and compute in the type of their input."""

import copy
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from boxwright.models.sync import global_sum, is_synced
from boxwright.ops import dispatch, map_norms, norms, workspace
from boxwright.ops.cell_maps import CellMap
from boxwright.ops.conv2d import conv2d, conv_enlarging, conv_of_cells
from boxwright.ops.dispatch import exportable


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

    def forward(self, x: Tensor | CellMap) -> Tensor:
        conv: Any = self.conv
        if isinstance(x, CellMap):
            x = conv_of_cells(x, conv.weight, conv.stride, conv.padding)
            return self._activated(x) if self.norm else (x + conv.bias[:, None, None]).relu_()
        if self.norm is None and not dispatch.uses_triton(x):
            if conv.transposed:
                return enlarged(x, conv.weight, conv.bias, conv.stride[0])
            weight = conv.weight.to(x.dtype)
            return conv2d(x, weight, conv.bias, conv.stride, conv.padding, relu=True)
        weight = conv.weight.to(x.dtype, memory_format=torch.channels_last)
        if conv.transposed:
            return self._activated(conv_enlarging(x, weight))
        return self._activated(conv2d(x, weight, None, conv.stride, conv.padding))

    def _activated(self, x: Tensor) -> Tensor:
        if self.norm is None:
            return norms.biased_relu_(x, self.conv.bias)  # type: ignore[arg-type]
        norm: Any = self.norm
        if not takes_own_norm(x):
            return norm(x).relu_()
        norm.num_batches_tracked += norm.training
        values = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return map_norms.batch_norm(x, *values, norm.training, norm.momentum, norm.eps, relu=True)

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


def frozen[M: nn.Module](model: M, dtype: torch.dtype) -> M:
    """A copy of the model for inference alone, in which each layer that can has done `fold`."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(model.modules()):
        if callable(fold := getattr(module, "fold", None)):
            fold(dtype)
    return model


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
        count = total[-1]
        sums = total[:-1].view(sums.shape)
    count = count.detach()
    scale, shift, mean, variance = norms.standardising(
        sums, count, norm.weight, norm.bias, norm.eps
    )
    with torch.no_grad():
        rate = (count > 1).to(mean.dtype) * norm.momentum
        norm.running_mean.lerp_(mean if bias is None else mean + bias, rate)
        norm.running_var.lerp_(variance * (count / (count - 1).clamp(min=1)), rate)
    return scale, shift  # the batch's own mean cancels the bias


class SyncNorms(TorchFunctionMode):
    """SyncBatchNorm with no change to the model: every batch norm takes `norm_as_affine`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs or {})
        x, running_mean, running_var = args
        norm: Any = SimpleNamespace(running_mean=running_mean, running_var=running_var, **kwargs)
        moved = x.movedim(1, -1)
        rows, sums = norms.moments(moved.flatten(0, -2))
        scale, shift = norm_as_affine(norm, (sums.new_full((), len(rows)), sums))
        rows = rows.view(moved.shape)
        return torch.addcmul(shift.to(x.dtype), rows, scale.to(x.dtype)).movedim(-1, 1)


def takes_own_norm(x: Tensor) -> bool:
    is_map = x.ndim == 4 and x.numel() > x.shape[1]
    return is_map and workspace.serves(x) and not is_synced("moments")


def norm_relu_rows(
    norm: nn.BatchNorm1d,
    x: Tensor,
    count: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    packed: bool = True,
) -> Tensor:
    """ReLU(norm(x + bias) + skip) for (N, C) rows of which `count` are real. The others must be 0.

    If `packed`, the real ones come first.
    """
    moments, first = None, count if packed else None
    if norm.training:
        x, sums = norms.moments(x, first)
        moments = count, sums
    return norms.scaled_relu(x, *norm_as_affine(norm, moments, bias), skip, first)


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Keep a caller's autocast away from sums that need float32."""
    kind = like.device.type
    active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
