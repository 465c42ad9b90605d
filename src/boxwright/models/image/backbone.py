"""Image backbones from timm, and a feature pyramid on top of one."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from boxwright.errors import InputError, require
from boxwright.models.image.config import BackboneConfig
from boxwright.models.image.cpu_layers import CpuLayers
from boxwright.models.image.folding import folded
from boxwright.models.layers import without_autocast
from boxwright.ops import dispatch, map_norms, norms, workspace

# ImageNet's, for RGB values from 0 to 255.
MEAN, DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class GroupNorm(nn.GroupNorm):
    """Up to 32 groups. It keeps the type and the channels-last layout of its input."""

    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(channels, 32), channels)

    def forward(self, x: Tensor) -> Tensor:
        if dispatch.uses_triton(x):
            return norms.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        if workspace.serves(x):
            return map_norms.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        if x.is_cpu and x.dtype == torch.float32 and x.shape[2] * x.shape[3] > 2**16:
            x = x.contiguous()  # channels-last, PyTorch's sums over so many pixels are off by 1e-3
        with without_autocast(x):
            x = functional.group_norm(
                x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype)
            )
        return x.contiguous(memory_format=torch.channels_last)


class Backbone(nn.Module):
    """Standardised (N, 3, H, W) images -> one map for each of `strides`, with `channels`."""

    def __init__(
        self,
        config: BackboneConfig,
        strides: Sequence[int],
        pretrained: bool,
        group_norm: bool = False,
    ) -> None:
        """With `pretrained` off, the weights are random whatever the recipe says. With
        `group_norm`, each batch norm becomes a group norm with the same scale and shift.
        """
        super().__init__()
        import timm  # takes a second

        require(timm.is_model(config.name), f"model.backbone.name: timm has no {config.name!r}")
        try:
            with torch.device("meta"):
                found = timm.create_model(config.name, features_only=True, **config.options)
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise InputError(f"model.backbone: timm cannot build {config.name}: {error}") from None
        stages = {stride: place for place, stride in enumerate(found.feature_info.reduction())}
        require(
            stages.keys() >= set(strides),
            f"model.strides: {config.name} has maps at strides {list(stages)}, not {list(strides)}",
        )
        local = Path(config.weights).expanduser() if config.weights and pretrained else None
        require(not local or local.is_file(), f"model.backbone.weights: {local}: no such file")
        try:
            self.stages = timm.create_model(
                config.name,
                pretrained and (config.pretrained or bool(local)),
                pretrained_cfg_overlay={"file": str(local)} if local else None,
                features_only=True,
                out_indices=[found.feature_info.out_indices[stages[s]] for s in strides],
                **config.options,
            )
        except Exception as error:  # the hub's client and the file readers each have their own
            reason = str(error).partition("\n")[0].rstrip(". ")
            raise InputError(
                f"could not load pretrained weights for {config.name}: {reason}. Give a local file "
                "as model.backbone.weights, or set model.backbone.pretrained=false"
            ) from None
        for name, module in list(self.stages.named_modules()) if group_norm else ():
            if isinstance(module, nn.BatchNorm2d):
                norm = GroupNorm(module.num_features)
                norm.weight, norm.bias = module.weight, module.bias
                # In some of timm's models, the norm holds the activation.
                fused = (
                    nn.Sequential(norm, module.get_submodule("act"))
                    if hasattr(module, "act")
                    else norm
                )
                self.stages.set_submodule(name, fused)
        self.channels: list[int] = self.stages.feature_info.channels()
        self._channels_last = getattr(self.stages, "output_fmt", "NCHW") == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        return [m.permute(0, 3, 1, 2) if self._channels_last else m for m in self.stages(images)]

    def fold(self, dtype: torch.dtype) -> None:
        """Merge batch norms into the convolutions before them, and store those in `dtype`."""
        if any(type(module) is nn.BatchNorm2d for module in self.modules()):
            with suppress(fx.proxy.TraceError):  # it branches on its input, and keeps its norms
                self.stages = folded(self.stages)
        store_convolutions(self, dtype)


class FeaturePyramid(nn.Module):
    """An FPN: each map gains the coarser ones, and all get the same number of channels."""

    def __init__(self, inputs: Sequence[int], channels: int, kernel: int = 3) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in inputs)
        self.outputs = nn.ModuleList(
            nn.Conv2d(channels, channels, kernel, 1, kernel // 2) for _ in inputs
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels = [lateral(level) for lateral, level in zip(self.laterals, maps, strict=True)]
        for k in reversed(range(len(levels) - 1)):
            levels[k] = _with_coarser(levels[k], levels[k + 1])
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]

    def fold(self, dtype: torch.dtype) -> None:
        store_convolutions(self, dtype)


def _with_coarser(fine: Tensor, coarse: Tensor) -> Tensor:
    """The sum with each cell's nearest coarse one. It may overwrite `fine`."""
    is_half = fine.shape[2:] == tuple(2 * side for side in coarse.shape[2:])
    if is_half and workspace.serves(fine) and not torch.is_grad_enabled():
        fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarse[:, :, :, None, :, None])
        return fine
    with without_autocast(fine):  # which would enlarge in float32
        return fine + functional.interpolate(coarse, fine.shape[2:])


def computing_in(dtype: torch.dtype, like: Tensor) -> AbstractContextManager[object]:
    """For layers that are not Boxwright's own. Autocast's cache would not survive a graph."""
    if dtype == torch.float32 and workspace.serves(like):
        return CpuLayers()
    if dtype == torch.float32 or not torch.amp.is_autocast_available(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, dtype, cache_enabled=False)


def store_convolutions(network: nn.Module, dtype: torch.dtype) -> None:
    """Keep a frozen network's convolutions as they are used, so that no step converts them."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
