"""Layers that keep float32 weights and compute in the type of their input."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.norms import normed
from boxwright.ops import dispatch, norms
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

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        fused = self.norm is None and dispatch.uses_triton(x)
        if conv.transposed and self.norm is None and not fused:
            return enlarged(x, conv.weight, conv.bias, conv.stride[0])
        apply = functional.conv_transpose2d if conv.transposed else functional.conv2d
        weight = conv.weight.to(x.dtype, memory_format=torch.channels_last)
        x = apply(x, weight, None if fused else conv.bias, conv.stride, conv.padding)  # type: ignore[arg-type]
        if fused:
            return norms.biased_relu_(x, conv.bias)  # type: ignore[arg-type]
        return x.relu_() if self.norm is None else normed(self.norm, x)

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
