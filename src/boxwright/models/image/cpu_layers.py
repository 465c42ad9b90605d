"""Boxwright's CPU layers in place of PyTorch's, in networks that are not its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from boxwright.models.layers import takes_own_norm
from boxwright.ops import map_norms, workspace
from boxwright.ops.cell_maps import Footprint, empty_map
from boxwright.ops.conv2d import conv2d, pair


class CpuLayers(TorchFunctionMode):
    """Any other function, and any call that a stand-in returns None for, is PyTorch's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = _STAND_INS.get(func) if args else None
        maps = args[0] if own is _cat else args[:1]
        result = own(*args, **kwargs or {}) if own and all(map(_is_map, maps)) else None
        return func(*args, **kwargs or {}) if result is None else result


def _is_map(x: Any) -> bool:
    """The stand-ins give channels-last maps, which PyTorch does only if it is given them."""
    is_tensor = type(x) is Tensor and x.ndim == 4 and workspace.serves(x)
    return is_tensor and x.is_contiguous(memory_format=torch.channels_last)


def _batch_norm(x: Tensor, *others: Any, **options: Any) -> Tensor | None:
    is_whole = all(value is not None for value in (*others, *options.values()))
    return map_norms.batch_norm(x, *others, **options) if is_whole and takes_own_norm(x) else None


# The rest only put their results in the workspace, which autograd does not allow.


def _add(x: Tensor, *others: Any, **options: Any) -> Tensor | None:
    if options or torch.is_grad_enabled() or [type(other) for other in others] != [Tensor]:
        return None
    fits = others[0].dtype == x.dtype and np.broadcast_shapes(x.shape, others[0].shape) == x.shape
    return torch.add(x, others[0], out=empty_map(x, x.shape)) if fits else None


def _cat(maps: Any, dim: int = 0, **options: Any) -> Tensor | None:
    if options or dim != 1 or torch.is_grad_enabled():
        return None
    frames, _, rows, columns = maps[0].shape
    out = empty_map(maps[0], (frames, sum(x.shape[1] for x in maps), rows, columns))
    return torch.cat(maps, 1, out=out)


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **flags: bool,
) -> Tensor | None:
    if any(flags.values()) or pair(dilation) != (1, 1) or torch.is_grad_enabled():
        return None
    footprint = Footprint(pair(kernel_size), pair(stride or kernel_size), pair(padding))
    frames, *sides = footprint.shape_after((len(x), x.shape[2], x.shape[3]))
    out, places = (empty_map(like, (frames, x.shape[1], *sides)) for like in (x, x[:0].long()))
    return torch.ops.aten.max_pool2d_with_indices.out(x, *footprint, out=out, indices=places)[0]


_STAND_INS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: conv2d,
    functional.batch_norm: _batch_norm,
    Tensor.add: _add,
    torch.cat: _cat,
    functional.max_pool2d: _max_pool,
}
