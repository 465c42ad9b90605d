"""The small networks inside the head. Anchors stay float32; features have the head's own type."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.layers import LayerNorm, Linear
from boxwright.models.sparsedrive.anchors import ray, turned
from boxwright.ops.dense import dense

_CLASS_BIAS = -4.595  # a probability of 0.01
_NEAR = 10.0  # metres: polar corrections grow in proportion to the range beyond about this


class Mlp(nn.Sequential):
    """`repeats` times: `run` linear layers with ReLU, and a layer norm."""

    def __init__(self, inputs: int, width: int, run: int, repeats: int) -> None:
        layers: list[nn.Module] = []
        for _ in range(repeats):
            for _ in range(run):
                layers += [Linear(inputs, width), nn.ReLU()]
                inputs = width
            layers.append(LayerNorm(width))
        super().__init__(*layers)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The first product has the type of `x`, and all that follows it has `dtype`."""
        layers = list(self)
        for layer, third in zip(layers, layers[2:], strict=False):
            if isinstance(layer, nn.Linear):
                norm = third if isinstance(third, LayerNorm) else None
                x = dense(x, layer, norm, dtype or x.dtype)
        return x


def xavier[M: nn.Module](module: M) -> M:
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return module


def _turn_all(values: Tensor, cos: Tensor, sin: Tensor, scale: Tensor | float = 1) -> Tensor:
    """Turn the position, heading and velocity of (..., 11) values, and scale the position."""
    x, y, z, length, width, height, s, c, vx, vy, vz = values.unbind(-1)
    (x, y), (c, s) = turned(x, y, cos * scale, sin * scale), turned(c, s, cos, sin)
    return torch.stack([x, y, z, length, width, height, s, c, *turned(vx, vy, cos, sin), vz], -1)


class Embedding(nn.Module):
    """Position, size, heading and velocity each fill their own share of the channels.

    With `polar`, the position is the log of the range, the bearing and z, and heading and velocity
    are relative to the ray, so that what is learnt in one direction holds in all.
    """

    def __init__(self, channels: int, depth: int, polar: bool) -> None:
        super().__init__()
        self.polar, self.splits = polar, (3 + polar, 3, 2, 3)
        widths = channels // 2, channels // 8, channels // 8, channels // 4
        self.parts = nn.ModuleList(map(Mlp, self.splits, widths, [1] * 4, [depth] * 4))
        for part, inputs, width in zip(self.parts, self.splits, widths, strict=True):
            part.add_module(
                "0", nn.Linear(inputs, width)
            )  # always float32, so as to round no anchor

    def forward(self, anchors: Tensor, dtype: torch.dtype) -> Tensor:
        if self.polar:
            reach, cos, sin = ray(anchors)
            where = torch.stack([2 * (reach / 20).log(), cos, sin], -1)
            anchors = torch.cat([where, _turn_all(anchors, cos, -sin)[..., 2:]], -1)
        parts = zip(self.parts, anchors.split(self.splits, -1), strict=True)
        return torch.cat([part(values, dtype) for part, values in parts], -1)


class Attention(nn.Module):
    """Multi-head attention that adds its result to the queries."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.inputs, self.out = xavier(Linear(width, 3 * width)), xavier(Linear(width, width))
        for layer in self.inputs, self.out:
            nn.init.zeros_(layer.bias)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """(B, Q, width) and twice (B, K, width). `mask` is added to the logits."""
        weights, biases = (p.to(queries.dtype).chunk(3) for p in self.inputs.parameters())
        projected = map(functional.linear, (queries, keys, values), weights, biases)
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in projected)
        read = functional.scaled_dot_product_attention(q, k, v, mask, self.dropout * self.training)
        read = self.out(read.transpose(1, 2).flatten(2))
        return queries + functional.dropout(read, self.dropout, self.training)


class FeedForward(nn.Module):
    """(..., 2C) -> (..., C), with a norm before and after."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.before, self.after = LayerNorm(2 * channels), LayerNorm(channels)
        self.skip = xavier(Linear(2 * channels, channels))
        hidden = Linear(2 * channels, 4 * channels), nn.ReLU(inplace=True), nn.Dropout(dropout)
        self.body = xavier(
            nn.Sequential(*hidden, Linear(4 * channels, channels), nn.Dropout(dropout))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(self.skip(x) + self.body(x))


class Refinement(nn.Module):
    """Corrects the anchors, and judges their class and quality. All results are float32."""

    def __init__(self, channels: int, classes: int, polar: bool) -> None:
        super().__init__()
        self.polar = polar
        self.gain = nn.Parameter(torch.ones(11))
        self.box_body = Mlp(channels, channels, 2, 2)
        self.box = nn.Linear(channels, 11)
        self.class_body = Mlp(channels, channels, 1, 2)
        self.classes = nn.Linear(channels, classes)
        self.quality_body = Mlp(channels, channels, 1, 2)
        self.quality_out = nn.Linear(channels, 2)
        nn.init.constant_(self.classes.bias, _CLASS_BIAS)

    def forward(self, located: Tensor, anchors: Tensor, interval: Tensor) -> Tensor:
        """`located` is features plus embeddings. Velocity comes as a step over `interval`."""
        steps = self.gain * self.box(self.box_body(located).float())
        if self.polar:
            reach, cos, sin = ray(anchors)
            steps = _turn_all(steps, cos, sin, 0.5 + reach / (2 * _NEAR))
        return anchors + torch.cat([steps[..., :8], steps[..., 8:] / interval[:, None, None]], -1)

    def logits(self, features: Tensor) -> Tensor:
        return self.classes(self.class_body(features).float())

    def quality(self, located: Tensor) -> Tensor:
        """The logits of centerness and yawness."""
        return self.quality_out(self.quality_body(located).float())
