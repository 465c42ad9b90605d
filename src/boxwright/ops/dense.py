"""A linear layer, ReLU and layer norm as one kernel, for inference on a few hundred queries.

Layers this small take less time than their launches.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.ops import dispatch
from boxwright.ops.dispatch import run

_WIDEST = 256  # outputs: a program holds whole rows, and the weights must fit shared memory


def dense(x: Tensor, linear: nn.Linear, norm: nn.LayerNorm | None, dtype: torch.dtype) -> Tensor:
    """norm(ReLU(linear(x))) in `dtype`. The product has the type of `x`."""
    weight, bias = linear.weight.to(x.dtype), linear.bias.to(x.dtype)
    fits = len(weight) <= _WIDEST and x.dtype != torch.float64
    if torch.is_grad_enabled() or not fits or not dispatch.uses_triton(x):
        x = functional.linear(x, weight, bias).to(dtype).relu_()
        return x if norm is None else norm(x)
    rows = x.reshape(-1, x.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    out = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)
    norm_values = (None, None, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps)
    run("dense", rows, weight.contiguous(), bias, *norm_values, out)
    return out
