"""The up-sampling neck and the head."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.heatmap import HEAT_BIAS
from boxwright.models.layers import without_autocast
from boxwright.ops.deformable import deform_conv

Norm = Callable[[int], nn.Module]


class DeformableConv(nn.Module):
    """A 3×3 convolution whose taps move and fade. It starts as a plain one at half strength."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.steer = nn.Conv2d(inputs, outputs, 3), nn.Conv2d(inputs, 27, 3, padding=1)
        for parameter in *self.steer.parameters(), self.conv.bias:
            nn.init.zeros_(parameter)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        offsets, gates = self.steer(x).float().split([18, 9], 1)
        weight, bias = self.conv.parameters()
        with without_autocast(x):
            return (
                deform_conv(x, offsets, gates.sigmoid(), weight) + bias.to(x.dtype)[:, None, None]
            )


def _unit(inputs: int, outputs: int, norm: Norm, deformable: bool = False) -> nn.Sequential:
    conv = (
        DeformableConv(inputs, outputs) if deformable else nn.Conv2d(inputs, outputs, 3, padding=1)
    )
    return nn.Sequential(conv, norm(outputs), nn.ReLU(inplace=True))


class Merge(nn.Module):
    """Brings a coarse map to a fine one's channels and size, and joins the two."""

    def __init__(
        self, coarse: int, fine: int, factor: int, unit: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        self.before, self.after = unit(coarse, fine), unit(fine, fine)
        self.up = nn.ConvTranspose2d(
            fine, fine, 2 * factor, factor, factor // 2, groups=fine, bias=False
        )
        ramp = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
        self.up.weight.data[:] = ramp[:, None] * ramp  # it starts as bilinear

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.after(self.up(self.before(coarse)) + fine)


class AggregatingNeck(nn.Module):
    """The published neck. Each round lifts all coarser maps by one level, and the last map of
    every round is then merged into the finest.
    """

    def __init__(self, channels: Sequence[int], norm: Norm, deformable: bool) -> None:
        super().__init__()
        unit = partial(_unit, norm=norm, deformable=deformable)
        levels = len(channels)
        self.out_channels = channels[0]
        self.rounds = nn.ModuleList()
        for fine in reversed(range(levels - 1)):
            merges = (
                Merge(channels[fine + 1], channels[fine], 2, unit) for _ in range(fine + 1, levels)
            )
            self.rounds.append(nn.ModuleList(merges))
        self.final = nn.ModuleList(
            Merge(channels[k], channels[0], 2**k, unit) for k in range(1, levels - 1)
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps, lasts = list(maps), [maps[-1]]
        for merges in self.rounds:
            assert isinstance(merges, nn.ModuleList)
            for k, merge in enumerate(merges, start=len(maps) - len(merges)):
                maps[k] = merge(maps[k], maps[k - 1])
            lasts.append(maps[-1])
        out = lasts.pop()
        for merge in self.final:
            out = merge(lasts.pop(), out)
        return out


class LightNeck(nn.Module):
    """One pass from the coarsest map down, with one convolution at each level but the finest."""

    def __init__(self, channels: Sequence[int], width: int, norm: Norm) -> None:
        super().__init__()
        self.out_channels = width
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.units = nn.ModuleList(_unit(width, width, norm) for _ in channels[1:])

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        out = self.laterals[-1](maps[-1])
        for k in reversed(range(len(self.units))):
            coarse = self.units[k](out)
            with without_autocast(coarse):
                coarse = functional.interpolate(coarse, scale_factor=2)
            out = coarse + self.laterals[k](maps[k])
        return out


class Head(nn.Module):
    """One branch for the classes' heat, and one for the code that all classes share."""

    def __init__(self, inputs: int, channels: int, classes: int, norm: Norm) -> None:
        super().__init__()
        self.heat_hidden = _unit(inputs, channels, norm)
        self.heat = nn.Conv2d(channels, classes, 1)
        self.code_hidden = _unit(inputs, channels, norm)
        self.code = nn.Linear(channels, 8)
        nn.init.constant_(self.heat.bias, HEAT_BIAS)  # type: ignore[arg-type]
        nn.init.zeros_(self.code.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 logits (B, classes, H, W), and the features that `codes_at` reads."""
        return self.heat(self.heat_hidden(x)).float().contiguous(), self.code_hidden(x)

    def codes_at(self, hidden: Tensor, cells: Tensor) -> Tensor:
        """The (B, K, 8) codes at (B, K) flat cells, in float32: half precision would blur depth."""
        pixels = hidden.permute(0, 2, 3, 1).flatten(1, 2)
        return self.code(pixels.gather(1, cells[..., None].expand(-1, -1, pixels.shape[2])).float())
