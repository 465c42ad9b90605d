"""Sparse 3D convolution. Each output row gathers its inputs, so sums have a fixed order."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from boxwright.errors import require
from boxwright.ops import dispatch, workspace
from boxwright.ops.dispatch import run, working_type
from boxwright.ops.sites import Rulebook


def sparse_conv(x: Tensor, weight: Tensor, links: Rulebook) -> Tensor:
    """(inputs, C) features and a (taps, C, K) weight -> (outputs, K), in the features' type.

    Taps are in `conv3d`'s order: its weight `w` is `w.flatten(2).permute(2, 1, 0)` here. Padded
    output rows are 0, and padded input rows are never read.
    """
    inputs = (links.sources if links.targets is None else links.targets).shape[1]
    require(
        x.ndim == 2 and len(x) == inputs and weight.shape[:-1] == (len(links.sources), x.shape[1]),
        f"this rulebook takes features ({inputs}, C) and a weight ({len(links.sources)}, C, K), "
        f"not {tuple(x.shape)} and {tuple(weight.shape)}",
    )
    return _SparseConv.apply(x, weight, links)


def sparse_conv_relu(
    x: Tensor, weight: Tensor, links: Rulebook, bias: Tensor, skip: Tensor | None = None
) -> Tensor:
    """ReLU(sparse_conv + bias + skip) in one kernel, without gradients."""
    return _convolve(x, weight, links.sources, links.outputs, bias, skip)


def _computed_in(x: Tensor) -> Tensor:
    return (x if dispatch.uses_triton(x) else x.to(working_type(x))).contiguous()


def _convolve(
    x: Tensor,
    weight: Tensor,
    table: Tensor,
    count: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    rows = _computed_in(x)
    out = workspace.empty(rows, (table.shape[1], weight.shape[2]))
    weight = weight.to(rows.dtype, memory_format=torch.contiguous_format).contiguous()
    skip = None if skip is None else _computed_in(skip)
    run("convolve_sites", rows, weight, table, count, bias, skip, out)
    return out.to(x.dtype)


class _SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, links: Rulebook) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.links = links
        return _convolve(x, weight, links.sources, links.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), links, by_x, by_weight = ctx.saved_tensors, ctx.links, None, None
        if ctx.needs_input_grad[0]:
            own = links.targets is None
            table, reverse = (links.sources, weight.flip(0)) if own else (links.targets, weight)
            by_x = _convolve(upstream, reverse.mT, table, links.inputs)
        if ctx.needs_input_grad[1]:
            by_weight = x.new_empty(weight.shape, dtype=working_type(x))
            operands = _computed_in(x), _computed_in(upstream)
            run("convolve_sites_gradient", *operands, links.sources, links.outputs, by_weight)
        return by_x, by_weight, None
